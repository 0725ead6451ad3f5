import numpy as np
import pytest
from astropy.table import Table

from anomaly.errors import InputError
from anomaly.io.tables import has_positions, parse_positions, read_table


def read_positions(tmp_path, text):
    path = tmp_path / "catalogue.csv"
    path.write_text(text)
    table = read_table(path)
    assert has_positions(table)
    return parse_positions(table, path)[["ra", "dec"]].to_numpy()


@pytest.mark.parametrize(
    "header",
    [
        "RAh,RAm,RAs,DEd,DEm,DEs",
        "ra_h,ra_m,ra_s,dec_d,dec_m,dec_s",
        "RA hr,RA min,RA sec,Dec deg,Dec arcmin,Dec arcsec",
        "RAh,RAm,RAs,DEd,DEm,DEs\nh,min,s,deg,arcmin,arcsec",
    ],
)
@pytest.mark.parametrize(
    "degrees", [("-00", "+00", "-12"), ("-0", "0", "-12"), ("−00", "00", "−12")]
)
def test_split_declination_keeps_sign_of_degrees(tmp_path, header, degrees):
    rows = [f"10,30,36,{field},30,36" for field in degrees]
    positions = read_positions(tmp_path, "\n".join([header, *rows]))
    np.testing.assert_allclose(positions, [[157.65, -0.51], [157.65, 0.51], [157.65, -12.51]])


def test_split_position_without_seconds_or_with_signed_minutes(tmp_path):
    positions = read_positions(tmp_path, "RAh,RAm,DEd,DEm\n10,30.6,0,-30.6\n10,30.6,0,30.6\n")
    np.testing.assert_allclose(positions, [[157.65, -0.51], [157.65, 0.51]])


def test_markdown_fence_is_not_a_record(tmp_path):
    positions = read_positions(tmp_path, "```csv\nid,ra,dec\na,157.5,-30\n```\n")
    np.testing.assert_allclose(positions, [[157.5, -30]])


def test_integer_zero_degrees_without_sign_is_rejected(tmp_path):
    path = tmp_path / "catalogue.fits"
    Table(rows=[(10, 30, 36, 0, 30, 36)], names=["RAh", "RAm", "RAs", "DEd", "DEm", "DEs"]).write(
        path
    )
    with pytest.raises(InputError, match="DEd is the integer 0 in row 1"):
        parse_positions(read_table(path), path)


@pytest.mark.parametrize(
    ("units", "position"),
    [
        (",deg,deg,Jy", "157.5,-30"),
        ("-,[deg],[deg],[mJy]", "157.5,-30"),
        ("unit,(degrees),(degrees),counts", "157.5,-30"),
        (",,,mJy", "157.5,-30"),
        (",-,-,", "157.5,-30"),
        (",h,deg,", "10.5,-30"),
        (",rad,rad,", f"{np.radians(157.5)},{np.radians(-30)}"),
        (",hh:mm:ss,dd:mm:ss,", "10:30:00,-30:00:00"),
    ],
)
def test_units_row_sets_units_and_is_not_a_record(tmp_path, units, position):
    positions = read_positions(tmp_path, f"id,ra,dec,flux\n{units}\na,{position},2.5\n")
    np.testing.assert_allclose(positions, [[157.5, -30]])
    assert read_table(tmp_path / "catalogue.csv")["flux"].tolist() == [2.5]


@pytest.mark.parametrize(
    "text",
    [
        "id,ra,dec,band\na,10:30:00,-30:00:00,h\nb,10:30:00,-30:00:00,2\n",
        "id,is_outlier,grade\na,yes,d\nb,no,1\n",
        "id,size\na,m\nb,2\n",
    ],
)
def test_first_record_is_not_taken_for_units(tmp_path, text):
    (tmp_path / "table.csv").write_text(text)
    assert read_table(tmp_path / "table.csv")["id"].tolist() == ["a", "b"]
