import healpy as hp
import numpy as np
import pytest
from astropy import units

from anomaly.errors import InputError
from anomaly.sky.maps.bands import (
    compute_jy_sr_per_unit,
    compute_unit_factor,
    get_beam_arcmin,
    name_bands,
    parse_unit,
)
from anomaly.sky.maps.reader import read_map_header


def create_map_file(path, *cards, unit="K"):
    values = np.zeros(12 * 8**2, np.float32)
    hp.write_map(path, values, coord="G", dtype=np.float32, column_units=unit, extra_header=cards)
    return read_map_header(path)


@pytest.mark.parametrize(
    ("stem", "cards", "names", "expected_band", "expected_mhz"),
    [
        ("a", [("FREQ", 408.0, "[MHz] Frequency")], None, "408MHz", 408),
        ("a", [("FREQ", 100, "frequency in MHz")], None, "100MHz", 100),
        ("a", [("FREQ", "143 MHz", "[GHz]")], None, "143MHz", 143),
        ("a", [("FREQ", 70), ("FREQUNIT", "MHZ")], None, "70MHz", 70),
        ("a", [("FREQ", 0.408, "[GHz]")], None, "408MHz", 408),
        ("a", [("FREQ", 4.08e8)], None, "408MHz", 408),
        ("a", [("FREQ", "1.42E9 Hz")], None, "1.42", 1420),
        ("a", [("FREQ", 45000, "kHz")], None, "45MHz", 45),
        ("a", [("FREQ", 408)], ["408MHz"], "408MHz", 408),
        ("a", [("FREQ", 2.3)], [2.3], "2.3", 2300),
        ("sky_100MHz", [("FREQ", 100)], None, "100MHz", 100),
        ("sky_100MHz", [], None, "sky_100MHz", 100),
        ("sky_070_mhz", [], None, "sky_070_mhz", 70),
        ("sky_1p4GHz", [], None, "sky_1p4GHz", 1400),
        ("haslam408MHz", [], [408], "408", 408),
    ],
)
def test_frequency_unit_sets_flux_scale(tmp_path, stem, cards, names, expected_band, expected_mhz):
    file = create_map_file(tmp_path / f"{stem}.fits", *cards)
    [(band, file)] = name_bands([file], names).items()
    expected = units.K.to("Jy/sr", 1, units.brightness_temperature(expected_mhz * units.MHz))
    assert band == expected_band
    assert compute_jy_sr_per_unit(file) == pytest.approx(expected, rel=1e-3)
    assert get_beam_arcmin(file) == 0


@pytest.mark.parametrize(
    ("stem", "cards"),
    [("a", [("FREQ", "100")]), ("a", [("FREQ", 0.1, "[THz]")]), ("a", [("FREQ", 1e11)])]
    + [(stem, []) for stem in ("HFI_SkyMap_100_2048", "sky_100GHz", "sky_100_30arcmin")],
)
def test_planck_channel_is_recognised_in_any_unit(tmp_path, stem, cards):
    bands = name_bands([create_map_file(tmp_path / f"{stem}.fits", *cards)], None)
    assert get_beam_arcmin(bands["100"]) == pytest.approx(9.7, abs=0.1)


@pytest.mark.parametrize(
    ("stem", "cards"),
    [("a", [("FREQ", 408)]), ("a", [("FREQ", "100 um")]), ("iris_100um", []), ("sky_1_4GHz", [])],
)
def test_ambiguous_frequency_gives_no_flux_or_beam(tmp_path, stem, cards):
    [(_, file)] = name_bands([create_map_file(tmp_path / f"{stem}.fits", *cards)], None).items()
    assert np.isnan(compute_jy_sr_per_unit(file))
    assert get_beam_arcmin(file) == 0


def test_bands_are_sorted_by_frequency_and_match_old_checkpoints(tmp_path):
    files = [
        create_map_file(tmp_path / "a.fits", ("FREQ", 23, "[GHz]")),
        create_map_file(tmp_path / "b.fits", ("FREQ", 408, "[MHz]")),
    ]
    assert list(name_bands(files, None)) == ["408MHz", "23"]
    bands = name_bands(files, None, ["23", "408"])
    assert list(bands) == ["23", "408"]
    assert bands["408"].frequency.ghz == 0.408


@pytest.mark.parametrize("unit", ["uK^2", "K2", "µK²", "K_CMB**2", "K^-1", "MJy/sr^2", "Jy^2/sr"])
def test_power_of_a_unit_is_not_converted(tmp_path, unit):
    assert parse_unit(unit) is None
    if unit.isascii():
        with pytest.raises(InputError, match="trained in K_CMB"):
            compute_unit_factor(create_map_file(tmp_path / "a.fits", unit=unit), "K_CMB")


@pytest.mark.parametrize("unit", ["MJy/sr", "MJy sr-1", "MJy.sr**-1", "MJy sr^{-1}", "MJy sr⁻¹"])
def test_intensity_spellings_are_equivalent(unit):
    assert parse_unit(unit) == (1e6, "Jysr")


@pytest.mark.parametrize(
    ("unit", "ghz", "telescope", "convention"),
    [
        ("mK", 94, "", None),
        ("uK", 143, "ACT", None),
        ("mK", 94, "WMAP", units.thermodynamic_temperature),
        ("mK,thermodynamic", 94, "", units.thermodynamic_temperature),
        ("mK_RJ", 94, "WMAP", units.brightness_temperature),
        ("mK", 23, "", units.brightness_temperature),
    ],
)
def test_plain_kelvin_gives_flux_only_if_unambiguous(tmp_path, unit, ghz, telescope, convention):
    cards = ("FREQ", ghz, "[GHz]"), ("TELESCOP", telescope)
    file = create_map_file(tmp_path / "a.fits", *cards, unit=unit)
    expected = units.mK.to("Jy/sr", 1, convention(ghz * units.GHz)) if convention else np.nan
    assert compute_jy_sr_per_unit(file) == pytest.approx(expected, rel=0.02, nan_ok=True)


def test_checkpoint_in_plain_kelvin_accepts_either_convention(tmp_path):
    for unit in ("mK_RJ", "mK_CMB"):
        assert (
            compute_unit_factor(create_map_file(tmp_path / f"{unit}.fits", unit=unit), "K") == 1e-3
        )
