"""Projections that fit a set of positions. North is up and east is left."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from astropy.wcs import WCS
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from anomaly.geometry import (
    angle_to_chord,
    build_positions_from_galactic,
    build_positions_from_icrs,
    select_distinct_vectors,
    to_lon_lat,
    to_unit_vectors,
)
from anomaly.report.plots.style import GREY, TEXT_OUTLINE

_FRAMES = {
    "galactic": (("glon", "glat"), ("GLON", "GLAT"), ("Galactic longitude", "Galactic latitude")),
    "icrs": (("ra", "dec"), ("RA--", "DEC-"), ("Right ascension", "Declination")),
}
_MAX_FIELD_RADIUS_DEG, _FIELD_GAP_DEG, _MAX_FIELDS = 60.0, 5.0, 6
_SIDE_PX = 480


@dataclass(frozen=True)
class Chart:
    """A pixel grid of `shape` (height, width), projected by `wcs` in the coordinate `frame`."""

    frame: str
    wcs: WCS
    shape: tuple[int, int]

    @property
    def is_all_sky(self) -> bool:
        return bool(self.wcs.wcs.ctype[0].endswith("MOL"))

    def to_pixels(self, table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        lon, lat = (table[name].to_numpy(float) for name in _FRAMES[self.frame][0])
        return self.wcs.wcs_world2pix(lon, lat, 0)

    @cached_property
    def positions(self) -> pd.DataFrame:
        """The positions of the pixels that lie on the sphere, by flat pixel index."""
        y, x = np.indices(self.shape).reshape(2, -1)
        convert = (
            build_positions_from_galactic if self.frame == "galactic" else build_positions_from_icrs
        )
        return convert(*self.wcs.wcs_pix2world(x, y, 0)).dropna()

    def to_image(self, values: np.ndarray) -> np.ndarray:
        """Arrange a value for each of `positions` as an image, with NaN off the sphere."""
        image = np.full(self.shape, np.nan)
        image.flat[self.positions.index.to_numpy()] = values
        return image

    def add_axes(self, figure: Figure) -> Axes:
        axes = figure.add_subplot(projection=None if self.is_all_sky else self.wcs)
        axes.set(xlim=(-1, self.shape[1]), ylim=(-1, self.shape[0]), aspect="equal")
        (self._label_sphere if self.is_all_sky else self._label_field)(axes)
        return axes

    def _label_field(self, axes: Axes) -> None:
        for coordinate, title in zip(axes.coords, _FRAMES[self.frame][2], strict=True):  # type: ignore[attr-defined]
            coordinate.set_format_unit("deg", decimal=True)
            coordinate.set_axislabel(f"{title} (°)")
            coordinate.set_ticks(number=4)
            coordinate.set_ticklabel(exclude_overlapping=True, size=8)
            coordinate.grid(color=GREY, alpha=0.35, linewidth=0.5)

    def _label_sphere(self, axes: Axes) -> None:
        axes.set(xticks=[], yticks=[], frame_on=False)
        steps = np.linspace(-0.99999, 0.99999, 91)
        for lon in (-179.99, -120, -60, 0, 60, 120, 179.99):
            x, y = self.wcs.wcs_world2pix(np.full(91, lon), 90 * steps, 0)
            axes.plot(x, y, color=GREY, linewidth=0.5, alpha=1 if abs(lon) > 179 else 0.4)
            if abs(lon) < 179:
                label = axes.text(x[45], y[45], f"{lon % 360:.0f}°", ha="center", va="center")
                label.set(size=7.5, path_effects=TEXT_OUTLINE)
        for lat in (-60, -30, 0, 30, 60):
            x, y = self.wcs.wcs_world2pix(180 * steps, np.full(91, lat), 0)
            axes.plot(x, y, color=GREY, linewidth=0.5, alpha=0.4)
            if lat:
                text = f"{lat:+d}°  ".replace("-", "−")
                axes.text(x[-1], y[-1] + lat / 15, text, ha="right", va="center", size=7.5)
        axes.set_xlabel("{} and {} (Mollweide)".format(*_FRAMES[self.frame][2]), size=8.5)


def create_charts(table: pd.DataFrame, frame: str, margin_deg: float) -> list[Chart]:
    """Return a chart per compact field in `table` if there are few, else one chart for all."""
    lon, lat = _FRAMES[frame][0]
    vectors = to_unit_vectors(table[lon], table[lat])
    vectors = vectors[np.isfinite(vectors[:, 0])]
    seeds = vectors[
        select_distinct_vectors(vectors, angle_to_chord(_FIELD_GAP_DEG), _MAX_FIELDS + 1)
    ]
    nearest = (vectors @ seeds.T).argmax(1)
    is_compact = np.linalg.norm(vectors - seeds[nearest], axis=1).max() < angle_to_chord(
        _FIELD_GAP_DEG / 2
    )
    if is_compact and len(seeds) <= _MAX_FIELDS and margin_deg < _FIELD_GAP_DEG / 10:
        return [
            _create_field_chart(vectors[nearest == n], frame, margin_deg) for n in range(len(seeds))
        ]
    centre = to_unit_vectors(*to_lon_lat(vectors.mean(0)))
    if np.linalg.norm(vectors - centre, axis=1).max() < angle_to_chord(_MAX_FIELD_RADIUS_DEG):
        return [_create_field_chart(vectors, frame, margin_deg)]
    pixel_deg = np.degrees(2 * np.sqrt(2)) / _SIDE_PX
    wcs = _create_wcs(frame, "MOL", (0, 0), pixel_deg, (_SIDE_PX + 0.5, _SIDE_PX / 2 + 0.5))
    return [Chart(frame, wcs, (_SIDE_PX, 2 * _SIDE_PX))]


def _create_field_chart(vectors: np.ndarray, frame: str, margin_deg: float) -> Chart:
    lon, lat = to_lon_lat(vectors.mean(0))
    centre = float(lon), float(lat)
    offsets_deg = np.array(
        _create_wcs(frame, "ZEA", centre, 1, (1, 1)).wcs_world2pix(*to_lon_lat(vectors), 0)
    )
    low, high = offsets_deg.min(1), offsets_deg.max(1)
    extent = high - low + 2 * margin_deg
    extent = 1.04 * extent.clip(max(extent.max() / 2, 1e-3))
    pixel_deg = extent.max() / _SIDE_PX
    width, height = np.ceil(extent / pixel_deg).astype(int).tolist()
    x, y = (np.array([width, height]) + 1) / 2 - (low + high) / 2 / pixel_deg
    return Chart(frame, _create_wcs(frame, "ZEA", centre, pixel_deg, (x, y)), (height, width))


def _create_wcs(
    frame: str,
    projection: str,
    centre: tuple[float, float],
    pixel_deg: float,
    pixel: tuple[float, float],
) -> WCS:
    wcs = WCS(naxis=2)
    wcs.wcs.ctype = [f"{axis}-{projection}" for axis in _FRAMES[frame][1]]
    wcs.wcs.crval, wcs.wcs.crpix, wcs.wcs.cdelt = centre, pixel, (-pixel_deg, pixel_deg)
    return wcs
