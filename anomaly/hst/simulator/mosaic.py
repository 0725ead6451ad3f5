"""Simulation of a Hubble mosaic of any size, with peculiar features in some galaxies."""

from pathlib import Path

import numpy as np
import pandas as pd
from astropy.io import fits
from astropy.wcs import WCS

from anomaly.hst.readers.astrometry import pixels_to_icrs
from anomaly.hst.simulator.peculiar_features import SHAPES, InjectedSource
from anomaly.hst.simulator.profiles import (
    ORDINARY_KINDS,
    add_at_position,
    render_ordinary_galaxy,
    render_star,
)
from anomaly.progress import track_progress

PIXEL_ARCSEC = 0.06
SKY, NOISE = 0.02, 0.004  # electrons per second
STRENGTHS = (8.0, 16.0, 32.0)
# Each square cell holds one source, whose flux extends at most into the adjacent cells.
CELL_PX = 144
_INJECTED_FRACTION, _STAR_FRACTION = 0.03, 0.04


def simulate_mosaic(path: Path, side_px: int, seed: int) -> pd.DataFrame:
    """Write a simulated FITS mosaic, one row of cells at a time.

    Args:
        path: The output file.
        side_px: The width and height.
        seed: The random seed.

    Returns:
        The `ra`, `dec`, `kind` and `strength` of each galaxy with an injected feature.
    """
    rng = np.random.default_rng(seed)
    cells_per_side = -(-side_px // CELL_PX)
    features = _choose_injected_cells(rng, side_px // CELL_PX)
    wcs, psf, injected = _make_wcs(side_px), render_star(), []
    # Three rows of cells: the current one, and the two that its sources extend into.
    strip = np.zeros((3 * CELL_PX, side_px), np.float32)
    with fits.StreamingHDU(str(path), _make_header(wcs, side_px)) as file:
        for row in track_progress(range(cells_per_side + 1), "Simulating", unit="strip", delay=2):
            for column in range(cells_per_side if row < cells_per_side else 0):
                x, y = (rng.uniform(0.25, 0.75, 2) * CELL_PX).astype(int).tolist()
                x += column * CELL_PX
                if (row, column) in features:
                    flux = _render_peculiar_galaxy(rng, *features[row, column])
                    injected.append((x, y + row * CELL_PX, *features[row, column]))
                else:
                    flux = _render_ordinary_source(rng, psf)
                add_at_position(strip, flux, x, y + CELL_PX)
            if row:
                finished_rows = strip[: min(CELL_PX, side_px - (row - 1) * CELL_PX)]
                # Bright pixels have photon noise as well as the sky's.
                scatter = np.sqrt(1 + finished_rows / 100) * rng.standard_normal(
                    finished_rows.shape, np.float32
                )
                file.write(SKY + NOISE * (finished_rows + scatter))
            strip = np.concatenate([strip[CELL_PX:], np.zeros_like(strip[:CELL_PX])])
    truth = pd.DataFrame(injected, columns=["x", "y", "kind", "strength"])
    ra, dec = pixels_to_icrs(wcs, truth["x"], truth["y"])
    return truth.assign(ra=ra, dec=dec)[["ra", "dec", "kind", "strength"]]


def _choose_injected_cells(
    rng: np.random.Generator, cells_per_side: int
) -> dict[tuple[int, int], tuple[str, float]]:
    """Return the kind and strength of the feature in each chosen inner cell, by (row, column)."""
    inner_width = cells_per_side - 2
    count = len(STRENGTHS) * max(1, round(_INJECTED_FRACTION * cells_per_side**2 / len(STRENGTHS)))
    kinds = list(SHAPES)
    return {
        (1 + cell // inner_width, 1 + cell % inner_width): (
            kinds[index % len(kinds)],
            STRENGTHS[index % len(STRENGTHS)],
        )
        for index, cell in enumerate(rng.choice(inner_width**2, count, replace=False).tolist())
    }


def _render_ordinary_source(rng: np.random.Generator, psf: np.ndarray) -> np.ndarray:
    """Render a star or an ordinary galaxy, in units of the noise."""
    if rng.random() < _STAR_FRACTION:
        return psf * 10 ** rng.uniform(1.3, 4)
    return _render_random_galaxy(rng)


def _render_random_galaxy(rng: np.random.Generator) -> np.ndarray:
    kind = rng.choice(ORDINARY_KINDS, p=(0.3, 0.3, 0.25, 0.15))
    half_light_px = np.clip(rng.lognormal(np.log(6), 0.4), 2.5, 16)
    peak = np.clip(rng.lognormal(np.log(40), 0.8), 8, 600) * (2 if kind == "elliptical" else 1)
    return float(peak) * render_ordinary_galaxy(rng, kind, float(half_light_px))


def _render_peculiar_galaxy(rng: np.random.Generator, kind: str, strength: float) -> np.ndarray:
    """Render an ordinary galaxy plus a feature of `kind` with a peak of `strength` σ."""
    flux = np.zeros((141, 141), np.float32)
    add_at_position(flux, _render_random_galaxy(rng), 70, 70)
    source = InjectedSource(kind, 0, 0, rng.uniform(14, 26), strength, int(rng.integers(2**32)))
    add_at_position(flux, source.render(), 70, 70)
    return flux


def _make_wcs(side_px: int) -> WCS:
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = ["RA---TAN", "DEC--TAN"]
    wcs.wcs.crval = [160.0, 20.0]
    wcs.wcs.crpix = [(side_px + 1) / 2] * 2
    wcs.wcs.cdelt = [-PIXEL_ARCSEC / 3600, PIXEL_ARCSEC / 3600]
    return wcs


def _make_header(wcs: WCS, side_px: int) -> fits.Header:
    header = fits.Header(
        {"SIMPLE": True, "BITPIX": -32, "NAXIS": 2, "NAXIS1": side_px, "NAXIS2": side_px}
    )
    header.update(wcs.to_header(), BUNIT="ELECTRONS/S", OBJECT="simulated")
    return header
