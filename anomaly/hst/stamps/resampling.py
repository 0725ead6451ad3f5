"""Resampling of stamps of any shape to one square size."""

import math

import numpy as np
from PIL import Image

from anomaly.parallel import compile_kernel


def resample_to_square(pixels: np.ndarray, size: int, *, binned: bool = False) -> np.ndarray:
    """Scale an image to fit a new square, preserving its aspect ratio and padding with NaN.

    Args:
        pixels: (bands, height, width) values, with NaN for no data.
        size: The output width in pixels.
        binned: Whether to downsample by area averaging. Otherwise interpolation is bicubic.
    """
    scale = size / max(pixels.shape[1:])
    height, width = (max(1, round(length * scale)) for length in pixels.shape[1:])
    if scale != 1:
        resize = _resize_by_area if binned and scale < 1 else _resize_bicubic
        resized = resize(np.ascontiguousarray(pixels), height, width)
        if np.isnan(resized[0]).any():
            valid_fraction = resize((~np.isnan(pixels[:1])).astype(np.float32), height, width)
            resized = resize(np.nan_to_num(np.ascontiguousarray(pixels)), height, width)
            resized /= np.where(valid_fraction > 0.5, valid_fraction, np.nan)
        if height == width:
            return resized
        pixels = resized
    square = np.full((len(pixels), size, size), np.nan, np.float32)
    bottom, left = (size - height) // 2, (size - width) // 2
    square[:, bottom : bottom + height, left : left + width] = pixels
    return square


def sum_blocks(image: np.ndarray, step: int) -> np.ndarray:
    """Return the sums of a 2-D `image` over complete blocks of `step` × `step` pixels."""
    rows, columns = (length // step for length in image.shape)
    cropped = np.array(image[None, : rows * step, : columns * step], np.float32)
    return cropped[0] if step == 1 else _resize_by_area(cropped, rows, columns)[0] * step**2


def _resize_bicubic(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    images = (Image.fromarray(band) for band in pixels)
    return np.stack(
        [np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)) for image in images]
    )


def _resize_by_area(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Average (bands, rows, columns) `pixels` over the area of each output pixel."""
    return _bin_and_transpose(_bin_and_transpose(pixels, height), width)


@compile_kernel(fastmath={"contract"})
def _bin_and_transpose(pixels: np.ndarray, count: int) -> np.ndarray:
    """Bin (bands, rows, columns) `pixels` to `count` rows, and return (bands, columns, count)."""
    bands, rows, columns = pixels.shape
    binned, step = np.empty((bands, columns, count), np.float32), rows / count
    total = np.zeros(columns, np.float32)
    for band in range(bands):
        for row in range(count):
            low, high = row * step, (row + 1) * step
            for input_row in range(int(low), min(math.ceil(high - 1e-9), rows)):
                weight = np.float32((min(high, input_row + 1) - max(low, input_row)) / step)
                for column in range(columns):
                    total[column] += weight * pixels[band, input_row, column]
            for column in range(columns):
                binned[band, column, row], total[column] = total[column], 0
    return binned
