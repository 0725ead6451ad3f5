"""Conversion between ICRS degrees and pixel coordinates, which start at 0 at the bottom left."""

import re
import warnings
from typing import NamedTuple

import numpy as np
from astropy import coordinates
from astropy.coordinates import BaseCoordinateFrame, SkyCoord
from astropy.io import fits
from astropy.wcs import WCS
from astropy.wcs.utils import wcs_to_celestial_frame
from numpy.typing import ArrayLike

from anomaly.geometry import to_lon_lat, to_unit_vectors

_SIP = re.compile(r"(A|B|AP|BP)_(ORDER|DMAX|\d+_\d+)")
_LOOKUP = re.compile(r"(D2IM|CPDIS|CPERR|DP[12]|AXISCORR).*")
_COMMENTARY_KEYWORDS = ("", "HISTORY", "COMMENT")
_ALIGNMENT_TOLERANCE_PX = 0.1


def read_celestial_wcs(hdus: fits.HDUList, hdu_index: int) -> WCS | None:
    """Return the celestial WCS of `hdus[hdu_index]`, or None if it has none.

    Drizzled mosaics retain the distortion keywords of their inputs, which no longer apply. SIP
    terms are therefore used only if CTYPE ends in -SIP, and lookup tables only with them.

    Raises:
        ValueError: If the WCS is invalid.
    """
    header = hdus[hdu_index].header
    if not any(key in header for key in ("CTYPE1", "PLTRAH")):
        return None
    ignored_patterns = [] if str(header.get("CTYPE1")).endswith("-SIP") else [_SIP]
    if ignored_patterns or not any(name in hdus for name in ("WCSDVARR", "D2IMARR")):
        ignored_patterns.append(_LOOKUP)
    cards = [
        card
        for card in header.cards
        if card.keyword not in _COMMENTARY_KEYWORDS
        and not any(pattern.fullmatch(card.keyword) for pattern in ignored_patterns)
    ]
    try:
        wcs = WCS(fits.Header(cards), hdus, naxis=2)
    except (KeyError, MemoryError, fits.VerifyError) as error:  # wcslib's MemoryError is bad syntax
        raise ValueError(error) from error
    if not wcs.has_celestial:
        return None
    _get_celestial_frame(wcs)
    return wcs


def _get_celestial_frame(wcs: WCS) -> BaseCoordinateFrame:
    """Return the frame of the world axes. Astropy would treat ecliptic axes as equatorial."""
    axis, equinox = wcs.wcs.lngtyp, wcs.wcs.equinox
    if axis == "ELON":
        epoch = "J2000" if np.isnan(equinox) else f"J{equinox}"
        return coordinates.BarycentricMeanEcliptic(equinox=epoch)
    if axis == "SLON":
        return coordinates.Supergalactic()
    if axis == "GLON":
        return coordinates.Galactic()
    if axis != "RA":
        raise ValueError(f"{axis} is not a celestial axis")
    return wcs_to_celestial_frame(wcs)


def pixels_to_icrs(wcs: WCS | None, x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Convert pixel coordinates to RA and Dec, which are NaN if `wcs` is None."""
    if wcs is None or not np.size(x):
        return np.full(np.shape(x), np.nan), np.full(np.shape(x), np.nan)
    world, frame = wcs.all_pix2world(np.asarray(x), np.asarray(y), 0), _get_celestial_frame(wcs)
    lon, lat = world[wcs.wcs.lng] % 360, world[wcs.wcs.lat]
    if frame.name == "icrs":
        return lon, lat
    position = SkyCoord(lon, lat, unit="deg", frame=frame).icrs
    return position.ra.deg, position.dec.deg


def icrs_to_pixels(
    wcs: WCS | None, ra: np.ndarray, dec: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Convert RA and Dec to pixel coordinates, which are NaN outside the projection."""
    x, y = np.full(len(ra), np.nan), np.full(len(ra), np.nan)
    finite_rows = np.flatnonzero(np.isfinite(ra) & np.isfinite(dec))
    if wcs is not None and len(finite_rows):
        native = (
            SkyCoord(ra[finite_rows], dec[finite_rows], unit="deg")
            .transform_to(_get_celestial_frame(wcs))
            .spherical
        )
        world = (native.lon.deg, native.lat.deg)[:: 1 if wcs.wcs.lng == 0 else -1]
        with warnings.catch_warnings(action="ignore"):
            x[finite_rows], y[finite_rows] = wcs.all_world2pix(*world, 0, quiet=True)
            # Far from the image the inverse distortion may diverge, so verify it by a round trip.
            round_trip, adjacent = (
                to_unit_vectors(*pixels_to_icrs(wcs, x[finite_rows] + offset, y[finite_rows]))
                for offset in (0, 1)
            )
        round_trip_error = np.linalg.norm(
            round_trip - to_unit_vectors(ra[finite_rows], dec[finite_rows]), axis=1
        )
        x[finite_rows[~(round_trip_error < np.linalg.norm(adjacent - round_trip, axis=1))]] = np.nan
    return x, y


class PixelGrid(NamedTuple):
    """A linear approximation of an image's WCS, which is cheap to store and compare."""

    half_x: tuple[float, ...]  # the vector from the centre to the middle of the right edge
    half_y: tuple[float, ...]
    centre: tuple[float, ...]  # an ICRS unit vector
    height: int
    width: int

    @classmethod
    def from_wcs(cls, wcs: WCS, height: int, width: int) -> "PixelGrid | None":
        """Linearise `wcs` at the image centre, or return None if it is singular there."""
        x, y = (width - 1) / 2 + np.array([0, 1, 0]), (height - 1) / 2 + np.array([0, 0, 1])
        centre, right, above = to_unit_vectors(*pixels_to_icrs(wcs, x, y))
        vectors = np.array([(right - centre) * width / 2, (above - centre) * height / 2, centre])
        if not abs(np.linalg.det(np.nan_to_num(vectors))) > 0:
            return None
        half_x, half_y, centre_vector = map(tuple, vectors.tolist())
        return cls(half_x, half_y, centre_vector, height, width)

    @property
    def position(self) -> tuple[float, float]:
        ra, dec = to_lon_lat(np.array(self.centre))
        return float(ra), float(dec)

    @property
    def pixel_deg(self) -> float:
        area = 4 * abs(np.linalg.det(self[:3])) / (self.height * self.width)
        return float(np.degrees(np.sqrt(area)))

    def convert_points(self, other: "PixelGrid", points: np.ndarray) -> np.ndarray:
        """Convert (n, 2) `points` from `other` to this grid. Each image spans −1 to 1."""
        vectors = np.column_stack([points, np.ones(len(points))]) @ np.array(other[:3])
        coefficients = np.linalg.solve(np.array(self[:3]).T, vectors.T).T
        return np.where(coefficients[:, 2:] > 0, coefficients[:, :2] / coefficients[:, 2:], np.inf)

    def compute_overlap_fraction(self, other: "PixelGrid") -> float:
        """Return the fraction of the area of `other` that lies within this image."""
        points = np.mgrid[-0.95:0.95:9j, -0.95:0.95:9j].reshape(2, -1).T
        return float((np.abs(self.convert_points(other, points)) <= 1).all(axis=1).mean())

    def is_aligned(self, other: "PixelGrid") -> bool:
        """Return whether `other` has the same shape and the same pixel positions on the sky."""
        if self == other or self[3:] != other[3:]:
            return self == other
        corners = np.array([[-1, -1], [1, -1], [-1, 1]])
        shifts_px = (self.convert_points(other, corners) - corners) * (self.width, self.height) / 2
        return bool(np.abs(shifts_px).max() < _ALIGNMENT_TOLERANCE_PX)
