"""The full search of the Hubble paper through detect.py: 176,808 stamps to a catalogue.

The stamps are real Galaxy Zoo images, each rotated, shifted and scaled at random many times.
"""

import argparse
import tempfile
from pathlib import Path

import faiss
import numpy as np
from PIL import Image

from benchmarks.timing import (
    REAL_DATA_DIRECTORY,
    measure_min_seconds,
    print_comparison,
    run_command,
)
from tests.models.charm.reference import SIZE_PX, compute_reference_descriptors

PEER_STAMPS, PEER_QUERIES, DIMENSIONS = 40, 128, 2771


def write_stamps(directory, count):
    rng = np.random.default_rng(0)
    sources = sorted((REAL_DATA_DIRECTORY / "galaxies/gz2/images").glob("*.jpg"))[:count]
    for source_index, source in enumerate(sources):
        image = Image.open(source).convert("L")
        for index in range(source_index, count, len(sources)):
            angle, scale = rng.uniform(0, 2 * np.pi), rng.uniform(0.8, 1.2)
            rotation = scale * np.array(
                [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
            )
            shift = image.width / 2 + rng.uniform(-2, 2, 2) - rotation @ [SIZE_PX / 2, SIZE_PX / 2]
            matrix = np.column_stack([rotation, shift]).ravel()
            stamp = image.transform((SIZE_PX, SIZE_PX), Image.AFFINE, matrix, Image.BILINEAR)
            stamp.save(directory / f"{index:06d}.jpg", quality=95)


def measure_peer_seconds(directory, count):
    files = sorted((directory / "stamps").iterdir())[:: count // PEER_STAMPS]
    stamps = np.array([Image.open(file) for file in files]) / 255
    descriptor_seconds = measure_min_seconds(
        lambda: compute_reference_descriptors(stamps), 1
    ) / len(stamps)
    points = np.random.default_rng(0).random((count, DIMENSIONS), np.float32)
    search_seconds = measure_min_seconds(
        lambda: faiss.knn(points[:PEER_QUERIES], points, 11, faiss.METRIC_L1), 1
    )
    return count * (descriptor_seconds + search_seconds / PEER_QUERIES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stamps", type=int, nargs="?", default=176_808)
    count = parser.parse_args().stamps
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "stamps").mkdir()
        write_stamps(directory / "stamps", count)
        data = "experiment=hst_paper", "data=cutouts", f"data.images={name}/stamps"
        cost = run_command("detect", *data, f"cache_dir={name}/cache", f"output_dir={name}/run")
        peer_seconds = measure_peer_seconds(directory, count)
    print_comparison(
        f"{count:,} stamps", cost.cpu_s, "charmfeatures and faiss (extrapolated)", peer_seconds, 40
    )
    print(f"  {cost.wall_s:.0f} s in all; peak private memory {cost.private_gb:.1f} GB (target 8)")


if __name__ == "__main__":
    main()
