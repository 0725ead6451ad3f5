"""The base Lightning modules: `FeatureModel`, `TrainableModel` and `ObjectFinder`."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import LRSchedulerConfigType, OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from anomaly.errors import InputError
from anomaly.models.schedulers import HalveOnPlateau, TriangularCycle, WarmAndFall
from anomaly.samples import Batch, ImageLayout, StatName, Tiles
from anomaly.validation import PositiveFloat, validate_arguments

_PER_STEP_SCHEDULERS = lr_scheduler.CyclicLR, lr_scheduler.OneCycleLR, TriangularCycle, WarmAndFall


class FeatureModel[Input, Output](LightningModule, ABC):
    """Maps images to features. A sample's features never depend on the rest of its batch.

    `Input` and `Output` are the types of `predict_step`: `Batch` and `Features`, except in an
    `ObjectFinder`.

    Args:
        layout: The data module's `layout`.

    Attributes:
        stat_names: The keys of `Features.stats`.
        predict_batch_size: The number of samples in a prediction batch.
        unused_settings: The arguments that have no effect because of a custom network or loss.
    """

    stat_names: tuple[StatName, ...] = ()
    predict_batch_size = 256
    unused_settings: tuple[str, ...] = ()

    def __init__(self, layout: ImageLayout) -> None:
        super().__init__()
        self.layout = layout

    @property
    @abstractmethod
    def feature_names(self) -> list[str]:
        """The name of each column of `Features.values`."""

    @property
    def feature_groups(self) -> np.ndarray | None:
        """The histogram index of each feature, or None if the features are not histogram bins."""
        return None

    @property
    def external_cache_key(self) -> object:
        """Any input that affects the features besides the code, settings and checkpoint."""
        return None

    @abstractmethod
    def predict_step(self, batch: Input, batch_idx: int = 0) -> Output:
        """Compute the features and statistics of each sample in `batch`.

        Args:
            batch: The model's input, on the model's device.
            batch_idx: The batch's index in the loader, which Lightning passes.
        """

    def explain(self, batch: Batch) -> dict[str, Tensor]:
        """Return diagnostic images for `batch` by title, each (B, bands or 1, height, width)."""
        return {}

    def save_hyperparameters(self, *args: Any, ignore: Any = None, **options: Any) -> None:
        """Call Lightning's method, but ignore `layout`, which belongs to the data."""
        ignored = ["layout", *([ignore] if isinstance(ignore, str) else ignore or ())]
        options.setdefault("frame", sys._getframe(1))
        super().save_hyperparameters(*args, ignore=ignored, **options)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Load a checkpoint's state dict, skipping the weights of a loss that this model lacks."""
        expected = self.state_dict()
        self.load_state_dict(
            {k: v for k, v in weights.items() if k in expected or not k.startswith("loss.")}
        )

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **arguments: Any
    ) -> Self:
        """Load a model from a checkpoint, without importing any class that the file names.

        Args:
            checkpoint_path: A `.ckpt` file.
            map_location: The device of the returned model; the CPU by default.
            **arguments: Constructor arguments, which override the stored ones. Pass any custom
                component, such as `network`. For a checkpoint of a plain `Trainer`, pass `layout`
                and every non-default argument.

        Raises:
            InputError: If `layout` or a custom component is required and not passed.
        """
        checkpoint = torch.load(checkpoint_path, map_location="cpu", weights_only=True)
        record = checkpoint.get("anomaly", {"constructor": checkpoint.get("hyper_parameters", {})})
        if "layout" not in record and "layout" not in arguments:
            raise InputError(f"{checkpoint_path} stores no image layout. Pass layout=data.layout.")
        for name in set(record.get("own_parts", ())) - arguments.keys():
            raise InputError(f"{checkpoint_path} was trained with a custom {name}. Pass {name}=.")
        stored = record["constructor"] if "constructor" in record else record["settings"]["model"]
        layout = arguments.pop("layout", None) or ImageLayout(**record["layout"])
        model = cls(layout, **{k: v for k, v in stored.items() if k != "name"} | arguments)
        model.load_weights(checkpoint["state_dict"])
        return model.to(map_location or "cpu")


class TrainableModel[TrainingBatch, Input, Output](FeatureModel[Input, Output]):
    """A model that is trained on random batches. Subclasses implement `losses`.

    It may use torch's global generator, which `train.py` seeds from the rank and the step.

    Args:
        layout: The data module's `layout`.
        lr: The initial learning rate, which the scheduler then controls.

    Attributes:
        benefits_from_compilation: Whether `trainer.compile=auto` may compile the model.
    """

    benefits_from_compilation = False

    @validate_arguments("model")
    def __init__(self, layout: ImageLayout, lr: PositiveFloat) -> None:
        super().__init__(layout)
        self.lr = lr
        self.set_optimizer_factories(torch.optim.Adam, HalveOnPlateau)

    def set_optimizer_factories(
        self,
        optimizer: Callable[..., Optimizer],
        scheduler: Callable[[Optimizer], lr_scheduler.LRScheduler] | None,
        interval: str | None = None,
    ) -> None:
        """Select what `configure_optimizers` creates.

        Args:
            optimizer: Called with the parameters and `lr`.
            scheduler: Called with the optimizer. None keeps the learning rate constant.
            interval: "step" or "epoch". None selects "step" for cyclic and warm-up schedulers,
                and "epoch" for all others.
        """
        self._create_optimizer, self._create_scheduler = optimizer, scheduler
        self._scheduler_interval = interval

    def get_compilable_modules(self) -> Iterator[nn.Module]:
        """Return the modules that `trainer.compile` compiles."""
        return self.children()

    @abstractmethod
    def losses(self, batch: TrainingBatch) -> dict[str, Tensor]:
        """Compute the scalar `loss` to minimise, and any other scalars to log."""

    def training_step(self, batch: TrainingBatch, batch_idx: int) -> Tensor:
        losses = self.losses(batch)
        self.log_dict({f"train/{name}": value for name, value in losses.items()})
        return losses["loss"]

    def validation_step(self, batch: TrainingBatch, batch_idx: int) -> None:
        self._log_losses("val", batch)

    def test_step(self, batch: TrainingBatch, batch_idx: int) -> None:
        self._log_losses("test", batch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        options = {"fused": True} if self._can_use_fused_adam() else {}
        optimizer = self._create_optimizer(self.parameters(), lr=self.lr, **options)
        if self._create_scheduler is None:
            return optimizer
        scheduler = self._create_scheduler(optimizer)
        if isinstance(scheduler, WarmAndFall) and self._trainer is not None:
            # Deferred: the estimate starts the loader, before a checkpoint has restored its step.
            scheduler.total_steps = lambda: self.trainer.estimated_stepping_batches
        default_interval = "step" if isinstance(scheduler, _PER_STEP_SCHEDULERS) else "epoch"
        interval = self._scheduler_interval or default_interval
        config: LRSchedulerConfigType = {"scheduler": scheduler, "interval": interval}
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            config |= {"monitor": "val/loss", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def _log_losses(self, stage: str, batch: TrainingBatch) -> None:
        losses = {f"{stage}/{name}": value for name, value in self.losses(batch).items()}
        batch_size = len(batch.row) if isinstance(batch, Batch) else 1
        self.log_dict(losses, batch_size=batch_size, sync_dist=True)

    def _can_use_fused_adam(self) -> bool:
        """Fused Adam is faster, but Lightning cannot clip its gradients in mixed precision."""
        factory = self._create_optimizer
        overridden = {"fused", "foreach", "differentiable"} & getattr(
            factory, "keywords", {}
        ).keys()
        is_adam = getattr(factory, "func", factory) in (torch.optim.Adam, torch.optim.AdamW)
        clips_gradients = self._trainer is not None and self._trainer.gradient_clip_val
        return is_adam and not (overridden or clips_gradients or self.device.type == "mps")


class ObjectFinder(TrainableModel[Sequence[Tiles], Tiles, dict[str, Tensor]]):
    """A model that detects its samples as peaks in the tiles of `data.tiled()`.

    A training batch holds one `Tiles` for each pyramid level.
    """

    stat_names = ("significance",)

    @property
    def has_foreground(self) -> bool:
        """Whether the background has compact structure that a Gaussian simulation lacks."""
        return False

    @abstractmethod
    def find_peaks(self, tiles: Tiles, null_simulations: int) -> dict[str, Tensor]:
        """Detect the peaks in `tiles` and in `null_simulations` simulations of each tile.

        Returns:
            Named columns with a row for each peak.
        """

    @property
    def feature_names(self) -> list[str]:
        """Empty: the data module computes the features after it merges peaks into objects."""
        return []

    def predict_step(self, batch: Tiles, batch_idx: int = 0) -> dict[str, Tensor]:
        return self.find_peaks(batch, 0)
