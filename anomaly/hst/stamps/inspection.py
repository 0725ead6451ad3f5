"""Normalisation and artefact classification of single stamps."""

import zlib
from collections.abc import Sequence

import numpy as np

from anomaly.hst.extraction.artefacts import classify_invalid_pixels, is_empty
from anomaly.hst.readers.options import ReaderOptions
from anomaly.hst.readers.pixels.invalid_pixels import mask_invalid_pixels
from anomaly.hst.readers.stamp import Stamp
from anomaly.hst.stamps.stretch import estimate_sky_and_noise
from anomaly.hst.stamps.transform import Cutout
from anomaly.samples import to_greyscale

# The cached inspection record of one stamp.
INSPECTION_DTYPE = np.dtype(
    [("artefact", "S8"), ("checksum", "u8"), ("band_count", "u1"), ("is_linear", "?")]
)


def normalise_stamp(stamp: Stamp, reader_options: ReaderOptions) -> Cutout:
    """Convert counts to significance, with the sky and noise measured in `stamp` itself."""
    if not stamp.is_linear:
        return Cutout(stamp.pixels, stamp.bands)
    if reader_options.emulate_format1 and len(stamp.bands) > 1:
        pixels = mask_invalid_pixels(stamp.pixels)
        levels: Sequence = [estimate_sky_and_noise(to_greyscale(pixels, stamp.bands))] * len(pixels)
    else:
        pixels, levels = stamp.pixels, [estimate_sky_and_noise(band) for band in stamp.pixels]
    is_stored_run = reader_options.allow_mixed_types  # its pixels must not change
    return Cutout.from_counts(
        pixels,
        stamp.bands,
        np.transpose(levels),
        clean=reader_options.clean,
        keep_nucleus=not is_stored_run,
    )


def count_bands_with_data(cutout: Cutout) -> int:
    """Return the number of bands that are not constant."""
    pixels = cutout.pixels.reshape(len(cutout.pixels), -1)
    return int(np.count_nonzero(np.fmin.reduce(pixels, 1) < np.fmax.reduce(pixels, 1)))


def inspect_cutout(cutout: Cutout, *, clean: bool) -> tuple[str, int]:
    """Return the artefact type of `cutout` or "", and a checksum that identifies duplicates."""
    image = np.ascontiguousarray(cutout.combined)
    checksum = zlib.crc32(image.data) << 32 | zlib.crc32(image.ravel()[::7].copy().data)
    if not np.fmin.reduce(image, None) < np.fmax.reduce(image, None):
        return "blank", checksum
    if cutout.is_saturated_star:
        return "star", checksum
    artefact = classify_invalid_pixels(np.isnan(image), min(image.shape) / 8)
    return artefact or ("empty" if clean and is_empty(image) else ""), checksum
