"""Exports of sky searches, checked against healpy."""

import healpy as hp
import numpy as np
import pytest
from astropy import units as u
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table
from astropy.wcs import WCS
from mocpy import MOC

from tests.support.commands import run_command
from tests.support.sky_maps import make_blob, make_random_sky, write_map

SHORT_TRAINING = "trainer.max_epochs=1", "stream.steps_per_epoch=2", "stream.validation_steps=1"


def test_cutouts_match_map_and_moc_excludes_galactic_plane(tmp_path):
    sky = np.float32(1e-4 * (make_random_sky(32) + 30 * make_blob(32, 40, 29, 2)))
    write_map(tmp_path / "map.fits", sky, nest=True, freq=143, column_units="muK_CMB")
    run = tmp_path / "run"
    data = "data=healpix", f"data.maps={tmp_path}/map.fits", "data.galactic_cut_deg=20"
    assert (
        run_command("detect", *data, "model=rx", "detector.null_skies=0", f"output_dir={run}")
        is None
    )
    assert run_command("export", f"run={run}", "top=3") is None
    table = Table.read(run / "export/candidates.vot")
    assert table["amplitude_143"].unit == u.uK and "muK_CMB" in table["amplitude_143"].description
    assert len(table) == 3
    for row in table:
        pixels, header = fits.getdata(run / "export" / row["cutout"], row["band"], header=True)
        positions = WCS(header).array_index_to_world(*np.indices(pixels.shape))
        expected = sky[hp.ang2pix(32, positions.l.deg, positions.b.deg, lonlat=True)]
        assert (pixels == expected).mean() > 0.99 and header["BUNIT"] == "muK_CMB"
        centre = positions[len(pixels) // 2, len(pixels) // 2]
        assert centre.separation(SkyCoord(row["ra"], row["dec"], unit="deg")).arcsec < 1
    area = MOC.load(run / "export/searched_moc.fits")
    assert area.sky_fraction == pytest.approx(1 - np.sin(np.radians(20)), abs=0.02)
    probes = SkyCoord([10, 200, 10], [-15, 3, 25], unit="deg", frame="galactic").icrs
    assert area.contains_skycoords(probes).tolist() == [False, False, True]


@pytest.mark.science
def test_q_and_u_of_an_equatorial_map_refer_to_galactic_north(tmp_path):
    """Everywhere polarised along the equatorial meridian, whose angle astropy gives."""
    noise = np.random.default_rng(0).normal(size=(3, 12 * 32**2)) / 1e3
    maps = noise + np.array([[0], [1], [0]]) + [[1], [0], [0]] * make_random_sky(32)
    names = ["I_STOKES", "Q_STOKES", "U_STOKES"]
    hp.write_map(tmp_path / "map.fits", maps, coord="C", dtype=np.float32, column_names=names)
    data = "data=healpix", f"data.maps={tmp_path}/map.fits", "data.stokes=IQU"
    model, run = tmp_path / "model", tmp_path / "run"
    assert run_command("train", *data, *SHORT_TRAINING, f"output_dir={model}") is None
    settings = f"checkpoint={model}", "detector.null_skies=0", f"output_dir={run}"
    assert run_command("detect", *settings) is None
    assert run_command("export", f"run={run}", "top=5", "side_arcsec=36000") is None
    pole = SkyCoord(0, 90, unit="deg").galactic
    table = Table.read(run / "export/candidates.vot")
    assert len(table) == 5
    for row in table:
        with fits.open(run / "export" / row["cutout"]) as cutout:
            q, u_ = (hdu.data[len(hdu.data) // 2, len(hdu.data) // 2] for hdu in cutout[1:])
            assert cutout[1].header["POLCCONV"] == "IAU"
        position = SkyCoord(row["glon"], row["glat"], unit="deg", frame="galactic")
        angle = position.position_angle(pole).rad
        np.testing.assert_allclose([q, u_], [np.cos(2 * angle), np.sin(2 * angle)], atol=0.01)
