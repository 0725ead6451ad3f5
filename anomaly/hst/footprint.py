"""Multi-order coverage maps (MOCs) of the sky area of mosaics or stamps."""

import math
from collections.abc import Sequence

import healpy as hp
import numpy as np
import pandas as pd
from astropy import units
from mocpy import MOC

from anomaly.hst.readers.astrometry import icrs_to_pixels, pixels_to_icrs
from anomaly.hst.readers.frames import Frame
from anomaly.progress import track_progress

_CELLS_PER_FRAME_WIDTH, _CELLS_PER_RADIUS = 400, 2
_STRIP_PX = 512


def build_positions_moc(samples: pd.DataFrame, radius_deg: float) -> MOC | None:
    """Return the union of cones of `radius_deg` around `samples`, or None without positions."""
    ra, dec = samples[["ra", "dec"]].dropna().to_numpy().T * units.deg
    if not len(ra):
        return None
    order, radius = _choose_healpix_order(radius_deg / _CELLS_PER_RADIUS), radius_deg * units.deg
    return MOC.from_cones(ra, dec, radius=radius, max_depth=order, union_strategy="small_cones")


def build_frames_moc(frames: Sequence[Frame]) -> MOC | None:
    """Return the HEALPix cells centred on valid pixels of `frames`, or None without a WCS."""
    frames_with_wcs = [frame for frame in frames if frame.pixel_deg]
    mocs = [_build_frame_moc(frame) for frame in track_progress(frames_with_wcs, "Searched area")]
    return mocs[0].union(*mocs) if mocs else None


def _build_frame_moc(frame: Frame) -> MOC:
    assert frame.pixel_deg
    height, width = frame.shape
    order = _choose_healpix_order(
        frame.pixel_deg * max(2, math.sqrt(height * width) / _CELLS_PER_FRAME_WIDTH)
    )
    centre = hp.ang2vec(*pixels_to_icrs(frame.wcs, width / 2, height / 2), lonlat=True)
    radius_rad = np.radians(0.55 * math.hypot(height, width) * frame.pixel_deg)
    cells = hp.query_disc(1 << order, centre.ravel(), radius_rad, nest=True)
    x, y = np.rint(
        icrs_to_pixels(frame.wcs, *hp.pix2ang(1 << order, cells, nest=True, lonlat=True))
    )
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    cells, x, y = cells[is_inside], x[is_inside].astype(int), y[is_inside].astype(int)
    has_data = np.zeros(len(cells), bool)
    for bottom in range(0, height, _STRIP_PX):
        [(pixels, _)] = frame.read_windows([(bottom, 0, _STRIP_PX, width)])
        is_in_strip = (y >= bottom) & (y < bottom + _STRIP_PX)
        has_data[is_in_strip] = ~np.isnan(pixels[:, y[is_in_strip] - bottom, x[is_in_strip]]).all(
            axis=0
        )
    return MOC.from_healpix_cells(cells[has_data], np.full(has_data.sum(), order), order)


def _choose_healpix_order(cell_deg: float) -> int:
    """Return the lowest HEALPix order whose cells are at most `cell_deg` wide."""
    return int(np.clip(math.ceil(math.log2(hp.nside2resol(1, arcmin=True) / 60 / cell_deg)), 0, 29))
