"""Injection of synthetic mergers, clumps, rings and lenses into real galaxies.

Each injection takes the `host` galaxies and `other` real galaxies as source material, and returns
the flux that replaces the host's. The stamp's noise and neighbours are unchanged, so they carry no
information about the label. Lengths are in units of the host's size, and brightness is in units of
its peak.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from anomaly.models.encoder import image_operations as ops
from anomaly.models.encoder.image_operations import (
    draw_bernoulli,
    draw_direction,
    draw_log_uniform,
    draw_uniform,
)
from anomaly.models.encoder.segmentation import GalaxyComponents

Injection = Callable[[GalaxyComponents, GalaxyComponents], Tensor]


def inject_pair(host: GalaxyComponents, other: GalaxyComponents) -> Tensor:
    """Add a close companion, whose size grows with its distance. Tides may distort both."""
    z, like = host.compute_offsets(), host.flux
    distance = draw_log_uniform(like, 0.9, 4.5).minimum(0.7 / host.size)
    scale = draw_log_uniform(like, 0.45, 1.1) * (distance / 2).clamp(min=1) ** 0.6
    position = draw_direction(like) * distance * ((1 + scale) / 1.4).clamp(max=1.2)
    position = torch.complex(position.real, position.imag * host.axis_ratio.sqrt())
    z = z * draw_uniform(like, 1.0, 1.3) + position * draw_uniform(like, 0, 0.4) / distance
    strength = draw_uniform(like, 0, 0.7)
    companion_offsets = z - position
    companion_offsets = (
        (companion_offsets + _draw_tidal_displacement(host, companion_offsets) * strength)
        * draw_direction(like)
        / scale
    )
    companion = other.sample_flux(companion_offsets) * draw_log_uniform(like, 0.4, 1.1).maximum(
        5 * host.noise
    )
    flux = _blend_images(
        host.sample_flux(z + _draw_tidal_displacement(host, z) * strength), companion
    )
    return _blend_images(flux, _draw_tidal_tail(host, z) * draw_bernoulli(like, 0.3))


def inject_disturbance(host: GalaxyComponents, other: GalaxyComponents) -> Tensor:
    """Distort the host, and add a tidal tail or off-centre debris."""
    z, like = host.compute_offsets(), host.flux
    z = z * draw_uniform(like, 1.0, 1.3)
    z = z + _draw_tidal_displacement(host, z) * draw_uniform(like, 0.5, 1.2)
    flux = host.sample_flux(z) * _draw_texture(host, 10, draw_uniform(like, 0, 0.35))
    position = draw_direction(like) * draw_uniform(like, 0.7, 1.8)
    debris = other.sample_flux((z - position) * draw_direction(like) / draw_uniform(like, 0.6, 1.1))
    debris = debris.clamp(max=0.6) * draw_uniform(like, 0.3, 1.0) * _draw_texture(host, 14, 0.3)
    has_tail = draw_bernoulli(like, 0.6)
    flux = _blend_images(flux, debris * (~has_tail | draw_bernoulli(like, 0.3)))
    return _blend_images(flux, _draw_tidal_tail(host, z) * has_tail)


def inject_clumps(host: GalaxyComponents, other: GalaxyComponents) -> Tensor:
    """Add star-forming clumps to the disc, and suppress the bulge."""
    like, count = host.flux, 10
    positions = draw_direction(like, count) * draw_uniform(like, 0.2, 5, count).sqrt()
    positions = torch.complex(positions.real, positions.imag * host.axis_ratio)
    brightness = draw_log_uniform(like, 0.35, 1, count) * _draw_prefix_mask(like, 3, count)
    width = (host.size * draw_uniform(like, 0.05, 0.16)).clamp(min=1.3 / like.shape[-1])
    knots = _render_gaussians(
        host, positions, width * draw_uniform(like, 0.8, 1.3, count), brightness
    )
    saturation = draw_log_uniform(like, 0.4, 3)
    disc = (
        saturation
        * (host.flux / saturation).tanh()
        * _draw_texture(host, 24, draw_uniform(like, 0.05, 0.25))
    )
    return disc + knots * draw_log_uniform(like, 0.2, 0.8).maximum(7 * host.noise)


def inject_ring(host: GalaxyComponents, other: GalaxyComponents) -> Tensor:
    """Add a ring around the host's core, in the plane of its disc and separated by a gap."""
    z, like = host.compute_offsets(), host.flux
    radius = draw_uniform(like, 1.1, 2.3).minimum(0.7 / host.size).maximum(0.16 / host.size)
    axis_ratio = (host.axis_ratio * draw_uniform(like, 0.8, 1.2)).clamp(0.4, 1)
    plane = z - draw_direction(like) * radius * draw_uniform(like, 0, 0.4) ** 2
    plane = plane * ops.to_phasor(draw_uniform(like, -0.2, 0.2))
    plane = torch.complex(plane.real, plane.imag / axis_ratio) / radius
    r = ops.abs_squared(plane).sqrt()
    width = draw_uniform(like, 0.1, 0.24)
    annulus = ops.evaluate_gaussian(((r - 1) / width).square())
    annulus = annulus * _draw_texture(host, 9, draw_uniform(like, 0, 0.25))
    bar = ops.evaluate_gaussian(
        ops.abs_squared(plane / 0.55) + ((plane * draw_direction(like)).imag / 0.2).square()
    )
    gap = ops.evaluate_gaussian(((r - 0.65) / 0.2).square()) * (1 - bar * draw_bernoulli(like, 0.5))
    core = host.sample_flux(z * draw_uniform(like, 1.0, 1.5)) * (
        1 - draw_uniform(like, 0.1, 0.5) * gap
    )
    disc = ops.evaluate_gaussian((r / 1.05) ** 6) * draw_uniform(like, 0, 1.2)
    amplitude = draw_log_uniform(like, 0.05, 0.25).maximum(2 * host.noise)
    return core + amplitude * (annulus + disc)


def inject_galaxy_lens(host: GalaxyComponents, other: GalaxyComponents) -> Tensor:
    """Lens `other` by the host, modelled as a singular isothermal sphere with external shear."""
    like = host.flux
    z = host.compute_offsets()
    einstein_radius = draw_uniform(like, 0.17, 0.55) / host.size
    x = z / einstein_radius
    shear = draw_direction(like) * draw_uniform(like, 0.02, 0.2)
    source = x - x * (ops.abs_squared(x) + 1e-3).rsqrt() - shear * x.conj()
    size = draw_log_uniform(like, 0.05, 0.16)
    source = (source - draw_direction(like) * draw_uniform(like, 0.05, 0.55)) / size
    arcs = _draw_background_source(other, source)
    deflector = host.sample_flux(z * (draw_uniform(like, 2.2, 4) / einstein_radius).clamp(min=1))
    return deflector + arcs * draw_log_uniform(like, 0.2, 0.9).maximum(4 * host.noise)


def inject_cluster_arc(host: GalaxyComponents, other: GalaxyComponents) -> Tensor:
    """Stretch the host into a cluster arc, optionally with a cluster member and a second arc."""
    like = host.flux
    z = (
        ops.create_pixel_grid(like)
        - host.centre
        - draw_direction(like) * draw_uniform(like, 0, 0.15)
    )
    z = z * draw_direction(like)  # the cluster lies towards -x
    radius, length = draw_log_uniform(like, 0.4, 4), draw_log_uniform(like, 0.14, 0.5)
    width = (length / draw_log_uniform(like, 2.5, 12)).clamp(min=0.022)
    from_cluster = z + radius
    tangential = radius * torch.atan2(from_cluster.imag, from_cluster.real) / length
    radial = ops.abs_squared(from_cluster).sqrt() - radius
    arc = _draw_background_source(host, torch.complex(tangential, radial / width))
    arc = (
        arc
        * _draw_texture(host, 28, draw_uniform(like, 0.1, 0.45))
        * draw_log_uniform(like, 0.8, 2)
    )
    second_radial = (radial - draw_uniform(like, -0.6, 0.6)) / width.clamp(max=0.04)
    second_arc = other.sample_flux(
        torch.complex(1.5 * tangential + draw_uniform(like, -2, 2), second_radial)
    )
    second_arc = second_arc * draw_uniform(like, 0.15, 0.6) * draw_bernoulli(like, 0.4)
    position = -draw_uniform(like, 0.25, 1.1) * ops.to_phasor(draw_uniform(like, -0.9, 0.9))
    r2 = (
        ops.abs_squared(z - position)
        / (draw_log_uniform(like, 0.03, 0.1) * (0.5 + position.abs())).square()
    )
    member = 1.5 * (draw_log_uniform(like, 0.7, 3) / (1 + r2)).tanh() * draw_bernoulli(like, 0.6)
    return arc + second_arc + member


def inject_unrelated_source(host: GalaxyComponents, other: GalaxyComponents) -> Tensor:
    """Add a source that is not a peculiarity: a star, or a small or well-separated galaxy."""
    z, like = host.compute_offsets(), host.flux
    scale = draw_log_uniform(like, 0.2, 0.7)
    position = draw_direction(like) * (draw_uniform(like, 1.0, 3.5) + 6 * scale)
    galaxy = other.sample_flux((z - position) * draw_direction(like) / scale) * draw_log_uniform(
        like, 0.2, 1.3
    )
    width = draw_log_uniform(like, 1.4, 6) / like.shape[-1]
    r2 = (
        ops.abs_squared(z - draw_direction(like) * draw_uniform(like, 1.2, 4))
        * (host.size / width).square()
    )
    saturation = draw_uniform(like, 1, 2)
    star = saturation * (draw_log_uniform(like, 0.3, 3) / (1 + r2 / 3).square()).tanh()
    is_star = draw_bernoulli(like, 0.5)
    flux = host.sample_flux(z * draw_log_uniform(like, 0.9, 1.4))
    return flux + torch.where(is_star, star, galaxy)


def inject_spiral_arms(host: GalaxyComponents, other: GalaxyComponents) -> Tensor:
    """Add two regular spiral arms, as a negative example for rings, tails and arcs."""
    z, like = host.compute_offsets() * draw_log_uniform(host.flux, 0.85, 1.3), host.flux
    x, y = z.real, z.imag / host.axis_ratio
    r2 = x.square() + y.square()
    winding = draw_uniform(like, 1.0, 2.5) * (2 * draw_bernoulli(like, 0.5) - 1)
    phase = 2 * torch.atan2(y, x) + winding * (r2 + 0.2).log() + draw_uniform(like, 0, 6.3)
    return host.sample_flux(z) * (1 + draw_uniform(like, 0, 0.55) * phase.cos() * r2 / (r2 + 0.6))


KIND_BY_INJECTION: dict[Injection, str] = {  # the kind of peculiarity that each produces
    inject_pair: "merger",
    inject_disturbance: "merger",
    inject_clumps: "clumpy",
    inject_ring: "ring",
    inject_galaxy_lens: "lens",
    inject_cluster_arc: "lens",
}
INJECTIONS = (*KIND_BY_INJECTION, inject_unrelated_source, inject_spiral_arms)


def inject_features(galaxies: GalaxyComponents) -> tuple[Tensor, Tensor]:
    """Apply each of `INJECTIONS` to an equal fraction of `galaxies`.

    Returns:
        The modified stamps, and the (B,) index in `INJECTIONS` of the one applied to each.
    """
    count, others = len(galaxies.flux), galaxies.roll_rows()
    starts = [-(-count * index // len(INJECTIONS)) for index in range(len(INJECTIONS) + 1)]
    fluxes = [
        inject(galaxies.select_rows(slice(*bounds)), others.select_rows(slice(*bounds)))
        for inject, bounds in zip(INJECTIONS, pairwise(starts), strict=True)
    ]
    injection_indices = torch.arange(count, device=galaxies.flux.device) * len(INJECTIONS) // count
    return torch.cat(fluxes) + galaxies.residual, injection_indices


def _blend_images(first: Tensor, second: Tensor) -> Tensor:
    """Add two stretched images, sublinearly where both are bright."""
    return first + second - 0.9 * first.relu() * second.relu() / (first + second).clamp(min=0.5)


def _draw_tidal_displacement(host: GalaxyComponents, z: Tensor) -> Tensor:
    """Draw a displacement field that vanishes at the nucleus: bend, lopsided and random terms."""
    like, r2 = host.flux, ops.abs_squared(z)
    z = z * (1 + r2 / 12).rsqrt()
    bend = draw_direction(like) * draw_uniform(like, 0, 0.22) * z * z
    lopsided = draw_direction(like) * draw_uniform(like, 0.05, 0.25) * ops.abs_squared(z)
    random = torch.complex(*ops.draw_random_field(like, 9, 2).split(1, 1))
    return bend + lopsided + 0.3 * random * (r2 / (r2 + 1))


def _draw_tidal_tail(host: GalaxyComponents, z: Tensor) -> Tensor:
    """Draw a curved stream that starts at the host's edge, then widens and fades."""
    like = host.flux
    outwards = draw_direction(like)
    start = outwards * draw_uniform(like, 0.3, 1.2)
    u = (z - start) * (outwards * ops.to_phasor(draw_uniform(like, -1.2, 1.2))).conj()
    along = u.real / draw_uniform(like, 1.5, 3.5)
    across = u.imag - draw_uniform(like, -0.3, 0.3) * u.real.square()
    width = draw_uniform(like, 0.15, 0.45) * (1 + 0.4 * along.abs())
    stream = ops.evaluate_gaussian(
        (across / width).square() + (1.8 * along - 0.8).square().square()
    )
    amplitude = draw_log_uniform(like, 0.12, 0.5).maximum(3 * host.noise)
    return stream * _draw_texture(host, 18, draw_uniform(like, 0.1, 0.4)) * amplitude


def _draw_background_source(galaxy: GalaxyComponents, offsets: Tensor) -> Tensor:
    """Sample `galaxy` at `offsets` and add a few clumps, as in the distant sources of arcs."""
    like = galaxy.flux
    offsets = offsets * draw_direction(like)
    flux = galaxy.sample_flux(torch.complex(offsets.real, offsets.imag * galaxy.axis_ratio.sqrt()))
    knots = offsets - draw_direction(like, 3) * draw_uniform(like, 0.3, 1.5, 3)
    knots = ops.evaluate_gaussian(ops.abs_squared(knots) / draw_uniform(like, 0.2, 0.45, 3) ** 2)
    knots = knots * draw_uniform(like, 0, 0.8, 3)
    flux = flux * draw_uniform(like, 0.5, 1) + knots.sum(1, keepdim=True)
    return ops.blur_images(flux / ops.compute_peak(flux).clamp(min=0.3), 0.6)


def _render_gaussians(
    host: GalaxyComponents, offsets: Tensor, width: Tensor, brightness: Tensor
) -> Tensor:
    """Sum (B, count, 1, 1) Gaussians. `width` is in units of half the stamp's width."""
    axis = ops.create_pixel_grid(host.flux).real[0]
    centres = host.centre + offsets * host.major_axis * host.size
    profile_x, profile_y = (
        ops.evaluate_gaussian(((axis - coordinate) / width).square())
        for coordinate in (centres.real, centres.imag)
    )
    return ((profile_y * brightness)[:, :, 0].mT @ profile_x[:, :, 0])[:, None]


def _draw_prefix_mask(like: Tensor, min_count: int, count: int) -> Tensor:
    """Draw a (B, count, 1, 1) mask in which the first `min_count` to `count` entries are true."""
    return torch.arange(count, device=like.device)[:, None, None] < draw_uniform(
        like, min_count - 0.5, count
    )


def _draw_texture(host: GalaxyComponents, cells: int, contrast: float | Tensor) -> Tensor:
    """Draw a log-normal random field, for use as a multiplicative texture."""
    return (contrast * ops.draw_random_field(host.flux, cells)).exp()
