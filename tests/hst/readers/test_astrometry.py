import numpy as np
import pandas as pd
import pytest
from astropy.coordinates import FK5, SkyCoord
from astropy.io import fits, votable
from astropy.table import Table
from astropy.wcs import WCS, DistortionLookupTable

from anomaly.errors import InputError
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.io.tables import parse_positions, read_table
from tests.support.galaxy_images import make_field, make_header, save_fits

SOURCE = (130, 90)
EXPECTED_POSITIONS = SkyCoord([150.1, 10.5], [2.2, -0.4], unit="deg")
RA, DEC = EXPECTED_POSITIONS.ra.deg, EXPECTED_POSITIONS.dec.deg


def assert_source_position(cache, path, expected):
    data = MosaicData(cache, images=path)
    [(ra, dec)] = data.samples[["ra", "dec"]].to_numpy()
    assert SkyCoord(ra, dec, unit="deg").separation(expected).deg < 0.2 * data.pixel_deg
    assert data.coverage.contains(np.array([ra, ra + 5]), np.array([dec, dec])).tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("keywords", "frame"),
    [
        ({"CTYPE1": "ELON-TAN", "CTYPE2": "ELAT-TAN"}, "barycentricmeanecliptic"),
        ({"CTYPE1": "SLON-TAN", "CTYPE2": "SLAT-TAN"}, "supergalactic"),
        ({"RADESYS": "FK4", "EQUINOX": 1950.0}, "fk4"),
        ({"PC001001": 0.0, "PC001002": 1.0, "PC002001": -1.0, "PC002002": 0.0}, "icrs"),
        ({"CD001001": 0.0, "CD001002": 1e-5, "CD002001": 1e-5, "CD002002": 0.0}, "icrs"),
        ({"CTYPE1": "DEC--TAN", "CTYPE2": "RA---TAN", "CRVAL1": 2.0, "CRVAL2": 150.0}, "icrs"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_wcs_is_read_in_its_declared_frame(keywords, frame, cache, tmp_path):
    header = make_header(**keywords)
    del header["LATPOLE"]
    wcs = WCS(header)
    world = wcs.all_pix2world([SOURCE], 0)[0]
    expected = SkyCoord(world[wcs.wcs.lng], world[wcs.wcs.lat], unit="deg", frame=frame).icrs
    assert_source_position(
        cache, save_fits(tmp_path / "a.fits", make_field([SOURCE], (200, 200)), header), expected
    )


@pytest.mark.filterwarnings("ignore")
def test_plate_solution_is_read(cache, tmp_path):
    header = fits.Header(
        {"PLTRAH": 5, "PLTRAM": 30, "PLTRAS": 0.0, "PLTDECSN": "+", "EQUINOX": 2000.0}
    )
    header.update(PLTDECD=40, PLTDECM=0, PLTDECS=0.0, CNPIX1=6000, CNPIX2=7000, PLTSCALE=67.0)
    header.update(
        XPIXELSZ=25.0, YPIXELSZ=25.0, PPO1=0.0, PPO2=0.0, PPO3=175e3, PPO4=0.0, PPO5=0.0, PPO6=175e3
    )
    header.update({f"AMD{axis}{n}": 67.0 * (n == 1) for axis in "XY" for n in range(1, 21)})
    path = save_fits(tmp_path / "a.fits", make_field([SOURCE], (200, 200)), header)
    assert_source_position(cache, path, SkyCoord.from_pixel(*SOURCE, WCS(header)))
    assert CutoutData(cache, images=path, size=200).pixel_deg * 3600 == pytest.approx(
        67 * 0.025, rel=1e-2
    )


@pytest.mark.filterwarnings("ignore")
def test_distortion_lookup_tables_are_applied(cache, tmp_path):
    keys = {"CTYPE1": "RA---TAN-SIP", "CTYPE2": "DEC--TAN-SIP", "A_ORDER": 2, "B_ORDER": 2}
    wcs = WCS(make_header(A_2_0=1e-4, B_0_2=1e-4, **keys))
    wcs.cpdis1 = wcs.cpdis2 = DistortionLookupTable(
        np.full((4, 4), 3, "f4"), (1, 1), (1, 1), (99, 99)
    )
    hdus = wcs.to_fits(relax=True)
    hdus[0].data = make_field([SOURCE], (200, 200))
    hdus.writeto(tmp_path / "a.fits")
    assert_source_position(cache, tmp_path / "a.fits", SkyCoord.from_pixel(*SOURCE, wcs))


def assert_true_positions(path):
    positions = parse_positions(read_table(path), path)
    assert (
        SkyCoord(positions["ra"], positions["dec"], unit="deg")
        .separation(EXPECTED_POSITIONS)
        .arcsec.max()
        < 0.1
    )


@pytest.mark.parametrize(
    "names",
    [
        "raMean decMean",
        "coord_ra coord_dec",
        "X_WORLD Y_WORLD",
        "s_ra s_dec",
        "ALPHA_SKY DELTA_SKY",
    ],
)
def test_pipeline_position_column_names_are_recognised(names, tmp_path):
    pd.DataFrame(dict(zip(names.split(), (RA, DEC), strict=True))).to_parquet(
        tmp_path / "c.parquet"
    )
    assert_true_positions(tmp_path / "c.parquet")


def test_catalogue_frame_is_read_from_header_or_column_name(tmp_path):
    fk4, precessed, ecliptic = (
        EXPECTED_POSITIONS.fk4,
        EXPECTED_POSITIONS.transform_to(FK5(equinox="J1975")),
        EXPECTED_POSITIONS.barycentricmeanecliptic,
    )
    tables = [
        Table({"RA": fk4.ra, "DEC": fk4.dec}, meta={"EQUINOX": 1950.0}),
        Table({"RA": precessed.ra, "DEC": precessed.dec}, meta={"EQUINOX": 1975, "RADESYS": "FK5"}),
        Table({"RAB1950": fk4.ra, "DEB1950": fk4.dec}),
        Table({"RAJ2000": RA, "DEJ2000": DEC}, meta={"EQUINOX": 1950.0}),
        Table({"ELON": ecliptic.lon, "ELAT": ecliptic.lat}),
        Table(
            {
                "coord_ra": EXPECTED_POSITIONS.ra.to("rad"),
                "coord_dec": EXPECTED_POSITIONS.dec.to("rad"),
            }
        ),
        Table({"place": fk4}),
        Table({"place": EXPECTED_POSITIONS.galactic}),
    ]
    for index, table in enumerate(tables):
        for suffix in ("fits", "ecsv"):
            table.write(path := tmp_path / f"{index}.{suffix}")
            assert_true_positions(path)
    Table({"ra": RA, "dec": DEC}, meta={"RADESYS": "GAPPT"}).write(path := tmp_path / "c.fits")
    with pytest.raises(InputError, match="frame GAPPT"):
        parse_positions(read_table(path), path)


def test_votable_is_read_by_ucds_and_coosys(tmp_path):
    fk4 = EXPECTED_POSITIONS.fk4
    document = votable.from_table(
        Table({"e": RA / 9, "p": fk4.ra, "q": fk4.dec, "ra": RA / 2, "dec": DEC})
    )
    system = votable.tree.CooSys(ID="old", system="eq_FK4", equinox="B1950")
    document.resources[0].coordinate_systems.append(system)
    ucds = "stat.error;pos.eq.ra", "pos.eq.ra;meta.main", "pos.eq.dec;meta.main"
    for column, ucd in zip(document.get_first_table().fields, ucds, strict=False):
        column.ucd, column.ref = ucd, "old"
    document.to_xml(str(tmp_path / "c.vot"))
    assert_true_positions(tmp_path / "c.vot")


def test_ldac_and_split_sexagesimal_columns_are_read(tmp_path):
    hdus = [fits.PrimaryHDU()]
    for ra, dec in zip(RA, DEC, strict=True):
        hdus.append(fits.BinTableHDU(Table({"Field Header Card": ["END"]}), name="LDAC_IMHEAD"))
        objects = Table({"ALPHAWIN_J2000": [ra], "DELTAWIN_J2000": [dec]})
        hdus.append(fits.BinTableHDU(objects, name="LDAC_OBJECTS"))
    fits.HDUList(hdus).writeto(tmp_path / "c.ldac")
    assert_true_positions(tmp_path / "c.ldac")
    Table({"place": EXPECTED_POSITIONS}).write(tmp_path / "c.mrt", format="ascii.mrt")
    # Astropy's writer loses the sign of a declination between −1° and 0°.
    (tmp_path / "c.mrt").write_text((tmp_path / "c.mrt").read_text().replace("+00 24", "-00 24"))
    assert_true_positions(tmp_path / "c.mrt")
