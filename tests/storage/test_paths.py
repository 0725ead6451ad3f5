"""Unusual path names, and projects that are moved or changed."""

import shutil

import numpy as np
import pytest

import anomaly
from anomaly.config.request import compose_request
from anomaly.config.resolve import resolve_detection
from anomaly.config.stored import StoredSettings
from anomaly.errors import InputError
from anomaly.pipeline.run import Run
from tests.support.sky_maps import make_random_sky, write_map


@pytest.mark.parametrize("name", ["a,b", "[new]", "'90s", "é (1)=x", "~no such user"])
def test_output_directory_accepts_any_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert (
        tmp_path / compose_request("detect", [f"output_dir={name}"]).config["output_dir"]
        == tmp_path / name
    )


def test_list_may_exceed_maximum_file_name_length():
    names = [f"HFI_SkyMap_{index}_2048_R2.02_full.fits" for index in range(20)]
    assert (
        compose_request("detect", [f"data.maps=[{','.join(names)}]"]).config["data"]["maps"]
        == names
    )


def test_glob_accepts_comma_and_band_accepts_unicode(tmp_path):
    (tmp_path / "a,b.fits").touch()
    data = compose_request("detect", [f"data.maps={tmp_path}/a,*", "data.bands=[Hβ,70]"]).config[
        "data"
    ]
    assert (data["maps"], data["bands"]) == (f"{tmp_path}/a,*", ["Hβ", "70"])


def test_other_maps_inherit_trained_column():
    stored_sections = {
        "data": {"name": "healpix", "column": "Q_STOKES"},
        "model": {"name": "matched"},
    }
    settings = resolve_detection(
        compose_request("detect", ["data.maps=other.fits"]), StoredSettings("", stored_sections)
    )
    assert settings.data.arguments["column"] == "Q_STOKES"


def test_run_opens_after_project_is_moved(checkpoint, maps, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new [é]"
    shutil.copytree(checkpoint, old / "runs/model")
    shutil.copytree(maps, old / "maps")
    anomaly.detect(
        f"checkpoint={old}/runs/model", f"data.maps={old}/maps/*.fits", f"output_dir={old}/runs/sky"
    )
    old.rename(new)
    run = Run(new / "runs/sky")
    np.testing.assert_allclose(run.search.detect().score, run.scores["score"], rtol=1e-6)
    shutil.rmtree(new / "runs/model")
    with pytest.raises(InputError, match=r"checkpoint not found: .*best\.ckpt"):
        Run(new / "runs/sky").search.detect()


def test_run_with_replaced_map_is_rejected(checkpoint, maps, tmp_path):
    copied_maps = shutil.copytree(maps, tmp_path / "maps")
    run = anomaly.detect(
        f"checkpoint={checkpoint}", f"data.maps={copied_maps}", f"output_dir={tmp_path}/a"
    )
    (copied_maps / "map_100.fits").unlink()
    write_map(copied_maps / "map_100.fits", make_random_sky(64, 1), freq=100)
    with pytest.raises(InputError, match="has changed"):
        Run(run).search.detect()
