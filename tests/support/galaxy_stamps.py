"""Small sets of stamps with known classes."""

import numpy as np
import torch
from PIL import Image

from anomaly.samples import Batch

SHORT_TRAINING_OVERRIDES = (
    *("model.encoder.width=4", "model.encoder.latent_size=12", "trainer.max_epochs=2"),
    *("stream.batch_size=8", "stream.steps_per_epoch=2", "stream.validation_steps=1"),
    "trainer.accelerator=cpu",
)


def make_galaxy(rng, kind, side=48):
    """Return an inclined disc of `kind` "plain", "ring" or "pair"."""
    y, x = np.indices((side, side)) * 48 / side - 23.5
    z = (x + 1j * y) * np.exp(1j * rng.uniform(0, np.pi))
    radius = np.hypot(z.real, z.imag / rng.uniform(0.6, 1))
    flux = np.exp(-((radius / rng.uniform(3, 5)) ** 1.3))
    if kind == "ring":
        flux += 0.3 * np.exp(-(((radius - rng.uniform(9, 12)) / 2) ** 2))
    if kind == "pair":
        flux += 0.8 * np.exp(-((abs(z - 9j) / 3) ** 1.3))
    return 0.08 + 0.7 * flux + rng.normal(0, 0.01, flux.shape)


def write_stamps(directory, seed, **counts):
    """Write `counts[kind]` files of each kind, named like `ring_3.png`."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    for kind, count in counts.items():
        for index in range(count):
            pixels = (255 * make_galaxy(rng, kind).clip(0, 1)).astype(np.uint8)
            Image.fromarray(pixels).save(directory / f"{kind}_{index}.png")
    return directory


def make_batch(kinds, seed=0, bands=1, side=48):
    rng = np.random.default_rng(seed)
    image = torch.tensor(
        np.array([make_galaxy(rng, kind, side) for kind in kinds]), dtype=torch.float32
    )
    image = image[:, None] * torch.linspace(1, 0.5, bands)[:, None, None]
    return Batch(torch.arange(len(kinds)), image, torch.ones_like(image[:, :1], dtype=torch.bool))
