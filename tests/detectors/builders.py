"""Feature tables and detectors for the tests."""

import numpy as np

from anomaly.config.build import build_default_detector
from anomaly.detectors.base import Workspace
from anomaly.samples import FeatureTable
from tests.conftest import ROOT

CONFIG_DIRECTORY = ROOT / "conf" / "detector"
# `auto` is not a detector: it selects the model's default.
DETECTOR_NAMES = sorted({path.stem for path in CONFIG_DIRECTORY.glob("*.yaml")} - {"auto"})


def build_detector(name, **settings):
    """Build the detector `name` from its default config, with `settings` overridden."""
    return build_default_detector(name, **settings)


def make_table(values, groups=None, footprints=None):
    values = np.asarray(values, np.float32)
    squares = values.astype(float) ** 2
    stats = {"e_r": squares.mean(1), "e_max": squares.max(1), "significance": squares.sum(1)}
    stats |= dict.fromkeys(build_detector("peculiarity").required_stats, stats["e_r"])
    names = [f"f{column}" for column in range(values.shape[1])]
    return FeatureTable(values, names, groups, stats, footprints)


def run_detector(name, table, workspace=None, **settings):
    return build_detector(name, **settings).detect(table, workspace or Workspace())


def make_clusters(sample_count, feature_count, seed=0):
    """Draw four heavy-tailed clusters with different scales."""
    rng = np.random.default_rng(seed)
    cluster = rng.integers(4, size=sample_count)
    scatter = rng.standard_t(4, (sample_count, feature_count)) * (0.3 + 0.2 * cluster[:, None])
    return (3 * rng.normal(size=(4, feature_count))[cluster] + scatter).astype(np.float32)
