"""Grouping of the bands of one stamp or field, from separate files, HDUs or cube layers."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from anomaly.errors import InputError
from anomaly.hst.readers.astrometry import PixelGrid
from anomaly.hst.readers.bands import (
    find_known_band,
    get_wavelength_nm,
    is_numbered_filter,
    split_words,
)
from anomaly.hst.readers.calibration import BandCalibration
from anomaly.hst.readers.discovery.exposures import Exposure
from anomaly.hst.readers.discovery.file_roles import Stem, get_stem, remove_last_occurrence
from anomaly.hst.readers.plane_roles import infer_role
from anomaly.hst.readers.planes import Plane
from anomaly.io.files import compute_file_fingerprint
from anomaly.samples import RGB

# Two stamps show one object if their centres are within this fraction of the half-width.
_MAX_CENTRE_OFFSET = 0.15
# Two mosaics are bands of one field if either covers this fraction of the other.
_MIN_OVERLAP = 0.1
_MIN_FULL_OVERLAP = 0.9  # a less covered mosaic is also searched on its own grid
_MAX_SCALE_RATIO = 5  # a coarser band, such as WISE's, would only blur the others
_NEIGHBOUR_COUNT = 4


class Band(NamedTuple):
    """One layer of an exposure."""

    name: str  # "" for a single image with an unknown filter
    exposure: Exposure
    layer: int = 0


class MultibandImage(NamedTuple):
    """One stamp or mosaic in all of its bands."""

    name: str
    anchor: Exposure  # defines the pixel grid of all bands
    bands: tuple[Band, ...]

    @property
    def band_names(self) -> tuple[str, ...]:
        return tuple(band.name for band in self.bands)

    @property
    def calibrations(self) -> dict[str, BandCalibration]:
        planes = {band.name: band.exposure.science for band in self.bands}
        return {name: BandCalibration(p.display_name, p.calibration) for name, p in planes.items()}

    @property
    def planes(self) -> list[Plane]:
        """The anchor's image, and then every band's image and maps."""
        maps = (p for band in self.bands for p in band.exposure if isinstance(p, Plane))
        return [self.anchor.science, *maps]

    @property
    def may_be_cast_picture(self) -> bool:
        """Whether the bands are FITS or TIFF images on one grid, without noise maps or flags."""
        anchor = self.anchor.science
        return all(
            not (noise or flags or science.name.lower().endswith((".png", ".jpg", ".jpeg")))
            and science.size == anchor.size
            and not (science.grid and anchor.grid and not anchor.grid.is_aligned(science.grid))
            for science, noise, _, flags in (band.exposure for band in self.bands)
        )

    @property
    def identity(self) -> object:
        """The values that identify the pixels in a cache key, independent of other inputs."""
        planes = self.planes
        files = {path: compute_file_fingerprint(path) for path in {plane.path for plane in planes}}
        bands = [(band.name, band.layer, band.exposure.noise_power) for band in self.bands]
        return bands, [(files[plane.path], plane.hdu_index) for plane in dict.fromkeys(planes)]


class _NamedExposure(NamedTuple):
    exposure: Exposure
    names: tuple[str, ...]
    stem: tuple[Stem, int]  # the part of the name that all bands of an object share

    @property
    def grid(self) -> PixelGrid | None:
        return self.exposure.science.grid


def name_layers(
    stored_bands: Sequence[str], layer_count: int, requested_bands: Sequence[str]
) -> tuple[str, ...]:
    """Return the band names from the file, or else from `data.bands`, or else defaults."""
    if stored_bands:
        return tuple(stored_bands)
    if layer_count == len(requested_bands):
        return tuple(requested_bands)
    return {1: ("",), 3: RGB}.get(layer_count) or tuple(
        f"band{index + 1}" for index in range(layer_count)
    )


def group_bands(
    exposures: Sequence[Exposure],
    requested_bands: Sequence[str],
    *,
    is_stamps: bool,
    group_by_filter: bool = True,
) -> list[MultibandImage]:
    """Group `exposures` into multi-band images, in input order.

    Args:
        exposures: The science planes with their maps.
        requested_bands: The bands to keep; empty keeps all.
        is_stamps: Whether to match images by their centres rather than by overlap.
        group_by_filter: If false, each exposure is a separate image, as in release 0.1.0.

    Raises:
        InputError: If no exposure has one of `requested_bands`.
    """
    members = (
        _name_exposures(exposures, requested_bands)
        if group_by_filter
        else [_name_without_filter(exposure) for exposure in exposures]
    )
    if requested_bands:
        validate_bands(requested_bands, {name for member in members for name in member.names})
        members = [member for member in members if set(requested_bands) & set(member.names)]
    groups = _group_exposures(members, is_stamps, math.inf if requested_bands else _MAX_SCALE_RATIO)
    counts = Counter(group[0].exposure.science.path for group in groups)
    multiband_images = []
    for group in groups:
        anchor = group[0].exposure.science
        bands = [
            Band(name, member.exposure, layer)
            for member in group
            for layer, name in enumerate(member.names)
            if name in requested_bands or not requested_bands
        ]
        name = f"{anchor.name}[{anchor.hdu_index}]" if counts[anchor.path] > 1 else anchor.name
        bands.sort(key=lambda band: get_wavelength_nm(band.name))
        multiband_images.append(MultibandImage(name, group[0].exposure, tuple(bands)))
    return multiband_images


def validate_bands(requested_bands: Sequence[str], available_bands: set[str]) -> None:
    for band in requested_bands:
        if band not in available_bands:
            band_list = ", ".join(sorted(available_bands - {""})) or "no named band"
            raise InputError(f"data.bands: the images have no band {band}. They have {band_list}.")


def _name_without_filter(exposure: Exposure) -> _NamedExposure:
    return _NamedExposure(exposure, name_layers((), exposure.science.layer_count, ()), ((), 0))


def _name_exposures(
    exposures: Sequence[Exposure], requested_bands: Sequence[str]
) -> list[_NamedExposure]:
    stems = {exposure.science.path: get_stem(exposure.science.name) for exposure in exposures}
    counts_by_path = Counter(exposure.science.path for exposure in exposures)
    bands_by_stem = _find_filename_bands(list(stems.values()), requested_bands)
    members: list[_NamedExposure] = []
    occurrences: Counter[object] = Counter()
    for exposure in exposures:
        plane, stem = exposure.science, stems[exposure.science.path]
        stored_bands, filename_band = plane.bands, bands_by_stem.get(stem)
        if filename_band and plane.layer_count == counts_by_path[plane.path] == 1:
            # A header may have been copied from another band, so an unambiguous file name wins.
            is_unambiguous = sum(map(is_numbered_filter, stem)) == 1
            stored_bands = (filename_band,) if is_unambiguous or not stored_bands else stored_bands
        names = name_layers(stored_bands, plane.layer_count, requested_bands)
        stem = remove_last_occurrence(stem, names[0]) if names[0] in stem else stem
        stem = tuple(word for word in stem if not is_numbered_filter(word))
        stem += tuple(
            w for w in split_words(plane.extname) if w.isdigit() and "band" not in names[0]
        )
        occurrences[plane.path, stem, names] += 1
        members.append(
            _NamedExposure(exposure, names, (stem, occurrences[plane.path, stem, names]))
        )
    return members


def _find_filename_bands(stems: list[Stem], requested_bands: Sequence[str]) -> dict[Stem, str]:
    """Return each stem's band. A letter counts only if another name differs by just that."""
    is_lettered = any("a" in stem[-1:] for stem in stems)  # `a.fits`, `b.fits` and so on
    bands = {}
    for stem in stems:
        band_word = next((word for word in stem if word in requested_bands), "") or find_known_band(
            stem[::-1]
        )
        if band_word in stem and not infer_role([band_word]):
            bands[stem] = band_word
    siblings = Counter(remove_last_occurrence(stem, band) for stem, band in bands.items())
    return {
        stem: band
        for stem, band in bands.items()
        if is_numbered_filter(band)
        or band in requested_bands
        or (siblings[remove_last_occurrence(stem, band)] > 1 and not is_lettered)
    }


def _group_exposures(
    members: list[_NamedExposure], is_stamps: bool, max_scale_ratio: float
) -> list[list[_NamedExposure]]:
    """Group `members` by object. The first of a group has the finest pixels, and is its anchor."""
    rows_by_bands: dict[tuple[str, ...], list[int]] = {}
    for row, member in enumerate(members):
        if member.names not in (("",), RGB):
            rows_by_bands.setdefault(member.names, []).append(row)
    if len(rows_by_bands) < 2:
        return [[member] for member in members]
    matchers = {
        names: _BandMatcher(members, rows, is_stamps) for names, rows in rows_by_bands.items()
    }
    scales = [member.grid.pixel_deg if member.grid else math.inf for member in members]
    order = sorted(
        range(len(members)),
        key=lambda index: (
            float(f"{scales[index]:.2g}"),
            get_wavelength_nm(members[index].names[0]),
        ),
    )
    groups: dict[int, list[_NamedExposure]] = {}
    used: set[int] = set()
    for row in order:
        if row in used:
            continue
        anchor = members[row]
        groups[row], present = [anchor], set(anchor.names)
        for names, matcher in matchers.items() if anchor.names in rows_by_bands else ():
            other = None if present & set(names) else matcher.find_match(anchor)
            if other is None or (is_stamps and other in used):
                continue
            grid = members[other].grid
            if not (grid and scales[other] > max_scale_ratio * scales[row]):
                groups[row].append(members[other])
                present |= set(names)
            if (
                is_stamps
                or not (anchor.grid and grid)
                or anchor.grid.compute_overlap_fraction(grid) > _MIN_FULL_OVERLAP
            ):
                used.add(other)
        used.add(row)
    return [groups[row] for row in sorted(groups)]


class _BandMatcher:
    """Finds, among the exposures of one band, the one that shows the same object as another."""

    def __init__(self, members: list[_NamedExposure], rows: list[int], is_stamps: bool) -> None:
        self.members, self.is_stamps = members, is_stamps
        self.by_stem = {members[row].stem: row for row in rows}
        centres = {row: grid.centre for row in rows if (grid := members[row].grid)}
        self.rows_with_wcs = list(centres)
        self.tree = KDTree(np.reshape([*centres.values()], (-1, 3)))

    def find_match(self, anchor: _NamedExposure) -> int | None:
        same_stem_row = self.by_stem.get(anchor.stem)
        if same_stem_row is not None and self._score_overlap(anchor, same_stem_row):
            return same_stem_row
        if not (anchor.grid and self.rows_with_wcs):
            return None
        nearest = self.tree.query(anchor.grid.centre, range(1, _NEIGHBOUR_COUNT + 1))[1]
        rows = [self.rows_with_wcs[index] for index in nearest if index < len(self.rows_with_wcs)]
        rows = [row for row in rows if self._score_overlap(anchor, row)]
        if self.is_stamps and len(rows) > 1 and len({self.members[row].grid for row in rows}) == 1:
            return None  # copied headers do not identify the object
        return max(rows, key=lambda row: self._score_overlap(anchor, row), default=None)

    def _score_overlap(self, anchor: _NamedExposure, row: int) -> float:
        """Score the positional agreement of two images; 0 if they show different objects."""
        other = self.members[row]
        if not (anchor.grid and other.grid):
            anchor_plane, other_plane = anchor.exposure.science, other.exposure.science
            return float(
                anchor_plane.size == other_plane.size
                and anchor_plane.is_picture == other_plane.is_picture
            )
        if self.is_stamps:
            offset = np.abs(anchor.grid.convert_points(other.grid, np.zeros((1, 2)))).max()
            return max(_MAX_CENTRE_OFFSET - float(offset), 0)
        fractions = (
            other.grid.compute_overlap_fraction(anchor.grid),
            anchor.grid.compute_overlap_fraction(other.grid),
        )
        return fractions[0] + 1e-3 * fractions[1] if max(fractions) > _MIN_OVERLAP else 0
