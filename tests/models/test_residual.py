"""The matched-filter search on an autoencoder's residual."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import QuantileRegressor

import anomaly
from anomaly.errors import InputError
from anomaly.models.components.quantiles import PeakQuantiles
from anomaly.models.residual import WhitenedResidual
from anomaly.pipeline.run import Run
from anomaly.samples import Batch
from tests.models.test_autoencoder import create_model
from tests.support.sky_maps import compute_separation_deg, make_blob, make_random_sky, write_map


def test_quantile_regression_matches_scikit_learn():
    rng = np.random.default_rng(0)
    context = rng.normal(size=(1500, 2))
    log_peaks = 0.5 * context[:, 0] + (1 + 0.2 * context[:, 1]) * 0.3 * rng.gumbel(size=1500)
    fitted = PeakQuantiles.fit(torch.tensor(log_peaks).exp()[:, None], torch.tensor(context))
    for coefficients, quantile in zip(fitted, (0.1, 0.5, 0.9), strict=True):
        reference = QuantileRegressor(quantile=quantile, alpha=0).fit(context, log_peaks)
        np.testing.assert_allclose(
            coefficients[0], [reference.intercept_, *reference.coef_], atol=0.02
        )


def test_bright_sources_stay_significant_at_20_percent_contamination():
    peaks = (0.15 * torch.randn(1000, 1, generator=torch.Generator().manual_seed(0))).exp()
    peaks[:200] *= 30
    context = torch.zeros(1000, 1)
    sigmas = PeakQuantiles.fit(peaks, context).to_significance(peaks[..., None, None], context)
    assert sigmas[:200].min() > 10


@pytest.fixture(scope="module")
def dust_checkpoint(tmp_path_factory):
    """Train on three dusty bands, of which 353 and 545 GHz are nearly equal.

    The paper's scaling is logarithmic at 353 GHz, but not at 100 GHz.
    """
    directory, field = tmp_path_factory.mktemp("dust"), make_random_sky(64)
    dust = np.exp(0.7 * field / field.std())
    source_noise = 0.003 * np.random.default_rng(1).normal(size=len(dust))
    faint_source = 0.05 * make_blob(64, 70, 40, 1.5) + source_noise
    noise = 0.001 * np.random.default_rng(2).normal(size=len(dust))
    for band, values in {100: dust + faint_source, 353: 1 + dust, 545: 1 + dust + noise}.items():
        write_map(directory / f"band_{band}.fits", values)
    return anomaly.train(
        *(f"data.maps='{directory}/band_*'", "data.bands=[100,353,545]", "model=compact"),
        *("trainer.max_epochs=1", "stream.steps_per_epoch=10", "find_lr=false"),
        f"output_dir={directory}/model",
    )


@pytest.mark.parametrize("box", ["null", "[64,76,35,45]"])
def test_faint_source_ranks_first_when_dust_cancels_between_bands(dust_checkpoint, box, tmp_path):
    overrides = "detector=significance", "detector.null_skies=0", f"data.box_galactic={box}"
    run = Run(
        anomaly.detect(f"checkpoint={dust_checkpoint}", *overrides, f"output_dir={tmp_path}/run")
    )
    first, *others = run.candidates.itertuples()
    assert compute_separation_deg(first.glon, first.glat, 70, 40) < 1  # about a pixel
    assert first.score > 2 * max([5, *(other.score for other in others)])


def create_residual_model(size_px, valid_fraction=1.0):
    generator = torch.Generator().manual_seed(0)
    valid = torch.rand(200, 1, size_px, size_px, generator=generator) < valid_fraction
    batch = Batch(
        torch.arange(200), torch.randn(200, 2, size_px, size_px, generator=generator), valid
    )
    torch.manual_seed(0)
    autoencoder = create_model("compact", 2, size_px)
    return WhitenedResidual(autoencoder, lambda: [batch], lambda x: x).eval(), batch


@pytest.mark.parametrize("size_px", [12, 21, 40])
@torch.no_grad()
def test_peak_is_located_at_any_patch_size_and_blank_patch_scores_zero(size_px):
    model, batch = create_residual_model(size_px)
    x, y = size_px // 2 + 1, size_px // 2 - 2
    image, valid = batch.image[:2].clone(), batch.valid[:2].clone()
    image[0, 1, y - 1 : y + 2, x - 1 : x + 2] += 30
    image[1], valid[1] = 0, False
    probe = Batch(torch.arange(2), image, valid)
    values, stats = model.predict_step(probe)
    assert values.shape == (2, len(model.feature_names))
    assert (stats["peak_x"][0], stats["peak_y"][0]) == pytest.approx((x, y), abs=2)
    assert stats["significance"][0] > 10
    assert stats["significance"][1] == 0
    assert model.explain(probe)["Significance"].shape == (2, 1, size_px, size_px)


def test_mostly_invalid_patches_are_rejected():
    model, batch = create_residual_model(16, valid_fraction=0.3)
    with pytest.raises(InputError, match="Too few pixels"):
        model.predict_step(batch)
