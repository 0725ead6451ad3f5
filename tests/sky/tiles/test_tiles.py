"""Sparse maps, tile gridding and exclusions."""

import healpy as hp
import numpy as np
import pandas as pd
import pytest
from astropy.table import Table

from anomaly.geometry import to_unit_vectors
from anomaly.sky.datamodule import SkyData
from anomaly.sky.tiles.grid import TileGrid
from tests.support.sky_maps import compute_latitudes, make_blob, make_random_sky, write_map


def create_tiling(cache, maps, **settings):
    return SkyData(cache, maps=maps, **{"galactic_cut_deg": 0} | settings).tiled().tiling


def render_in_file_units(tiles, level, centre, size_px=24):
    image, coverage = tiles.render_image(level, centre, size_px)
    zeros = [tiles.scalings[b].centre * (b == name) for name, b in tiles.channels.items()]
    return image * tiles.widths[:, None, None] + np.reshape(zeros, (-1, 1, 1)), coverage


@pytest.mark.parametrize("nside", [8, 64, 128, 1024])
def test_every_position_is_inside_the_margin_of_its_tile(nside):
    grid, vectors = TileGrid(nside), np.random.default_rng(0).normal(size=(20_000, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    centres = grid.compute_centres(grid.find_tile_indices(vectors))
    lon, lat = hp.vec2ang(centres, lonlat=True)
    north, west = to_unit_vectors(lon, lat + 90), to_unit_vectors(lon - 90, 0 * lat)
    scale = np.sqrt(2 / (1 + np.vecdot(vectors, centres))) / np.radians(grid.pixel_deg)
    x, y = (np.vecdot(vectors, axis) * scale for axis in (west, north))
    assert max(np.abs(x).max(), np.abs(y).max()) < grid.size_px / 2 - grid.margin
    centre_px = (grid.size_px - 1) / 2
    np.testing.assert_allclose(
        grid.compute_directions(centres, x + centre_px, y + centre_px), vectors, atol=1e-6
    )


@pytest.mark.parametrize("centre", [(40, 20), (0, 90)])
def test_tile_values_match_map_in_any_file_layout(cache, tmp_path, centre):
    slope, centre = np.array([3.0, -2.0, 1.0]), to_unit_vectors(*centre)
    vectors = np.stack(hp.pix2vec(64, np.arange(12 * 64**2)), axis=1)
    galactic = np.stack(hp.Rotator(coord=["C", "G"])(vectors.T), axis=1)
    partial_map = np.where(vectors @ centre > 0.8, vectors @ slope, hp.UNSEEN)
    grid = TileGrid(64, oversampled=True)
    y, x = np.indices((24, 24)).reshape(2, -1) + (grid.size_px - 24) / 2
    expected = grid.compute_directions(np.tile(centre, (len(x), 1)), x, y) @ slope
    for path in (
        write_map(tmp_path / "ring.fits", vectors @ slope),
        write_map(tmp_path / "partial.fits", partial_map, nest=True, partial=True),
        write_map(tmp_path / "turned.fits", galactic @ slope, coord="C"),
    ):
        image, coverage = render_in_file_units(create_tiling(cache, path), 0, centre)
        assert coverage.min() > 0.85
        np.testing.assert_allclose(image.ravel(), expected, atol=2e-3)


def test_bands_of_mixed_nside_and_frame_are_aligned_in_tile(cache, tmp_path):
    ra, dec = hp.Rotator(coord=["G", "C"])(100, 40, lonlat=True)
    write_map(tmp_path / "a.fits", make_blob(32, 100, 40, 8))
    write_map(tmp_path / "b.fits", make_blob(64, 100, 40, 8), nest=True)
    write_map(tmp_path / "c.fits", make_blob(32, ra, dec, 8), coord="C")
    image, _ = render_in_file_units(create_tiling(cache, tmp_path), 0, to_unit_vectors(103, 38))
    np.testing.assert_allclose(image[1:], image[[0, 0]], atol=0.02)


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("centre", [(70, -25), (0, 90), (122.9, 27.1)])  # and both frames' poles
def test_polarisation_is_the_same_in_any_frame_and_convention(cache, tmp_path, centre, level):
    rng, size = np.random.default_rng(0), hp.Alm.getsize(6)
    alms = rng.normal(size=(3, size)) + 1j * rng.normal(size=(3, size))
    alms[:, :7] = alms[:, :7].real
    rotated = [hp.Rotator(coord=["G", "C"]).rotate_alm(alm) for alm in alms]
    names = ["I_STOKES", "Q_STOKES", "U_STOKES"]
    hp.write_map(tmp_path / "g.fits", hp.alm2map(alms, 64), coord="G", column_names=names)
    iau = hp.alm2map(rotated, 64) * np.array([[1], [1], [-1]])
    header = [("POLCCONV", "IAU")]
    hp.write_map(tmp_path / "c.fits", iau, coord="C", column_names=names, extra_header=header)
    first, second = (
        render_in_file_units(
            create_tiling(cache, tmp_path / name, stokes="IQU"), level, to_unit_vectors(*centre)
        )[0]
        for name in ("g.fits", "c.fits")
    )
    assert np.abs(first - second).max() < 0.03 * first[1:].std()
    # A smooth field stays smooth, where the file's Q and U rotate around a pole.
    assert np.abs(np.diff(first[1:], 2)).max() < 0.3 * first[1:].std()


def test_cost_of_small_field_scales_with_its_area(cache, tmp_path):
    pixels = hp.query_disc(8192, to_unit_vectors(30, 50), np.radians(1))
    values = np.random.default_rng(0).normal(size=len(pixels))
    header = {"ORDERING": "RING", "NSIDE": 8192, "INDXSCHM": "EXPLICIT", "COORDSYS": "G"}
    Table({"PIXEL": pixels, "T": values}, meta=header).write(tmp_path / "field.fits")
    tiles = create_tiling(cache, tmp_path / "field.fits")
    assert (tiles.tiles["level"] == 0).sum() < 16
    assert tiles.is_searched(to_unit_vectors([30, 30], [50.9, 51.1])).tolist() == [True, False]
    assert sum(path.stat().st_size for path in cache.root.rglob("*.npy")) < 20 * len(pixels)


@pytest.mark.parametrize("as_tiles", [True, False])
def test_mask_and_catalogue_apply_before_smoothing(cache, tmp_path, as_tiles):
    sky = (
        make_random_sky(64)
        + 1e6 * (make_blob(64, 50, 40, 1) > 0.5)
        + 1e6 * (compute_latitudes(64) < -62)
    )
    mask = write_map(tmp_path / "mask.fits", 1.0 * (compute_latitudes(128) > -60))
    pd.DataFrame({"glon": [50], "glat": [40]}).to_csv(tmp_path / "known.csv", index=False)
    settings = {"mask": mask, "exclude": tmp_path / "known.csv", "exclude_arcmin": 180}
    data = SkyData(cache, maps=write_map(tmp_path / "a.fits", sky), **settings)
    source = data.tiled().tiling if as_tiles else data.scan
    positions = to_unit_vectors([50, 50, 0, 0], [42, 44.5, -62, -57])
    assert source.is_searched(positions).tolist() == [False, True, False, True]
    assert np.abs(source.finest.values if as_tiles else data.sky.values).max() < 10
    assert {mask, tmp_path / "known.csv"} < set(data.list_input_files())
