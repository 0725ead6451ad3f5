"""Source detection in one tile with sep, and merging of the fragments of a galaxy."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd
import sep
from pydantic import Field
from scipy import ndimage
from scipy.spatial import KDTree

from anomaly.hst.stamps.stretch import (
    compute_significance,
    estimate_noise_floor,
    estimate_sky_and_noise,
)
from anomaly.validation import (
    NonNegativeFloat,
    PositiveInt,
    validate_arguments,
)

MESH_PX = 64
# Two detections are connected if the smoothed flux between them exceeds this many σ.
_BRIDGE_SIGMA = 1.0
_SUB_OBJECT_LIMIT = 4096


@validate_arguments("data")
@dataclass(frozen=True)
class ExtractionOptions:
    """SExtractor's DETECT_THRESH and DETECT_MINAREA, and the distance for merging fragments."""

    threshold: Annotated[float, Field(ge=0.5)]
    min_area_px: PositiveInt
    join_px: NonNegativeFloat


def estimate_background(
    image: np.ndarray, relative_noise: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sky map and the noise map of `image`.

    Args:
        image: (height, width) pixels, with NaN for no data.
        relative_noise: The noise map up to a constant factor, if known.
    """
    invalid_mask = np.isnan(image)
    # Pixels of order 1 keep sep's float32 sums in range, whatever the flux unit.
    sample = image[:: max(1, len(image) // 128)]
    level, unit = estimate_sky_and_noise(sample)
    scaled = np.where(invalid_mask, 0, compute_significance(image, level, unit)).astype(np.float32)
    mesh = sep.Background(scaled, mask=invalid_mask, bw=MESH_PX, bh=MESH_PX)
    if not (mesh.globalrms > 0.1 and abs(mesh.globalback) < 1e20):  # no mesh cell holds noise
        return np.full_like(image, level), np.full_like(image, unit)
    sky = mesh.back()
    if relative_noise is None:
        relative_noise = np.ones((1, 1), np.float32)
    else:
        relative_noise = np.where(
            invalid_mask, 1, relative_noise / np.median(relative_noise[~invalid_mask][::97])
        )
        mesh = sep.Background(
            (scaled - sky) / relative_noise, mask=invalid_mask, bw=MESH_PX, bh=MESH_PX
        )
    # The spline through the mesh can undershoot beside a bright source.
    noise = np.maximum(mesh.rms(), mesh.globalrms / 2) * relative_noise
    return sky * unit + level, np.maximum(noise * unit, estimate_noise_floor(sample))


def detect_sources(
    flux: np.ndarray, noise: np.ndarray, extraction: ExtractionOptions
) -> pd.DataFrame:
    """Detect sources with SExtractor's default filter and deblending.

    Args:
        flux: The sky-subtracted image, with NaN for no data.
        noise: Its noise map.
        extraction: The detection thresholds.

    Returns:
        The table from sep.
    """
    unit = np.median(noise[::16, ::16])
    flux, noise = np.nan_to_num(flux / unit), noise / unit
    # After filtering, only pixels adjacent to a near-threshold pixel can exceed the threshold.
    max_pixel_count = 9 * int(np.count_nonzero(flux > extraction.threshold * noise / 2))
    sep.set_extract_pixstack(min(max_pixel_count, flux.size) + 10_000)
    sep.set_sub_object_limit(_SUB_OBJECT_LIMIT)
    settings = {"err": noise, "minarea": extraction.min_area_px, "filter_type": "conv"}
    blended_sources = []
    while True:
        try:
            sources = sep.extract(flux, extraction.threshold, **settings)
            break
        except Exception as error:  # sep raises nothing narrower
            if "deblending overflow" not in str(error):
                raise
        # Keep the largest source without deblending it, and retry without its pixels.
        blends, segments = sep.extract(
            flux, extraction.threshold, deblend_nthresh=1, segmentation_map=True, **settings
        )
        largest = blends["npix"].argmax()
        blended_sources.append(blends[[largest]])
        flux[segments == largest + 1] = 0
    table = pd.DataFrame(np.concatenate([*blended_sources, sources]))
    table["flux"] *= float(unit)
    return table


def merge_fragments(
    fragments: pd.DataFrame, significance: np.ndarray, join_px: float
) -> pd.DataFrame:
    """Merge the detections of a clumpy galaxy, a ring or a merger into one source.

    A detection joins a brighter one within `join_px` of its extent if faint flux connects them or
    they overlap. Artefacts are never merged.

    Args:
        fragments: The table from sep, with an `artefact` column.
        significance: The image in units of its noise.
        join_px: The maximum distance; 0 disables merging.

    Returns:
        A row for each source: the flux centroid `x` and `y`, `flux`, `artefact`, and `size_px`, the
        radius of a circle with the area above the threshold.
    """
    if join_px and len(fragments):
        is_above_bridge_level = (
            ndimage.uniform_filter(np.nan_to_num(significance), 5) > _BRIDGE_SIGMA
        )
        fragments = fragments.assign(
            island=ndimage.label(is_above_bridge_level)[0][fragments["ycpeak"], fragments["xcpeak"]]
        )
        for _ in range(2):  # the first pass may leave a wide ring as two halves
            fragments = _aggregate_fragments(fragments, _find_parents(fragments, join_px))
    return fragments.assign(size_px=np.sqrt(fragments["npix"] / np.pi))


def _find_parents(fragments: pd.DataFrame, join_px: float) -> np.ndarray:
    """Return, for each fragment, the row of the brightest fragment of its source."""
    centres, island, semi_major_axis = (
        fragments[name].to_numpy() for name in (["x", "y"], "island", "a")
    )
    # An elongated fragment, such as an arc, gets a larger radius.
    radii = join_px + np.clip(2 * (semi_major_axis - fragments["b"].to_numpy()), 0, join_px / 2)
    neighbours = KDTree(centres).query_ball_point(centres, radii)
    parents, is_unassigned = np.arange(len(fragments)), np.array(fragments["artefact"] == "")
    for row in np.argsort(-fragments["flux"].to_numpy(), kind="stable"):
        if is_unassigned[row]:
            candidates = np.array(neighbours[row])
            distance = np.linalg.norm(centres[candidates] - centres[row], axis=1)
            is_connected = (island[candidates] == island[row]) & (island[row] > 0)
            is_overlapping = distance <= 2.5 * np.maximum(
                semi_major_axis[candidates], semi_major_axis[row]
            )
            members = candidates[is_unassigned[candidates] & (is_connected | is_overlapping)]
            parents[members], is_unassigned[members] = row, False
    return parents


def _aggregate_fragments(fragments: pd.DataFrame, parents: np.ndarray) -> pd.DataFrame:
    """Return the rows of `parents`, with the centroid, length, flux and area of their fragments."""
    rows, source_indices = np.unique(parents, return_inverse=True)
    weight = np.maximum(fragments["flux"].to_numpy(), 1e-300)
    sources = fragments.iloc[rows].reset_index(drop=True)
    weight = weight / np.bincount(source_indices, weight)[source_indices]
    variance = fragments["a"].to_numpy() ** 2
    for axis in "xy":
        sources[axis] = np.bincount(source_indices, weight * fragments[axis])
        variance += (fragments[axis].to_numpy() - sources[axis].to_numpy()[source_indices]) ** 2
    sources["a"] = np.sqrt(np.bincount(source_indices, weight * variance))
    for name in ("flux", "npix"):
        sources[name] = np.bincount(source_indices, fragments[name])
    return sources
