"""Patch sampling from seven Nside 2048 bands, through the call that training makes."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import healpy as hp
import numpy as np

from anomaly.io.cache import Cache
from anomaly.sky.datamodule import SkyData
from benchmarks.timing import measure_min_seconds, print_comparison

SIZE_PX, PATCH_DEG, BAND_COUNT, BATCH_SIZE = 128, 2.0, 7, 32


def create_projector(rng):
    centre = rng.uniform(0, 360), np.degrees(np.arcsin(rng.uniform(-1, 1)))
    return hp.projector.GnomonicProj(rot=centre, xsize=SIZE_PX, reso=PATCH_DEG * 60 / SIZE_PX)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=2048)
    nside = parser.parse_args().nside
    rng = np.random.default_rng(0)
    bands = rng.random((BAND_COUNT, hp.nside2npix(nside)), np.float32)
    interleaved = np.ascontiguousarray(bands.T)
    vec2pix = partial(hp.vec2pix, nside, nest=True)
    grid = create_projector(rng).ij2xy()
    rays = np.stack([np.ones(SIZE_PX**2), -np.ravel(grid[0]), np.ravel(grid[1])])

    def draw_directions():
        return np.linalg.qr(rng.normal(size=(3, 3)))[0] @ rays

    def project():
        view = create_projector(rng)
        return np.stack([view.projmap(band, vec2pix) for band in bands])

    def gather():
        return interleaved.take(vec2pix(*draw_directions()), axis=0)

    def interpolate():
        pixels, weights = hp.get_interp_weights(nside, *hp.vec2ang(draw_directions().T), nest=True)
        return np.einsum("kpb,kp->pb", interleaved.take(pixels, axis=0), weights.astype("f4"))

    def repeat_for_batch(cut):
        return lambda: [cut() for _ in range(BATCH_SIZE)]

    with tempfile.TemporaryDirectory() as directory:
        for index, band in enumerate(bands):
            hp.write_map(Path(directory) / f"{index}.fits", band, coord="G", dtype=np.float32)
        calls = {cut.__name__: repeat_for_batch(cut) for cut in (project, gather, interpolate)}
        for interpolation in ("nearest", "bilinear"):
            data = SkyData(
                Cache(Path(directory) / "cache"),
                maps=directory,
                smooth_deg=0,
                patch_deg=PATCH_DEG,
                patch_pixels=SIZE_PX,
                interpolation=interpolation,
            )
            calls[interpolation] = partial(data.draw, rng, BATCH_SIZE, held_out=False)
            for _ in range(1000):  # as in training, the pages have been mapped before
                batch = calls[interpolation]()
        calls["copy"] = batch.image.numpy().transpose(0, 2, 3, 1).copy
        # Interleaved, so that a change in machine load affects every method equally.
        rounds = [
            [measure_min_seconds(call, 5) / BATCH_SIZE for call in calls.values()]
            for _ in range(15)
        ]
    seconds = dict(zip(calls, np.median(rounds, axis=0), strict=True))
    title = f"One {BAND_COUNT}×{SIZE_PX}×{SIZE_PX} patch"
    print_comparison(title, seconds["nearest"], "healpy's projector", seconds["project"])
    print_comparison(title, seconds["nearest"], "vec2pix and gather", seconds["gather"])
    print_comparison(title, seconds["nearest"], "copying the output", seconds["copy"])
    print_comparison(f"{title}, bilinear", seconds["bilinear"], "healpy", seconds["interpolate"])


if __name__ == "__main__":
    main()
