"""Injects the simulator's anomalies into copies of the user's maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from anomaly.errors import InputError
from anomaly.geometry import build_positions_from_galactic, to_lon_lat
from anomaly.sky.maps.bands import get_beam_arcmin, get_channel
from anomaly.sky.maps.healpix import compute_observed_fwhm_deg, get_rotation_from_galactic
from anomaly.sky.patches.modified_bands import save_band
from anomaly.sky.patches.preparation import Preparation
from anomaly.sky.simulator.anomaly_kinds import KINDS
from anomaly.sky.simulator.injection import (
    SPACING_FWHMS,
    InjectionTarget,
    inject_anomalies,
    select_separated_positions,
)

MAX_COUNT_PER_STRENGTH = 50


def write_injected_bands(
    directory: Path,
    preparation: Preparation,
    positions: np.ndarray,
    area_deg2: float,
    strengths: Sequence[float],
    resolution_deg: float,
    rng: np.random.Generator,
) -> None:
    """Save the smoothed bands with injected sources, and `truth.csv`, in `directory`."""
    targets = _create_targets(preparation, preparation.smooth_bands())
    truth = inject_random_anomalies(
        targets, preparation.frame, positions, area_deg2, strengths, resolution_deg, rng
    )
    for band_index, target in enumerate(targets):
        save_band(directory, band_index, target.values)
    truth.to_csv(directory / "truth.csv", index=False)


def inject_random_anomalies(
    targets: Sequence[InjectionTarget],
    frame: str,
    positions: np.ndarray,
    area_deg2: float,
    strengths: Sequence[float],
    resolution_deg: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Inject equally many sources per strength at (N, 3) Galactic `positions`; return the truth."""
    capacity = area_deg2 / (SPACING_FWHMS * resolution_deg) ** 2 / 4
    centres = select_separated_positions(
        positions,
        len(strengths) * int(np.clip(capacity / len(strengths), 1, MAX_COUNT_PER_STRENGTH)),
        resolution_deg,
    )
    count_per_strength = len(centres) // len(strengths)
    if count_per_strength == 0:
        raise InputError(
            f"strengths: the searched area is too small for {len(strengths)} values. Use fewer."
        )
    centres = centres[: count_per_strength * len(strengths)]
    kinds = np.repeat(
        np.resize(rng.permutation(list(KINDS)), count_per_strength), len(strengths)
    ).tolist()
    frame_centres = centres @ get_rotation_from_galactic(frame)
    truth = inject_anomalies(
        targets, frame_centres, kinds, list(strengths) * count_per_strength, resolution_deg, rng
    )
    return truth.assign(**build_positions_from_galactic(*to_lon_lat(centres)))


def read_truth(directory: Path) -> pd.DataFrame:
    return pd.read_csv(directory / "truth.csv")


def _create_targets(
    preparation: Preparation, bands: Mapping[str, np.ndarray]
) -> list[InjectionTarget]:
    targets = []
    for band, file in preparation.files.items():
        channel = get_channel(file)
        fwhm_deg = np.hypot(
            compute_observed_fwhm_deg(get_beam_arcmin(file), file.nside), preparation.smooth_deg
        )
        values = np.array(bands[band])
        targets.append(InjectionTarget(values, fwhm_deg, channel, False, preparation.smooth_deg))
    return targets
