"""A model that concatenates the features of several member models."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from anomaly.errors import InputError
from anomaly.models.base import FeatureModel, TrainableModel
from anomaly.models.encoder.model import Encoder
from anomaly.models.morphology import Morphology
from anomaly.samples import MEMBER_SEPARATOR, Batch, Features, ImageLayout, StatName

_FALLBACK_LR = 1e-3  # unused: it applies only if no member is trainable


class Combined(TrainableModel[Batch, Batch, Features]):
    """Concatenates its members' features and statistics, and trains the trainable members.

    Feature names are prefixed with the member's name, except for the first member. A checkpoint
    holds only the trainable members, so others can be added after training.

    Args:
        layout: The data module's `layout`.
        members: The models by name. The default is a `Morphology` and an `Encoder`.
        lr: The learning rate of all members. It defaults to that of the first trainable member,
            as do the optimizer and the scheduler.
    """

    def __init__(
        self,
        layout: ImageLayout,
        members: Mapping[str, FeatureModel] | None = None,
        lr: float | None = None,
    ) -> None:
        if members is None:
            members = {"morphology": Morphology(layout), "encoder": Encoder(layout)}
        trainable = {name: m for name, m in members.items() if isinstance(m, TrainableModel)}
        primary = next(iter(trainable.values()), None)
        default_lr = _FALLBACK_LR if primary is None else primary.lr
        super().__init__(layout, default_lr if lr is None else lr)
        if primary is not None:
            self.set_optimizer_factories(
                primary._create_optimizer, primary._create_scheduler, primary._scheduler_interval
            )
        for name in members.keys() - trainable.keys():
            members[name].requires_grad_(False)
        self._all_members, self._trainable_members = dict(members), trainable
        self.members = nn.ModuleDict(members)
        self.train()  # otherwise Lightning warns about members that were loaded in eval mode
        self.stat_names = tuple(dict.fromkeys(s for m in members.values() for s in m.stat_names))

    @property
    def predict_batch_size(self) -> int:  # type: ignore[override]
        return min(member.predict_batch_size for member in self._all_members.values())

    @property
    def feature_names(self) -> list[str]:
        return [
            f"{name}{MEMBER_SEPARATOR}{feature}" if index else feature
            for index, (name, member) in enumerate(self._all_members.items())
            for feature in member.feature_names
        ]

    @property
    def external_cache_key(self) -> object:
        return [member.external_cache_key for member in self._all_members.values()]

    def get_compilable_modules(self) -> Iterator[nn.Module]:
        return (
            network
            for member in self._trainable_members.values()
            for network in member.get_compilable_modules()
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Sum the members' losses, and prefix their other scalars with the member's name."""
        member_losses = {
            name: member.losses(batch) for name, member in self._trainable_members.items()
        }
        total = torch.stack([losses.pop("loss") for losses in member_losses.values()]).sum()
        terms = {
            f"{name}_{term}": value
            for name, losses in member_losses.items()
            for term, value in losses.items()
        }
        return {"loss": total} | terms

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Features:
        values: list[Tensor] = []
        stats: dict[StatName, Tensor] = {}
        for member in self._all_members.values():
            features = member.predict_step(batch)
            values.append(features.values.to(batch.image.device, torch.float32))
            stats |= {name: stat for name, stat in features.stats.items() if name not in stats}
        return Features(torch.cat(values, dim=1), stats)

    def explain(self, batch: Batch) -> dict[str, Tensor]:
        return {
            title: image
            for member in self._all_members.values()
            for title, image in member.explain(batch).items()
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name in self._get_frozen_weights():
            del checkpoint["state_dict"][name]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"].update(self._get_frozen_weights())

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        super().load_weights(weights | self._get_frozen_weights())

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: object, *_: object, **__: object) -> Self:
        """Raise `InputError`: a checkpoint alone does not define the members."""
        raise InputError(
            f"The members of {checkpoint_path} are built from configs. Run a detection with it, "
            "and use Run(output_dir).search.model."
        )

    def _get_frozen_weights(self) -> dict[str, Tensor]:
        frozen_names = self._all_members.keys() - self._trainable_members.keys()
        prefixes = tuple(f"members.{name}." for name in frozen_names)
        return {
            name: value for name, value in self.state_dict().items() if name.startswith(prefixes)
        }
