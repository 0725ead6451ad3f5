"""Prepared maps held in an accelerator's memory, from which patches are cut on the device."""

import numpy as np
import torch
from torch import Tensor

from anomaly.sky.patches.projection import Gnomonic

_MAX_MEMORY_FRACTION = 0.25  # of the device's free memory
_UPLOAD_CHUNK_PIXELS = 1 << 22


class DeviceMaps:
    """Gathers nearest-pixel patches on a device.

    The host computes the pixel indices with the kernels of the memory-mapped path, so both paths
    return the same pixels.

    Args:
        values: (npix, bands) float32 RING map, 0 where invalid.
        valid: (npix,) validity mask.
        frame: Coordinate frame of both.
        device: Device that receives a copy of both.
    """

    def __init__(
        self, values: np.ndarray, valid: np.ndarray, frame: str, device: torch.device
    ) -> None:
        self.values, self.valid = _upload(values, device), _upload(valid, device)
        self.frame = frame

    def cut_patches(self, projection: Gnomonic, centres: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return patches (N, side, side, bands) and masks (N, side, side) at Galactic `centres`."""
        shape = len(centres), projection.size_px, projection.size_px
        # Pinned, so that the copy does not wait for the kernels that are already queued.
        indices = torch.empty(shape, dtype=torch.int32, pin_memory=self.values.is_cuda)
        projection.find_nearest_pixels(len(self.values), self.frame, centres, indices.numpy())
        indices = indices.to(self.values.device, non_blocking=True)
        return self.values[indices], self.valid[indices]


def fits_on_device(values: np.ndarray, device: torch.device) -> bool:
    """Return whether `device` is a GPU on which `values` leave most memory to the model."""
    if device.type != "cuda":
        return False
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return values.nbytes <= _MAX_MEMORY_FRACTION * free_bytes


def _upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy a read-only memory map to `device`, in bounded host memory."""
    tensor = torch.tensor(array[:0], device=device).new_empty(array.shape)
    for start in range(0, len(array), _UPLOAD_CHUNK_PIXELS):
        chunk = slice(start, start + _UPLOAD_CHUNK_PIXELS)
        tensor[chunk] = torch.tensor(array[chunk])
    return tensor
