"""Detection quality on labelled galaxies: python -m benchmarks.quality_galaxies [method ...]

Each method ranks a whole set without labels, and is then evaluated on all of it and on each half.
Settings were chosen on the development halves, and on another seed of the simulated mosaic.
"""

import argparse
import zlib
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from sklearn.metrics import average_precision_score, roc_auc_score

from anomaly.config.build import build_default_detector
from anomaly.detectors.base import Workspace
from anomaly.detectors.ranking.reranker import Reranker
from anomaly.evaluation.metrics.bootstrap import compute_bootstrap_intervals
from anomaly.geometry import angle_to_chord, to_unit_vectors
from anomaly.samples import FeatureTable
from benchmarks.jobs import build_search
from benchmarks.timing import REAL_DATA_DIRECTORY

VIEW_COUNT = 200
SETS = {
    name: ("data=cutouts", f"data.images={REAL_DATA_DIRECTORY / 'galaxies' / name / 'images'}")
    for name in ("gz2", "efigi", "ceers", "hubble_archive")
} | {"simulated": ("data=hst_demo", "data.seed=7")}


class Target(NamedTuple):
    """A labelled subset of a data set, and the `kind` that should rank it first."""

    set: str
    title: str
    kind: str
    condition: str = "is_outlier == 1"  # on the set's labels


TARGETS = (
    Target("gz2", "odd", "merger"),
    Target("gz2", "rings", "ring", "`Class8.1` > 0.5"),
    Target("efigi", "perturbed", "merger"),
    Target("ceers", "disturbed", "merger"),
    Target("ceers", "clumpy", "clumpy", "is_clumpy == 1"),
    Target("hubble_archive", "lenses", "lens"),
    Target("simulated", "injected", "merger"),
)


@cache
def get_search(name, *overrides):
    return build_search(*SETS[name], *overrides)


def load_outlier_mask(name, condition="is_outlier == 1"):
    data = get_search(name).data
    if name != "simulated":
        labels = pd.read_csv(
            REAL_DATA_DIRECTORY / "galaxies" / name / "labels.csv", index_col="file"
        )
        return labels.eval(condition)[data.samples["id"]].to_numpy(bool)
    truth = pd.read_csv(data.reference_files.catalogue)
    sources = KDTree(to_unit_vectors(data.samples["ra"], data.samples["dec"]))
    distances, rows = sources.query(to_unit_vectors(truth["ra"], truth["dec"]))
    return np.isin(
        np.arange(len(data.samples)),
        rows[distances < angle_to_chord(data.coverage.match_radius_deg)],
    )


def get_splits(name):
    ids = get_search(name).data.samples["id"]
    development = np.array([zlib.crc32(id_.encode()) % 2 == 0 for id_ in ids])
    halves = {} if name == "simulated" else {"development": development, "held out": ~development}
    return {"whole": np.ones(len(ids), bool)} | halves


def create_product_scorer(*overrides):
    return lambda target: get_search(target.set, *overrides).detect().score


def score_by_kind(target):
    return get_search(target.set).detect().columns[f"score_{target.kind}"]


def score_by_asymmetry(target):
    """Rank by the classic asymmetry: the stamp's difference from itself rotated by 180°."""
    data = get_search(target.set).data
    images = data.read(np.arange(len(data.samples))).image.mean(1).numpy()
    size_px = images.shape[-1]
    flux = (images - np.median(images, axis=(1, 2), keepdims=True))[
        :, size_px // 4 : -(size_px // 4), size_px // 4 : -(size_px // 4)
    ]
    return np.abs(flux - flux[:, ::-1, ::-1]).sum((1, 2)) / (np.abs(flux).sum((1, 2)) + 1e-9)


def create_pixel_scorer(detector):
    def compute_scores(target):
        size = 128 if target.set == "simulated" else 32
        data = get_search(target.set, "model=charm", f"data.size={size}", "data.colour=false").data
        images = data.read(np.arange(len(data.samples))).image.numpy()
        step = images.shape[-1] // 32
        values = images.reshape(-1, 32, step, 32, step).mean((2, 4)).reshape(len(images), -1)
        table = FeatureTable(values, [f"pixel {n}" for n in range(values.shape[1])])
        return build_default_detector(detector).detect(table, Workspace()).score

    return compute_scores


METHODS = {
    "default": create_product_scorer(),
    "kind": score_by_kind,
    "asymmetry": score_by_asymmetry,
    "pixels": create_pixel_scorer("neighbor"),
    "iforest": create_pixel_scorer("iforest"),
    "paper": create_product_scorer("model=charm", "detector=neighbor"),
    "pretrained": create_product_scorer("model=pretrained"),
}
SLOW_METHODS = (
    "paper",
    "pretrained",
)  # they take minutes on a CPU, and the last downloads an encoder


def format_metrics(truth, score):
    """Format AUROC and AP, each with its 95% bootstrap interval."""
    limits = compute_bootstrap_intervals(score, truth, ())
    metrics = {"auroc": roc_auc_score, "average_precision": average_precision_score}
    return [
        f"{metric(truth, score):.3f}"
        + (" ({:.2f}–{:.2f})".format(*limits[name]) if limits[name] else "")
        for name, metric in metrics.items()
    ]


def simulate_review(name, truth):
    """Return the rows shown by a review in which `truth` answers one view at a time."""
    run = get_search(name)
    result = run.detect()
    ranker, viewed_rows = Reranker(run.features, result.score, result.columns), np.empty(0, int)
    while len(viewed_rows) < VIEW_COUNT:
        viewed_rows = np.append(
            viewed_rows, ranker.select_next_rows(viewed_rows, truth[viewed_rows], 1)
        )
    return viewed_rows


def print_results(target, method):
    truth = load_outlier_mask(target.set, target.condition)
    score = None if method == "review" else METHODS[method](target)
    viewed_rows = (
        simulate_review(target.set, truth)
        if score is None
        else np.argsort(-score, kind="stable")[:VIEW_COUNT]
    )
    label = f"kind={target.kind}" if method == "kind" else method
    for split, rows in get_splits(target.set).items():
        cells = ["", ""] if score is None else format_metrics(truth[rows], score[rows])
        result = f"{(truth & rows)[viewed_rows].sum()} of {truth[rows].sum()}"
        print("|", " | ".join([*target[:2], label, split, *cells, result]), "|", flush=True)


def main():
    method_names = [*METHODS, "review"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "methods", nargs="*", help=f"of {method_names}; by default all but {SLOW_METHODS}"
    )
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    arguments = parser.parse_args()
    if unknown := set(arguments.methods) - set(method_names):
        parser.error(f"unknown method {unknown.pop()}: choose among {', '.join(method_names)}")
    print(
        f"| Set | Sought | Method | Part | AUROC | AP | Found in {VIEW_COUNT} views of the whole |"
    )
    print("|---" * 7 + "|")
    for target in (candidate for candidate in TARGETS if candidate.set in arguments.sets):
        if (
            target.set != "simulated"
            and not (REAL_DATA_DIRECTORY / "galaxies" / target.set).is_dir()
        ):
            print(f"Skipped {target.set}: not under {REAL_DATA_DIRECTORY}. Set ANOMALY_TEST_DATA.")
            continue
        for method in arguments.methods or [
            method for method in method_names if method not in SLOW_METHODS
        ]:
            print_results(target, method)


if __name__ == "__main__":
    main()
