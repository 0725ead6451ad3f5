"""Shared by the benchmarks: timing, and one line per comparison."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
REAL_DATA_DIRECTORY = Path(os.environ.get("ANOMALY_TEST_DATA", ROOT.parent / "shared" / "data"))


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    private_gb: float  # peak anonymous memory
    log: str


def measure_min_seconds(function, repeats=3, clock=time.process_time):
    """Return the minimum time of `repeats` calls; by default CPU time, for per-core ratios."""
    times = []
    for _ in range(repeats):
        start = clock()
        function()
        times.append(clock() - start)
    return min(times)


def read_private_memory_gb(process="self"):
    """Return the anonymous resident memory of `process` and its children. Linux only."""
    try:
        match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
        children = Path(f"/proc/{process}/task/{process}/children")
        child_ids = children.read_text().split() if children.exists() else ()
    except OSError:  # the process has exited
        return 0
    return (int(match[1]) * 1024e-9 if match else 0) + sum(map(read_private_memory_gb, child_ids))


def run_command(stage, *arguments):
    """Run the command of `stage` in a new process, and return its cost."""
    start, peak_gb = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, ROOT / f"{stage}.py", *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output)
        while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
            peak_gb = max(peak_gb, read_private_memory_gb(process.pid))
            time.sleep(0.05)
        output.seek(0)
        log = output.read()
    assert wait_result[1] == 0, log
    return Cost(
        time.perf_counter() - start, wait_result[2].ru_utime + wait_result[2].ru_stime, peak_gb, log
    )


def print_comparison(title, seconds, peer_name, peer_seconds, target=None):
    """Print `seconds` beside `peer_seconds`, with their ratio and any `target` for it."""
    verdict = "" if target is None else f"  (target {target:.3g}×: "
    verdict += "" if target is None else ("met)" if peer_seconds / seconds >= target else "MISSED)")
    print(
        f"{title}: ours {seconds:.4g} s, {peer_name} {peer_seconds:.4g} s, "
        f"{peer_seconds / seconds:.3g}×{verdict}"
    )
