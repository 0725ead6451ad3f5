"""Converts the peaks that a model detects in tiles to a table of distinct objects."""

import numpy as np
import pandas as pd

from anomaly.data.tiled import Peaks
from anomaly.geometry import build_positions_from_galactic, format_galactic_name, to_lon_lat
from anomaly.samples import FWHM_PER_SIGMA, SHAPES
from anomaly.sky.catalogue.merging import merge_peaks, merge_texture_grains
from anomaly.sky.maps.bands import compute_jy_sr_per_unit, get_beam_arcmin
from anomaly.sky.maps.healpix import compute_pixel_deg
from anomaly.sky.presentation import format_position_ids
from anomaly.sky.tiles.tiling import SkyTiling

_NEIGHBOR_OFFSETS = np.array(
    [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
)


def find_distinct_objects(tiling: SkyTiling, peaks: Peaks, copy: int = 0) -> dict[str, np.ndarray]:
    """Return the columns of the peaks that are objects, in descending order of significance.

    Each object gains its Galactic `vector`, its `level`, and the maximum significance of its peaks.
    `copy` is 0 for the data, and counts null simulations from 1.
    """
    detections = _locate_peaks(
        tiling, {name: array[peaks["copy"] == copy] for name, array in peaks.items()}
    )
    order = np.argsort(-detections["fit"], kind="stable")
    detections = {name: array[order] for name, array in detections.items()}
    pixel = np.radians([grid.pixel_deg for grid in tiling.grids])[detections["level"]]
    sigma, extent = detections["sigma_px"] * pixel, detections["extent_px"] * pixel
    is_point = detections["shape"] == SHAPES.index("point")
    strength, significance = detections["strength"].astype(float), detections["significance"]
    rows, merged_significance = merge_peaks(
        detections["vector"],
        strength,
        significance,
        is_point,
        detections["colour"],
        sigma,
        extent,
        pixel,
    )
    significance[rows] = merged_significance
    rows = merge_texture_grains(detections, rows, extent)
    rows = rows[detections["searched"][rows]]
    rows = rows[np.argsort(-detections["significance"][rows], kind="stable")]
    return {name: array[rows] for name, array in detections.items()}


def _locate_peaks(tiling: SkyTiling, peaks: Peaks) -> dict[str, np.ndarray]:
    """Return the peaks inside their tile's core, with `vector`, `level` and `searched` added."""
    level, tile_indices = tiling.tiles.to_numpy()[peaks["tile"].astype(int)].T
    vectors = np.zeros((len(level), 3))
    in_core, is_searched = np.zeros((2, len(level)), bool)
    for index, grid in enumerate(tiling.grids):
        rows = np.flatnonzero(level == index)
        centres, x, y = grid.compute_centres(tile_indices[rows]), peaks["x"][rows], peaks["y"][rows]
        vectors[rows] = grid.compute_directions(centres, x, y)
        for dx, dy in _NEIGHBOR_OFFSETS:
            # Adjacent tiles measure slightly different positions, so the core has a tolerance.
            shifted = grid.compute_directions(centres, x + 0.1 * dx, y + 0.1 * dy)
            in_core[rows] |= grid.find_tile_indices(shifted) == tile_indices[rows]
            # A wide object may be centred on a small hole.
            shifted = grid.compute_directions(centres, x + 0.5 * dx, y + 0.5 * dy)
            is_moved = ~is_searched[rows] & tiling.is_searched(shifted)
            vectors[rows[is_moved]], is_searched[rows[is_moved]] = shifted[is_moved], True
    located = {**peaks, "vector": vectors, "level": level, "searched": is_searched}
    return {name: array[in_core] for name, array in located.items()}


def create_object_table(tiling: SkyTiling, detections: Peaks) -> pd.DataFrame:
    """Return the id, position, name, shape, sign, size, band and fluxes of each object."""
    table = build_positions_from_galactic(*to_lon_lat(detections["vector"]))
    coordinates = table[["glon", "glat"]].to_numpy().tolist()
    names = pd.Series(format_position_ids(table), dtype=str)
    table.insert(0, "id", _make_unique(names))
    finest_pixel_deg = compute_pixel_deg(tiling.grids[0].nside)
    short_names = [format_galactic_name(lon, lat, finest_pixel_deg) for lon, lat in coordinates]
    table["name"] = _make_unique(pd.Series(short_names, dtype=str))

    shape, rows = np.array(SHAPES)[detections["shape"].astype(int)], np.arange(len(table))
    is_round = np.isin(shape, ("point", "blob"))
    step_deg = np.array([grid.pixel_deg for grid in tiling.grids])[detections["level"]]
    size_deg, best_channel = (
        detections["size_px"] * step_deg,
        np.abs(detections["flux"] / detections["flux_err"]).argmax(1),
    )
    observed_deg = np.hypot(np.where(is_round, size_deg, step_deg)[:, None], tiling.point_deg)
    table["shape"] = shape
    table["sign"] = np.where(detections["flux"][rows, best_channel] < 0, "cold", "hot")
    is_stokes = np.array([name != band for name, band in tiling.channels.items()])
    is_mixed = np.isin(shape, ("edge", "texture"))
    table.loc[is_mixed, "sign"] = "mixed"
    table.loc[is_stokes[best_channel], "sign"] = "polarised"
    table["scale_deg"] = np.where(is_round, observed_deg[rows, best_channel], size_deg)
    table["band"] = np.array(list(tiling.channels.values()))[best_channel]

    to_sr = tiling.widths * np.radians(step_deg[:, None]) ** 2
    flux, error = detections["flux"] * to_sr, detections["flux_err"] * to_sr
    flux[is_mixed] *= np.sign(flux[rows, best_channel])[is_mixed, None]  # their sign is arbitrary
    heights = flux / (2 * np.pi * np.radians(observed_deg / FWHM_PER_SIGMA) ** 2)
    is_curve = np.isin(shape, ("line", "edge", "ring"))
    heights[is_curve] = (flux / np.radians(step_deg[:, None]) ** 2)[is_curve]
    columns = {f"amplitude_{name}": heights[:, index] for index, name in enumerate(tiling.channels)}
    for index, (name, band) in enumerate(tiling.channels.items()):
        file = tiling.map_set.files[band]
        jy = np.where(is_round, compute_jy_sr_per_unit(file), np.nan)
        if np.isfinite(compute_jy_sr_per_unit(file)) and (
            get_beam_arcmin(file) or file.beam_arcmin == 0
        ):
            columns |= {
                f"flux_{name}": jy * flux[:, index],
                f"flux_err_{name}": jy * error[:, index],
            }
    columns |= {name: detections[name] for name in ("snr", "significance")}
    return pd.concat([table, pd.DataFrame(columns)], axis=1)


def _make_unique(names: pd.Series) -> pd.Series:
    """Append `b`, `c` and so on to repeated names, such as that of a point source in a cloud."""
    repeat_counts = names.groupby(names).cumcount()
    return names + pd.Series(
        [chr(ord("a") + index) if index else "" for index in repeat_counts], dtype=str
    )
