"""The morphology measures, on synthetic galaxies and against independent implementations."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

import anomaly
from anomaly.config.build import build_default_detector
from anomaly.detectors.base import Workspace
from anomaly.errors import InputError
from anomaly.io.cache import Cache
from anomaly.models.morphology import Morphology
from anomaly.models.morphology.measures import DETAIL_WEIGHT, PECULIARITIES, TRAITS
from anomaly.models.morphology.smoothing import blur_images
from anomaly.models.morphology.watershed import PEAK, SADDLE_LEVEL, segment_watershed
from anomaly.samples import Batch, FeatureTable, ImageLayout

Y, X = np.indices((122, 122)) - 60.5
RADIUS, ANGLE = np.hypot(X, Y), np.arctan2(Y, X)


def gaussian_profile(offset, width):
    return np.exp(-0.5 * (offset / width) ** 2)


def make_blob(x, y, width):
    return gaussian_profile(np.hypot(X - x, Y - y), width)


def make_disc(scale=9.0, axis_ratio=0.7, angle=0.5):
    along, across = X * np.cos(angle) + Y * np.sin(angle), Y * np.cos(angle) - X * np.sin(angle)
    return 0.7 * np.exp(-np.hypot(np.hypot(along, across / axis_ratio), 1.5) / scale)


def make_noise(seed, sigma=0.01):
    return np.random.default_rng(seed).normal(0, sigma, X.shape)


def make_model_and_batch(images, valid=None):
    images = torch.tensor(np.array(images), dtype=torch.float32)
    images = images[:, None] if images.ndim == 3 else images
    count, bands, size_px, _ = images.shape
    valid = torch.ones(size_px, size_px, dtype=bool) if valid is None else torch.tensor(valid)
    batch = Batch(torch.arange(count), images * valid, valid.expand(count, 1, size_px, size_px))
    return Morphology(
        ImageLayout(tuple(map(str, range(bands))), size_px, 2.6 * size_px / 122, size_px / 3)
    ), batch


def compute_features(images, valid=None):
    model, batch = make_model_and_batch(images, valid)
    return pd.DataFrame(model.predict_step(batch).values.numpy(), columns=model.feature_names)


def sum_peculiarities(images, valid=None):
    return compute_features(images, valid)[list(PECULIARITIES)].sum(axis=1).to_numpy()


def make_feature_table(images):
    model, batch = make_model_and_batch(images)
    values, stats = model.predict_step(batch)
    stats = {name: stat.numpy() for name, stat in stats.items()}
    return FeatureTable(values.numpy(), model.feature_names, stats=stats)


def run_detector(images, **overrides):
    return build_default_detector("peculiarity", **overrides).detect(
        make_feature_table(images), Workspace()
    )


CLUMP_POSITIONS = ((13, 2), (-5, 12), (-9, -10), (4, -14))
PECULIAR_IMAGES = {
    "second_nucleus": make_disc() + 0.45 * make_blob(14, 3, 4),
    "ring": make_disc(5) + 0.2 * gaussian_profile(np.hypot(X, Y / 0.85) - 24, 2.5),
    "arc": make_disc(4) + 0.2 * gaussian_profile(RADIUS - 24, 1.5) * gaussian_profile(ANGLE, 0.8),
    "tail": make_disc(6) + 0.15 * gaussian_profile(Y - X**2 / 70, 3) * gaussian_profile(X - 22, 14),
    "clumps": make_disc() + sum(0.4 * make_blob(x, y, 2.5) for x, y in CLUMP_POSITIONS),
}
REGULAR_IMAGES = [
    make_disc(s, axis_ratio, s) for s in (4, 6, 9, 12) for axis_ratio in (0.3, 0.6, 1)
]


def add_noise(images):
    return [image + make_noise(seed) for seed, image in enumerate(images)]


@pytest.mark.parametrize("name", PECULIAR_IMAGES)
def test_each_peculiarity_raises_its_measure_and_ranks_first(name):
    images = add_noise([PECULIAR_IMAGES[name], *REGULAR_IMAGES])
    measure = compute_features(images)[name]
    assert measure[0] > max(0.1, 2 * measure[1:].max())
    assert run_detector(images).score.argmax() == 0


def test_detector_reports_reason_and_ranks_by_one_measure():
    images = add_noise([*PECULIAR_IMAGES.values(), *REGULAR_IMAGES])
    columns = run_detector(images).columns
    named = dict(
        zip(PECULIAR_IMAGES, zip(columns["kind"], columns["reason"], strict=True), strict=False)
    )
    kinds = {"second_nucleus": "merger", "ring": "ring", "arc": "lens", "clumps": "clumpy"}
    assert {name: named[name] for name in kinds} == {n: (kind, n) for n, kind in kinds.items()}
    for name in ("ring", "tail", "clumps"):
        assert run_detector(images, measures=[name], rarity=0).score.argmax() == list(
            PECULIAR_IMAGES
        ).index(name)


@pytest.mark.parametrize("name", PECULIAR_IMAGES)
def test_measures_are_robust_to_orientation_size_and_brightness(name):
    image = PECULIAR_IMAGES[name]
    larger = ndimage.zoom(image, 1.2, order=1)[12:134, 12:134]
    views = [image, image[::-1], ndimage.rotate(image, 37, reshape=False), larger]
    values = sum_peculiarities(add_noise(views))
    assert values == pytest.approx(values[0], rel=0.2)
    observed = image + make_noise(0)
    assert sum_peculiarities([0.3 * observed + 0.1]) == pytest.approx(
        sum_peculiarities([observed]), rel=0.01
    )


@pytest.mark.parametrize(
    "nuisance",
    [
        make_blob(24, 10, 2),
        0.6 * make_blob(-38, 25, 7),
        0.8 * make_blob(75, 0, 22),
        0.5 * gaussian_profile(X - 28, 1),
        make_noise(9, 0.06),
    ],
    ids=["star", "galaxy", "halo", "trail", "noise"],
)
def test_regular_galaxy_scores_low_despite_contamination(nuisance):
    table = compute_features(add_noise([make_disc(7) + nuisance, *PECULIAR_IMAGES.values()]))[
        list(PECULIARITIES)
    ]
    values = table.drop(columns=["pair", "companion", "lopsided_group"]).sum(axis=1).to_numpy()
    assert values[0] < 0.5 * values[1:].min()


def test_arc_measure_detects_arcs_and_rejects_straight_or_symmetric_features():
    edge_on = gaussian_profile(Y, 2) * np.exp(-np.abs(X) / 18)
    arcs = [
        PECULIAR_IMAGES["arc"],
        0.3
        * gaussian_profile(np.hypot(X, Y + 90) - 90, 2)
        * gaussian_profile(X, 30)
        * (1 + 0.3 * np.sin(X / 6)),
    ]
    others = [
        0.6 * edge_on,
        0.3 * edge_on + make_blob(20, 6, 2.5),
        make_disc(4) + 0.4 * gaussian_profile(Y - 22, 2) * gaussian_profile(X, 12),
        make_disc(4)
        + sum(0.4 * make_blob(25 * np.cos(a), 25 * np.sin(a), 2.5) for a in (0, 0.5, 1, 1.5)),
        make_disc(12, 1)
        * (1 + 0.8 * (1 - gaussian_profile(RADIUS, 8)) * np.cos(2 * ANGLE - RADIUS / 4)),
    ]
    values = compute_features(add_noise(arcs + others))["arc"]
    assert values[: len(arcs)].min() > 0.3 > 3 * values[len(arcs) :].max()


def test_companion_measure_ignores_stars_and_spiral_arms():
    spiral = make_disc(12, 1) + 0.25 * (make_blob(16, 0, 4) + make_blob(-16, 0, 4))
    table = compute_features(
        add_noise(
            [make_disc(5) + 0.6 * make_blob(30, 0, 5), make_disc(5) + make_blob(30, 0, 1.5), spiral]
        )
    )
    assert table["companion"][0] > 0.4 > 2 * table["companion"][1:].max()
    assert table["second_nucleus"][2] < 0.15


def test_chance_pair_is_high_in_crowded_stamp():
    pair = make_disc(3) + 0.6 * make_blob(18, 0, 3.5)
    crowd = sum(0.6 * make_blob(48 * np.cos(a), 48 * np.sin(a), 3.5) for a in range(6))
    alone, crowded = make_feature_table(add_noise([pair, pair + crowd])).stats["chance_pair"]
    assert alone < 0.05 < 0.6 < crowded


def test_sky_gradient_adds_no_asymmetry():
    flat_sky, with_gradient = sum_peculiarities(
        [make_disc() + make_noise(0), make_disc() + make_noise(0) + 0.001 * X + 0.1]
    )
    assert with_gradient == pytest.approx(flat_sky, abs=0.1)


@pytest.mark.parametrize("size_px", [32, 48, 75])
def test_peculiar_galaxies_outscore_regular_ones_in_small_stamps(size_px):
    values = sum_peculiarities(
        [
            ndimage.zoom(i, size_px / 122, order=1)
            for i in add_noise([*PECULIAR_IMAGES.values(), *REGULAR_IMAGES])
        ]
    )
    assert values[: len(PECULIAR_IMAGES)].min() > 1.5 * values[len(PECULIAR_IMAGES) :].max()


DETAIL_IMAGES = {
    "winding_m2": make_disc(12, 1) * (1 + 0.5 * np.cos(2 * ANGLE - RADIUS / 4)),
    "disc_m3": make_disc(12, 1) * (1 + 0.4 * np.cos(3 * ANGLE)),
    "disc_fine": make_disc(12, 1) * (1 + 0.4 * np.cos(7 * ANGLE)),
    "outward_rise": PECULIAR_IMAGES["ring"],
    "valleys": make_disc(12, 1) * (1 - 0.7 * gaussian_profile(Y - 9, 2)),
    "knots": PECULIAR_IMAGES["clumps"],
}


@pytest.mark.parametrize("name", DETAIL_IMAGES)
def test_each_structure_raises_its_detail_at_any_orientation(name):
    image = DETAIL_IMAGES[name]
    views = [
        image,
        image[::-1],
        ndimage.rotate(image, 37, reshape=False),
        make_disc(12, 1),
        make_disc(),
    ]
    values = compute_features(add_noise(views))[f"detail_{name}"].to_numpy()
    assert values[:3] == pytest.approx(values[0], rel=0.15)
    assert values[:3].min() > 1.25 * values[3:].max()


def test_gini_and_m20_match_analytic_cone():
    table = compute_features([(1 - RADIUS / 40).clip(0)]) / DETAIL_WEIGHT
    # A fraction r of its radius encloses 3r² − 2r³ of the flux and 5r⁴ − 4r⁵ of the moment.
    radius = 0.2871
    assert table["detail_gini"][0] == pytest.approx(0.4, abs=0.025)
    assert 8 * table["detail_m20"][0] == pytest.approx(np.log(5 * radius**4 - 4 * radius**5), 0.02)


def test_detail_features_are_excluded_only_by_peculiarity_detector(tmp_path):
    frame = compute_features(add_noise([*PECULIAR_IMAGES.values(), *REGULAR_IMAGES]))
    stats = {name: frame[name].to_numpy() for name in PECULIARITIES}
    table = FeatureTable(frame.to_numpy(), list(frame), stats=stats)
    workspace = Workspace(cache=Cache(tmp_path), table_key="galaxies")
    score = build_default_detector("peculiarity", measures=[*stats]).detect(table, workspace).score
    distance = build_default_detector("neighbor").detect(table, workspace).score
    scored = frame[[*PECULIARITIES, *TRAITS]]
    scored_distance, full_distance = (
        np.sort(cdist(columns, columns))[:, 8] for columns in (scored, frame)
    )
    assert score == pytest.approx(sum(stats.values()) + 2 * scored_distance, abs=1e-5)
    assert distance == pytest.approx(full_distance, abs=1e-5)
    assert (full_distance - scored_distance).max() > 1e-3


def test_invalid_pixels_add_no_asymmetry():
    image, valid = make_disc() + make_noise(0), X < 9
    assert sum_peculiarities([image], valid)[0] < 0.3 * sum_peculiarities([image * valid])[0]


def test_explain_separates_galaxy_from_neighbour():
    model, batch = make_model_and_batch(
        [PECULIAR_IMAGES["second_nucleus"] + make_blob(-35, 30, 3) + make_noise(0)]
    )
    isolated, asymmetric, others = (panel[0, 0] for panel in model.explain(batch).values())
    assert isolated[90, 25] < 0.02 < 0.5 < others[90, 25]
    assert np.unravel_index(int(asymmetric.argmax()), X.shape) == pytest.approx((63.5, 74.5), abs=2)


def test_features_do_not_depend_on_the_batch_or_on_repeated_bands():
    images = add_noise(PECULIAR_IMAGES.values())
    together = compute_features(images).to_numpy()
    assert np.array_equal(compute_features(images[2:3]).to_numpy()[0], together[2])
    repeated = compute_features([[image] * 3 for image in images]).to_numpy()
    shapes, colours = np.split(repeated, [together.shape[1]], axis=1)
    assert shapes == pytest.approx(together, abs=0.01)
    assert not colours.any()


def test_blank_stamps_give_zero_features():
    assert not compute_features([np.zeros(X.shape), np.ones(X.shape)]).to_numpy().any()
    assert not compute_features([make_disc()], np.zeros(X.shape, bool)).to_numpy().any()
    assert sum_peculiarities([make_noise(seed) for seed in range(8)]).max() < 0.2


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    size_px=st.integers(8, 48),
    bands=st.sampled_from([1, 7]),
    nonzero_fraction=st.sampled_from([0.002, 0.05, 1]),
    valid_fraction=st.sampled_from([0.005, 0.5, 1]),
    scale=st.sampled_from([1e-6, 1, 1e4]),
    seed=st.integers(0, 1000),
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_signed_patch_has_finite_features(
    size_px, bands, nonzero_fraction, valid_fraction, scale, seed
):
    rng = np.random.default_rng(seed)
    images = (
        scale
        * rng.standard_cauchy((3, bands, size_px, size_px))
        * (rng.random((size_px, size_px)) < nonzero_fraction)
    )
    assert np.isfinite(
        compute_features(images, rng.random((size_px, size_px)) < valid_fraction).to_numpy()
    ).all()


def test_detection_works_with_three_stamps():
    detection = run_detector(
        add_noise([REGULAR_IMAGES[4], PECULIAR_IMAGES["tail"], REGULAR_IMAGES[7]])
    )
    assert detection.flagged.tolist() == [False, True, False]
    assert detection.neighbors[0].tolist() == [2, 1]


@pytest.mark.parametrize("overrides", [{"measures": []}, {"measures": "ring"}, {"rarity": -1}])
def test_invalid_settings_are_rejected(overrides):
    with pytest.raises(InputError, match=f"detector.{next(iter(overrides))}"):
        build_default_detector("peculiarity", **overrides)


def test_saddle_levels_match_morphological_reconstruction():
    image = ndimage.gaussian_filter(make_noise(0, 1)[:50, :50], 1.5).clip(0).astype(np.float32)
    y, x = np.unravel_index(image.argmax(), image.shape)
    level = np.where(image == image.max(), image, 0)
    for _ in range(300):
        level = np.minimum(ndimage.maximum_filter(level, 3), image)
    labels, sources = segment_watershed(image, y, x, 0.0, 1.0)
    assert np.array_equal(np.minimum(sources[labels, SADDLE_LEVEL], image), level)


def test_watershed_limits_are_local_maxima_and_connected_components():
    image = ndimage.gaussian_filter(make_noise(1, 1), 2).clip(0).astype(np.float32)
    maxima = image[(image == ndimage.maximum_filter(image, 3)) & (image > 0)]
    labels, sources = segment_watershed(image, 0, 0, 0.0, 1.0)
    assert sorted(sources[np.unique(labels)[1:], PEAK]) == sorted(maxima)
    components, count = ndimage.label(image > 0, np.ones((3, 3)))
    labels, _ = segment_watershed(image, 0, 0, 0.0, 0.0)
    assert len(set(zip(labels.ravel(), components.ravel(), strict=True))) == count + 1
    assert len(np.unique(labels)) == count + 1


def test_blur_matches_scipy():
    images = np.float32([make_noise(0, 1), make_disc()])
    expected = ndimage.gaussian_filter(images, (0, 1.7, 1.7), truncate=3)
    assert blur_images(images, 1.7) == pytest.approx(expected, abs=1e-6)


@pytest.mark.science
def test_default_pipeline_finds_disturbed_efigi_galaxies(real_data, tmp_path):
    directory = real_data / "galaxies" / "efigi"
    labels = pd.read_csv(directory / "labels.csv", index_col="file")["is_outlier"]
    labels = pd.concat([labels[labels == 1], labels[labels == 0][:300]])
    for name in labels.index:
        (tmp_path / name).symlink_to(directory / "images" / name)
    run = anomaly.detect("data=cutouts", f"data.images={tmp_path}", f"output_dir={tmp_path}/run")
    candidates = pd.read_csv(run / "candidates.csv", index_col="id")
    # A random ranking gives 0.1.
    assert average_precision_score(labels[candidates.index], candidates["score"]) > 0.5
    assert set(candidates["reason"][:20]) <= {*PECULIARITIES, "", "colour", "neighbor_distance"}
