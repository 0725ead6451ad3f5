"""Users' text and units in the exported files."""

import numpy as np
import pandas as pd
import pytest
from astropy import units as u
from astropy.io import fits, votable
from regions import Regions

import anomaly
from anomaly.io.cache import Cache
from anomaly.io.tables import read_fits
from anomaly.pipeline.run import Run
from anomaly.review.session import ReviewSession
from anomaly.sky.datamodule import SkyData
from tests.support.galaxy_images import make_galaxies
from tests.support.sky_maps import make_random_sky, write_map

# Each text, and its escaped form in the VOTable.
TEXTS = {
    "a\x00b": r"a\x00b",
    "a\x0b\x1bb": r"a\x0b\x1bb",
    "a\rb": r"a\rb",
    "a\x1a\x7f\x85b": r"a\x1a\x7f\x85b",
    "a\uffffb": r"a\uffffb",
    "a\nb\tc": "a\nb\tc",
    "a}\ncircle(1,2,3) # text={": "a}\ncircle(1,2,3) # text={",
    "<é> & ]]> 🔭": "<é> & ]]> 🔭",
}


def test_control_characters_leave_every_export_readable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("stack.npy", make_galaxies(2 * len(TEXTS), 32))
    catalogue = pd.DataFrame({"name": [*TEXTS] * 2, "odd\x01column": [*TEXTS] * 2, "dec": 2.0})
    catalogue.assign(ra=np.arange(len(catalogue)) + 0.5).to_parquet("catalogue.parquet")
    data = "data=cutouts", "data.images=stack.npy", "data.catalogue=catalogue.parquet"
    run = Run(anomaly.detect(*data, "data.size=32", "output_dir=run"))
    answers = ReviewSession(run, []).answers
    for row, text in enumerate(TEXTS):
        answers.update_answers([row], {"answer": "interesting", "note": text})
    anomaly.export("run=run", "labels=run/labels.csv")

    table = votable.parse("run/export/candidates.vot").get_first_table()
    rows = table.to_table(use_names_over_ids=True)
    rows.sort("ra")
    for name in ("name", "note", r"odd\x01column"):
        assert rows[name].tolist() == list(TEXTS.values())
    assert len(Regions.read("run/export/candidates.reg")) == len(TEXTS)
    assert (tmp_path / "run/export/candidates.reg").read_text().replace("\n", "").isprintable()
    for text, cutout_path in zip(TEXTS, rows["cutout"], strict=True):
        with fits.open(f"run/export/{cutout_path}") as hdus:
            hdus.verify("exception")
            assert hdus[0].header["OBJECT"].encode().decode("unicode_escape") == text
    assert read_fits("run/scores.fits")["name"].tolist() == [*TEXTS] * 2


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        (["muK", "muK_CMB", "uK_{CMB}", "microK", "micro Kelvin", "uK,thermodynamic"], u.uK),
        (["K_CMB", "Kcmb", "K_RJ", "kelvin", "K (antenna)"], u.K),
        (["mK_RJ", "milliKelvin", "mK, thermodynamic"], u.mK),
        (["MJy/sr", "MJy sr-1", "MJy_sr", "MJy sr^-1"], u.MJy / u.sr),
        (["K_RJ km/s"], u.K * u.km / u.s),
        (["arbitrary"], None),
    ],
)
def test_map_units_have_a_standard_form(spellings, expected, tmp_path):
    data = SkyData(Cache(), maps=write_map(tmp_path / "map.fits", make_random_sky(16), freq=143))
    for photometry in (data.photometry, data.tiled().photometry):
        assert [photometry.to_standard_unit(text) for text in spellings] == [expected] * len(
            spellings
        )
