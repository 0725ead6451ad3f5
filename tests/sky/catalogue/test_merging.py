"""The rules of `merge_peaks`. Lengths are in degrees along the equator."""

from typing import NamedTuple

import numpy as np

from anomaly.geometry import to_unit_vectors
from anomaly.sky.catalogue.merging import merge_peaks


class Peak(NamedTuple):
    lon: float
    snr: float
    significance: float
    pixel: float
    extent: float = 0.0
    channel: int = 0


def run_merge(*peaks):
    """Return each object's significance by row, for `peaks` in descending order of fit."""
    lon, snr, significance, pixel, extent, channel = np.array(peaks, float).T.copy()
    pixel, extent = np.radians(pixel), np.radians(extent)
    vectors, colour = to_unit_vectors(lon, 0 * lon), np.eye(2)[channel.astype(int)]
    is_point = np.zeros(len(peaks), bool)
    rows, merged_significance = merge_peaks(
        vectors, snr, significance, is_point, colour, pixel, extent, pixel
    )
    return dict(zip(rows.tolist(), merged_significance.tolist(), strict=True))


FILAMENT = Peak(0, snr=40, significance=4, pixel=0.2, extent=1.1)


def test_significant_source_near_cirrus_stays_separate():
    assert run_merge(FILAMENT, Peak(1.5, 7, 7, 0.1)) == {0: 4, 1: 7}


def test_source_significance_is_independent_of_distance_from_cirrus():
    for lon in np.arange(0, 3, 0.1):
        assert max(run_merge(FILAMENT, Peak(lon, 12, 12, 0.2, channel=1)).values()) == 12


def test_side_lobe_is_dropped_without_changing_significance():
    assert run_merge(FILAMENT, Peak(1.5, 5, 4.5, 0.1)) == {0: 4}


def test_knot_merges_with_curve_regardless_of_colour():
    arc = FILAMENT._replace(snr=18, significance=11)
    assert run_merge(arc, Peak(0.4, 11, 12, 0.2, channel=1)) == {0: 12}


def test_concentric_peaks_at_two_scales_are_merged():
    assert run_merge(Peak(0, 17, 6, 0.2), Peak(0.01, 11, 8, 0.05)) == {0: 8}


def test_significant_point_in_cloud_stays_separate():
    assert run_merge(Peak(0, 17, 6, 0.2), Peak(0.15, 11, 8, 0.05)) == {0: 6, 1: 8}
    assert run_merge(Peak(0, 17, 6, 0.8), Peak(0.01, 11, 8, 0.05)) == {0: 6, 1: 8}
