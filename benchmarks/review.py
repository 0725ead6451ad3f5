"""The review of a very large run, in Chromium through the real server.

The stamps are noise, and their features are random numbers, to save time. The rest
is the real pipeline. Times are wall-clock, so use an idle machine.

    python -m benchmarks.review [number of objects]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import requests
import torch
from playwright.sync_api import sync_playwright

from anomaly import detect
from anomaly.pipeline.run import Run
from anomaly.samples import Features
from benchmarks.jobs import build_search
from tests.review.servers import ReviewProcess

OBJECT_COUNT, PREVIOUS_ANSWER_COUNT = (
    176_808,
    1_100,
)  # the Hubble paper's, and as many as its author looked at
SIZE_PX, VIEW_COUNT, VIEW_SECONDS = 16, 20, 1

# From the key's event to the frame after the next candidate's pictures are in the page.
ANSWER_AND_TIME = """async (key) => {
  const changed = new Promise((done) => new MutationObserver(done).observe(
    document.getElementById("detail-images"), {childList: true}));
  const start = performance.now();
  document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
  await changed;
  await new Promise(requestAnimationFrame);
  return performance.now() - start;
}"""


def create_run(directory, object_count, rng):
    with h5py.File(directory / "stamps.h5", "w") as store:
        store["images"] = rng.integers(20, 235, (object_count, SIZE_PX, SIZE_PX), np.uint8)
        store["object_id"] = 10**12 + np.arange(object_count)
        store["ra"], store["dec"] = (
            rng.uniform(140, 160, object_count),
            rng.uniform(-10, 10, object_count),
        )
    arguments = [
        *("data=cutouts", f"data.images={directory / 'stamps.h5'}", "detector=statistical"),
        *(f"cache_dir={directory / 'cache'}", f"output_dir={directory / 'run'}"),
    ]
    model = build_search(*arguments).model
    count = len(model.feature_names)

    def predict_step(self, batch, batch_idx=0):
        generator = torch.Generator().manual_seed(int(batch.row[0]) + int(1e3 * batch.image.sum()))
        values = torch.randn(len(batch.row), count, generator=generator)
        return Features(values, dict(zip(self.stat_names, values.T, strict=False)))

    with mock.patch.object(type(model), "predict_step", predict_step):
        run = detect(*arguments)
    previous_answers = Run(run).scores.sample(PREVIOUS_ANSWER_COUNT, random_state=0)[
        ["id", "ra", "dec"]
    ]
    previous_answers.assign(is_outlier=rng.random(len(previous_answers)) < 0.13).to_csv(
        run / "labels.csv", index=False
    )
    return run, count


def measure_reranking(address):
    seconds, rows = [], []
    for _ in range(11):
        answer = {
            "rows": rows,
            "fields": {"answer": "ordinary"},
            "seen": {"answer": ""},
            "since": 0,
        }
        requests.post(f"{address}api/answers", json=answer).raise_for_status()
        start = time.perf_counter()
        reply = requests.post(f"{address}api/queue", json={"count": 60, "passed": []})
        seconds.append(time.perf_counter() - start)
        rows = [reply.json()["objects"][0]["row"]]
    return seconds


def measure_similarity_search(address):
    return [
        requests.get(f"{address}api/objects/{row}/similar").elapsed.total_seconds()
        for row in range(11)
    ]


def measure_next_candidate(address, rng):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(address)
        page.wait_for_selector("#detail-images img")
        seconds = []
        for key in rng.choice(list("123"), VIEW_COUNT, p=[0.13, 0.8, 0.07]):
            page.wait_for_timeout(1000 * VIEW_SECONDS)
            seconds.append(page.evaluate(ANSWER_AND_TIME, key) / 1000)
        return seconds


def print_latency(title, seconds):
    print(
        f"{title}: median {np.median(seconds):.3f} s, "
        f"slowest of {len(seconds)} {max(seconds):.3f} s"
    )


def main(object_count=OBJECT_COUNT):
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        run, count = create_run(Path(directory), object_count, rng)
        start = time.perf_counter()
        with ReviewProcess(f"run={run}") as server:
            print(
                f"review of {object_count:,} objects, {count} features and "
                f"{PREVIOUS_ANSWER_COUNT:,} answers: "
                f"ready in {time.perf_counter() - start:.1f} s"
            )
            print_latency("re-ranking", measure_reranking(server.address))
            print_latency("more like this", measure_similarity_search(server.address))
            print_latency("next candidate", measure_next_candidate(server.address, rng))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
