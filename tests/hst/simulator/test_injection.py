import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.wcs import WCS
from scipy.spatial import KDTree

from anomaly.errors import InputError
from anomaly.geometry import angle_to_chord, to_unit_vectors
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.demo import DemoData
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.hst.simulator.mosaic import NOISE, SKY, simulate_mosaic
from anomaly.hst.simulator.peculiar_features import SHAPES
from anomaly.hst.stamps.stretch import invert_stretch
from tests.support.galaxy_images import make_field, make_position_grid, read_all_samples, save_fits


def match_truth(data, truth):
    sample_vectors, truth_vectors = (
        to_unit_vectors(table["ra"], table["dec"]) for table in (data.samples, truth)
    )
    distance, rows = KDTree(sample_vectors).query(truth_vectors)
    assert distance.max() < angle_to_chord(data.coverage.match_radius_deg)
    return data.samples.iloc[rows]


def test_simulator_is_reproducible_and_writes_standard_fits(tmp_path):
    truths = [
        simulate_mosaic(tmp_path / f"{n}.fits", 601, seed) for n, seed in enumerate((0, 0, 1))
    ]
    first, repeated, other = (fits.getdata(tmp_path / f"{n}.fits") for n in range(3))
    assert first.shape == (601, 601)
    assert (first == repeated).all()
    assert (first != other).mean() > 0.99
    assert np.median(first) - np.percentile(first, 16) == pytest.approx(NOISE, rel=0.1)
    x, y = WCS(fits.getheader(tmp_path / "0.fits")).all_world2pix(truths[0][["ra", "dec"]], 0).T
    assert (first[y.round().astype(int), x.round().astype(int)] > SKY + 4 * NOISE).all()


def test_demo_detects_injected_galaxies_without_flagging_them(shared_cache):
    data = DemoData(shared_cache, seed=3, side_px=2880)
    truth = pd.read_csv(data.reference_files.catalogue)
    assert set(truth["kind"]) == set(SHAPES)
    assert truth["strength"].value_counts().tolist() == [4, 4, 4]
    assert (match_truth(data, truth)["artefact"] == "").all()
    assert len(data.samples) == pytest.approx(400, abs=4)
    assert 8 <= (data.samples["artefact"] == "star").sum() <= 28


def test_injections_have_requested_strength_and_leave_file_unchanged(cache, tmp_path):
    path = save_fits(
        tmp_path / "a.fits", 0.01 * make_field(make_position_grid(1200, 150), (1200, 1200))
    )
    original_bytes, data = path.read_bytes(), MosaicData(cache, images=path)
    original_shard_key = data.shards[0].key
    injected, truth = data.injector.inject_sources([5, 40], seed=1)
    assert injected.shards[0].key != original_shard_key
    assert list(truth) == ["ra", "dec", "kind", "strength"]
    assert injected.key != data.key
    assert injected.key == data.injector.inject_sources([5, 40], seed=1)[0].key
    assert (match_truth(injected, truth)["artefact"] == "").all()
    x, y = match_truth(data, truth)[["x", "y"]].to_numpy().T
    added = np.subtract(*(d.frames[0].read_stamps(x, y, 122) for d in (injected, data)))
    np.testing.assert_allclose(np.nanmax(added, axis=(1, 2, 3)), [0.05, 0.4], rtol=0.06)
    assert path.read_bytes() == original_bytes


def test_injections_without_wcs_are_identified_by_id(cache, tmp_path):
    data = MosaicData(
        cache,
        images=save_fits(tmp_path / "a.fits", make_field(make_position_grid(400)), fits.Header()),
    )
    injected, truth = data.injector.inject_sources([30], seed=0)
    assert injected.samples.set_index("id")["flux"].idxmax() == truth["id"].item()


def test_stamp_injections_change_only_their_hosts(cache, tmp_path):
    stamps = [fits.ImageHDU(make_field([(32, 32)], (64, 64), seed=n)) for n in range(120)]
    fits.HDUList([fits.PrimaryHDU(), *stamps]).writeto(tmp_path / "a.fits")
    data = CutoutData(cache, images=tmp_path / "a.fits", size=64)
    assert data.shards
    injected, truth = data.injector.inject_sources([10, 50], seed=0)
    assert injected.shards is None  # the original's shards would read unmodified pixels
    assert truth["strength"].tolist() == [10] * 3 + [50] * 3
    assert injected.key != data.key
    added = np.subtract(
        *(invert_stretch(read_all_samples(d).image.numpy()) for d in (injected, data))
    )
    peaks = pd.Series(added.max(axis=(1, 2, 3)), data.samples["id"])
    np.testing.assert_allclose(peaks[truth["id"]], truth["strength"], rtol=1e-3)
    assert not peaks.drop(truth["id"]).any()
    with pytest.raises(InputError, match="121 strengths"):
        data.injector.inject_sources(range(1, 122), seed=0)
