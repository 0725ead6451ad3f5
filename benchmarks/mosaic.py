"""Time and memory from a simulated mosaic to all its stamps.

python -m benchmarks.mosaic [side in pixels]
"""

import argparse
import tempfile
import threading
import time

import numpy as np

from anomaly.hst.datamodules.demo import DemoData
from anomaly.io.cache import Cache
from benchmarks.timing import read_private_memory_gb

LIMIT_GB = 3


def main(side_px):
    memory_gb, done = [read_private_memory_gb()], threading.Event()

    def poll_memory():
        while not done.wait(0.005):
            memory_gb.append(read_private_memory_gb())

    threading.Thread(target=poll_memory, daemon=True).start()
    with tempfile.TemporaryDirectory() as directory:
        data = DemoData(Cache(directory), side_px=side_px)
        start = time.thread_time()
        _ = data.directory
        simulated_at = time.thread_time()
        count = len(data.samples)
        detected_at = time.thread_time()
        for start_row in range(0, count, 256):
            data.read(np.arange(start_row, min(start_row + 256, count)))
        read_at = time.thread_time()
    done.set()
    print(
        f"Mosaic of {side_px:,} × {side_px:,}: simulated in {simulated_at - start:.3g} s, "
        f"{count:,} sources in {detected_at - simulated_at:.3g} s, "
        f"{(read_at - detected_at) / count * 1e3:.2g} ms a stamp"
    )
    verdict = "met" if max(memory_gb) < LIMIT_GB else "MISSED"
    print(
        f"Peak private memory: {max(memory_gb):.2f} GB, "
        f"{memory_gb[0]:.2f} of it for imports  "
        f"(target {LIMIT_GB} GB at 20,000: {verdict if side_px >= 20_000 else 'not this size'})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side_px", nargs="?", type=int, default=20_000)
    main(parser.parse_args().side_px)
