"""Rotations of Q and U as a spin-2 field, in the HEALPix (COSMO) convention.

The functions modify (N, channels) arrays in place. The channels are I, Q and U for each band.
"""

import numpy as np


def refer_to_pole(
    values: np.ndarray, vectors: np.ndarray, old_pole: np.ndarray, new_pole: np.ndarray
) -> None:
    """Refer Q and U at (N, 3) `vectors` to the meridians of `new_pole` instead of `old_pole`."""
    cosine = old_pole @ new_pole - (vectors @ old_pole) * (vectors @ new_pole)
    sine = vectors @ np.cross(old_pole, new_pole)
    _rotate_stokes(values, np.arctan2(sine, cosine))


def transport_to_parents(values: np.ndarray, vectors: np.ndarray, centres: np.ndarray) -> None:
    """Parallel-transport Q and U from `vectors` to nearby `centres`. This matters near a pole."""
    lon = np.angle((centres[:, 0] + 1j * centres[:, 1]) * (vectors[:, 0] - 1j * vectors[:, 1]))
    _rotate_stokes(values, lon * (vectors[:, 2] + centres[:, 2]) / 2)


def _rotate_stokes(values: np.ndarray, angle: np.ndarray) -> None:
    """Rotate the reference axes by `angle`, anticlockwise as seen from outside the sphere."""
    rotated = (values[:, 1::3] + 1j * values[:, 2::3]) * np.exp(-2j * angle)[:, None]
    values[:, 1::3], values[:, 2::3] = rotated.real, rotated.imag
