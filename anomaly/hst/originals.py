"""Export cut-outs with the original pixel values, grid and unit of each band."""

import functools
import re
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from astropy.io import fits
from astropy.wcs import WCS
from astropy.wcs.utils import fit_wcs_from_points
from mocpy import MOC

from anomaly.data.originals import OriginalImage, Originals
from anomaly.geometry import POSITION_COLUMNS
from anomaly.hst.footprint import build_frames_moc, build_positions_moc
from anomaly.hst.readers import fits_hdus
from anomaly.hst.readers.astrometry import icrs_to_pixels
from anomaly.hst.readers.discovery.multiband import Band, MultibandImage
from anomaly.hst.readers.frames import Frame
from anomaly.hst.readers.pixels import plane_cache
from anomaly.hst.readers.plane_roles import NOISE_POWERS
from anomaly.hst.readers.planes import Plane, Window, read_window, view_as_layers
from anomaly.hst.readers.size_limits import STAMP
from anomaly.hst.readers.stores.array_stores import ArrayStore, Origin
from anomaly.io.cache import Cache

# The header keywords needed for photometry: units, zero points, exposure and instrument.
_EXPORTED_KEYWORDS = re.compile(
    r"BUNIT|PHOT[A-Z0-9]+|PIXAR_(SR|A2)|(AB)?MAG_?Z\w*|ABMAG|(FPA\.)?ZP\w*|ZEROP\w*|FLUXMAG0|NMGY|"
    r"(CCD|EFF)?GAIN|T?EXPTIME|XPOSURE|DATE-OBS|TELESCOP|INSTRUME|DETECTOR|(FPA\.)?FILTER[12]?|"
    r"FILTNAM[12]|BAND|PUPIL|BMAJ|BMIN|BPA"
)
_NOISE_NAMES = {power: role.name for role, power in NOISE_POWERS.items()}
_PICTURE_KEYWORDS = {"ORIGTYPE": "picture, from 0 (sky) to 1"}


class StampOriginals(Originals):
    """Exports the complete stamp, unless it has a WCS and a width is requested.

    Args:
        cache: Holds uncompressed copies of the files.
        get_samples: Returns the sample table.
        get_origin: Returns the files or the store row of a sample.
        get_match_radius_deg: Returns the radius of the searched area around each sample.
    """

    _builtin_columns = frozenset({"id", *POSITION_COLUMNS, "artefact", "duplicate_of"})

    def __init__(
        self,
        cache: Cache,
        get_samples: Callable[[], pd.DataFrame],
        get_origin: Callable[[int], Origin],
        get_match_radius_deg: Callable[[], float],
    ) -> None:
        self._cache, self._get_samples, self._get_origin = cache, get_samples, get_origin
        self._get_match_radius_deg = get_match_radius_deg
        self._read_header = functools.cache(functools.partial(plane_cache.read_header, cache=cache))
        self._read_wcs = functools.cache(functools.partial(plane_cache.read_wcs, cache=cache))

    @property
    def user_columns(self) -> set[str]:
        return set(self._get_samples()) - self._builtin_columns

    def compute_searched_area(self) -> MOC | None:
        return build_positions_moc(self._get_samples(), self._get_match_radius_deg())

    def iter_images(
        self, candidates: pd.DataFrame, side_deg: float | None
    ) -> Iterator[tuple[int, OriginalImage]]:
        for row, candidate in candidates.iterrows():
            origin = self._get_origin(row)
            with fits_hdus.suppress_warnings():
                if isinstance(origin, MultibandImage):
                    images = [
                        image
                        for band in origin.bands
                        for image in self._iter_band_images(band, candidate, side_deg)
                    ]
                else:
                    images = self._read_store_images(*origin)
            yield from ((row, image) for image in images)

    def _get_fallback_box(self, plane: Plane, candidate: pd.Series) -> Window | None:
        """Return the box to use if the WCS does not contain `candidate`; None skips the band."""
        return 0, 0, plane.size[0], plane.size[1]

    def _get_default_side_deg(self) -> float | None:
        return None

    def _iter_band_images(
        self, band: Band, candidate: pd.Series, side_deg: float | None
    ) -> Iterator[OriginalImage]:
        science, name = band.exposure.science, band.name or "SCI"
        box, wcs = self._locate_box(science, candidate, side_deg or self._get_default_side_deg())
        if box is None:
            return
        origin_keywords = {"ORIGFILE": science.display_name, "LTV1": -box[1], "LTV2": -box[0]}
        if science.is_picture:
            plane, is_linear = plane_cache.get_decoded_picture(
                science, self._cache, emulate_format1=False
            )
            pixels = _read_layer_window(plane, band.layer, box)
            yield OriginalImage(
                name, pixels, None, origin_keywords | ({} if is_linear else _PICTURE_KEYWORDS)
            )
            return
        uncompressed = plane_cache.get_uncompressed_exposure(band.exposure, self._cache)
        keywords = _select_keywords(self._read_header(science)) | origin_keywords
        yield OriginalImage(
            name, _read_layer_window(uncompressed.science, band.layer, box), wcs, keywords
        )
        if uncompressed.noise and band.exposure.noise:
            unit = {"BUNIT": self._read_header(band.exposure.noise, inherit=False).get("BUNIT")}
            noise = _read_layer_window(uncompressed.noise, band.layer, box)
            yield OriginalImage(
                f"{name}_{_NOISE_NAMES[uncompressed.noise_power]}", noise, wcs, unit
            )
        if uncompressed.flags:
            flags = np.nan_to_num(_read_layer_window(uncompressed.flags, band.layer, box)).astype(
                np.int64
            )
            yield OriginalImage(f"{name}_FLAGS", flags, wcs)

    def _locate_box(
        self, plane: Plane, candidate: pd.Series, side_deg: float | None
    ) -> tuple[Window | None, WCS | None]:
        """Return the box around `candidate` in `plane`, and the WCS of that box.

        A WCS that does not contain the candidate was copied from another image, and is dropped.
        """
        wcs, (height, width) = self._read_wcs(plane), plane.size
        [x], [y] = np.rint(icrs_to_pixels(wcs, *np.array([[candidate["ra"]], [candidate["dec"]]])))
        if not (wcs and plane.grid and 0 <= x < width and 0 <= y < height):
            return self._get_fallback_box(plane, candidate), None
        box = 0, 0, height, width
        if side_deg:
            box = _make_square_box(x, y, min(side_deg / plane.grid.pixel_deg, STAMP.side_px))
        return box, shift_wcs_to_box(wcs, box)

    def _read_store_images(self, store: ArrayStore, row: int) -> list[OriginalImage]:
        """Return the bands of `row`. They have no WCS, since a store records no orientation."""
        [cell], [stamp] = store.read_cells([row]), store.read_stamps([row])
        [indices], is_encoded = store.read_layer_indices([row]), store.is_encoded
        layers = stamp.pixels if is_encoded else view_as_layers(cell)[list(indices.values())]
        keywords: dict[str, object] = {"ORIGFILE": store.name, "ORIGROW": row}
        keywords |= _PICTURE_KEYWORDS if is_encoded and not stamp.is_linear else {}
        if exposure := getattr(store.container, "exposure", None):
            plane = exposure.science._replace(path=store.container.path)
            keywords |= _select_keywords(self._read_header(plane))
        return [
            OriginalImage(band or "SCI", pixels, None, keywords)
            for band, pixels in zip(stamp.bands, layers, strict=True)
        ]


class MosaicOriginals(StampOriginals):
    """Exports cut-outs that are, by default, as wide as the scored stamp.

    Args:
        get_pixel_deg: Returns the pixel scale of the stamps, or None without a WCS.
        size_px: The stamp width.
        get_frames: Returns the searched mosaics. None if only catalogue positions were searched.

    See `StampOriginals` for the other arguments.
    """

    _builtin_columns = StampOriginals._builtin_columns | {"image", "x", "y", "size_px", "flux"}

    def __init__(
        self,
        cache: Cache,
        get_samples: Callable[[], pd.DataFrame],
        get_origin: Callable[[int], Origin],
        get_match_radius_deg: Callable[[], float],
        get_pixel_deg: Callable[[], float | None],
        size_px: int,
        get_frames: Callable[[], list[Frame]] | None,
    ) -> None:
        super().__init__(cache, get_samples, get_origin, get_match_radius_deg)
        self._get_pixel_deg, self._size_px, self._get_frames = get_pixel_deg, size_px, get_frames

    def compute_searched_area(self) -> MOC | None:
        if self._get_frames is None:
            return super().compute_searched_area()
        return build_frames_moc(self._get_frames())

    def _get_fallback_box(self, plane: Plane, candidate: pd.Series) -> Window | None:
        if plane.grid:  # this band's mosaic does not cover the candidate
            return None
        return _make_square_box(candidate["x"], candidate["y"], self._size_px)

    def _get_default_side_deg(self) -> float | None:
        pixel_deg = self._get_pixel_deg()
        return pixel_deg and self._size_px * pixel_deg


def shift_wcs_to_box(wcs: WCS, box: Window) -> WCS:
    """Return the WCS of the sub-image `box`.

    Distortion lookup tables cannot be shifted, so they are replaced by a fitted SIP polynomial.
    """
    bottom, left, height, width = box
    if any(table is not None for table in (wcs.cpdis1, wcs.cpdis2, wcs.det2im1, wcs.det2im2)):
        y, x = np.mgrid[0 : height - 1 : 9j, 0 : width - 1 : 9j].reshape(2, -1)
        return fit_wcs_from_points((x, y), wcs.pixel_to_world(x + left, y + bottom), sip_degree=3)
    shifted = wcs.deepcopy()
    shifted.wcs.crpix -= left, bottom
    if sip := wcs.sip:
        shifted.sip = type(sip)(sip.a, sip.b, sip.ap, sip.bp, sip.crpix - (left, bottom))
    return shifted


def _make_square_box(x: float, y: float, side_px: float) -> Window:
    """Return a box with an odd width, so that (`x`, `y`) lies in its central pixel."""
    half_width_px = max(1, round(side_px) // 2)
    return (
        round(y) - half_width_px,
        round(x) - half_width_px,
        2 * half_width_px + 1,
        2 * half_width_px + 1,
    )


def _read_layer_window(plane: Plane, layer: int, box: Window) -> np.ndarray:
    layers = view_as_layers(plane.memory_map())
    lossless_dtype = np.result_type(layers.dtype, np.float32).type
    return read_window(layers[layer % len(layers)], plane.encoding, box, lossless_dtype)


def _select_keywords(header: fits.Header) -> dict[str, object]:
    return {key: header[key] for key in header if _EXPORTED_KEYWORDS.fullmatch(key)}
