"""The Lightning module for `model=encoder`."""

from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from anomaly.models.base import TrainableModel
from anomaly.models.encoder.injection import INJECTIONS, KIND_BY_INJECTION, inject_features
from anomaly.models.encoder.network import PolarNetwork
from anomaly.models.encoder.segmentation import decompose_stamps, normalise_stamps
from anomaly.models.encoder.views import create_fixed_views, create_random_views
from anomaly.models.schedulers import WarmAndFall
from anomaly.samples import EVIDENCE_STATS, RGB, Batch, Features, ImageLayout
from anomaly.validation import NonNegativeFloat, PositiveFloat, validate_arguments

INPUT_SIZE_PX = 64  # stamps are resampled to this width
_KINDS = tuple(dict.fromkeys(KIND_BY_INJECTION.values()))
# The sizes of the head's outputs: evidence, class logits and the contrastive projection.
_HEAD_SIZES = [len(KIND_BY_INJECTION), len(KIND_BY_INJECTION) + 1, 32]
_HALF_VISIBLE_NOISE = 0.12  # in units of the galaxy's peak
_TEMPERATURE = 0.15


class Encoder(TrainableModel):
    """Learns from real stamps, and from the same stamps with peculiar features injected.

    The evidence for each kind is trained to rise by a fixed step when that kind is injected, and
    otherwise to stay constant. A real ring in the data is therefore never labelled as "no ring".
    The input is a greyscale combination of the bands, because colour input found fewer anomalies.

    Args:
        layout: The bands and size of the stamps.
        width: The channel count of the first layer. Later layers have up to four times as many.
        latent_size: The number of features.
        contrastive_weight: The weight of the contrastive loss.
        lr: The peak learning rate.

    Raises:
        InputError: If an argument is invalid.
    """

    stat_names = tuple(EVIDENCE_STATS[kind] for kind in _KINDS)

    @validate_arguments("model")
    def __init__(
        self,
        layout: ImageLayout,
        *,
        width: Annotated[int, Field(ge=1, le=512)] = 16,
        latent_size: Annotated[int, Field(ge=1, le=8192)] = 128,
        contrastive_weight: NonNegativeFloat = 0.2,
        lr: PositiveFloat = 3e-3,
    ) -> None:
        super().__init__(layout, lr)
        self.set_optimizer_factories(partial(torch.optim.AdamW, weight_decay=0.02), WarmAndFall)
        self.latent_size, self.contrastive_weight = latent_size, contrastive_weight
        self.network = PolarNetwork(width, latent_size, sum(_HEAD_SIZES))

    @property
    def predict_batch_size(self) -> int:  # type: ignore[override]
        """The prediction batch size, which is larger on a GPU to amortise kernel launches."""
        return 2048 if self.on_gpu else 128

    @property
    def feature_names(self) -> list[str]:
        return [f"latent {index}" for index in range(self.latent_size)]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the total `loss`, and its terms `step`, `kind` and `contrast`."""
        with torch.no_grad(), self._disable_autocast():
            stamps = self._preprocess(batch)
            galaxies = decompose_stamps(stamps.repeat(-(-len(INJECTIONS) // len(stamps)), 1, 1, 1))
            modified, injection_indices = inject_features(galaxies)
            views = create_random_views(torch.cat([galaxies.flux + galaxies.residual, modified]))
            # Down-weight injections into noisy galaxies, where they are not visible.
            visibility = 1 / (1 + (galaxies.noise.reshape(-1, 1) / _HALF_VISIBLE_NOISE) ** 2)
            is_injected = injection_indices[:, None] == torch.arange(
                len(KIND_BY_INJECTION), device=injection_indices.device
            )
            injected = is_injected * visibility
        evidence, logits, projections = self.network(views)[1].split(_HEAD_SIZES, dim=1)
        before, after = evidence.chunk(2)
        step_loss = ((after - before - 2 * injected).square() * (0.15 + is_injected)).sum(
            1
        ).mean() / 2
        targets = torch.cat([torch.zeros_like(injected), injected])
        targets = torch.cat([1 - targets.sum(1, keepdim=True), targets], dim=1)
        kind_loss = functional.cross_entropy(logits, targets, label_smoothing=0.02)
        contrastive_loss = _compute_contrastive_loss(projections, ~is_injected.any(1))
        loss = step_loss + kind_loss + self.contrastive_weight * contrastive_loss
        return {"loss": loss, "step": step_loss, "kind": kind_loss, "contrast": contrastive_loss}

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Features:
        with self._disable_autocast():
            views = create_fixed_views(self._preprocess(batch))
        view_outputs = zip(*map(self.network, views), strict=True)
        features, outputs = (torch.stack(tensors).mean(0) for tensors in view_outputs)
        evidence = list(zip(KIND_BY_INJECTION.values(), outputs.T, strict=False))
        stats = {
            EVIDENCE_STATS[kind]: torch.stack(
                [value for injection_kind, value in evidence if injection_kind == kind]
            ).logsumexp(0)
            for kind in _KINDS
        }
        return Features(features, stats)

    def _preprocess(self, batch: Batch) -> Tensor:
        """Return normalised greyscale stamps of `INPUT_SIZE_PX`, with invalid pixels set to sky."""
        image = batch.image.float()
        is_rgb = self.layout.bands == RGB
        grey = image.mean(1, keepdim=True) if is_rgb else image.amax(1, keepdim=True)
        step = max(1, self.layout.side // 12)
        valid_pixels = grey.where(batch.valid, torch.nan)[..., ::step, ::step].flatten(1)
        sky = valid_pixels.nanquantile(0.4, dim=1).nan_to_num()[:, None, None, None]
        grey = grey.where(batch.valid, sky)
        return normalise_stamps(
            functional.interpolate(grey, INPUT_SIZE_PX, mode="bilinear", antialias=True)
        )

    def _disable_autocast(self) -> torch.autocast:
        """Return a context without autocast, because stamp coordinates need float32 precision."""
        return torch.autocast(self.device.type, enabled=False)


def _compute_contrastive_loss(projections: Tensor, is_positive_pair: Tensor) -> Tensor:
    """Return InfoNCE (van den Oord et al. 2018) between stamps before and after injection.

    Only pairs in `is_positive_pair`, where no peculiarity was injected, contribute.
    """
    before, after = functional.normalize(projections).chunk(2)
    negative_log_likelihood = -(after @ before.T / _TEMPERATURE).log_softmax(1).diagonal()
    return (negative_log_likelihood * is_positive_pair).sum() / is_positive_pair.sum()
