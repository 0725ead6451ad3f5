"""The callback that logs images and the range-test curve to W&B."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning import Callback, LightningModule, Trainer

from anomaly.models.base import FeatureModel
from anomaly.samples import Batch
from anomaly.training.lr_finder import CURVE_FILE
from anomaly.training.tracking import Tracker

_SAMPLE_COUNT = 8


class ShowTraining(Callback):
    """Logs the range-test curve, and the model's `explain` images at each validation.

    Args:
        tracker: The destination, which must use W&B.
    """

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        path = Path(trainer.default_root_dir) / CURVE_FILE
        if trainer.global_step == 0 and path.exists():
            curve = pd.read_csv(path).dropna()
            curve["log10_lr"] = np.log10(curve["lr"])
            self.tracker.log_curve("lr_finder", curve, "log10_lr", "loss")

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Batch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        assert isinstance(pl_module, FeatureModel)
        if batch_idx or trainer.sanity_checking or not isinstance(batch, Batch):
            return
        batch = Batch(*(tensor[:_SAMPLE_COUNT] for tensor in batch))
        # A model that draws random numbers here must not shift those of its validation loss.
        with torch.random.fork_rng([pl_module.device] if pl_module.on_gpu else []):
            panels = {"input": batch.image, **pl_module.explain(batch)}
        caption = f"First band of held-out samples. From the top: {', '.join(panels)}"
        self.tracker.log_picture(
            "reconstructions", _build_image_grid(panels), caption, trainer.global_step - 1
        )


def _build_image_grid(panels: dict[str, torch.Tensor]) -> np.ndarray:
    """Return a uint8 grid with one row per panel and one column per sample.

    Each image is scaled to its own range, except that a reconstruction uses its input's range.
    """
    inputs, rows = panels["input"][:, :1], []
    for title, panel in panels.items():
        images = torch.nn.functional.interpolate(panel[:, :1].float(), inputs.shape[2:])
        reference = inputs if title == "reconstruction" else images
        low, high = reference.amin((2, 3), keepdim=True), reference.amax((2, 3), keepdim=True)
        grey = ((images - low) / (high - low)).nan_to_num().clamp(0, 1).flip(2)
        rows.append(torch.hstack(list(torch.nn.functional.pad(grey[:, 0], (1,) * 4, value=1))))
    return (255 * torch.vstack(rows)).byte().cpu().numpy()
