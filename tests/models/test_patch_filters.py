"""The RX and matched-filter models on patches, and their shared components."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.ndimage import gaussian_filter

import anomaly
from anomaly.models.components import filter_design
from anomaly.models.components.blurring import blur_images
from anomaly.models.components.covariance import estimate_robust_covariance
from anomaly.models.components.peaks import find_highest_peak
from anomaly.models.components.tails import GumbelMaxima
from anomaly.models.matched.model import MatchedFilters
from anomaly.models.rx import RX
from anomaly.samples import Batch, ImageLayout
from tests.support.sky_maps import compute_separation_deg

LAYOUT = ImageLayout(("a", "b"), 48, 2.0, 13.0)
Y, X = np.indices((48, 48))


def make_patches(count, seed, signal=0.0, valid=None):
    """Return smoothed patches with a strong common background and faint per-band noise."""
    rng = np.random.default_rng(seed)
    common = 30 * gaussian_filter(rng.standard_normal((count, 1, 48, 48)), (0, 0, 2, 2))
    sky = common + rng.standard_normal((count, 2, 48, 48)) + signal
    valid = np.ones((48, 48), bool) if valid is None else valid
    image = gaussian_filter(sky, (0, 0, 0.85, 0.85)) * valid
    valid = torch.tensor(valid).expand(count, 1, 48, 48)
    return Batch(torch.arange(count), torch.tensor(image, dtype=torch.float32), valid)


def add_empty_band(image):
    return np.stack([image, 0 * image])


def make_source(x, y, sigma=0.7):
    return np.exp(-((X - x) ** 2 + (Y - y) ** 2) / (2 * sigma**2))


@pytest.fixture(scope="module")
def matched_model():
    model = MatchedFilters(LAYOUT)
    model.design_filters([make_patches(64, 1000)])
    optimizer = model.configure_optimizers()["optimizer"]
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 120)
        optimizer.zero_grad()
        batch = make_patches(8, 1001 + step, valid=None if step % 5 else Y > 20)
        model.losses(batch)["loss"].backward()
        optimizer.step()
    return model.requires_grad_(False)


@pytest.fixture(params=["rx", "matched"])
def model(request, matched_model):
    return RX(LAYOUT) if request.param == "rx" else matched_model


def predict_significance(model, batch):
    return model.predict_step(batch).stats["significance"]


def test_blur_matches_scipy():
    image = np.random.default_rng(0).standard_normal((20, 20)).astype(np.float32)
    expected = gaussian_filter(image, 2.5, truncate=5)
    np.testing.assert_allclose(blur_images(torch.tensor(image), 2.5), expected, atol=1e-6)


def test_robust_covariance_ignores_outliers():
    rng = np.random.default_rng(0)
    expected = np.array([[4, 1.9], [1.9, 1]])
    samples = rng.multivariate_normal([0, 0], expected, 20_000).T
    samples[1, :600] += 50
    usable = torch.ones(1, 1, 20_000, dtype=torch.bool)
    actual = estimate_robust_covariance(
        torch.tensor(samples[None], dtype=torch.float32), usable, 0.99
    )
    np.testing.assert_allclose(actual[0], expected, rtol=0.05)


def test_template_matches_octaves_of_gaussian_source():
    image = torch.tensor(make_source(24, 24, sigma=3), dtype=torch.float32)[None, None]
    octaves = filter_design.compute_octaves(image, torch.ones_like(image, dtype=torch.bool), 2.0)
    np.testing.assert_allclose(
        octaves[0, :, 24, 24],
        filter_design.compute_source_template(torch.tensor([1.5]), filter_design.BLURS_FWHMS)[:, 0],
        atol=2e-3,
    )


def test_peak_has_subpixel_position_and_ignores_source_outside_core():
    maps = np.stack(
        [make_source(20.3, 27.6, 2) + 9 * make_source(40, 24, 2), make_source(40, 24, 4)]
    )
    peak = find_highest_peak(torch.tensor(maps), LAYOUT)
    np.testing.assert_allclose([peak.x[0], peak.y[0]], [20.3, 27.6], atol=0.05)
    assert peak.height[1] == 0


def test_gumbel_fit_calibrates_false_alarm_rate_in_each_context():
    generator = torch.Generator().manual_seed(0)
    context = (torch.arange(2) * torch.ones(1000, 1, 2, 2)).repeat(1, 1, 2, 2)
    pixel_context = context.repeat_interleave(8, 2).repeat_interleave(8, 3)
    variance = 1.5 + 1.5 * pixel_context
    maps = torch.randn(variance.shape, generator=generator).square() * variance
    distribution = GumbelMaxima(1, 1)
    optimizer = torch.optim.Adam(distribution.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        distribution.compute_loss(maps, context).mean().backward()
        optimizer.step()
    # The context is interpolated between cell centres, so test only at the centres.
    exceeds_mode = (distribution(maps, context) > 0)[..., [3, 4, 11, 12, 19, 20, 27, 28]]
    per_block = 256 * exceeds_mode.float().mean((0, 1, 2)).view(2, 2, 2).mean((0, 2))
    np.testing.assert_allclose(per_block, 1, rtol=0.4)


@pytest.mark.parametrize("sign", [1, -1])
def test_single_band_source_is_detected_below_common_background(model, sign):
    stats = model.predict_step(
        make_patches(16, 0, add_empty_band(sign * 14 * make_source(18.4, 27)))
    ).stats
    assert stats["significance"].min() > predict_significance(model, make_patches(16, 0)).max()
    assert torch.hypot(stats["peak_x"] - 18.4, stats["peak_y"] - 27).max() < 1
    assert stats["scale_px"].median() < 4.5


def test_mask_edge_does_not_raise_significance(model):
    valid = (Y > 0.4 * X + 8) & (np.hypot(X - 20, Y - 32) > 2)
    masked_stats = model.predict_step(make_patches(32, 0, 100 + 0.1 * Y, valid)).stats
    assert (
        masked_stats["significance"].max()
        < predict_significance(model, make_patches(32, 0)).max() + 0.7
    )


def test_features_are_finite_named_and_independent_of_the_batch(model):
    batch = make_patches(4, 0)
    batch.image[1] = 0
    batch.image[2, 1] = batch.image[2, 0]
    valid = batch.valid.clone()
    valid[1] = False
    values, stats = model.predict_step(Batch(batch.row, batch.image, valid))
    assert values.shape == (4, len(set(model.feature_names)))
    assert tuple(stats) == model.stat_names
    assert all(tensor.isfinite().all() for tensor in (values, *stats.values()))
    assert stats["significance"][1] == 0
    single = model.predict_step(Batch(*(tensor[:1] for tensor in batch)))
    torch.testing.assert_close(single.values, values[:1], atol=1e-3, rtol=1e-3)
    assert all(image.shape == (4, 1, 48, 48) for image in model.explain(batch).values())


@pytest.mark.parametrize(
    ("shape", "distance"),
    [("ring", np.hypot(X - 24, Y - 22) - 6), ("line", np.hypot(X - Y, (abs(X - 24) > 6) * 9))],
)
def test_matched_filters_detect_and_classify_curves_that_rx_misses(matched_model, shape, distance):
    anomalous = make_patches(32, 0, add_empty_band(2.3 * np.exp(-(distance**2) / 2)))
    recall = {}
    for name, model in {"rx": RX(LAYOUT), "matched": matched_model}.items():
        threshold = predict_significance(model, make_patches(128, 1)).max()
        recall[name] = (predict_significance(model, anomalous) > threshold).float().mean()
    assert recall["matched"] > 0.7 > 0.3 > recall["rx"]
    means = {
        name: stat.mean() for name, stat in matched_model.predict_step(anomalous).stats.items()
    }
    assert max(("blob", "line", "edge", "ring"), key=lambda name: means[f"{name}_sigma"]) == shape


@pytest.mark.gpu
def test_gpu_matches_cpu(model):
    batch = make_patches(8, 0, add_empty_band(14 * make_source(18, 27)))
    expected = predict_significance(model, batch)
    actual = predict_significance(model.cuda(), Batch(*(tensor.cuda() for tensor in batch)))
    model.cpu()
    torch.testing.assert_close(actual.cpu(), expected, atol=0.05, rtol=0.01)


@pytest.mark.science
def test_matched_filters_detect_orion_and_ophiuchus_in_planck_maps(real_data, tmp_path):
    maps = f"data.maps='{real_data}/sky/planck/HFI_SkyMap_*'"
    short_training = (
        "trainer.max_epochs=6",
        "stream.steps_per_epoch=25",
        "stream.validation_steps=2",
    )
    model = anomaly.train(
        "data=healpix",
        maps,
        "model=matched",
        "data.galactic_cut_deg=10",
        *short_training,
        f"output_dir={tmp_path}/model",
    )
    run = anomaly.detect(f"checkpoint={model}", "top=20", f"output_dir={tmp_path}/run")
    candidates = pd.read_csv(run / "candidates.csv")
    for lon, lat in ((209, -19), (353, 17)):
        separations = compute_separation_deg(candidates["glon"], candidates["glat"], lon, lat)
        row = candidates.iloc[separations.argmin()]
        assert compute_separation_deg(row["glon"], row["glat"], lon, lat) < 1.2
        assert row["sign"] == "hot"
        assert row["amplitude_857"] > 30
    assert candidates["false_alarms"].is_monotonic_increasing
