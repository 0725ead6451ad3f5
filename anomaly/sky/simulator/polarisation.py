"""Simulates Q and U, with anomalies that are absent from the intensity."""

from collections.abc import Mapping
from dataclasses import replace

import healpy as hp
import numpy as np
import pandas as pd

from anomaly.geometry import SkyIndex
from anomaly.sky.simulator.diffuse import DiffuseSky
from anomaly.sky.simulator.injection import (
    InjectionTarget,
    inject_anomalies,
    select_separated_positions,
)
from anomaly.sky.simulator.instrument import draw_noise

_KINDS = ("radio_source", "arc", "spot")
_MIN_STRENGTH, _MAX_STRENGTH = 5.0, 28.0


def simulate_polarisation(
    diffuse: DiffuseSky,
    depth: np.ndarray,
    intensities: Mapping[int, InjectionTarget],
    occupied_centres: np.ndarray,
    resolution_deg: float,
    seed: int,
) -> tuple[dict[int, list[np.ndarray]], pd.DataFrame]:
    """Return each band's NESTED Q and U, and the truth table of the polarised anomalies."""
    rng, stokes = np.random.default_rng([seed, 2]), {}
    for ghz, target in intensities.items():
        assert target.channel is not None
        sky = hp.reorder(diffuse.observe_polarised(target.channel, seed), r2n=True)
        stokes[ghz] = [
            component + 2**0.5 * draw_noise(target.channel, depth, rng) for component in sky
        ]

    count = -(-len(occupied_centres) // 5)
    positions = rng.normal(size=(100 * count, 3))
    positions /= np.linalg.norm(positions, axis=1, keepdims=True)
    # Avoid the Galactic plane, and the poles, where the axes of Q and U rotate rapidly.
    positions = positions[(np.abs(positions[:, 2]) > 0.35) & (np.abs(positions[:, 2]) < 0.9)]
    isolation_order = np.argsort(-SkyIndex(occupied_centres).find_nearest(positions)[0])
    centres = select_separated_positions(positions[isolation_order], count, resolution_deg)
    kinds = np.resize(_KINDS, len(centres))
    strengths = _MIN_STRENGTH * (_MAX_STRENGTH / _MIN_STRENGTH) ** rng.random(len(centres))
    tables = []
    for component in range(2):  # half are polarised in Q, and half in U
        targets = [
            replace(target, values=stokes[ghz][component]) for ghz, target in intensities.items()
        ]
        sources = (
            centres[component::2],
            kinds[component::2].tolist(),
            strengths[component::2].tolist(),
        )
        tables.append(inject_anomalies(targets, *sources, resolution_deg, rng))
    truth = pd.concat(tables, ignore_index=True)
    return stokes, truth.assign(kind="polarised_" + truth["kind"].astype(str))
