import healpy as hp
import numpy as np
import pandas as pd
import pytest
from astropy import units
from astropy.io import fits
from scipy.stats import kurtosis

from anomaly.errors import InputError
from anomaly.sky.maps.channels import PLANCK, evaluate_thermal_sz, get_channel_at
from anomaly.sky.simulator import BANDS, simulate_sky
from anomaly.sky.simulator.diffuse import DiffuseSky, compute_cmb_spectrum
from anomaly.sky.simulator.injection import InjectionTarget, inject_anomalies
from tests.support.sky_maps import compute_latitudes, compute_separation_deg

NSIDE = 128


@pytest.fixture(scope="module")
def sky(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sky")
    simulate_sky(directory, NSIDE, 0, 20)
    return directory


def read_band(directory, ghz):
    return hp.read_map(directory / f"band_{ghz:03d}.fits")


def test_cmb_spectrum_matches_planck_best_fit(real_data):
    reference = np.loadtxt(real_data / "sky/reference/planck2018_best_fit_spectrum.txt", skiprows=1)
    ell, d_ell = reference[:, 0], reference[:, 1]
    actual = 1e12 * compute_cmb_spectrum(ell) * ell * (ell + 1) / (2 * np.pi)
    np.testing.assert_allclose(actual, d_ell, rtol=0.015)


def test_simulated_cmb_has_input_spectrum():
    measured = hp.alm2cl(DiffuseSky(64, np.random.default_rng(0)).cmb.astype(complex))[20:]
    assert np.mean(measured / compute_cmb_spectrum(np.arange(20.0, 161))) == pytest.approx(
        1, abs=0.04
    )


def test_files_follow_planck_conventions(sky):
    for ghz in BANDS:
        header = fits.getheader(sky / f"band_{ghz:03d}.fits", 1)
        assert (header["ORDERING"], header["COORDSYS"]) == ("NESTED", "GALACTIC")
        assert (header["FREQ"], header["TUNIT1"]) == (str(ghz), "MJy/sr" if ghz > 400 else "K_CMB")
    mask = hp.read_map(sky / "mask.fits")
    assert mask.mean() == pytest.approx(0.78, abs=0.01)
    assert not mask[np.abs(compute_latitudes(NSIDE)) < 2].any()


def test_levels_and_dust_resemble_the_real_sky(sky, real_data):
    is_off_plane = np.abs(compute_latitudes(NSIDE)) > 5
    for ghz, microkelvin in {70: 156, 100: 125, 143: 119, 217: 283}.items():
        assert 1e6 * read_band(sky, ghz)[is_off_plane].std() == pytest.approx(microkelvin, rel=0.3)
    real = hp.read_map(real_data / "sky/planck/HFI_SkyMap_857_128_R2.00_NESTED.fits")
    actual, expected = (
        np.percentile(m[is_off_plane], [1, 50, 95, 99]) for m in (read_band(sky, 857), real)
    )
    np.testing.assert_allclose(actual, expected, rtol=0.3)
    assert kurtosis(read_band(sky, 857)[is_off_plane]) > 10


def test_anomalies_are_added_only_at_truth_positions(sky, tmp_path):
    simulate_sky(tmp_path, NSIDE, 0, 0)
    truth = pd.read_csv(sky / "truth.csv")
    assert truth["kind"].nunique() == 10
    assert (truth["glat"].abs() > 5).all()
    changed = np.any([read_band(sky, ghz) != read_band(tmp_path, ghz) for ghz in BANDS], axis=0)
    lon, lat = hp.pix2ang(NSIDE, np.flatnonzero(changed), lonlat=True)
    separations_deg = np.array(
        [compute_separation_deg(lon, lat, row.glon, row.glat) for row in truth.itertuples()]
    )
    assert (separations_deg <= 1.5 * truth[["scale_deg"]].to_numpy() + 1).any(axis=0).all()
    assert (separations_deg.min(axis=1) < 1).all()
    added = read_band(sky, 100) - read_band(tmp_path, 100)
    round_sources = truth[truth["kind"].isin(["spot", "cluster", "radio_source"])]
    assert len(round_sources) == 6
    for row in round_sources.itertuples():
        assert np.sign(added[hp.ang2pix(NSIDE, row.glon, row.glat, lonlat=True)]) == row.sign


def test_simulation_is_deterministic_for_seed(tmp_path):
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        simulate_sky(tmp_path / name, 16, seed, bands=[143])
    first, same, other = (read_band(tmp_path / name, 143) for name in "abc")
    assert np.array_equal(first, same)
    assert not np.allclose(first, other, atol=1e-6)


def test_strength_follows_the_local_noise():
    noise = np.random.default_rng(0).standard_normal(12 * 256**2)
    peak_amplitudes = []
    for level, strength in ((1, 5), (3, 5), (1, 10)):
        target = InjectionTarget(level * noise, 0.2, None)
        inject_anomalies(
            [target], np.eye(3)[:1], ["spot"], [strength], 0.6, np.random.default_rng(0)
        )
        added = hp.reorder(target.values - level * noise, n2r=True)
        peak_amplitudes.append(np.abs(hp.smoothing(added, np.radians(0.6), iter=0)).max())
    np.testing.assert_allclose(np.array(peak_amplitudes) / peak_amplitudes[0], [1, 3, 2], rtol=1e-6)
    # Unit pixels of 0.229°, smoothed to 0.6°, have this rms.
    rms = 0.229 / (2 * np.sqrt(np.pi) * 0.6 / 2.355)
    assert peak_amplitudes[0] == pytest.approx(5 * rms, rel=0.25)


def test_spectra_agree_with_astropy_and_the_sz_null():
    equivalence = units.thermodynamic_temperature(94 * units.GHz, 2.7255 * units.K)
    expected = (1 * units.K).to_value(units.MJy / units.sr, equivalence)
    assert get_channel_at(94).mjy_sr_per_kelvin == pytest.approx(expected, rel=1e-3)
    assert (
        evaluate_thermal_sz(PLANCK[143])
        < -2
        < evaluate_thermal_sz(PLANCK[217])
        < 0.1
        < evaluate_thermal_sz(PLANCK[353])
    )


@pytest.mark.parametrize(
    "invalid_arguments", [{"nside": 100}, {"anomalies": 10**6}, {"bands": [94]}]
)
def test_invalid_arguments_are_rejected(tmp_path, invalid_arguments):
    with pytest.raises(InputError, match=f"data.{next(iter(invalid_arguments))}="):
        simulate_sky(tmp_path, **{"nside": 16, "seed": 0} | invalid_arguments)
