"""A user-style callback that records a training's events and can interrupt it."""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

import torch
from lightning import Callback

PROBE_OVERRIDE = "+callbacks.probe._target_=tests.support.training_probe.Probe"


def compute_checksum(tensors):
    return hashlib.sha1(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()


def list_images(batch):
    """Return the patches of `batch`, or the tiles of all its levels."""
    return [
        image for level in (batch if isinstance(batch, list) else [batch]) for image in level.image
    ]


def read_probe(directory, kind, rank=0):
    """Return the events of `kind` that `rank` recorded in `directory`."""
    lines = (directory / f"probe-{rank}.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["kind"] == kind]


class Probe(Callback):
    """Records events in `probe-<rank>.jsonl`. PROBE_STOP=action:step,... acts once per step.

    The actions `raise`, `kill` and `term` stop the last rank; `wait` pauses all ranks.
    """

    def on_fit_start(self, trainer, model):
        weights = compute_checksum(model.parameters())
        self.record_event(trainer, "start", weights=weights, ranks=trainer.world_size, lr=model.lr)
        if trainer.world_size > 1:
            group = torch.distributed.group.WORLD._get_backend(model.device)
            self.record_event(
                trainer, "group", timeout_h=group.options._timeout.total_seconds() / 3600
            )

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.record_event(
            trainer,
            "train",
            patches=[compute_checksum([image]) for image in list_images(batch)],
            weights=compute_checksum(model.parameters()),
            lr=trainer.optimizers[0].param_groups[0]["lr"],
            node=os.environ.get("SLURMD_NODENAME"),
        )
        for interrupt_training in filter(None, os.environ.get("PROBE_STOP", "").split(",")):
            action, step = interrupt_training.split(":")
            marker = Path(trainer.default_root_dir) / f"stopped-{step}-{trainer.global_rank}"
            is_target_rank = action == "wait" or trainer.global_rank == trainer.world_size - 1
            if int(step) == trainer.global_step and is_target_rank and not marker.exists():
                marker.touch()
                self.interrupt_training(action)

    def on_validation_batch_start(self, trainer, model, batch, batch_idx, dataloader_idx=0):
        self.record_event(
            trainer,
            "validation",
            patches=[compute_checksum([image]) for image in list_images(batch)],
        )

    def interrupt_training(self, action):
        if action == "raise":
            raise RuntimeError("stopped by the probe")
        if action != "wait":
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "term": signal.SIGTERM}[action])
        time.sleep(120)

    def record_event(self, trainer, kind, **fields):
        path = Path(trainer.default_root_dir) / f"probe-{trainer.global_rank}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            print(json.dumps({"kind": kind, "step": trainer.global_step, **fields}), file=file)
