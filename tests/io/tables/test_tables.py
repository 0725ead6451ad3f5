import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from hypothesis import example, given, settings
from hypothesis import strategies as st

from anomaly.errors import InputError
from anomaly.io.tables import (
    parse_positions,
    read_fits,
    read_labels,
    read_table,
    write_csv,
    write_fits,
)

IDS, RA, DEC = ["007", "NA"], [150.125, 3.75], [2.25, -0.5]
ROWS = "007,150.125,2.25\nNA,3.75,-0.5\n"
PLAIN = "id,ra,dec\n" + ROWS
SPACED = ROWS.replace(",", "   ")
TABBED = ROWS.replace(",", "\t")
CONTENT_BY_FORMAT = {
    "plain": PLAIN,
    "bom and crlf": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old mac": PLAIN.replace("\n", "\r"),
    "utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(PLAIN.encode()),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": PLAIN.replace(",", "\t").replace(".", ","),
    "title": "RA and Dec by id,,\n,,\n" + PLAIN + ",,\n\n",
    "comments": '# id, "ra\n' + PLAIN + "#9,1,1\n",
    "a dated comment": "# 1 March, my list\nid ra dec\n" + SPACED,
    "spaces": "Some odd galaxies\n  id  ra\tdec\n" + SPACED,
    "commented header": "# my list\n# id ra dec\n" + SPACED,
    "two files joined": "id,ra,dec\n007,150.125,2.25\nid,ra,dec\nNA,3.75,-0.5\n",
    "pandas index": ",id,ra,dec\n0,007,150.125,2.25\n1,NA,3.75,-0.5\n",
    "units in names": "id, RA [deg], Dec (deg)\n" + ROWS,
    "suffixes": "id,ra_deg,dec_deg\n" + ROWS,
    "hours": "id,RA (hours),Dec\n007,10.008333333,2.25\nNA,0.25,-0.5\n",
    "sexagesimal": "id,RA,DEC\n007,10:00:30,+02 15 00\nNA,00h15m00s,−00:30:00\n",
    "vizier": "#Column\tRAJ2000\t(F8.3)\n\nid\tRAJ2000\tDEJ2000\n\tdeg\tdeg\n--\t--\t--\n" + TABBED,
}


@pytest.fixture
def save_table(tmp_path):
    def save(content):
        path = tmp_path / "table [é].CSV"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def assert_matches_catalogue(path):
    table = read_table(path)
    assert table["id"].tolist() == IDS
    np.testing.assert_allclose(parse_positions(table, path)[["ra", "dec"]].T, [RA, DEC])


@pytest.mark.parametrize("format_name", CONTENT_BY_FORMAT)
def test_text_variants_give_same_catalogue(format_name, save_table):
    assert_matches_catalogue(save_table(CONTENT_BY_FORMAT[format_name]))


@pytest.mark.parametrize("format_name", ["fits", "votable", "ascii.ecsv", "ascii.ipac"])
def test_astropy_formats_are_read_with_units(format_name, tmp_path):
    table = Table({"id": IDS, "ra": np.radians(RA), "dec": DEC}, units={"ra": "rad", "dec": "deg"})
    table.write(tmp_path / "table", format=format_name)
    assert_matches_catalogue(tmp_path / "table")


def test_fits_round_trip_spans_several_chunks(tmp_path):
    rows = np.arange(120_001)
    nullable_integers = pd.array(rows, "Int64")
    nullable_integers[-1] = None
    table = pd.DataFrame(
        {"id": rows.astype(str), "x": rows / 3, "odd": rows % 2 > 0, "n": nullable_integers}
    )
    write_fits(table, tmp_path / "a.fits")
    pd.testing.assert_frame_equal(read_fits(tmp_path / "a.fits"), table)


def test_source_extractor_catalogue(save_table):
    header = "#   1 NUMBER  Running number\n#   2 ALPHA_J2000  RA  [deg]\n#   3 DELTA_J2000  Dec\n"
    table = read_table(save_table(header + "1 150.125 +2.25\n2 3.75 -0.5\n"))
    assert parse_positions(table, "")["dec"].tolist() == DEC


@pytest.mark.parametrize("header", ["GLON,GLAT", "l,b"])
def test_galactic_positions(header, save_table):
    positions = parse_positions(read_table(save_table(f"{header},n\n-151,-19,1\n,,2\n")), "")
    orion = SkyCoord(209, -19, unit="deg", frame="galactic").icrs
    np.testing.assert_allclose(positions, [[orion.ra.deg, orion.dec.deg, 209, -19], [np.nan] * 4])


def test_row_of_missing_values_is_not_a_separator_row(save_table):
    assert read_table(save_table("ra,dec\n1,2\n--,--\n3,4\n"))["ra"].dropna().tolist() == [1, 3]


def test_only_plain_numbers_become_numbers(save_table):
    text = "z\tbig\tcode\tflux\n0,5\t9007199254740993\t01\t1,234\nn/a\t\t02\t5,678\n"
    table = read_table(save_table(text))
    np.testing.assert_equal(table["z"].to_numpy(), [0.5, np.nan])
    assert table.iloc[0, 1:].tolist() == [9007199254740993, "01", "1,234"]


def test_names_that_look_like_numbers_stay_text(save_table):
    table = read_table(save_table("plate,source\n12E3,1237648720693755918\n1.10,-999.0\n"))
    assert table.to_numpy().tolist() == [["12E3", "1237648720693755918"], ["1.10", "-999.0"]]


@pytest.mark.parametrize("format_name", ["fits", "votable", "ascii.ecsv"])
def test_astropy_formats_are_read_when_compressed(format_name, tmp_path):
    Table({"id": IDS, "ra": RA, "dec": DEC}).write(tmp_path / "table", format=format_name)
    (tmp_path / "table.gz").write_bytes(gzip.compress((tmp_path / "table").read_bytes()))
    assert_matches_catalogue(tmp_path / "table.gz")


def test_workbook_and_damaged_ecsv_are_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "table.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")
    with pytest.raises(InputError, match="workbook"):
        read_table(tmp_path / "table.xlsx")
    Table({"ra": RA, "dec": DEC}).write(path := tmp_path / "table.ecsv")
    path.write_text(path.read_text() + "1 two\n")
    with pytest.raises(InputError, match=r"not valid as ascii\.ecsv"):
        read_table(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("é,ra,dec\n".encode("cp1252"), "not UTF-8"),
        ("<?xml version='1.0'?><VOTABLE><RESO", "not valid as votable"),
        (ROWS, "no row of column names"),
        ("ra,dec\n150,125,2,25\n", "line 2 has 4 values for 2 columns"),
        ("id ra dec\nNGC 1300 49.9 -19.4\n", "line 2 has 4 values for 3 columns"),
        ('id,ra,dec\n"a,1,2\nb,3,4\n', "quotes"),
        ("ra,dec,ra\n1,2,3\n", "two columns named 'ra'"),
        ("ra,dec,RAJ2000\n1,2,3\n", "ra and RAJ2000 disagree"),
        ("x,y\n1,2\n", "no positions"),
        ("RAh,DEd,DEm\n1,3,4\n", "no positions"),
        ("ra,dec\n2.2,150.1\n", "dec is 150.1 in row 1"),
        ("ra,dec\n150:07:30,2\n", "no angle"),
        ("ra,dec\n000130,+000030\n", "colons"),
        ("ra,dec\n1,2\n3,\n", "row 2 has only one coordinate"),
    ],
)
def test_invalid_catalogue_is_rejected_with_cause(content, cause, save_table):
    path = save_table(content)
    with pytest.raises(InputError, match=cause) as raised:
        parse_positions(read_table(path), path)
    assert str(path) in str(raised.value)
    assert "\n" not in str(raised.value)


def test_missing_truncated_and_image_files_are_rejected(tmp_path):
    path = tmp_path / "table.fits"
    with pytest.raises(InputError, match="cannot be read"):
        read_table(path)
    fits.writeto(path, np.zeros((2, 2)))
    with pytest.raises(InputError, match="holds no table"):
        read_table(path)
    write_fits(pd.DataFrame({"ra": np.zeros(1000)}), path)
    path.write_bytes(path.read_bytes()[:-4000])
    with pytest.raises(InputError, match="not a valid FITS table"):
        read_table(path)


def test_real_catalogues_and_labels(real_data):
    clusters = read_table(real_data / "sky/reference/psz2_clusters.fits")
    np.testing.assert_allclose(parse_positions(clusters, "")["glat"], clusters["GLAT"], atol=1e-3)
    lenses = read_table(real_data / "galaxies/catalogues/lenscat_near_candels.csv")
    assert parse_positions(lenses, "").notna().all(axis=1).sum() == 261
    assert read_labels(real_data / "galaxies/gz2/labels.csv")["is_outlier"].sum() == 56


def test_label_spellings_are_normalized(save_table):
    rows = "a;TRUE;x\nb;no;\nc;;\nd;1,0;\ne; Yes ;\n007;0E+00;\n"
    labels = read_labels(save_table("File;Is outlier;note\n" + rows))
    assert labels.to_dict("list") == {
        "id": ["a", "b", "d", "e", "007"],
        "is_outlier": [True, False, True, True, False],
        "File": ["a", "b", "d", "e", "007"],
        "note": ["x", "", "", "", ""],
    }


def test_text_never_runs_as_a_formula(tmp_path):
    notes = ["=1+1", "+1", "-1+2", "@A1", "\t=1", "\r=1"]
    write_csv(pd.DataFrame({"=note": notes, "score": -1.5}), tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv")
    assert written.to_dict("list") == {"'=note": [f"'{n}" for n in notes], "score": [-1.5] * 6}


texts = st.text(st.sampled_from(list("='+-@#%41 \t\r\n,;\"\\aé星")), max_size=6)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(texts, texts, st.floats(), st.booleans()), min_size=1, max_size=4))
@example([("007", "NA", 0.1 + 0.2, True), ("a\rb", "a\n# b", -1e-300, False)])
def test_tables_round_trip(tmp_path_factory, rows):
    frame = pd.DataFrame(rows, columns=["id", "note", "score", "flagged"]).assign(rank=-3)
    directory = tmp_path_factory.mktemp("tables")
    write_csv(frame, directory / "table.csv")
    write_fits(frame, directory / "table.fits", {"RUN": rows[0][1]})
    for name in ("table.csv", "table.fits"):
        pd.testing.assert_frame_equal(read_table(directory / name), frame, check_exact=True)
    assert read_fits(directory / "table.fits").attrs["header"] == {"RUN": rows[0][1]}


@pytest.mark.parametrize("length", [0, 3])
def test_written_fits_is_standard(length, tmp_path):
    columns = {
        "id": ["é", "5% b", ""],
        "ra": [1.0] * 3,
        "x": np.float32([1, 2, 3]),
        "n": np.uint16([1, 2, 65535]),
    }
    frame = pd.DataFrame(columns | {"flagged": [True, False, True]})[:length]
    write_fits(frame, tmp_path / "t.fits", {"VERSION": 1, "threshold": 0.5, "PATH": "é" * 90})
    with fits.open(tmp_path / "t.fits") as hdus:
        hdus.verify("exception")
        assert hdus[1].header["threshold"] == 0.5
        assert hdus[1].data["id"].tolist() == ["%C3%A9", "5% b", ""][:length]
        assert hdus[1].columns["ra"].unit == "deg"
        for name in ("x", "n", "flagged"):
            assert hdus[1].data[name].tolist() == frame[name].tolist()
    assert read_fits(tmp_path / "t.fits").attrs["header"]["PATH"] == "é" * 90


def test_fits_output_is_deterministic_and_preserves_missing_integers(tmp_path):
    frame = pd.DataFrame(
        {
            "objid": pd.array([1237648720693755918, None, 999999], "Int64"),
            "unsigned": pd.array([2**64 - 1, None, 1], "UInt64"),
            "small": np.int8([-1, 0, 5]),
        }
    )
    for name in "ab":
        write_fits(frame, tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    table = Table.read(tmp_path / "a", format="fits")
    assert not {"DATE", "CHECKSUM"} & {*fits.getheader(tmp_path / "a"), *table.meta}
    assert table["objid"].tolist() == [1237648720693755918, None, 999999]
    assert table["unsigned"][0] == str(2**64 - 1)
    assert table["small"].tolist() == [-1, 0, 5]
