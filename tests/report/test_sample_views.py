"""The images, explanations, links and charts of single samples."""

import base64
import io
import re
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from anomaly.evaluation.evaluation import Evaluation
from anomaly.geometry import build_positions_from_galactic, build_positions_from_icrs
from anomaly.hst.datamodules.demo import DemoData
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.pipeline.run import Run
from anomaly.report import sample_views
from anomaly.report.formatting import format_angle, format_interval, format_number
from anomaly.report.gallery import Gallery, render_top_candidates
from anomaly.report.plots.projections import create_charts
from anomaly.sky.demo import DemoSky
from tests.support import finished_runs
from tests.support.galaxy_images import make_field, make_tan_header, save_fits
from tests.support.sky_maps import compute_separation_deg


def test_image_has_row_0_at_bottom_and_marks_missing_pixels():
    pixels = np.array([[[0.25, 1], [0, np.nan]]])
    panel = sample_views.Panel("Input", ("grey",), pixels, np.array([[0, 1]]), "gray")
    for stretch, level in [("linear", 64), ("sqrt", 128)]:
        rendered = np.asarray(
            Image.open(
                io.BytesIO(sample_views.encode_image(panel.render_image(0, stretch)))
            ).convert("RGB")
        )
        assert [rendered[0, 0, 0], rendered[1, 0, 0], rendered[1, 1, 0]] == pytest.approx(
            [0, level, 255], abs=1
        )
        assert len(set(rendered[0, 1])) > 1  # no shade of grey


def test_bright_neighbor_does_not_set_colour_limits():
    data, pixels = Run(finished_runs.get_filter_run()).search.data, np.zeros((2, 24, 24))
    pixels[:, 12, 12], pixels[:, 0, 0] = -2, 1000
    assert sample_views._build_input_panel(data, pixels).limits.tolist() == [[-2, 2]] * 2


def test_most_deviant_band_is_measured_near_peak():
    pixels = np.random.default_rng(0).normal(size=(3, 20, 20)) * np.reshape([50, 1, 1], (3, 1, 1))
    pixels[1, 4, 15], pixels[2, 15, 4], pixels[:, 0] = -10, 100, np.nan
    assert (
        sample_views.Panel("Input", tuple("abc"), pixels, None, "gray").find_most_deviant_band(
            15, 4, 3
        )
        == 1
    )


@pytest.mark.parametrize(
    "get_run", [finished_runs.get_autoencoder_run, finished_runs.get_filter_run]
)
def test_spots_are_described_as_hot_or_cold(get_run):
    run = Run(get_run())
    explainer, candidates = sample_views.ScoreExplainer(run), run.candidates
    for lon, lat, sign in finished_runs.SPOTS:
        row = min(
            candidates.index,
            key=lambda n: compute_separation_deg(*candidates.loc[n, ["glon", "glat"]], lon, lat),
        )
        description, strength = explainer(row)[:2]
        assert description.startswith("A hot feature" if sign > 0 else "A cold feature")
        assert "band 100" in description
        assert strength.startswith("Its amplitude in band 100 is")
        assert ("is −" in strength) == (sign < 0)
        [[input_panel, *_]] = sample_views.build_panels(run.search, [row])
        x, y = candidates.loc[row, ["peak_x", "peak_y"]].astype(float).round().astype(int)
        red, _, blue = (
            input_panel.render_image(0)
            .convert("RGB")
            .getpixel((x, input_panel.pixels.shape[1] - 1 - y))
        )
        assert np.sign(red - blue) == sign


def test_caption_and_image_match_candidate_columns():
    run = Run(finished_runs.get_filter_run())
    candidates, data = run.candidates, run.search.data
    inputs = sample_views.build_input_panels(data, candidates.index)
    assert candidates["band"].nunique() == 2
    for (image, caption), input_panel, record in zip(
        render_top_candidates(run, 100), inputs, candidates.itertuples(), strict=True
    ):
        assert re.match(rf"{record.rank}\. G\S+\. A {record.sign} feature", caption)
        assert f"by a {record.shape} of about {format_angle(record.scale_deg)}" in caption
        assert caption.endswith(f"band {record.band}.")
        assert image == input_panel.render_image(data.layout.bands.index(str(record.band)))


def test_autoencoder_card_draws_the_band_of_the_largest_error():
    run = Run(finished_runs.get_autoencoder_run())
    rows, bands = run.candidates.index, run.search.data.layout.bands
    # The photometry may prefer either band, so make it disagree for every candidate.
    run.candidates["band"] = [bands[1 - int(index)] for index in run.candidates["peak_band"]]
    cards = Gallery.from_evaluation(Evaluation.from_run(run, None, None, None), len(rows)).cards
    assert len(cards) > 0
    for card, (_, _, error, _) in zip(
        cards, sample_views.build_panels(run.search, rows), strict=True
    ):
        expected_band = bands[np.nanmax(error.pixels, axis=(1, 2)).argmax()]
        assert card.thumbnail.band == expected_band
        assert card.reasons[0].endswith(f"largest error in band {expected_band}.")
        sign = "cold" if card.thumbnail.record[f"amplitude_{expected_band}"] < 0 else "hot"
        assert card.reasons[0].startswith(f"A {sign} ")
        mask_uri = dict(card.model_images)["Error mask"]
        mask = Image.open(io.BytesIO(base64.b64decode(mask_uri.partition(",")[2])))
        assert np.asarray(mask.convert("L")).max() > 150


@pytest.mark.parametrize(
    "make_run", [finished_runs.get_autoencoder_run, finished_runs.get_filter_run]
)
def test_patch_card_is_titled_with_the_position_of_its_peak(make_run):
    run = Run(make_run())
    cards = Gallery.from_evaluation(
        Evaluation.from_run(run, None, None, None), len(run.candidates)
    ).cards
    titled = np.array(
        [[float(card.thumbnail.name[1:7]), float(card.thumbnail.name[7:])] for card in cards]
    )
    np.testing.assert_allclose(titled, run.candidates[["glon", "glat"]], atol=0.01)
    centres = run.scores.loc[run.candidates.index, ["glon", "glat"]].to_numpy()
    assert np.median(np.abs(titled - centres).max(axis=1)) > 1


@pytest.mark.parametrize("stretch", sample_views.STRETCHES)
@pytest.mark.parametrize("amplitude", [0, 5])
def test_stretch_keeps_the_background_white_and_preserves_signs(stretch, amplitude):
    data, pixels = Run(finished_runs.get_filter_run()).search.data, np.full((2, 24, 24), 7.0)
    pixels[:, 12, 10:14] += amplitude * np.array([1, 0.5, -0.5, -1])
    colours = np.asarray(
        sample_views._build_input_panel(data, pixels).render_image(0, stretch).convert("RGB"), int
    )
    assert colours[0].min() > 240
    redness = colours[11, 10:14, 0] - colours[11, 10:14, 2]
    assert np.round(redness / 20).clip(-1, 1).tolist() == ([1, 1, -1, -1] if amplitude else [0] * 4)


def test_error_panel_is_squared_residual():
    run = Run(finished_runs.get_autoencoder_run())
    [[input_panel, reconstruction, error, _]] = sample_views.build_panels(
        run.search, run.candidates.index[:1]
    )
    np.testing.assert_allclose(
        error.pixels, (input_panel.pixels - reconstruction.pixels) ** 2, atol=1e-4
    )
    assert np.nanmax(error.pixels) == pytest.approx(run.candidates["e_max"].iloc[0], rel=1e-3)
    np.testing.assert_array_equal(reconstruction.limits, input_panel.limits)


def test_pair_is_explained_by_shape_and_has_pair_neighbors():
    run = Run(finished_runs.get_mosaic_run())
    row = finished_runs.PAIRS[2]
    assert "higher than" in sample_views.ScoreExplainer(run)(row)[0]
    assert set(sample_views.get_neighbor_rows(run.search)[row, :2]) <= set(finished_runs.PAIRS)


def get_link_queries(data, **record):
    links = sample_views.build_links(data, 0, record)
    return {title: parse_qs(urlsplit(url).query) for title, url in links.items()}


def test_links_contain_position_and_respect_survey_coverage():
    data = Run(finished_runs.get_mosaic_run()).search.data
    queries, position = get_link_queries(data, ra=150.25, dec=2.5), ["150.250000 +2.500000"]
    assert queries["SIMBAD"]["Coord"] == queries["Aladin"]["target"] == position
    assert queries["Pan-STARRS"]["pos"] == position
    assert queries["SDSS"]["ra"] + queries["SDSS"]["dec"] == ["150.250000", "2.500000"]
    assert list(get_link_queries(data, ra=150.25, dec=-60)) == ["SIMBAD", "Aladin"]
    assert get_link_queries(data, ra=np.nan, dec=np.nan) == {}


@pytest.mark.parametrize(("size_deg", "radius_deg"), [(6, 3), (8, 4), (90, 20)])
def test_simbad_radius_matches_object_size(size_deg, radius_deg):
    query = get_link_queries(
        Run(finished_runs.get_filter_run()).search.data, ra=10, dec=5, scale_deg=size_deg
    )
    assert query["SIMBAD"]["Radius.unit"] == ["arcsec"]
    assert float(*query["SIMBAD"]["Radius"]) == 3600 * radius_deg


def test_simulated_data_has_no_links(cache):
    for data in (DemoData(cache), DemoSky(cache), DemoSky(cache, nside=16).tiled()):
        assert get_link_queries(data, ra=10, dec=5) == {}


@pytest.mark.parametrize(("reader", "widths_px"), [(None, [32, 32]), (1, [32, 64])])
def test_image_width_follows_its_mosaic_pixel_scale(cache, tmp_path, reader, widths_px):
    """The first release cut as many pixels from each mosaic, whatever their size."""
    for name, zoom in (("a", 1), ("b", 2)):
        header = make_tan_header(ra=150 + zoom)
        header["CDELT1"], header["CDELT2"] = zoom * header["CDELT1"], zoom * header["CDELT2"]
        save_fits(tmp_path / f"{name}.fits", make_field([(60, 60)], (120, 120)), header)
    data = MosaicData(cache, images=tmp_path, size=32, reader=reader)
    assert data.compute_widths_deg(np.arange(2)) * 3600 / 0.06 == pytest.approx(widths_px)


@pytest.mark.parametrize("frame", ["galactic", "icrs"])
@pytest.mark.parametrize("extent_deg", [0.01, 15, 80])
def test_charts_have_east_left_and_north_up(frame, extent_deg):
    convert = build_positions_from_galactic if frame == "galactic" else build_positions_from_icrs
    table = convert(np.array([0, 1, -1, 0]) * extent_deg % 360, np.array([0, 0, 0, 1]) * extent_deg)
    [chart] = create_charts(table, frame, margin_deg=extent_deg / 10)
    x, y = chart.to_pixels(table)
    assert x[1] < x[0] < x[2]
    assert y[3] > y[0]
    assert 0 < x.min() < x.max() < chart.shape[1]
    assert 0 < y.min() < y.max() < chart.shape[0]


def test_distant_fields_get_separate_charts():
    fields = [
        build_positions_from_icrs([ra, ra + 0.1], [dec, dec])
        for ra, dec in [(150, 2), (53, -28), (189, 62)]
    ]
    assert len(create_charts(pd.concat(fields), "icrs", margin_deg=0.001)) == 3


def test_interval_bounds_are_formatted_distinctly():
    assert format_interval([0.11186, 0.46870]) == "0.112 to 0.469"
    assert format_interval([0.99961, 0.99993]) == "0.9996 to 0.9999"


def test_angle_and_number_formatting():
    assert [format_angle(a) for a in (2.5, 0.25, 1 / 1800)] == ["2.5°", "15′", "2″"]
    assert [format_number(n) for n in (176_808, -0.12345, np.nan)] == ["176,808", "−0.123", "–"]
