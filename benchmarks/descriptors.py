"""The 2,895 descriptors of real 122 × 122 stamps, beside `charmfeatures`."""

import argparse
import os
import time
from unittest.mock import patch

import joblib
import numpy as np
import torch

from anomaly.models.charm.model import Charm
from anomaly.samples import Batch, ImageLayout
from benchmarks.timing import REAL_DATA_DIRECTORY, measure_min_seconds, print_comparison
from tests.models.charm.reference import (
    SIZE_PX,
    compute_reference_descriptors,
    load_real_stamps,
    matches_reference,
)

STAMPS_BY_SET = {"gz2": 5000, "efigi": 2229, "egs": 39, "udf": 10, "cosmos": 100}


def load_last_stamps(count):
    """Load up to `count` stamps from the end of each set."""
    indices = {name: range(size)[-count:] for name, size in STAMPS_BY_SET.items()}
    return np.concatenate(
        [load_real_stamps(REAL_DATA_DIRECTORY, name, indices[name]) for name in indices]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-set", type=int, default=8, help="stamps from each of five sets")
    stamps = load_last_stamps(parser.parse_args().per_set)

    start = time.process_time()
    expected = compute_reference_descriptors(stamps)
    peer_seconds = (time.process_time() - start) / len(stamps)

    model = Charm(ImageLayout(("I",), SIZE_PX, resolution_px=2.0, core_px=SIZE_PX / 2))
    count = max(model.predict_batch_size, len(stamps))
    images = torch.from_numpy(np.resize(stamps, (count, 1, SIZE_PX, SIZE_PX)))
    batch = Batch(torch.arange(count), images, torch.ones_like(images, dtype=torch.bool))
    is_close = matches_reference(model.predict_step(batch).values[: len(stamps)].numpy(), expected)

    def measure_seconds(threads):
        with patch.dict(os.environ, OMP_NUM_THREADS=str(threads)):
            return (
                measure_min_seconds(lambda: model.predict_step(batch), clock=time.perf_counter)
                / count
            )

    seconds, cores = measure_seconds(1), joblib.cpu_count()
    print_comparison(
        "Descriptors of one stamp, one core", seconds, "charmfeatures", peer_seconds, 50
    )
    print(f"  {is_close.mean():.4%} of the values of {len(stamps)} real stamps agree within 0.1%")
    parallel_s = measure_seconds(cores)
    print(f"  {cores} threads: {1 / parallel_s:.0f} stamps/s, {seconds / parallel_s:.2f}× one core")


if __name__ == "__main__":
    main()
