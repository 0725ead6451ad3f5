"""The library internals on which `anomaly.workarounds` depends are unchanged."""

import runpy
import sys
from pathlib import Path

import hydra
import pytest
import torch
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import get_args_parser
from lightning import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy

from anomaly.workarounds.hydra import allow_lazy_argparse_help, validate_each_override_once
from anomaly.workarounds.lightning import (
    disable_automatic_stepping,
    get_start_method,
    redirect_logged_metrics,
)
from anomaly.workarounds.numba import LOCK_FILE, compile_with_locked_cache


class PlateauModel(BoringModel):
    def training_step(self, batch, batch_idx):
        self.log("constant", 1.0)
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "constant"}


def fit_two_epochs(directory, **options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    defaults["enable_checkpointing"] = False
    limits = {"max_epochs": 2, "limit_train_batches": 1, "limit_val_batches": 0}
    trainer = Trainer(default_root_dir=directory, **defaults | limits | options)
    trainer.fit(PlateauModel())
    return trainer


def test_hydra_parser_builds_only_with_lazy_help_allowed():
    with allow_lazy_argparse_help():
        assert get_args_parser().parse_args(["-m"]).multirun
    with pytest.raises(ValueError, match="badly formed help string"):
        get_args_parser()


def test_hydra_sweeper_composes_fewer_jobs_for_validation(tmp_path, monkeypatch):
    load_sweep_config, composed_jobs = ConfigLoaderImpl.load_sweep_config, []

    def record_job(self, master_config, sweep_overrides):
        composed_jobs.append(sweep_overrides)
        return load_sweep_config(self, master_config, sweep_overrides)

    def count_compositions():
        composed_jobs.clear()
        with allow_lazy_argparse_help():
            hydra.main(str(tmp_path), None, "1.3")(lambda config: 0)()
        return len(composed_jobs)

    monkeypatch.setattr(ConfigLoaderImpl, "load_sweep_config", record_job)
    monkeypatch.chdir(tmp_path)
    no_logging = "hydra/job_logging=none", "hydra/hydra_logging=none"
    monkeypatch.setattr(sys, "argv", ["sweep.py", "-m", "+a=1,2", "+b=1,2", *no_logging])
    with validate_each_override_once():
        assert count_compositions() == 3 + 4
    assert count_compositions() == 4 + 4


def test_numba_saves_and_loads_kernels_through_locked_cache(tmp_path):
    (tmp_path / "kernel.py").write_text("def increment(value):\n    return value + 1\n")
    function = runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["increment"]
    compiled, loaded = (compile_with_locked_cache(function) for _ in range(2))
    lock_path = Path(compiled.stats.cache_path, LOCK_FILE)
    assert compiled(1) == loaded(1) == 2
    assert (len(compiled.stats.cache_hits), len(loaded.stats.cache_hits)) == (0, 1)
    assert lock_path.exists()


def test_lightning_strategy_reports_start_method():
    assert get_start_method(DDPStrategy()) == "popen"
    assert get_start_method(DDPStrategy(start_method="spawn")) == "spawn"


def test_lightning_logs_only_through_redirected_method(tmp_path):
    logger, steps = CSVLogger(tmp_path), []
    redirect_logged_metrics(logger, lambda metrics, step: steps.append(step))
    fit_two_epochs(tmp_path, logger=logger, log_every_n_steps=1)
    assert steps == [0, 1]
    assert not list(tmp_path.rglob("metrics.csv"))


def test_lightning_steps_plateau_scheduler_after_epoch_end_unless_disabled(tmp_path):
    def get_step_count(trainer):
        return trainer.lr_scheduler_configs[0].scheduler.last_epoch

    step_counts = []
    recorder = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: step_counts.append(get_step_count(trainer))
    )
    assert get_step_count(fit_two_epochs(tmp_path, callbacks=[recorder])) == 2
    assert step_counts == [0, 1]
    disabler = LambdaCallback(
        on_train_start=lambda trainer, _: disable_automatic_stepping(*trainer.lr_scheduler_configs)
    )
    assert get_step_count(fit_two_epochs(tmp_path, callbacks=[disabler])) == 0
