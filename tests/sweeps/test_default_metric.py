"""The metric by which a sweep compares its jobs unless `metric=` is given."""

import pytest

from anomaly.sweeps.sweep_directory import SweepRecord, select_metric


@pytest.mark.parametrize(
    ("swept_key", "expected"), [("model.kl_weight", "val_l2"), ("model.lr", "val_loss")]
)
def test_loss_weights_are_compared_by_an_unweighted_term(swept_key, expected):
    sweep = SweepRecord(
        key="", swept=[swept_key], metric=None, minimise=True, optimised=False, group=""
    )
    assert select_metric(sweep, ["val_loss", "val_kl", "val_l2"]) == expected
