"""Exports of galaxy searches, read back with astropy, regions and mocpy."""

import numpy as np
import pandas as pd
import pytest
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.io import fits, votable
from astropy.io.votable.ucd import check_ucd
from astropy.table import Table
from astropy.wcs import WCS, DistortionLookupTable, Sip
from mocpy import MOC
from PIL import Image
from regions import Regions

from anomaly.exporters.votable import COLUMN_METADATA
from anomaly.hst.originals import shift_wcs_to_box
from tests.support.commands import run_command
from tests.support.galaxy_images import (
    make_field,
    make_galaxies,
    make_header,
    make_position_grid,
    make_tan_header,
    pixels_to_sky,
)


def detect_and_export(directory, *settings, export=()):
    run = directory / "run"
    assert run_command("detect", *settings, f"output_dir={run}") is None
    assert run_command("export", f"run={run}", *export) is None
    return run / "export"


def read_votable(export):
    return Table.read(export / "candidates.vot", use_names_over_ids=True)


@pytest.fixture(scope="module")
def two_band_export(tmp_path_factory):
    """A mosaic with an empty strip, and a redder one of pixels twice as wide, compressed."""
    directory = tmp_path_factory.mktemp("export")
    blue = 7 + 0.1 * make_field(make_position_grid(520), (520, 620))
    blue[:, 540:] = np.nan
    header = make_header(FILTER="F606W", BUNIT="electron/s", PHOTFLAM=7.8e-20)
    header["HIERARCH FPA.ZP"] = 25.0
    fits.writeto(directory / "field_f606w_sci.fits", blue, header)
    fits.writeto(directory / "field_f606w_wht.fits", np.full_like(blue, 100), header)
    header = make_header(FILTER="F160W", BUNIT="MJy/sr", CDELT1=-0.12 / 3600, CDELT2=0.12 / 3600)
    red = make_field(np.array(make_position_grid(520)) / 2, (260, 270), width=2, seed=1)
    fits.writeto(directory / "field_f160w_sci.fits.gz", red, header)
    return directory, detect_and_export(
        directory, "data=mosaic", f"data.images={directory}/field*", export=["top=6"]
    )


def test_cutout_bands_keep_pixels_units_and_wcs(two_band_export):
    directory, export = two_band_export
    assert len(list(export.glob("cutouts/*.fits"))) == len(read_votable(export)) == 6
    for row in read_votable(export):
        with fits.open(export / row["cutout"]) as cutout:
            cutout.verify("exception")
            assert [hdu.name for hdu in cutout] == ["F606W", "F606W_WEIGHT", "F160W"]
            assert cutout[0].header["PHOTFLAM"] == 7.8e-20 and cutout[0].header["FPA.ZP"] == 25
            for band, suffix in ("f606w", ""), ("f160w", ".gz"):
                pixels, header = fits.getdata(
                    directory / f"field_{band}_sci.fits{suffix}", header=True
                )
                hdu, wcs = cutout[band], WCS(cutout[band].header)
                assert hdu.header["BUNIT"] == header["BUNIT"]
                centre = wcs.world_to_pixel_values(row["ra"], row["dec"])
                np.testing.assert_allclose(centre, (len(hdu.data) - 1) / 2, atol=0.501)
                y, x = np.nonzero(np.isfinite(hdu.data))
                indices = WCS(header).world_to_array_index(wcs.pixel_to_world(x, y))
                assert len(x) > 1000 and (hdu.data[y, x] == pixels[indices]).all()


def test_votable_and_regions_match_candidates(two_band_export):
    export = two_band_export[1]
    candidates = pd.read_csv(export.parent / "candidates.csv").head(6)
    table = votable.parse(export / "candidates.vot", verify="exception").get_first_table()
    ra = table.get_field_by_id("ra")
    assert (ra.unit, ra.ucd) == (u.deg, "pos.eq.ra;meta.main")
    assert table.array["id"].tolist() == candidates["id"].tolist()
    circles = Regions.read(export / "candidates.reg")
    positions = SkyCoord(candidates["ra"], candidates["dec"], unit="deg")
    assert SkyCoord([circle.center for circle in circles]).separation(positions).arcsec.max() < 0.01


def test_every_ucd_is_in_the_vocabulary():
    assert [m.ucd for m in COLUMN_METADATA.values() if not check_ucd(m.ucd, True)] == []


def test_moc_covers_valid_pixels(two_band_export):
    area = MOC.load(two_band_export[1] / "searched_moc.fits")
    ra, dec = pixels_to_sky([(10, 10), (530, 510), (560, 300), (-10, 300), (300, 530)])
    assert area.contains_lonlat(ra * u.deg, dec * u.deg).tolist() == [True, True] + [False] * 3
    arcsec2 = area.sky_fraction * (4 * np.pi * u.sr).to_value("arcsec2")
    assert arcsec2 == pytest.approx(520 * 540 * 0.06**2, rel=0.02)


def test_labels_select_exports_and_user_files_are_kept(tmp_path):
    fits.writeto(tmp_path / "plain.fits", make_field(make_position_grid(520), (520, 520)))
    export = detect_and_export(
        tmp_path, "data=mosaic", f"data.images={tmp_path}/plain.fits", "top=3"
    )
    circles = Regions.read(export / "candidates.reg")
    assert circles[0].center.x == pytest.approx(read_votable(export)["x"][0])
    assert not (export / "searched_moc.fits").exists()

    user_file = export / "cutouts" / "mine.fits"
    user_file.write_text("mine")
    candidate_ids, ids = read_votable(export)["id"], Table.read(export.parent / "scores.fits")["id"]
    selected_ids = [candidate_ids[1], next(name for name in ids if name not in candidate_ids)]
    answers = pd.DataFrame({"id": selected_ids, "is_outlier": True, "note": ["décentré <b>", ""]})
    answers.to_csv(tmp_path / "labels.csv", index=False)
    assert run_command("export", f"run={export.parent}", f"labels={tmp_path}/labels.csv") is None
    table = read_votable(export)
    assert table["id"].tolist() == selected_ids and table["note"][0] == "décentré <b>"
    assert set(export.glob("cutouts/*")) == {
        user_file,
        *(export / name for name in table["cutout"]),
    }


def test_names_are_escaped_and_stay_in_directory(tmp_path):
    np.save(tmp_path / "stack.npy", images := make_galaxies())
    names = [f"../é {n}}} color=red\n[exec ls];'" for n in range(len(images))]
    catalogue = pd.DataFrame({"ra": np.arange(24.0), "dec": 1.0, "name": names, "flux_r": 1.0})
    catalogue.to_csv(tmp_path / "listed.csv", index=False)
    data = f"data.images={tmp_path}/stack.npy", f"data.catalogue={tmp_path}/listed.csv"
    export = detect_and_export(tmp_path, "data=cutouts", *data)
    table, circles = read_votable(export), Regions.read(export / "candidates.reg")
    assert len(circles) == 24 and not any(
        circle.visual.get("edgecolor") == "red" for circle in circles
    )
    assert len(table) == 24 and table["flux_r"].unit is None
    for row in table:
        pixels, header = fits.getdata(export / row["cutout"], header=True)
        assert (export / row["cutout"]).parent == export / "cutouts"
        assert (pixels == images[int(row["ra"])]).all() and header["RA_OBJ"] == row["ra"]
    area = MOC.load(export / "searched_moc.fits")
    assert area.contains_lonlat([3, 3.01] * u.deg, [1, 1] * u.deg).tolist() == [True, False]


def test_user_columns_and_dtype_are_preserved(tmp_path):
    np.save(tmp_path / "stack.npy", images := make_galaxies().clip(0).astype("u1"))
    catalogue = pd.DataFrame(
        {"x": "left", "y": "up", "image": "a", "cutout": "mine.jpg"}, range(24)
    )
    catalogue.assign(vel_sigma=range(24)).to_csv(tmp_path / "listed.csv", index=False)
    data = f"data.images={tmp_path}/stack.npy", f"data.catalogue={tmp_path}/listed.csv"
    export = detect_and_export(tmp_path, "data=cutouts", *data)
    table = read_votable(export)
    assert set(table["cutout_input"]) == {"mine.jpg"} and not (export / "candidates.reg").exists()
    assert table["x"].unit is None and "ucd" not in table["vel_sigma"].meta
    assert (fits.getdata(export / table["cutout"][0]) == images[table["vel_sigma"][0]]).all()


@pytest.mark.parametrize("suffix", ["fits", "png"])
def test_cutouts_of_stamps_match_their_files(tmp_path, suffix):
    for index, image in enumerate(make_galaxies()):
        if suffix == "fits":
            fits.writeto(tmp_path / f"{index}.fits", image, make_tan_header(ra=10.0 + index))
        else:
            Image.fromarray(image.clip(0).astype("u1")).save(tmp_path / f"{index}.png")
    for _ in range(2):  # the run lies among the stamps, and must not take its cut-outs for more
        export = detect_and_export(tmp_path, "data=cutouts", f"data.images={tmp_path}")
    table = read_votable(export)
    assert sorted(name.rpartition(".")[2] for name in table["id"]) == [suffix] * 24
    for row in table:
        pixels, header = fits.getdata(export / row["cutout"], header=True)
        if row["id"].endswith("png"):
            np.testing.assert_allclose(255 * pixels[::-1], Image.open(tmp_path / row["id"]), 1e-6)
        else:
            assert (pixels == fits.getdata(tmp_path / row["id"])).all()
            centre = WCS(header).world_to_pixel_values(row["ra"], row["dec"])
            np.testing.assert_allclose(centre, 23.5, atol=0.01)


@pytest.mark.parametrize("with_table", [False, True])
def test_distorted_wcs_is_preserved_in_cutout(with_table):
    wcs, terms = WCS(make_tan_header()), np.zeros((3, 3))
    terms[2, 0], terms[1, 1] = 2e-5, -1e-5
    wcs.wcs.ctype = ["RA---TAN-SIP", "DEC--TAN-SIP"]
    wcs.sip = Sip(terms, terms.T, None, None, wcs.wcs.crpix)
    if with_table:
        ramp = np.add.outer(np.arange(20), np.arange(20)).astype("f4") / 10
        wcs.cpdis1 = wcs.cpdis2 = DistortionLookupTable(ramp, (0, 0), (0, 0), (64, 64))
    shifted_wcs = WCS(shift_wcs_to_box(wcs, (700, 900, 101, 101)).to_header(relax=True))
    x, y = np.array([0, 50, 100]), np.array([100, 50, 3])
    assert (
        shifted_wcs.pixel_to_world(x, y).separation(wcs.pixel_to_world(x + 900, y + 700)).mas.max()
        < 1
    )


def test_directory_without_run_is_rejected(tmp_path):
    assert "holds no detection" in run_command("export", f"run={tmp_path}")
    assert "top=0" in run_command("export", f"run={tmp_path}", "top=0")
    assert not list(tmp_path.iterdir())
