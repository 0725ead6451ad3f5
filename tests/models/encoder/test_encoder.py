"""The galaxy encoder, tested without the command line."""

import inspect
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hydra.utils import get_class
from omegaconf import OmegaConf
from sklearn.metrics import roc_auc_score

from anomaly.models.encoder.image_operations import create_pixel_grid
from anomaly.models.encoder.injection import INJECTIONS, inject_features, inject_galaxy_lens
from anomaly.models.encoder.model import Encoder
from anomaly.models.encoder.segmentation import decompose_stamps, normalise_stamps
from anomaly.samples import Batch, ImageLayout
from tests.conftest import ROOT
from tests.support.galaxy_stamps import make_batch


def make_encoder(bands=1, size_px=48, width=4):
    torch.manual_seed(0)
    layout = ImageLayout(tuple("abcdefgh"[:bands]), size_px, 2, size_px / 3)
    return Encoder(layout, width=width, latent_size=32, contrastive_weight=0.2, lr=3e-3)


def predict_features(model, batch):
    with torch.no_grad():
        return model.eval().predict_step(batch)


def test_constructor_defaults_equal_config_defaults():
    config = OmegaConf.load(ROOT / "conf/model/encoder.yaml")
    _, *parameters = inspect.signature(Encoder).parameters.values()
    assert [p.default for p in parameters] == [config[p.name] for p in parameters]
    optimizers = Encoder(ImageLayout(("I",), 48, 2, 16)).configure_optimizers()
    assert type(optimizers["optimizer"]) is get_class(config.optimizer._target_)
    assert optimizers["optimizer"].defaults["weight_decay"] == config.optimizer.weight_decay
    assert type(optimizers["lr_scheduler"]["scheduler"]) is get_class(config.scheduler._target_)


@pytest.mark.parametrize(("bands", "size_px", "count"), [(1, 16, 2), (3, 75, 9), (8, 122, 3)])
def test_all_parameters_get_gradients_for_any_bands_and_size(bands, size_px, count):
    model, batch = (
        make_encoder(bands, size_px),
        make_batch(["plain"] * count, bands=bands, side=size_px),
    )
    batch.image[0] = 0  # a blank stamp
    batch.valid[1, ..., : size_px // 3] = False
    model.losses(batch)["loss"].backward()
    for name, weights in model.named_parameters():  # DDP rejects unused parameters
        assert weights.grad.isfinite().all() and weights.grad.any(), name
    result = predict_features(
        model, batch._replace(valid=batch.valid & (batch.row != 0).view(-1, 1, 1, 1))
    )
    assert result.values.shape == (count, 32) and result.values.isfinite().all()
    assert list(result.stats) == list(model.stat_names)


def test_features_are_invariant_to_batch_sky_level_and_gain():
    model, batch = make_encoder(), make_batch(["plain", "ring", "pair"])
    single = Batch(batch.row[1:2], 0.1 + 0.6 * batch.image[1:2], batch.valid[1:2])
    expected = predict_features(model, batch).values
    torch.testing.assert_close(
        predict_features(model, single).values[0], expected[1], atol=1e-6, rtol=0
    )
    assert not torch.allclose(expected[0], expected[1], atol=1e-5)


def test_step_has_no_device_transfer_or_synchronisation(monkeypatch):
    """Meta tensors raise on an operand from another device, and on any read of a value."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # no meta support
    model = make_encoder(3).to("meta")
    batch = Batch(*(tensor.to("meta") for tensor in make_batch(["plain"] * 8, bands=3)))
    assert model.losses(batch)["loss"].is_meta
    assert predict_features(model, batch).values.is_meta


def test_mixed_precision_loss_matches_float32():
    model, batch, losses = make_encoder(), make_batch(["plain"] * 8), []
    for is_mixed in (False, True):
        torch.manual_seed(1)
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            losses.append(model.losses(batch)["loss"].item())
    assert losses[1] == pytest.approx(losses[0], rel=0.03)


def test_decomposition_measures_shape_and_excludes_neighbour():
    z = create_pixel_grid(torch.empty(64, 64))
    rotated = (z - 0.05) * np.exp(-0.5j)
    galaxy = torch.exp(-((rotated.real / 0.16) ** 2 + (rotated.imag / 0.08) ** 2) / 2)
    neighbour = torch.exp(-((z + 0.6 - 0.6j).abs() / 0.05).square() / 2)
    result = decompose_stamps(normalise_stamps((0.1 + 0.5 * (galaxy + neighbour))[None, None]))
    assert result.centre.item() == pytest.approx(0.05, abs=0.01)
    assert result.major_axis.angle().item() == pytest.approx(0.5, abs=0.03)
    assert result.axis_ratio.item() == pytest.approx(0.5, abs=0.15)
    assert result.flux[0, 0, neighbour > 0.3].max() < 0.01
    assert result.residual[0, 0, galaxy > 0.3].abs().max() < 0.06


def test_lensed_source_is_stretched_tangentially():
    torch.manual_seed(0)
    host = decompose_stamps(normalise_stamps(make_batch(["plain"] * 16, side=64).image))
    arcs = inject_galaxy_lens(host._replace(flux=0 * host.flux), host.roll_rows()).relu()
    radii = (create_pixel_grid(arcs) - host.centre).abs()
    mean = (arcs * radii).sum((1, 2, 3), keepdim=True) / arcs.sum((1, 2, 3), keepdim=True)
    std = ((arcs * (radii - mean) ** 2).sum((1, 2, 3)) / arcs.sum((1, 2, 3))).sqrt()
    assert (std / mean.flatten()).median() < 0.3  # a disc would give 0.7


@pytest.mark.parametrize("count", [8, 13])
def test_every_injection_is_applied_and_preserves_corners(count):
    torch.manual_seed(0)
    host = decompose_stamps(normalise_stamps(make_batch(["plain"] * count, side=64).image))
    modified, injection_indices = inject_features(host)
    change = (modified - host.flux - host.residual).abs()
    assert set(injection_indices.tolist()) == set(range(len(INJECTIONS)))
    assert change.amax((1, 2, 3)).min() > 0.02
    assert change[..., :4, :4].median() < 1e-3


@pytest.mark.science
def test_rings_and_pairs_are_found_after_training_on_plain_galaxies_alone():
    model, plain = make_encoder(width=8), make_batch(["plain"] * 96)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(250):
        rows = torch.randperm(96)[:16]
        optimizer.zero_grad()
        model.losses(Batch(*(tensor[rows] for tensor in plain)))["loss"].backward()
        optimizer.step()
    kinds = np.repeat(["plain", "ring", "pair"], 30)
    stats = predict_features(model, make_batch(kinds, seed=1)).stats
    assert roc_auc_score(kinds == "ring", stats["evidence_ring"]) > 0.9
    assert roc_auc_score(kinds == "pair", stats["evidence_merger"]) > 0.9
