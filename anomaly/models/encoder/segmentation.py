"""Decomposition of a stamp into its central galaxy and a residual of noise and neighbours."""

from typing import NamedTuple

import torch
from torch import Tensor

from anomaly.models.encoder import image_operations as ops

MIN_GALAXY_SIZE, MAX_GALAXY_SIZE = 0.07, 0.3  # in units of half the stamp's width


class GalaxyComponents(NamedTuple):
    """Stamps as `flux + residual`, in units of the galaxy's peak. Other fields are (B, 1, 1, 1)."""

    flux: Tensor  # the central galaxy, nearly free of noise
    residual: Tensor  # noise and neighbours
    noise: Tensor
    centre: Tensor
    size: Tensor  # the σ of a Gaussian, along the major axis
    major_axis: Tensor  # the direction of the major axis
    axis_ratio: Tensor

    def select_rows(self, rows: slice) -> "GalaxyComponents":
        return GalaxyComponents(*(tensor[rows] for tensor in self))

    def roll_rows(self) -> "GalaxyComponents":
        """Return the galaxies shifted by one row, to pair each with a different one."""
        return GalaxyComponents(*(tensor.roll(1, 0) for tensor in self))

    def compute_offsets(self) -> Tensor:
        """Return the pixel offsets from `centre`, in units of `size`, with the major axis on x."""
        return (ops.create_pixel_grid(self.flux) - self.centre) * (
            self.major_axis.conj() / self.size
        )

    def sample_flux(self, offsets: Tensor) -> Tensor:
        """Interpolate `flux` at `offsets`, given in the coordinates of `compute_offsets`."""
        return ops.sample_images(self.flux, self.centre + offsets * (self.major_axis * self.size))


def decompose_stamps(stamps: Tensor) -> GalaxyComponents:
    """Decompose `stamps`, which must be the output of `normalise_stamps`."""
    smoothed, positions = ops.blur_images(stamps, 1.0), ops.create_pixel_grid(stamps)
    noise = ops.estimate_sky_and_noise(smoothed)[1].clamp(min=0.005)
    power = (smoothed.relu() / noise).square()
    is_bright = power / (power + 30)
    # Blur only the faint pixels.
    source = torch.lerp(ops.blur_images(stamps, 2.0), stamps, is_bright)
    centre, size, major_axis, axis_ratio = _compute_adaptive_moments(
        (smoothed - noise).clamp(0, 0.6)
    )
    offsets = (positions - centre) * (major_axis.conj() / size)
    radius2 = offsets.real.square() + (offsets.imag / axis_ratio.sqrt()).square()
    window = ops.evaluate_gaussian(
        (radius2 / 13).square() + (ops.abs_squared(positions) / 0.85) ** 6
    )
    flux = source * window
    # Removing the galaxy also removes its noise, so fill that region with noise from the corners.
    half = stamps.shape[-1] // 2
    corner_noise = (stamps - smoothed).roll((half, half), (2, 3)).clamp(-6 * noise, 6 * noise)
    residual = stamps - flux + corner_noise * window * is_bright
    return GalaxyComponents(flux, residual, noise, centre, size, major_axis, axis_ratio)


def normalise_stamps(stamps: Tensor) -> Tensor:
    """Scale greyscale `stamps` so that the sky is 0 and the peak of the central source is 1."""
    smoothed = ops.blur_images(stamps, 1.0)
    sky, _ = ops.estimate_sky_and_noise(smoothed)
    central_window = ops.evaluate_gaussian(
        (ops.abs_squared(ops.create_pixel_grid(stamps)) / 0.1).square()
    )
    return (stamps - sky) / ops.compute_peak((smoothed - sky) * central_window)


def _compute_adaptive_moments(flux: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the centre, size, major axis and axis ratio of `flux`.

    They are adaptive second moments (Bernstein and Jarvis 2002) with a circular weight.
    """
    x = ops.create_pixel_grid(flux).real[0]
    powers = torch.stack([torch.ones_like(x), x, x * x])
    centre = torch.zeros(len(flux), 2, 1, device=flux.device)
    size = torch.full((len(flux), 1, 1), 0.2, device=flux.device)
    for _ in range(4):
        weights = ops.evaluate_gaussian(((x - centre) / (1.2 * size)).square())[:, :, None] * powers
        sums = weights[:, 1] @ (flux[:, 0] + 1e-9) @ weights[:, 0].mT  # [power of y, power of x]
        sums = sums / sums[:, :1, :1]
        mean_x, mean_y = sums[:, 0, 1], sums[:, 1, 0]
        xx, yy = sums[:, 0, 2] - mean_x**2, sums[:, 2, 0] - mean_y**2
        ellipticity = torch.complex(xx - yy, 2 * (sums[:, 1, 1] - mean_x * mean_y))
        major, minor = (xx + yy + ellipticity.abs()) / 2, (xx + yy - ellipticity.abs()) / 2
        size = (1.2 * major.clamp(min=0).sqrt()).clamp(MIN_GALAXY_SIZE, MAX_GALAXY_SIZE)[
            :, None, None
        ]
        centre = torch.stack([mean_x, mean_y], 1).clamp(-0.25, 0.25)[..., None]
    axis_ratio = (minor / major.clamp(min=1e-9)).clamp(0.05, 1) ** 0.6
    shape = (
        torch.complex(centre[:, 0], centre[:, 1]),
        size,
        ops.to_phasor(ellipticity.angle() / 2),
        axis_ratio,
    )
    return tuple(tensor.reshape(-1, 1, 1, 1) for tensor in shape)  # type: ignore[return-value]
