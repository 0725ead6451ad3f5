"""A checkpoint, reference, ranker or example must apply to the searched data."""

import json
import shutil

import pytest
from astropy.io import fits

import anomaly
from anomaly.config.request import compose_request
from anomaly.errors import InputError
from anomaly.stages.detect import load_detection_inputs
from tests.support.galaxy_images import make_galaxies
from tests.support.galaxy_stamps import write_stamps
from tests.support.jobs import TINY_MODEL
from tests.support.sky_maps import compute_latitudes, write_map


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Stamps as counts and as pictures, and a run that ranks the pictures by an example."""
    directory = tmp_path_factory.mktemp("project")
    write_stamps(directory / "pictures", 0, plain=12, ring=1)
    (directory / "counts").mkdir()
    for index, image in enumerate(make_galaxies(count=13)):
        fits.writeto(directory / f"counts/{index}.fits", image)
    images = f"data.images={directory}/pictures"
    anomaly.detect("data=cutouts", images, "like=ring_0", f"output_dir={directory}/run")
    return directory


@pytest.mark.parametrize("setting", ["ranker=run", "reference=run", "like=[pictures/ring_0.png]"])
def test_pictures_are_rejected_in_search_of_counts(project, setting, monkeypatch, tmp_path):
    monkeypatch.chdir(project)
    with pytest.raises(InputError, match=f"^{setting[:4]}.*pictures, but .* linear counts"):
        anomaly.detect("data=cutouts", "data.images=counts", setting, f"output_dir={tmp_path}")


def test_checkpoint_of_counts_is_rejected_on_pictures(project, tmp_path):
    data = "data=cutouts", f"data.images={project}/counts", "data.size=16"
    model = anomaly.train(*data, *TINY_MODEL, f"output_dir={tmp_path}/model")
    images = f"data.images={project}/pictures"
    with pytest.raises(InputError, match=r"^checkpoint=.*counts, but .* pictures"):
        anomaly.detect(f"checkpoint={model}", images, f"output_dir={tmp_path}/run")


@pytest.mark.parametrize("ranker_format", [1, 2])
def test_galaxy_ranker_is_rejected_on_sky_patches(project, maps, tmp_path, ranker_format):
    path = shutil.copytree(project / "run", tmp_path / "ranker") / "ranker.json"
    if ranker_format == 1:
        content = json.loads(path.read_text()) | {"format": 1}
        del content["domains"]
        path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"^ranker=.*pictures, but .* patch images"):
        anomaly.detect(
            "data=healpix", f"data.maps={maps}", f"ranker={path}", f"output_dir={tmp_path}/run"
        )


def resolve_data(*overrides):
    request = compose_request("detect", [*overrides, "output_dir=unused"])
    return load_detection_inputs(request).settings.data.arguments


def test_copy_of_maps_inherits_mask_and_exclusions_unless_disabled(maps, tmp_path):
    mask = write_map(tmp_path / "mask.fits", 1.0 * (compute_latitudes(8) < 30))
    (catalogue := tmp_path / "known.csv").write_text("ra,dec\n10,-40\n")
    inherited = {"mask": str(mask), "exclude": str(catalogue), "frame": "icrs", "zeros": "data"}
    settings = [f"data.{key}={value}" for key, value in inherited.items()]
    model = anomaly.train(
        "data=healpix", f"data.maps={maps}", *settings, *TINY_MODEL, f"output_dir={tmp_path}/model"
    )
    overrides = f"checkpoint={model}", f"data.maps={shutil.copytree(maps, tmp_path / 'copy')}"
    assert resolve_data(*overrides).items() >= inherited.items()
    assert resolve_data(*overrides, "data.mask=null").get("mask") is None


def test_unfinished_training_is_used_only_through_its_file(checkpoint, tmp_path, caplog):
    path = shutil.copytree(checkpoint, tmp_path / "model") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"finished": False}))
    for setting in ("checkpoint", "reference"):
        with pytest.raises(InputError, match=r"is unfinished.*checkpoint=.*best\.ckpt"):
            resolve_data(f"{setting}={path.parent}")
    resolve_data(f"checkpoint={path.parent}/checkpoints/best.ckpt")
    assert "is unfinished" in caplog.text
