"""Array stores of distinct stamps, augmented from the real labelled sets."""

import h5py
import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from benchmarks.timing import REAL_DATA_DIRECTORY

SIZE_PX, BATCH_SIZE = 32, 4096
SETS = "gz2", "efigi", "ceers", "hubble_archive"


def load_real_galaxies():
    files = [
        f for name in SETS for f in sorted(REAL_DATA_DIRECTORY.glob(f"galaxies/{name}/images/*"))
    ]
    size = SIZE_PX * 5 // 4, SIZE_PX * 5 // 4
    images = [Image.open(file).convert("L").resize(size, Image.BOX) for file in files]
    return torch.tensor(np.array(images))[:, None].float()


def draw_augmented(galaxies, count, rng):
    """Draw `count` galaxies, each rotated, mirrored, scaled, sheared and shifted."""
    angle, flip = rng.uniform(0, 2 * np.pi, count), rng.choice([-1, 1], count)
    rotation = np.array(
        [[np.cos(angle) * flip, -np.sin(angle)], [np.sin(angle) * flip, np.cos(angle)]]
    )
    linear = rotation.transpose(2, 0, 1) * rng.uniform(0.65, 0.95, (count, 1, 2))
    matrix = np.concatenate([linear, rng.normal(0, 0.03, (count, 2, 1))], axis=2)
    grid = functional.affine_grid(torch.tensor(matrix).float(), [count, 1, SIZE_PX, SIZE_PX], False)
    selected = galaxies[rng.integers(len(galaxies), size=count)]
    return functional.grid_sample(selected, grid, "bilinear", "reflection", False)[:, 0].numpy()


def write_store(path, count, seed=0):
    """Write an HDF5 store of `count` 8-bit stamps, with ids and positions.

    Each is a galaxy blended with a fainter one, so that none is a near copy of another.
    """
    galaxies, rng = load_real_galaxies(), np.random.default_rng(seed)
    noise = rng.normal(0.5, 1.5, (2 * BATCH_SIZE, SIZE_PX, SIZE_PX)).astype(np.float32)
    with h5py.File(path, "w") as file:
        images = file.create_dataset("images", (count, SIZE_PX, SIZE_PX), np.uint8)
        for start in range(0, count, BATCH_SIZE):
            size = min(BATCH_SIZE, count - start)
            weight = rng.uniform(0, 0.4, (size, 1, 1)).astype(np.float32)
            blended = (1 - weight) * draw_augmented(galaxies, size, rng) + weight * draw_augmented(
                galaxies, size, rng
            )
            blended += noise[rng.integers(BATCH_SIZE) :][:size]
            images[start : start + size] = blended.clip(0, 255).astype(np.uint8)
        file["object_id"] = 10**12 + np.arange(count)
        file["ra"], file["dec"] = rng.uniform(140, 160, count), rng.uniform(-10, 10, count)
