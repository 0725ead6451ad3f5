"""The denoising autoencoder of the sky paper. Equation numbers refer to that paper."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, SkipValidation
from torch import Tensor, nn

from anomaly.errors import InputError
from anomaly.models.base import TrainableModel
from anomaly.models.components.denoising import compute_valid_mean, corrupt_images, kl_loss, l2_loss
from anomaly.models.network import VggAutoencoder
from anomaly.samples import Batch, Features, ImageLayout, StatName
from anomaly.validation import Fraction, NonNegativeFloat, PositiveFloat, validate_arguments

_MAX_BLOCKS = 8


class Autoencoder(TrainableModel[Batch, Batch, Features]):
    """A denoising autoencoder. The defaults are those of `model=vgg19`.

    Its features are the latent vector (eq. 11), and its statistics are the reconstruction errors
    of section 4.

    Args:
        layout: The data module's `layout`.
        widths: The number of channels in each block.
        depths: The number of convolutions in each block.
        latent_size: The length of the latent vector.
        dropout: The dropout probability between blocks.
        noise_std: The standard deviation of the noise added to training images (eq. 5).
        zeroed_share: The fraction of their pixels that is set to zero (eq. 5).
        clean_share: The fraction of each batch that is not corrupted.
        l2_weight: The weight of the squared error (eq. 8).
        kl_weight: The weight of the Kullback-Leibler term (eq. 8).
        lr: The initial learning rate.
        network: Creates a module with `encode` and `decode`. It receives those of `bands`, `side`,
            `widths`, `depths`, `latent_size` and `dropout` that its signature declares.
        loss: A function of (output, target) that replaces eq. 8. Invalid pixels are 0 in both.

    Raises:
        InputError: If an argument is invalid, or `network` does not reconstruct the input shape.
    """

    stat_names = ("e_r", "e_max", "abs_error", "peak_x", "peak_y", "peak_band", "peak_sign")

    @validate_arguments("model")
    def __init__(
        self,
        layout: ImageLayout,
        *,
        widths: Sequence[Annotated[int, Field(ge=1, le=4096)]] = (64, 128, 256, 512, 512),
        depths: Sequence[Annotated[int, Field(ge=1, le=16)]] = (2, 2, 4, 4, 4),
        latent_size: Annotated[int, Field(ge=1, le=8192)] = 128,
        dropout: Annotated[float, Field(ge=0, le=0.99)] = 0.05,
        noise_std: NonNegativeFloat = 0.02,
        zeroed_share: Annotated[float, Field(ge=0, le=0.99)] = 0.5,
        clean_share: Fraction = 0.125,
        l2_weight: NonNegativeFloat = 5.0,
        kl_weight: NonNegativeFloat = 1.0,
        lr: PositiveFloat = 2e-4,
        network: SkipValidation[Callable[..., nn.Module]] = VggAutoencoder,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(layout, lr)
        if not 1 <= len(widths) == len(depths) <= _MAX_BLOCKS:
            raise InputError(
                f"model.widths={list(widths)} and model.depths={list(depths)} must have the same "
                f"length, from 1 to {_MAX_BLOCKS}."
            )
        if l2_weight == kl_weight == 0:
            raise InputError("model.l2_weight and model.kl_weight are both 0. Make one positive.")
        self.noise_std, self.zeroed_share, self.clean_share = noise_std, zeroed_share, clean_share
        self.l2_weight, self.kl_weight, self.loss = l2_weight, kl_weight, loss
        architecture = {
            "widths": widths,
            "depths": depths,
            "latent_size": latent_size,
            "dropout": dropout,
        }
        arguments = _select_network_arguments(
            network, {"bands": len(layout.bands), "side": layout.side} | architecture
        )
        self.network: Any = network(**arguments)
        is_builtin = isinstance(self.network, VggAutoencoder)
        self.benefits_from_compilation = is_builtin
        self.latent_size = latent_size if is_builtin else _infer_latent_size(self.network, layout)
        self.unused_settings = (*architecture.keys() - arguments.keys(),)
        self.unused_settings += ("l2_weight", "kl_weight") if loss else ()
        self.network.to(memory_format=torch.channels_last)

    @property
    def predict_batch_size(self) -> int:  # type: ignore[override]
        """Larger on a GPU, to amortise the kernel launch overhead."""
        return max(8, min(256, 2**20 // self.layout.side**2)) * (4 if self.on_gpu else 1)

    @property
    def feature_names(self) -> list[str]:
        return [f"latent {index}" for index in range(self.latent_size)]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the loss of eq. 8 and its terms.

        In evaluation mode, `unexplained` is the L2 loss relative to that of the batch's mean.
        """
        image, valid = batch.image, batch.valid
        inputs = _fill_invalid_pixels(batch)
        # Detection uses clean images, which a network trained on none reconstructs badly.
        clean_count = math.ceil(self.clean_share * len(inputs))
        inputs[clean_count:] = corrupt_images(
            inputs[clean_count:], self.noise_std, self.zeroed_share
        )
        output = self._run_network(inputs)
        l2 = l2_loss(image, output, valid)
        if self.loss is None:
            kl = kl_loss(image, output, valid)
            losses = {"loss": self.l2_weight * l2 + self.kl_weight * kl, "l2": l2, "kl": kl}
        else:
            losses = {"loss": self.loss(output * valid, image * valid), "l2": l2}
        if not self.training:
            mean = compute_valid_mean(image, valid).mean(dim=0)
            losses["unexplained"] = l2 / l2_loss(image, mean, valid).clamp(min=1e-12)
        return losses

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Features:
        latent = self.network.encode(_fill_invalid_pixels(batch))
        residual = (batch.image - self.network.decode(latent)) * batch.valid
        error = residual.square()
        # The small offset breaks ties, so that the peak of a perfect fit is a valid pixel.
        peak_index = (error + 1e-30 * batch.valid).flatten(1).argmax(dim=1, keepdim=True)
        peak, size_px = residual.flatten(1).gather(1, peak_index)[:, 0], self.layout.side
        stats: dict[StatName, Tensor] = {
            "e_r": compute_valid_mean(error, batch.valid).sum(dim=(1, 2, 3)),
            "e_max": peak.square(),
            "abs_error": compute_valid_mean(residual.abs(), batch.valid).mean(dim=(1, 2, 3)),
            "peak_x": peak_index[:, 0] % size_px,
            "peak_y": peak_index[:, 0] // size_px % size_px,
            "peak_band": peak_index[:, 0] // size_px**2,
            "peak_sign": peak.sign(),
        }
        return Features(latent, stats)

    def reconstruct_batch(self, batch: Batch) -> Tensor:
        """Return the (B, bands, side, side) reconstruction of the uncorrupted images."""
        return self._run_network(_fill_invalid_pixels(batch))

    def explain(self, batch: Batch) -> dict[str, Tensor]:
        """Return the panels of the paper's figure 15. The error mask is E_P > E_max / 4."""
        output = self.reconstruct_batch(batch)
        error = (batch.image - output).square() * batch.valid
        mask = error > error.amax(dim=(1, 2, 3), keepdim=True) / 4
        return {"reconstruction": output, "squared error": error, "error mask": mask.float()}

    def _run_network(self, images: Tensor) -> Tensor:
        if type(self.network).forward is nn.Module.forward:  # optional in a custom network
            return self.network.decode(self.network.encode(images))
        return self.network(images)


def _select_network_arguments(
    network: Callable[..., nn.Module], available: dict[str, Any]
) -> dict[str, Any]:
    """Return the items of `available` that the factory `network` accepts."""
    if isinstance(network, nn.Module) or not callable(network):
        raise InputError("model.network must name a class in _target_, and keep _partial_=true.")
    for name in available.keys() & getattr(network, "keywords", {}).keys():
        raise InputError(f"model.network.{name} is set by the model. Use model.{name}, if any.")
    parameters = inspect.signature(network).parameters
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in available.items() if has_kwargs or name in parameters}


def _infer_latent_size(network: Any, layout: ImageLayout) -> int:
    """Run a custom `network` on blank images, validate its shapes and return its latent size."""
    images = torch.zeros(2, len(layout.bands), layout.side, layout.side)
    requirement = (
        f"model.network must encode {tuple(images.shape)} images to vectors, and decode those"
    )
    try:
        with torch.no_grad():
            latent = network.eval().encode(images.contiguous(memory_format=torch.channels_last))
            output_shape = tuple(network.decode(latent).shape)
            latent_shape = tuple(latent.shape)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{requirement}: {error}") from error
    if latent.ndim != 2 or output_shape != images.shape:
        raise InputError(
            f"{requirement}. encode returns {latent_shape}, and decode {output_shape}."
        )
    network.train()
    return latent_shape[1]


def _fill_invalid_pixels(batch: Batch) -> Tensor:
    """Set invalid pixels to each band's mean, so that a mask edge does not become a feature."""
    images = torch.where(batch.valid, batch.image, compute_valid_mean(batch.image, batch.valid))
    return images.contiguous(memory_format=torch.channels_last)
