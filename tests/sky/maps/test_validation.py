"""Maps that are mislabelled, apodised or degenerate, read for tile and for patch models."""

import healpy as hp
import numpy as np
import pytest

from anomaly.errors import InputError
from anomaly.sky.datamodule import SkyData
from anomaly.sky.maps.apodisation import classify_taper
from anomaly.sky.maps.indexed_map import IndexedMap
from anomaly.sky.maps.ordering import is_ordering_mislabelled
from anomaly.sky.maps.reader import read_map_header, read_values
from tests.support.sky_maps import compute_latitudes, make_blob, make_random_sky, write_map

NSIDE = 64


def make_noise(seed=0):
    return np.random.default_rng(seed).normal(size=12 * NSIDE**2).astype(np.float32)


def make_taper(width_deg):
    """Return a mask that is 0 within 8° of four points, with a cosine taper."""
    vectors = np.array(hp.pix2vec(NSIDE, np.arange(12 * NSIDE**2)))
    centres = hp.ang2vec(np.arange(4) * 90.0, np.full(4, -40.0), lonlat=True)
    distance_deg = np.degrees(np.arccos((centres @ vectors).max(0)))
    return 0.5 - 0.5 * np.cos(np.pi * ((distance_deg - 8) / width_deg).clip(0, 1))


@pytest.fixture(params=["tiles", "patches"])
def read_valid_pixels(request, cache):
    """A function from data settings to the RING map of the pixels that the model searches."""

    def read(**settings):
        data = SkyData(cache, galactic_cut_deg=0, **settings)
        if request.param == "patches":
            return np.array(data.sky.valid)
        pixels = hp.nest2ring(NSIDE, data.tiled().tiling.finest.pixels)
        return np.isin(np.arange(12 * NSIDE**2), pixels)

    return read


def test_mislabelled_ordering_is_rejected_unless_overridden(read_valid_pixels, tmp_path):
    sky = np.where(compute_latitudes(NSIDE) > -30, make_random_sky(NSIDE), hp.UNSEEN)
    path = write_map(tmp_path / "a.fits", hp.reorder(sky, r2n=True))
    with pytest.raises(InputError, match=r"ORDERING=RING.*data\.ordering=nested"):
        read_valid_pixels(maps=path)
    np.testing.assert_array_equal(read_valid_pixels(maps=path, ordering="nested"), sky > -100)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["correlated", "noisy", "sources", "partial", "mask"])
def test_ordering_is_inferred_from_pixels(kind, nested):
    sky = {
        "correlated": lambda: make_random_sky(NSIDE),
        "noisy": lambda: make_random_sky(NSIDE) + 2 * make_noise(),
        "sources": lambda: make_noise() + 30 * make_blob(NSIDE, 120, 40, 1.5),
        "partial": lambda: np.where(
            make_blob(NSIDE, 120, 40, 25) > 0.5, make_random_sky(NSIDE), np.nan
        ),
        "mask": lambda: 1.0 * (make_taper(1) > 0),
    }[kind]()
    values = hp.reorder(sky, r2n=True) if nested else sky
    assert not is_ordering_mislabelled(IndexedMap(NSIDE, nested, None, values))
    assert is_ordering_mislabelled(IndexedMap(NSIDE, not nested, None, values))


@pytest.mark.parametrize("nested", [False, True])
def test_noise_stripes_and_latitude_cuts_pass_ordering_check(nested):
    latitude, noise = compute_latitudes(NSIDE), make_noise()
    rings = np.unique(latitude, return_inverse=True)[1]
    skies = [make_noise(seed) for seed in range(5)] + [
        np.random.default_rng(0).poisson(0.02, len(noise)).astype(float),
        noise + noise[rings],
        noise + 20 * (rings == 100),
        noise - noise[hp.get_all_neighbours(NSIDE, np.arange(len(noise)))].mean(0),
        *(1.0 * (np.abs(latitude) > cut_deg) for cut_deg in (1, 5, 20)),
        *(noise + 10 * (np.abs(latitude) < cut_deg) for cut_deg in (1, 5, 20)),
    ]
    for index, sky in enumerate(skies):
        values = hp.reorder(sky, r2n=True) if nested else sky
        assert not is_ordering_mislabelled(IndexedMap(NSIDE, nested, None, values)), index


def test_apodised_map_needs_its_mask(read_valid_pixels, tmp_path):
    taper = make_taper(4)
    path = write_map(tmp_path / "a.fits", (30 + make_noise()) * taper)
    binary_mask = write_map(tmp_path / "binary.fits", 1.0 * (taper > 0))
    for mask in (None, binary_mask):
        with pytest.raises(InputError, match=r"apodised.*taper.*data\.mask"):
            read_valid_pixels(maps=path, mask=mask)
    valid = read_valid_pixels(maps=path, mask=write_map(tmp_path / "mask.fits", taper))
    assert taper[valid].min() > 0.998
    assert valid[taper == 1].all()
    assert read_valid_pixels(maps=path, zeros="data").all()


@pytest.mark.parametrize("monopole", [0, 30])
def test_taper_is_detected_for_any_width_and_fill_value(monopole):
    sky = monopole + make_random_sky(NSIDE) + make_noise()
    binary = 1.0 * (make_taper(1e-6) > 0)
    tapered = [sky * make_taper(width_deg) for width_deg in (4, 10, 25)] + [
        np.where(binary, sky * make_taper(6), np.nan),
        sky * hp.smoothing(1.0 * (np.abs(compute_latitudes(NSIDE)) > 20), fwhm=np.radians(5)),
    ]
    for index, values in enumerate(tapered):
        assert classify_taper(IndexedMap(NSIDE, False, None, values)) == "wide", index
    for values in (sky, sky * binary, np.where(binary, sky, np.nan), make_blob(NSIDE, 0, 40, 4)):
        assert classify_taper(IndexedMap(NSIDE, False, None, np.float32(values))) == "none"


def test_partly_masked_pixels_of_downgraded_map_are_excluded(read_valid_pixels, tmp_path):
    weights = hp.ud_grade(1.0 * (make_blob(4 * NSIDE, 30, 40, 20) < 0.5), NSIDE)
    valid = read_valid_pixels(maps=write_map(tmp_path / "a.fits", (30 + make_noise()) * weights))
    assert weights[valid].min() == 1
    assert valid.sum() > 0.98 * (weights == 1).sum()


def test_mask_without_frame_is_rejected_for_equatorial_map(read_valid_pixels, tmp_path):
    is_kept = make_blob(NSIDE, 120, 40, 10) < 0.5
    path = write_map(tmp_path / "a.fits", make_noise(), coord="C")
    mask = write_map(tmp_path / "mask.fits", 1.0 * is_kept, coord=None)
    with pytest.raises(InputError, match=r"mask\.fits has no COORDSYS.*data\.frame=icrs"):
        read_valid_pixels(maps=path, mask=mask)
    np.testing.assert_array_equal(read_valid_pixels(maps=path, mask=mask, frame="icrs"), is_kept)


def test_frame_is_resolved_for_evaluation_masks_bands_and_null_maps(cache, tmp_path):
    path = write_map(tmp_path / "a.fits", make_noise(), coord="C")
    frameless = write_map(
        tmp_path / "b.fits", 1.0 * (make_blob(NSIDE, 120, 40, 10) < 0.5), coord=None
    )
    ra, dec = np.array([120.0, 300.0]), np.array([40.0, 40.0])
    data, with_frame = SkyData(cache, maps=path), SkyData(cache, maps=path, frame="icrs")
    for coverage in (data.coverage, data.tiled().coverage):
        with pytest.raises(InputError, match="has no COORDSYS"):
            coverage.is_masked(frameless, ra, dec)
        with pytest.raises(InputError, match="has no COORDSYS"):
            coverage.compute_masked_fractions(frameless)
    assert with_frame.coverage.is_masked(frameless, ra, dec).tolist() == [True, False]
    assert data.with_null_maps(frameless, {}).files["a"].frame == "icrs"
    with pytest.raises(InputError, match=r"b\.fits has no COORDSYS"):
        SkyData(cache, maps=[path, frameless]).list_input_files()


@pytest.mark.parametrize(
    ("weights", "offset", "message"),
    [
        ((0, 0), 2.7255, r"c\.fits .*is constant"),
        ((1, 0), 0, r"c\.fits .*is a duplicate or a linear function of \S*a\.fits \(band a\),"),
        ((0, 1e-6), 1e-3, r"linear function of \S*b\.fits \(band b\),"),
        ((0.5, 0.5), 0, r"a\.fits \(band a\) and \S*b\.fits \(band b\),"),
    ],
)
def test_degenerate_band_is_rejected(read_valid_pixels, tmp_path, weights, offset, message):
    bands = [make_noise(1), make_noise(2)]
    bands.append(np.dot(weights, bands) + offset)
    paths = [write_map(tmp_path / f"{n}.fits", band) for n, band in zip("abc", bands, strict=True)]
    with pytest.raises(InputError, match=message):
        read_valid_pixels(maps=paths)


def test_strongly_correlated_bands_are_accepted(read_valid_pixels, tmp_path):
    sky = make_random_sky(NSIDE) + 1e4 * make_blob(NSIDE, 120, 40, 1)
    paths = [write_map(tmp_path / f"{n}.fits", sky + 0.01 * make_noise(n)) for n in range(2)]
    assert read_valid_pixels(maps=paths).all()


@pytest.mark.science
def test_real_maps_pass_validation_and_fail_it_when_mislabelled(real_data):
    patterns = "planck/*", "wmap/*", "formats/[cghs]*"
    paths = [path for pattern in patterns for path in real_data.glob(f"sky/{pattern}")]
    assert len(paths) > 10
    for path in paths:
        file = read_map_header(path)
        values = read_values(file)
        assert classify_taper(IndexedMap(file.nside, False, None, values)) == "none", path
        if path.parent.name != "formats":
            assert is_ordering_mislabelled(IndexedMap(file.nside, True, None, values)), path
            nested = hp.reorder(values, r2n=True)
            assert is_ordering_mislabelled(IndexedMap(file.nside, False, None, nested)), path
