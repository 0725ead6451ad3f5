"""Helpers that run the commands on a tiny simulated sky and read their output."""

import logging
import os
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from anomaly import cli

ROOT = Path(__file__).resolve().parents[2]
TINY_OVERRIDES = (
    *("data=sky_demo", "data.nside=32", "data.patch_pixels=16", "model=compact"),
    *("model.widths=[4,8]", "model.depths=[1,1]", "model.latent_size=8", "model.dropout=0.1"),
    *("stream.batch_size=4", "stream.steps_per_epoch=6", "stream.validation_steps=2"),
    *("trainer.max_epochs=4", "trainer.log_every_n_steps=1", "trainer.accelerator=cpu"),
    *("callbacks.lr_finder.steps=5", "model.scheduler.patience=1"),
)


def run_command(stage, *arguments):
    """Run the entry point `stage` in this process, and return its error message or None."""
    handlers, sigusr1_handler = logging.root.handlers[:], signal.getsignal(signal.SIGUSR1)
    levels = {logger: logger.level for logger in (logging.root, logging.getLogger("anomaly"))}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [f"{stage}.py", *map(str, arguments)])
        patch.setenv("HYDRA_FULL_ERROR", "1")
        try:
            getattr(cli, stage)()
        except SystemExit as exit:
            return exit.code
        finally:
            logging.root.handlers = handlers
            signal.signal(signal.SIGUSR1, sigusr1_handler)
            for logger, level in levels.items():
                logger.setLevel(level)
    return None


def build_script_command(stage, *arguments):
    """Return the command line that runs the script `stage` in a new process."""
    return [sys.executable, str(ROOT / f"{stage}.py"), *map(str, arguments)]


def isolate_wandb(directory):
    """Point W&B's data, cache and config directories at `directory`."""
    os.environ.update({f"WANDB_{kind}_DIR": str(directory) for kind in ("DATA", "CACHE", "CONFIG")})


def read_logged_metrics(directory):
    """Return the CSV rows of all attempts at a training, in the order written."""
    return pd.concat(map(pd.read_csv, sorted(directory.glob("logs/version_*/metrics.csv"))))


def assert_same_training(directory, expected_directory):
    """Assert that both runs' last and best checkpoints have identical steps and weights."""
    for name in ("last.ckpt", "best.ckpt"):
        actual, expected = (
            torch.load(run / "checkpoints" / name, weights_only=True)
            for run in (directory, expected_directory)
        )
        assert actual["global_step"] == expected["global_step"]
        torch.testing.assert_close(actual["state_dict"], expected["state_dict"], rtol=0, atol=0)
