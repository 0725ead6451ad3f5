"""A small convolutional network for images in polar coordinates."""

import torch
from torch import Tensor, nn

from anomaly.models.encoder.views import CHANNEL_COUNT, RADIUS_COUNT


class PolarNetwork(nn.Module):
    """Returns angle-averaged features, and `output_size` linear functions of them."""

    def __init__(self, width: int, latent_size: int, output_size: int) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            _PolarConvBlock(CHANNEL_COUNT, width, 4, 2),
            _PolarConvBlock(width, 2 * width, 3, 2),
            _PolarConvBlock(2 * width, 2 * width, 3, 1),
            _PolarConvBlock(2 * width, 4 * width, 3, 2),
            _PolarConvBlock(4 * width, 4 * width, 3, 1),
            _PolarConvBlock(4 * width, 4 * width, 3, (1, 2)),
        )
        self.features = nn.Sequential(
            nn.Linear(4 * width * RADIUS_COUNT // 8, latent_size, bias=False),
            nn.BatchNorm1d(latent_size),
            nn.ReLU(),
        )
        self.head = nn.Linear(latent_size, output_size)
        self.to(memory_format=torch.channels_last)

    def forward(self, views: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(self.convolutions(views).mean(3).flatten(1))
        return features.float(), self.head(features).float()


class _PolarConvBlock(nn.Sequential):
    """Convolution, batch normalisation and ReLU, with circular padding on the angle axis."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int | tuple[int, int]
    ) -> None:
        convolution = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding=(1, 0), bias=False
        )
        super().__init__(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))

    def forward(self, views: Tensor) -> Tensor:
        return super().forward(torch.cat([views[..., -1:], views, views[..., :1]], -1))
