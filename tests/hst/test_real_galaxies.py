import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.wcs import WCS

import anomaly
from anomaly.errors import InputError
from anomaly.hst.catalogue import PAPER_OBJECTS
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.pipeline.run import Run
from tests.support.galaxy_images import compute_nearest_distances, rank_samples, read_all_samples


@pytest.fixture
def galaxy_directory(real_data):
    return real_data / "galaxies"


def test_every_field_is_read(galaxy_directory, shared_cache):
    with pytest.raises(InputError, match=r"mixes stretched pictures \(xdf_colour_press_image"):
        _ = MosaicData(shared_cache, images=galaxy_directory / "fields").frames
    data = MosaicData(
        shared_cache, images=galaxy_directory / "fields", reader=2
    )  # allows both types
    assert len(data.frames) == 10
    assert sum(frame.bands[0].exposure.noise is not None for frame in data.frames) == 3
    assert sum(frame.wcs is None for frame in data.frames) == 1
    assert data.samples["image"].nunique() == 9  # two of the files hold the same field
    assert data.samples["id"].is_unique
    batch = data.read(np.arange(0, len(data.samples), 10))
    assert batch.image.min() == 0
    assert batch.image.max() <= 1
    assert batch.image[:, :1][batch.valid].median() < 0.06


def test_tile_compressed_copy_gives_same_sources(galaxy_directory, shared_cache):
    uncompressed, compressed = (
        MosaicData(shared_cache, images=galaxy_directory / f"fields/hdfs_wfpc2_f606w_{ending}")
        for ending in ("ext1.fits", "DERIVED.fits.fz")
    )
    assert len(uncompressed.samples) == len(compressed.samples) > 25
    assert (
        compute_nearest_distances(
            uncompressed.samples[["x", "y"]], compressed.samples[["x", "y"]]
        ).max()
        < 1
    )
    valid_fractions = [
        read_all_samples(data).valid.numpy().mean() for data in (uncompressed, compressed)
    ]
    assert valid_fractions[0] == pytest.approx(valid_fractions[1], abs=0.002)


@pytest.mark.parametrize(
    ("name", "count", "position_fraction"),
    [
        ("egs_acs_i", 39, 1),
        ("udf_f814w", 10, 1),
        ("cosmos_f814w", 100, 0),
        ("candels_f160w_galfit", 3, 1),
    ],
)
def test_every_stamp_set_is_read(
    galaxy_directory, shared_cache, name, count, position_fraction, caplog
):
    data = CutoutData(shared_cache, images=galaxy_directory / "stamps" / name)
    assert data.samples["id"].nunique() == len(data.samples) == count
    assert data.samples["ra"].notna().mean() == position_fraction
    is_incomplete = name == "egs_acs_i"  # one of its stamps runs off the edge of the mosaic
    assert ["1 of 39 stamps" in line for line in caplog.messages] == [True] * is_incomplete
    image = read_all_samples(data).image
    assert image[..., 53:69, 53:69].mean() > 5 * image[..., :12, :].mean()


def test_galfit_positions_ignore_stale_distortion_keywords(galaxy_directory, shared_cache):
    directory = galaxy_directory / "stamps/candels_f160w_galfit"
    samples = CutoutData(shared_cache, images=directory).samples
    assert len(samples) == 3
    for stamp in samples.itertuples():
        header = fits.getheader(directory / stamp.id, 1)
        wcs = WCS(naxis=2)
        wcs.wcs.ctype = ["RA---TAN", "DEC--TAN"]
        wcs.wcs.crval, wcs.wcs.crpix = ([header[k + n] for n in "12"] for k in ("CRVAL", "CRPIX"))
        wcs.wcs.cd = [[header[f"CD{i}_{j}"] for j in "12"] for i in "12"]
        centre = wcs.wcs_pix2world((header["NAXIS1"] - 1) / 2, (header["NAXIS2"] - 1) / 2, 0)
        np.testing.assert_allclose((stamp.ra, stamp.dec), centre, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "expected_artefacts"),
    [
        (
            "abell478_wfpc2_f814w_sci_wht_ctx.fits",
            {(315, 314): "", (172, 460): "", (460, 98): "star"},
        ),
        (
            "abell_2744_cd_galaxy_f105w.fits.gz",
            {(195, 195): "", (366, 323): "", (300, 204): "star", (6, 329): "border"},
        ),
        ("hdfs_wfpc2_f606w_ext1.fits", {(114, 132): "", (42, 341): "glare"}),
        (
            "abell370_GROUND_I_int16.fits",
            {(966, 796): "", (157, 175): "", (877, 281): "star", (832, 297): "glare"},
        ),
    ],
)
def test_labelled_sources_get_expected_artefact_types(
    galaxy_directory, shared_cache, name, expected_artefacts
):
    """The cases are model-labelled, from pictures of the fields."""
    samples = MosaicData(shared_cache, images=galaxy_directory / "fields" / name).samples
    for (x, y), artefact in expected_artefacts.items():
        distance = np.hypot(samples["x"] - x, samples["y"] - y)
        assert distance.min() < 15
        assert samples["artefact"][distance.argmin()] == artefact


def test_paper_catalogue_matches_independent_copy(galaxy_directory):
    actual, expected = map(
        pd.read_csv, (PAPER_OBJECTS, galaxy_directory / "catalogues/paper_147.csv")
    )
    expected = expected.sort_values("id")
    np.testing.assert_array_equal(actual[["ra", "dec"]], expected[["ra", "dec"]])
    assert len(set(zip(actual["kind"], expected["category"], strict=True))) == 9


def test_cosmic_rays_are_removed_or_never_flagged_as_anomalies(real_data, tmp_path):
    arguments = "data=mosaic", f"data.images={real_data}/galaxies/fields/abell478*"
    run = Run(anomaly.detect(*arguments, "data.clean=false", f"output_dir={tmp_path}/raw"))
    assert (run.scores["artefact"] != "").mean() > 0.9
    assert run.scores["id"][run.scores["flagged"]].tolist() == [run.candidates["id"].iloc[0]]
    clean = Run(anomaly.detect(*arguments, f"output_dir={tmp_path}/clean"))
    assert len(clean.scores) < 12
    # The rays that lie on the galaxies pass for clumps.
    assert clean.candidates["clumps"][:4].max() < 0.5 * run.candidates["clumps"][:4].max()


@pytest.mark.science
def test_giant_arc_is_top_lens_of_abell_370_and_ranks_high(real_data, cache):
    candidates = rank_samples(
        MosaicData(
            cache, images=real_data / "galaxies/fields/abell370_GROUND_I_int16.fits", bin_to=75
        )
    )
    candidates = candidates[candidates["artefact"] == ""]
    lens = candidates.loc[candidates["score_lens"].idxmax()]
    assert np.hypot(lens["x"] - 966, lens["y"] - 796) < 30
    assert (lens["kind"], lens["reason"]) == ("lens", "arc")
    assert lens["rank"] <= 15


def test_rms_map_is_rejected_as_weights(real_data, cache):
    images, rms = (real_data / f"galaxies/fields/xdf_f160w_{kind}.fits" for kind in ("sci", "rms"))
    with pytest.raises(InputError, match="another kind of map"):
        _ = MosaicData(cache, images=images, weights=rms).frames
