import shutil
import subprocess

import numpy as np
import pytest
from astropy.io import fits
from scipy import ndimage

from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.hst.extraction import detection
from anomaly.hst.extraction.duplicates import select_unique_rows
from anomaly.hst.extraction.tiled_detection import FrameDetections
from tests.support.galaxy_images import (
    assert_found_once,
    compute_nearest_distances,
    make_field,
    make_position_grid,
    save_fits,
)


@pytest.mark.skipif(not shutil.which("source-extractor"), reason="needs source-extractor")
def test_abell_370_agrees_with_source_extractor(real_data, cache, tmp_path):
    image = real_data / "galaxies/fields/abell370_GROUND_I_int16.fits"
    (tmp_path / "default.param").write_text("X_IMAGE\nY_IMAGE\n")
    (tmp_path / "default.conv").write_text("CONV NORM\n1 2 1\n2 4 2\n1 2 1\n")
    (tmp_path / "default.sex").write_text("DETECT_THRESH 4\nANALYSIS_THRESH 4\nDETECT_MINAREA 5\n")
    subprocess.run(["source-extractor", image], cwd=tmp_path, check=True, capture_output=True)
    expected = np.loadtxt(tmp_path / "test.cat") - 1
    actual = MosaicData(cache, images=image, join_px=0).samples[["x", "y"]]
    assert len(expected) > 800
    assert (compute_nearest_distances(expected, actual) < 1).mean() >= 0.95
    assert (compute_nearest_distances(actual, expected) < 1).mean() >= 0.95


def test_sources_on_tile_seams_are_detected_once(cache, tmp_path):
    seams = [63.5, 127.5, 191.4, 255.6, 320, 383.5, 447]
    positions = [(x, y) for x in seams for y in seams]
    data = MosaicData(
        cache, images=save_fits(tmp_path / "a.fits", make_field(positions, (700, 700)))
    )
    tiled = FrameDetections.get_or_build(data.frames[0], data.extraction, cache, tile_px=128)
    assert_found_once(tiled.load_sources(), positions)
    np.testing.assert_allclose(np.load(tiled.directory / "levels.npy")[1], 1, rtol=0.1)


def test_tiled_detection_matches_single_pass_on_real_field(real_data, cache):
    data = MosaicData(cache, images=real_data / "galaxies/fields/abell370_GROUND_I_int16.fits")
    tiled = FrameDetections.get_or_build(
        data.frames[0], data.extraction, cache, tile_px=512
    ).load_sources()
    assert abs(len(tiled) - len(data.samples)) < 0.01 * len(tiled)
    assert (
        compute_nearest_distances(data.samples[["x", "y"]], tiled[["x", "y"]]) < 2
    ).mean() > 0.98


def test_close_neighbours_in_two_tiles_stay_distinct():
    centres = np.array([[0, 0], [4, 0], [0.1, 0], [4.1, 0], [np.nan, 0]])
    rows = select_unique_rows(
        centres, np.full(5, 9), np.array([0, 0, 1, 1, 1]), np.array([1, 0, 0, 1, 0])
    )
    assert rows.tolist() == [0, 3, 4]


@pytest.mark.parametrize("fill", [np.nan, 0])
def test_empty_border_does_not_change_sources(cache, tmp_path, fill):
    image = make_field(make_position_grid(400), peak=6) + 3
    wide = np.pad(image, ((0, 0), (200, 0)), constant_values=fill)
    cropped = MosaicData(cache, images=save_fits(tmp_path / "a.fits", image)).samples
    padded_samples = MosaicData(cache, images=save_fits(tmp_path / "b.fits", wide)).samples
    assert len(cropped) == 16
    assert_found_once(padded_samples, cropped[["x", "y"]] + [200, 0], within=1e-3)


def test_slanted_border_gives_no_false_source(cache, tmp_path):
    image = make_field(make_position_grid(400)) + 100
    y, x = np.indices(image.shape)
    image[x + y < 300] = 0
    samples = MosaicData(cache, images=save_fits(tmp_path / "a.fits", image)).samples
    assert_found_once(
        samples, [position for position in make_position_grid(400) if sum(position) > 300]
    )


def test_narrow_strip_of_data_is_searched(cache, tmp_path):
    image = make_field([(200, 200)])
    y, x = np.indices(image.shape)
    image[abs(x - y) > 14] = np.nan
    samples = MosaicData(cache, images=save_fits(tmp_path / "a.fits", image)).samples
    assert_found_once(samples, [(200, 200)])


@pytest.mark.parametrize("clumps", [0, 1])
def test_source_exceeding_sep_limits_does_not_hide_others(clumps, monkeypatch):
    """The source exceeds sep's default pixel stack of 300,000, or its sub-object limit."""
    monkeypatch.setattr(detection, "_SUB_OBJECT_LIMIT", 64)
    positions = [(x, 660) for x in range(50, 700, 100)]
    image = make_field(positions, (700, 700))
    if clumps:
        knots = np.zeros((200, 200), np.float32)
        knots[4::8, 4::8] = 2000
        image[:200, :200] += 10 + ndimage.gaussian_filter(knots, 1.2)
    else:
        image[:600, :600] = 20
    sources = detection.detect_sources(
        image, np.ones_like(image), detection.ExtractionOptions(4, 5, 0)
    )
    assert_found_once(sources[sources["y"] > 620], positions)
    assert len(sources) == len(positions) + 1


def test_weights_suppress_false_sources_in_noisy_region(cache, tmp_path):
    sigma = np.ones((400, 400), np.float32)
    sigma[:, 110:130] = 20
    image = make_field(make_position_grid(400)) + (sigma - 1) * make_field([], seed=1)
    image[350:, 200:240], sigma[350:, 200:240] = 1e4, np.inf
    path = save_fits(tmp_path / "a.fits", image)
    assert len(MosaicData(cache, images=path, clean=False).samples) > 20
    weights = save_fits(tmp_path / "w.fits", 7e4 / sigma**2)
    assert_found_once(
        MosaicData(cache, images=path, weights=weights).samples, make_position_grid(400)
    )
    rms = save_fits(tmp_path / "r.fits", np.minimum(3 * sigma, 1e30))
    assert_found_once(MosaicData(cache, images=path, rms=rms).samples, make_position_grid(400))
    hdus = [fits.ImageHDU(image, name="SCI"), fits.ImageHDU(sigma**-2, name="WHT")]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(tmp_path / "b.fits")
    assert_found_once(
        MosaicData(cache, images=tmp_path / "b.fits").samples, make_position_grid(400)
    )


def test_merger_and_clumpy_ring_are_one_source_each(cache, tmp_path):
    knots = [(280 + 18 * np.cos(a), 200 + 18 * np.sin(a)) for a in np.arange(8) * np.pi / 4]
    separate_positions = [(100, 320), (135, 320)]
    path = save_fits(
        tmp_path / "a.fits", make_field([(92, 200), (108, 200), *knots, *separate_positions])
    )
    joined = MosaicData(cache, images=path).samples
    assert_found_once(joined, [(100, 200), (280, 200), *separate_positions], within=1)
    assert len(MosaicData(cache, images=path, join_px=0).samples) == 12


def test_nucleus_within_bright_ring_is_not_an_artefact(cache, tmp_path):
    y, x = np.indices((400, 400))
    ring = 40 * np.exp(-0.5 * ((np.hypot(x - 200, y - 200) - 11) / 1.8) ** 2)
    image = make_field([(200, 200)], peak=70, width=2) + ring
    samples = MosaicData(cache, images=save_fits(tmp_path / "a.fits", image)).samples
    assert samples["artefact"].tolist() == [""]
