"""A seeded Planck-like sky with injected anomalies, written as real FITS files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import healpy as hp
import numpy as np
import pandas as pd
from astropy.io import fits
from pydantic import Field

from anomaly.errors import InputError
from anomaly.geometry import to_unit_vectors
from anomaly.io.files import write_atomically, write_text
from anomaly.progress import track_progress
from anomaly.sky.maps.channels import PLANCK
from anomaly.sky.maps.healpix import compute_observed_fwhm_deg
from anomaly.sky.patches.geometry import compute_default_resolution_deg
from anomaly.sky.simulator.anomaly_kinds import KINDS
from anomaly.sky.simulator.diffuse import DiffuseSky
from anomaly.sky.simulator.injection import (
    InjectionTarget,
    inject_anomalies,
    select_separated_positions,
)
from anomaly.sky.simulator.instrument import PointSources, draw_noise, draw_noise_depth
from anomaly.sky.simulator.polarisation import simulate_polarisation
from anomaly.validation import NonNegativeInt, validate_value

log = logging.getLogger(__name__)

BANDS = tuple(PLANCK)
STRENGTH_RANGE = (3.5, 28.0)  # from marginal to obvious; drawn log-uniformly
GALACTIC_CUT_DEG = 5.0
UNMASKED_FRACTION = 0.78


def compute_default_anomaly_count(nside: int) -> int:
    """Return 320 at full resolution, and fewer at a coarser `nside`, where anomalies are larger."""
    return max(len(KINDS), round(320 * (0.15 / compute_default_resolution_deg(nside)) ** 1.5))


def _validate_settings(nside: int, seed: int, anomalies: int | None, bands: Sequence[int]) -> None:
    validate_value("data.nside", nside, Literal[*(2**order for order in range(3, 13))])
    validate_value("data.seed", seed, NonNegativeInt)
    if anomalies is not None:
        max_count = 10 * compute_default_anomaly_count(nside)
        validate_value("data.anomalies", anomalies, Annotated[int, Field(ge=0, le=max_count)])
    if not bands or not set(bands) <= set(BANDS):
        raise InputError(f"data.bands={list(bands)}: must be a subset of {list(BANDS)}.")


def simulate_sky(
    directory: Path,
    nside: int,
    seed: int,
    anomalies: int | None = None,
    bands: Sequence[int] = BANDS,
    *,
    point_sources: bool = True,
    polarised: bool = False,
) -> None:
    """Write `band_070.fits` to `band_857.fits`, `mask.fits` (1 keeps) and `truth.csv`.

    The background depends only on `seed` and `nside`, not on `anomalies` or the other bands.

    Args:
        directory: The output directory.
        nside: The HEALPix resolution, a power of two from 8 to 4096.
        seed: Seeds the background and the anomalies.
        anomalies: The number to inject. None scales it with `nside`.
        bands: The Planck frequencies to simulate, in GHz.
        point_sources: Add faint radio and dusty galaxies.
        polarised: Add Q and U, with 20% more anomalies that appear only in those.

    Raises:
        InputError: An argument is out of range.
    """
    _validate_settings(nside, seed, anomalies, bands)
    log.info("Simulating %d bands at Nside %d", len(bands), nside)
    resolution_deg = compute_default_resolution_deg(nside)
    rng = np.random.default_rng([seed, 0])
    diffuse = DiffuseSky(nside, rng)
    sources = PointSources(nside, resolution_deg, rng)
    depth = draw_noise_depth(nside, rng)
    ring_index = hp.nest2ring(nside, np.arange(12 * nside**2))

    targets = {}
    for ghz in track_progress(sorted(set(bands)), "Simulating", unit="band"):
        channel = PLANCK[ghz]
        values = diffuse.observe(channel)[ring_index]
        values += draw_noise(channel, depth, np.random.default_rng([seed, ghz]))
        if point_sources:
            sources.add_to(values, channel)
        targets[ghz] = InjectionTarget(
            values, compute_observed_fwhm_deg(channel.beam_arcmin, nside), channel
        )

    count = compute_default_anomaly_count(nside) if anomalies is None else anomalies
    centres = select_separated_positions(
        _draw_off_plane_vectors(20 * count, resolution_deg, rng), count, resolution_deg
    )
    kinds = np.resize(list(KINDS), len(centres)).tolist()
    strengths = _draw_stratified_strengths(len(centres), rng).tolist()
    truth = inject_anomalies(list(targets.values()), centres, kinds, strengths, resolution_deg, rng)

    stokes: dict[int, list[np.ndarray]] = {ghz: [] for ghz in targets}
    if polarised:
        stokes, polarised_truth = simulate_polarisation(
            diffuse, depth, targets, centres, resolution_deg, seed
        )
        truth = pd.concat([truth, polarised_truth], ignore_index=True)

    galaxy = diffuse.compute_galaxy_map(max(2.0, resolution_deg))[ring_index]
    mask = (galaxy < np.quantile(galaxy[::16], UNMASKED_FRACTION)).astype(np.float32)
    mask[sources.find_masked_pixels(2 * resolution_deg)] = 0

    directory.mkdir(parents=True, exist_ok=True)
    for ghz, target in targets.items():
        stokes_maps = zip("IQU", [target.values, *stokes[ghz]], strict=False)
        columns = [
            fits.Column(f"{s}_STOKES", "E", PLANCK[ghz].unit, array=a) for s, a in stokes_maps
        ]
        _write_map(directory / f"band_{ghz:03d}.fits", columns, nside, {"FREQ": str(ghz)})
    _write_map(directory / "mask.fits", [fits.Column("TMASK", "E", array=mask)], nside, {})
    write_text(directory / "truth.csv", truth.to_csv(index=False, float_format="%.5f"))


def _draw_off_plane_vectors(
    count: int, resolution_deg: float, rng: np.random.Generator
) -> np.ndarray:
    min_sin_lat = np.sin(np.radians(GALACTIC_CUT_DEG + min(5 * resolution_deg, 25)))
    sine = rng.uniform(min_sin_lat, 1, count) * rng.choice([-1, 1], count)
    return to_unit_vectors(rng.uniform(0, 360, count), np.degrees(np.arcsin(sine)))


def _draw_stratified_strengths(count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw strengths such that each kind spans the full range in every simulation."""
    levels = np.empty(count)
    for kind_index in range(len(KINDS)):
        kind_levels = levels[kind_index :: len(KINDS)]
        kind_levels[:] = (
            rng.permutation(len(kind_levels)) + rng.uniform(size=len(kind_levels))
        ) / max(len(kind_levels), 1)
    return STRENGTH_RANGE[0] * (STRENGTH_RANGE[1] / STRENGTH_RANGE[0]) ** levels


def _write_map(
    path: Path, columns: list[fits.Column], nside: int, keywords: dict[str, str]
) -> None:
    table = fits.BinTableHDU.from_columns(columns)
    table.header.update(
        PIXTYPE="HEALPIX",
        ORDERING="NESTED",
        COORDSYS="GALACTIC",
        NSIDE=nside,
        FIRSTPIX=0,
        LASTPIX=12 * nside**2 - 1,
        INDXSCHM="IMPLICIT",
        POLCCONV="COSMO",
        BAD_DATA=hp.UNSEEN,
    )
    table.header.update(keywords)
    with write_atomically(path) as temporary_path:
        table.writeto(temporary_path)
