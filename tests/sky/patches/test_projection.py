from functools import partial

import healpy as hp
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from hypothesis import given, settings
from hypothesis import strategies as st

from anomaly.geometry import (
    build_positions_from_galactic,
    build_positions_from_icrs,
    to_lon_lat,
    to_unit_vectors,
)
from anomaly.sky.patches.projection import Gnomonic
from tests.support.sky_maps import make_blob

POSITIONS = [(0, 0), (359.9, 41.8), (123, 89.9), (200, -89.5), (90, -42), (270, 70), (0, 90)]
PATCH = Gnomonic(patch_deg=8, size_px=64)


def create_healpy_projector(lon, lat):
    return hp.projector.GnomonicProj(rot=(lon, lat), xsize=PATCH.size_px, reso=PATCH.pixel_deg * 60)


def make_noise(nside):
    values = np.random.default_rng(0).random((12 * nside**2, 2), np.float32)
    return values, np.ones(len(values), bool)


@pytest.mark.parametrize("nside", [1, 12, 256])
@pytest.mark.parametrize(("lon", "lat"), POSITIONS[:-1])
def test_nearest_pixels_match_healpy(nside, lon, lat):
    values, valid = make_noise(nside)
    images, _ = PATCH.cut(values, valid, "galactic", to_unit_vectors([lon], [lat]))
    for band in range(2):
        expected = create_healpy_projector(lon, lat).projmap(
            values[:, band], partial(hp.vec2pix, nside)
        )
        np.testing.assert_array_equal(images[0, ..., band], expected)


@pytest.mark.parametrize("nside", [1, 12, 256])
@pytest.mark.parametrize(("lon", "lat"), POSITIONS)
def test_bilinear_values_match_healpy(nside, lon, lat):
    values, valid = make_noise(nside)
    images, _ = PATCH.cut(values, valid, "galactic", to_unit_vectors([lon], [lat]), bilinear=True)
    projector = create_healpy_projector(lon, lat)
    vectors = np.array(projector.xy2vec(*map(np.ravel, projector.ij2xy()))).T
    expected = hp.get_interp_val(values[:, 1], *hp.vec2ang(vectors))
    np.testing.assert_allclose(images[0, ..., 1].ravel(), expected, atol=1e-6)


@pytest.mark.parametrize("bilinear", [False, True])
@pytest.mark.parametrize("bands", [2, 3, 5, 7, 9, 17])
def test_multi_band_patches_match_single_band_patches(bands, bilinear):
    rng = np.random.default_rng(bands)
    values, valid = rng.random((768, bands), np.float32), np.ones(768, bool)
    centres = to_unit_vectors([0, 200, 45], [-90, 10, 90])

    def cut_patches(band_values):
        return Gnomonic(30, 9).cut(band_values, valid, "galactic", centres, bilinear=bilinear)[0]

    separate = [cut_patches(values[:, [band]]) for band in range(bands)]
    np.testing.assert_allclose(cut_patches(values), np.concatenate(separate, axis=-1), rtol=1e-6)


@pytest.mark.parametrize("bilinear", [False, True])
def test_odd_sized_patch_on_pole_reads_polar_pixels(bilinear):
    values = np.arange(12 * 64, dtype=np.float32)[:, None]
    centres = to_unit_vectors([0, 0], [90, -90])
    images, _ = Gnomonic(1, 5).cut(
        values, values[:, 0] >= 0, "galactic", centres, bilinear=bilinear
    )
    assert images[0].max() <= 3
    assert images[1].min() >= len(values) - 4


@pytest.mark.parametrize(("lon", "lat"), [(0, 20), (359.9, -30), (40, 89.9)])
def test_patch_orientation_and_pixel_to_sky_mapping(lon, lat):
    centre = SkyCoord(lon, lat, unit="deg", frame="galactic")
    deg = centre.l.unit
    north, east = (centre.directional_offset_by(angle * deg, 2.5 * deg) for angle in (0, 90))
    for position, expected in ((centre, (31.5, 31.5)), (north, (31.5, 51.5)), (east, (11.5, 31.5))):
        values = make_blob(256, position.l.deg, position.b.deg, 0.4).astype(np.float32)[:, None]
        centres = to_unit_vectors([lon], [lat])
        image = PATCH.cut(values, np.ones(len(values), bool), "galactic", centres)[0][0, ..., 0]
        y, x = (np.indices(image.shape) * image).sum(axis=(1, 2)) / image.sum()
        np.testing.assert_allclose((x, y), expected, atol=0.2)
        recovered = to_lon_lat(PATCH.compute_directions(centres, np.array([x]), np.array([y])))
        assert position.separation(SkyCoord(*recovered, unit="deg", frame="galactic")).deg < 0.03


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(0, 360), st.floats(-90, 90))
def test_positions_round_trip_and_agree_with_astropy(lon, lat):
    positions = build_positions_from_galactic([lon], [lat])
    expected = SkyCoord(lon, lat, unit="deg", frame="galactic")
    assert (
        expected.separation(SkyCoord(positions["ra"][0], positions["dec"][0], unit="deg")).deg
        < 1e-8
    )
    round_trip = build_positions_from_icrs(positions["ra"], positions["dec"])
    assert 0 <= round_trip["glon"][0] < 360
    np.testing.assert_allclose(
        to_unit_vectors(round_trip["glon"], round_trip["glat"]),
        to_unit_vectors([lon], [lat]),
        atol=1e-12,
    )
