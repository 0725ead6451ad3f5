"""The combined model, and its training on galaxy stamps."""

import numpy as np
import pytest
import torch

import anomaly
from anomaly.errors import InputError
from anomaly.pipeline.run import Run
from tests.models.test_pretrained import save_encoder
from tests.support.commands import assert_same_training, read_logged_metrics
from tests.support.galaxy_stamps import SHORT_TRAINING_OVERRIDES


def run_detection(output_directory, *overrides):
    return Run(
        anomaly.detect(*overrides, "trainer.accelerator=cpu", f"output_dir={output_directory}")
    )


def test_default_training_appends_encoder_to_morphology_features(
    encoder_checkpoint, stamp_directory, tmp_path
):
    combined = run_detection(tmp_path / "combined", f"checkpoint={encoder_checkpoint}")
    morphology_only = run_detection(
        tmp_path / "morphology", "data=cutouts", f"data.images={stamp_directory}"
    )
    measures, features = morphology_only.search.features, combined.search.features
    assert features.names == [*measures.names, *(f"encoder: latent {n}" for n in range(12))]
    np.testing.assert_array_equal(features.values[:, : len(measures.names)], measures.values)
    assert combined.settings.detector.name == "peculiarity"
    assert "evidence_ring" in combined.scores and "evidence_ring" not in morphology_only.scores
    assert not np.allclose(combined.scores["score_ring"], morphology_only.scores["score_ring"])
    assert "Isolated object" in combined.search.model.explain(
        combined.search.data.read(np.arange(1))
    )


def test_pretrained_member_is_added_to_checkpoint_without_training(encoder_checkpoint, tmp_path):
    save_encoder(tmp_path / "dino")
    member_overrides = f"model.pretrained.encoder={tmp_path / 'dino'}", "model.pretrained.side=28"
    members = "model.members=[morphology,encoder,pretrained]"
    run = run_detection(
        tmp_path / "run", f"checkpoint={encoder_checkpoint}", members, *member_overrides
    )
    assert run.search.features.names[-1] == "pretrained: encoder 15"
    with pytest.raises(InputError, match="leaves out what the checkpoint has trained"):
        run_detection(
            tmp_path / "b",
            f"checkpoint={encoder_checkpoint}",
            members.replace("encoder,", ""),
            *member_overrides,
        )


@pytest.mark.science
def test_checkpoint_holds_only_trainable_members_and_resumes(stamp_directory, tmp_path):
    save_encoder(tmp_path / "dino")
    overrides = (
        "data=cutouts",
        f"data.images={stamp_directory}",
        *SHORT_TRAINING_OVERRIDES,
        f"output_dir={tmp_path / 'model'}",
    )
    overrides += (
        "model.members=[encoder,pretrained]",
        f"model.pretrained.encoder={tmp_path / 'dino'}",
    )
    anomaly.train(*overrides, "trainer.max_epochs=1")
    output_directory = anomaly.train(*overrides)
    checkpoint = torch.load(output_directory / "checkpoints/last.ckpt", weights_only=True)
    assert checkpoint["global_step"] == 4
    assert {name.split(".")[1] for name in checkpoint["state_dict"]} == {"encoder"}


def test_learning_rate_decay_follows_extended_training(stamp_directory, tmp_path):
    overrides = (
        "data=cutouts",
        f"data.images={stamp_directory}",
        *SHORT_TRAINING_OVERRIDES,
        f"output_dir={tmp_path}",
    )
    overrides += (
        "model.scheduler.warm_steps=2",
        "model.scheduler.falling_share=0.5",
        "model.lr=0.008",
    )
    anomaly.train(*overrides, "trainer.log_every_n_steps=1")
    anomaly.train(*overrides, "trainer.log_every_n_steps=1", "trainer.max_epochs=4")
    learning_rates = read_logged_metrics(tmp_path)["lr"].dropna()
    assert (1000 * learning_rates).tolist() == pytest.approx([4, 8, 8, 4, 0, 6, 4, 2])


@pytest.mark.science
def test_non_trainable_members_need_no_checkpoint(stamp_directory, tmp_path):
    overrides = "data=cutouts", f"data.images={stamp_directory}", "model=combined"
    with pytest.raises(InputError, match=r"train\.py.*members=\[morphology,encoder\]"):
        run_detection(tmp_path, *overrides)
    save_encoder(tmp_path / "dino")
    overrides += (
        "model.members=[morphology,pretrained]",
        f"model.pretrained.encoder={tmp_path}/dino",
    )
    assert len(run_detection(tmp_path / "run", *overrides, "model.pretrained.side=28").scores) == 40
    with pytest.raises(InputError, match="needs no training"):
        anomaly.train(*overrides, f"output_dir={tmp_path / 'model'}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.members=[encoder]", "two or more"),
        ("model.members=[encoder,encoder]", "two or more"),
        ("model.members=encoder", "two or more"),
        ("model.members=[encoder,combined]", "cannot be a member"),
        ("model.members=[encoder,nothing]", "no config model=nothing"),
        ("model.members=[encoder,multiscale]", "finds its own samples"),
        ("model.encoder.widht=3", "no setting model.encoder.widht"),
        ("model.encoder.width=0", "width"),
        ("model.encoder.lr=0.1", "share model.lr"),
        ("model.encoder=facebook/dinov2-small", "is a member"),
        ("model.pretrained.side=28", "no setting model.pretrained"),
    ],
)
def test_invalid_member_or_setting_is_rejected(stamp_directory, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        anomaly.train(
            "data=cutouts", f"data.images={stamp_directory}", override, f"output_dir={tmp_path}"
        )


@pytest.mark.ranks
def test_two_rank_training_is_reproducible_and_differs_from_one_rank(
    stamp_directory, encoder_checkpoint, tmp_path
):
    overrides = (
        "data=cutouts",
        f"data.images={stamp_directory}",
        *SHORT_TRAINING_OVERRIDES,
        "trainer.devices=2",
    )
    output_directories = [
        anomaly.train(*overrides, f"output_dir={tmp_path / name}") for name in "ab"
    ]
    assert_same_training(*output_directories)
    with pytest.raises(AssertionError):
        assert_same_training(output_directories[0], encoder_checkpoint)
