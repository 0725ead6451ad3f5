"""Features from a pretrained image encoder, loaded from the Hugging Face hub or a directory."""

import hashlib
import inspect
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from anomaly.errors import InputError
from anomaly.io.files import to_absolute_path
from anomaly.models.base import FeatureModel
from anomaly.samples import RGB, Batch, Features, ImageLayout
from anomaly.validation import validate_arguments

_UNUSED_LAYER = "pooler"  # follows the last hidden layer; many weight files omit it


class Pretrained(FeatureModel[Batch, Features]):
    """Uses the mean-pooled last hidden state of a `transformers` image encoder as features.

    RGB images are encoded in colour. Any other bands are averaged to greyscale.

    Args:
        layout: The data module's `layout`.
        encoder: A hub name, or a directory with safetensors weights.
        side: The size in pixels to which images are resampled, rounded to whole patches.

    Raises:
        InputError: If the encoder cannot be loaded, rejects `side` or is not deterministic.
    """

    predict_batch_size = 64
    mean: Tensor
    std: Tensor

    @validate_arguments("model")
    def __init__(
        self,
        layout: ImageLayout,
        encoder: str | Path = "facebook/dinov2-small",
        side: Annotated[int, Field(ge=16, le=2048)] = 126,
    ) -> None:
        super().__init__(layout)
        directory = to_absolute_path(encoder)
        self.network, processor = _load_encoder(str(directory if directory.is_dir() else encoder))
        patch_px = getattr(self.network.config, "patch_size", 1)
        self.side = max(1, round(side / patch_px)) * patch_px
        for name, default in (("mean", 0.0), ("std", 1.0)):
            value = processor.get(f"image_{name}") if processor.get("do_normalize", True) else None
            self.register_buffer(name, torch.tensor(value or default).reshape(-1, 1, 1))
        parameters = inspect.signature(self.network.forward).parameters
        self.forward_options = {
            name: True for name in ["interpolate_pos_encoding"] if name in parameters
        }
        # A uniform image would not reveal a masked autoencoder's random patch selection.
        image = torch.rand(1, 3, side, side, generator=torch.Generator().manual_seed(0))
        try:
            with torch.no_grad():
                first, second = self._encode_images(image), self._encode_images(image)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"model.encoder={encoder} does not run on {self.side} pixels "
                f"({_get_first_line(error)}). Set model.side to the size that it was trained on."
            ) from error
        if (first - second).norm() > 1e-4 * first.norm():
            raise InputError(
                f"model.encoder={encoder} is not deterministic: two calls on one image give "
                "different features. Use another encoder, or for a masked autoencoder set "
                "mask_ratio to 0 in its config.json."
            )
        self.feature_count = first.shape[1]

    @property
    def feature_names(self) -> list[str]:
        return [f"encoder {index}" for index in range(self.feature_count)]

    @property
    def external_cache_key(self) -> object:
        """A digest of the loaded config and weights, as a directory or hub branch can change."""
        digest = hashlib.sha256(self.network.config.to_json_string().encode())
        for name, tensor in self.state_dict().items():
            if _UNUSED_LAYER not in name:
                digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Features:
        return Features(self._encode_images(batch.image), {})

    def _encode_images(self, image: Tensor) -> Tensor:
        channels = getattr(self.network.config, "num_channels", 3)
        if self.layout.bands != RGB or channels != 3:
            image = image.mean(1, keepdim=True)
        # Encoders expect row 0 at the top.
        image = functional.interpolate(image.flip(2), self.side, mode="bicubic", antialias=True)
        pixels = (image.expand(-1, channels, -1, -1) - self.mean) / self.std
        hidden = self.network(pixel_values=pixels, **self.forward_options).last_hidden_state
        return hidden.mean((2, 3) if hidden.ndim == 4 else 1)


def _load_encoder(source: str) -> tuple[Any, dict[str, Any]]:
    """Load the network and preprocessor config. No code or pickle of `source` is run."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(
            "model=pretrained needs the library transformers. Run: pip install transformers"
        ) from error
    from safetensors import SafetensorError

    try:
        network, loading_info = transformers.AutoModel.from_pretrained(
            source, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(source)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"model.encoder={source} cannot be loaded ({_get_first_line(error)}). Give a hub "
            "name, or a directory with config.json, preprocessor_config.json and model.safetensors."
        ) from error
    # transformers initialises missing weights randomly.
    missing = sorted(name for name in loading_info["missing_keys"] if _UNUSED_LAYER not in name)
    network = getattr(network, "vision_model", network)
    if missing or network.main_input_name != "pixel_values":
        problem = f"has no weights for {missing[0]}" if missing else "does not take images"
        raise InputError(f"model.encoder={source} {problem}. Give a complete image encoder.")
    return network.float().eval(), processor


def _get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
