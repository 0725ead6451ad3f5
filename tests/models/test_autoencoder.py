"""The denoising autoencoder, against the formulas of the sky paper."""

import numpy as np
import pytest
import torch
from scipy.special import kl_div

import anomaly
from anomaly.config.build import build_default_detector, build_model
from anomaly.config.request import load_default_config
from anomaly.config.settings import ModelConfig, validate_settings
from anomaly.models.components.denoising import corrupt_images
from anomaly.pipeline.run import Run
from anomaly.samples import Batch, ImageLayout
from anomaly.storage.checkpoint import load_checkpoint
from tests.support.sky_maps import compute_separation_deg, make_blob, make_random_sky, write_map


def create_model(name, band_count, size_px, **overrides):
    layout = ImageLayout(tuple(map(str, range(band_count))), size_px, 2.5, size_px / 2)
    return build_model(
        validate_settings(ModelConfig, load_default_config("model", name) | overrides), layout
    )


def make_random_batch(band_count, size_px):
    generator = torch.Generator().manual_seed(0)
    valid = torch.rand(3, 1, size_px, size_px, generator=generator) > 0.2
    image = torch.randn(3, band_count, size_px, size_px, generator=generator)
    return Batch(torch.arange(3), image * valid, valid)


def test_vgg19_matches_paper_architecture():
    network = create_model("vgg19", 7, 128).network
    convolutions = [m for m in network.encoder.modules() if isinstance(m, torch.nn.Conv2d)]
    widths = [64] * 2 + [128] * 2 + [256] * 4 + [512] * 8
    assert [m.out_channels for m in convolutions if m.kernel_size == (3, 3)] == widths
    assert [m.stride for m in convolutions if m.kernel_size == (2, 2)] == [(2, 2)] * 5
    assert network.to_latent.out_features == 128
    assert convolutions[-2].weight.std().item() == pytest.approx((2 / (2 * 9 * 512)) ** 0.5, 0.01)
    norm = network.encoder[-1][1]
    assert norm.weight.mean().item() == pytest.approx(1, abs=0.01)
    assert not norm.bias.any()


@pytest.mark.parametrize(("name", "band_count", "size_px"), [("compact", 1, 122), ("vgg19", 3, 21)])
def test_reconstruction_has_input_shape(name, band_count, size_px):
    model = create_model(name, band_count, size_px).eval()
    batch = make_random_batch(band_count, size_px)
    assert model.explain(batch)["reconstruction"].shape == batch.image.shape
    assert model.predict_step(batch).values.abs().max() <= 1


def test_loss_and_errors_match_paper_formulas():
    model = create_model("compact", 2, 16, noise_std=0.0, zeroed_share=0.0).eval()
    batch = make_random_batch(2, 16)
    with torch.no_grad():
        y_hat = model.explain(batch)["reconstruction"].double().numpy()
        losses, stats = model.losses(batch), model.predict_step(batch).stats
    y, valid = batch.image.double().numpy(), batch.valid.numpy()
    error = (y - y_hat) ** 2 * valid
    kl = (kl_div(np.log1p(np.exp(y)), np.log1p(np.exp(y_hat))) * valid).sum() / 3
    assert losses["kl"].item() == pytest.approx(kl, 1e-4)
    assert losses["loss"].item() == pytest.approx(5 * error.sum() / 2 / 3 + kl, 1e-4)
    np.testing.assert_allclose(stats["e_r"], error.sum((1, 2, 3)) / valid.sum((1, 2, 3)), 1e-4)
    np.testing.assert_allclose(stats["e_max"], error.max((1, 2, 3)), 1e-4)
    peak_errors = error[range(3), stats["peak_band"], stats["peak_y"], stats["peak_x"]]
    np.testing.assert_array_equal(peak_errors, error.max((1, 2, 3)))


def test_corruption_zeroes_half_of_pixels_and_adds_noise():
    torch.manual_seed(0)
    corrupted = corrupt_images(torch.ones(100_000), 0.02, 0.5)
    assert (corrupted == 0).float().mean().item() == pytest.approx(0.5, abs=0.01)
    assert corrupted.mean().item() == pytest.approx(1, abs=0.02)
    assert (corrupted[corrupted != 0] / 2).std().item() == pytest.approx(0.02, 0.02)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("autoencoder")
    maps = write_map(directory / "sky.fits", make_random_sky(64))
    training_directory = anomaly.train(
        *(f"data.maps={maps}", "data.smooth_deg=5", "data.patch_deg=16", "data.patch_pixels=16"),
        *("data.galactic_cut_deg=15", "model=compact", "trainer.max_epochs=5"),
        f"output_dir={directory / 'model'}",
    )
    return Run(
        anomaly.detect(f"checkpoint={training_directory}", f"output_dir={directory / 'run'}")
    )


@pytest.mark.science
def test_clean_reconstruction_matches_corrupted_and_beats_mean_baseline(trained_run):
    search = trained_run.search
    batch = search.data.draw(np.random.default_rng(0), 256, held_out=True)
    image = batch.image[batch.valid.flatten(1).all(dim=1)]
    with torch.no_grad():
        clean = (search.model.network(image) - image).square().mean()
        noisy = (search.model.network(corrupt_images(image, 0.02, 0.5)) - image).square().mean()
    assert clean < 1.25 * noisy
    assert clean < image.var(dim=(2, 3)).mean() / 4
    assert (
        load_checkpoint(trained_run.training_directory).stored.sections["model"]["name"]
        == "compact"
    )


def test_whitened_residual_locates_injected_source(trained_run, tmp_path):
    maps = write_map(tmp_path / "sky.fits", make_random_sky(64) + 20 * make_blob(64, 70, 40, 1.0))
    overrides = f"data.maps={maps}", "detector=significance", "detector.null_skies=0"
    run = anomaly.detect(
        f"checkpoint={trained_run.training_directory}",
        *overrides,
        f"output_dir={tmp_path}/run",
    )
    first, second = Run(run).candidates.head(2).itertuples()
    assert compute_separation_deg(first.glon, first.glat, 70, 40) < 1.5
    assert first.score > second.score


@pytest.mark.parametrize("name", ["reconstruction", "statistical", "dbscan"])
def test_mask_edge_is_not_overrepresented_in_top_scores(trained_run, name):
    search = trained_run.search
    scores = search.detect(build_default_detector(name)).score
    on_edge = ~search.data.read(np.arange(len(scores))).valid.flatten(1).all(dim=1).numpy()
    assert on_edge[np.argsort(-scores)[:50]].mean() < 2 * on_edge.mean()


@pytest.mark.gpu
@pytest.mark.parametrize("mixed", [False, True])
def test_gpu_matches_cpu(trained_run, mixed):
    search = trained_run.search
    batch = search.data.read(np.arange(64))
    with torch.no_grad():
        expected = search.model.predict_step(batch).stats["e_r"]
        with torch.autocast("cuda", torch.bfloat16, enabled=mixed):
            actual = search.model.cuda().predict_step(Batch(*(tensor.cuda() for tensor in batch)))
    search.model.cpu()
    np.testing.assert_allclose(actual.stats["e_r"].cpu(), expected, rtol=0.1 if mixed else 0.01)
