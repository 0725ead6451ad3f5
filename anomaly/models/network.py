"""The VGG-style encoder and decoder of the sky paper's section 3."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

_NEGATIVE_SLOPE = 0.2


class VggAutoencoder(nn.Module):
    """A convolutional encoder and its mirrored decoder. Each block halves the image size.

    Args:
        bands: The number of input channels.
        side: The image size in pixels. Images are padded to a multiple of 2**len(widths).
        widths: The number of channels in each block.
        depths: The number of 3×3 convolutions in each block.
        latent_size: The length of the latent vector.
        dropout: The dropout probability between blocks.
    """

    def __init__(
        self,
        bands: int,
        side: int,
        widths: Sequence[int],
        depths: Sequence[int],
        latent_size: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.side = side
        self.padding = -side % 2 ** len(widths)
        bottleneck_px = (side + self.padding) // 2 ** len(widths)
        encoder_layers: list[nn.Module] = []
        decoder_layers: list[nn.Module] = []
        for in_channels, width, depth in zip([bands, *widths], widths, depths, strict=False):
            is_first_block = not encoder_layers
            dropout_layers = [] if is_first_block else [nn.Dropout(dropout)]
            encoder_layers += dropout_layers
            encoder_layers += [
                _create_conv3x3(in_channels if i == 0 else width, width) for i in range(depth)
            ]
            encoder_layers.append(
                _add_norm_and_activation(nn.Conv2d(width, width, 2, stride=2, bias=False))
            )
            decoder_layers = [
                _add_norm_and_activation(nn.ConvTranspose2d(width, width, 2, stride=2, bias=False)),
                *(_create_conv3x3(width, width) for _ in range(depth - 1)),
                # The output is a signed image, so no activation follows the last convolution.
                nn.Conv2d(width, bands, 3, padding=1)
                if is_first_block
                else _create_conv3x3(width, in_channels),
                *dropout_layers,
                *decoder_layers,
            ]
        self.bottleneck_shape = bottleneck_px, bottleneck_px, widths[-1]
        self.encoder, self.decoder = nn.Sequential(*encoder_layers), nn.Sequential(*decoder_layers)
        self.to_latent = nn.Linear(widths[-1] * bottleneck_px**2, latent_size)
        self.from_latent = nn.Linear(latent_size, widths[-1] * bottleneck_px**2)
        self.apply(_initialise_weights)

    def encode(self, images: Tensor) -> Tensor:
        """Map (B, bands, side, side) images to (B, latent_size) values in [−1, 1] (eq. 6)."""
        if self.padding:
            images = functional.pad(images, (0, self.padding, 0, self.padding), mode="replicate")
        # Flatten in channels-last order, which is the memory format and needs no copy.
        return self.to_latent(self.encoder(images).permute(0, 2, 3, 1).flatten(1)).float().tanh()

    def decode(self, latent: Tensor) -> Tensor:
        """Map (B, latent_size) vectors to (B, bands, side, side) images (eq. 7)."""
        feature_maps = (
            self.from_latent(latent).unflatten(1, self.bottleneck_shape).permute(0, 3, 1, 2)
        )
        return self.decoder(feature_maps)[..., : self.side, : self.side].float()

    def forward(self, images: Tensor) -> Tensor:
        return self.decode(self.encode(images))


def _create_conv3x3(in_channels: int, out_channels: int) -> nn.Sequential:
    return _add_norm_and_activation(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False))


def _add_norm_and_activation(convolution: nn.Conv2d | nn.ConvTranspose2d) -> nn.Sequential:
    """Append batch normalisation and a leaky ReLU to `convolution`."""
    norm = nn.BatchNorm2d(convolution.out_channels)
    return nn.Sequential(convolution, norm, nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True))


def _initialise_weights(module: nn.Module) -> None:
    if isinstance(module, nn.BatchNorm2d):
        nn.init.normal_(module.weight, 1.0, 0.02)
    elif isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
        nn.init.xavier_normal_(module.weight)
    else:
        return
    if module.bias is not None:
        nn.init.zeros_(module.bias)
