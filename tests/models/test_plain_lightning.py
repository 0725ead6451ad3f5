"""Every built-in model is constructed without Hydra and works with a plain `Trainer`."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import torch
from hydra.utils import get_class
from lightning import Trainer
from omegaconf import OmegaConf

from anomaly.data.stream import TrainingStream
from anomaly.errors import InputError
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.models.autoencoder import Autoencoder
from anomaly.models.base import ObjectFinder, TrainableModel
from anomaly.models.multiscale.model import MultiscaleFilters
from anomaly.sky.datamodule import SkyData
from tests.models.test_pretrained import save_encoder
from tests.support.galaxy_stamps import write_stamps
from tests.support.sky_maps import make_blob, make_random_sky, write_map

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning"
)

CONFIG_DIRECTORY = Path(__file__).parents[2] / "conf/model"
# `auto` names no class, and `compact` is `vgg19` with other arguments.
MODEL_NAMES = sorted({path.stem for path in CONFIG_DIRECTORY.glob("*.yaml")} - {"auto", "compact"})
TRAINABLE_MODEL_NAMES = ("combined", "encoder", "matched", "multiscale", "vgg19")
SKY_MODEL_NAMES = ("matched", "multiscale", "rx", "vgg19")
SMALL_NETWORK = {"widths": [4, 8], "depths": [1, 1]}


def load_config(name):
    return OmegaConf.to_container(OmegaConf.load(CONFIG_DIRECTORY / f"{name}.yaml"))


def create_trainer(directory):
    return Trainer(
        accelerator="cpu",
        max_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=directory,
    )


@pytest.fixture(scope="module")
def sky_map_path(tmp_path_factory):
    noise = np.random.default_rng(0).normal(size=12 * 32**2)
    values = make_random_sky(32) + 0.1 * noise + 30 * make_blob(32, 70, 40, 2.0)
    return write_map(tmp_path_factory.mktemp("sky") / "sky.fits", values)


@pytest.fixture(scope="module")
def small_stamp_directory(tmp_path_factory):
    return write_stamps(tmp_path_factory.mktemp("stamps"), 0, plain=4, ring=1)


def create_sky_data(path):
    return SkyData(maps=str(path), patch_deg=45, patch_pixels=24, stride=1.0)


def shorten_stream(data):
    data.stream = TrainingStream(batch_size=2, steps_per_epoch=2, validation_steps=1)
    return data


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_constructor_defaults_equal_config_defaults(name):
    config = load_config(name)
    parameters = dict(inspect.signature(get_class(config["_target_"])).parameters)
    assert [p.name for p in parameters.values() if p.default is p.empty] == ["layout"]
    # These two name classes and configs in YAML, and are objects in Python.
    names = parameters.keys() & config.keys() - {"network", "members"}
    defaults = OmegaConf.create({key: parameters[key].default for key in names})
    assert OmegaConf.to_container(defaults) == {key: config[key] for key in names}


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_works_with_plain_trainer(name, sky_map_path, small_stamp_directory, tmp_path):
    config, arguments = load_config(name), SMALL_NETWORK if name == "vgg19" else {}
    if name == "pretrained":
        save_encoder(tmp_path / "encoder")
        arguments = {"encoder": tmp_path / "encoder", "side": 28}
    if name == "multiscale":
        data = SkyData(maps=str(sky_map_path)).tiled()
    elif name in SKY_MODEL_NAMES:
        data = create_sky_data(sky_map_path)
    else:
        data = CutoutData(images=str(small_stamp_directory))
    data, trainer = shorten_stream(data), create_trainer(tmp_path)
    model = get_class(config["_target_"])(data.layout, **arguments)

    assert isinstance(model, TrainableModel) == (name in TRAINABLE_MODEL_NAMES)
    if name in TRAINABLE_MODEL_NAMES:
        initial = [p.clone() for p in model.parameters()]
        trainer.fit(model, data)
        assert not all(map(torch.equal, initial, model.parameters()))
        optimization = load_config("encoder") if name == "combined" else config
        scheduler = trainer.lr_scheduler_configs[0].scheduler
        assert type(scheduler) is get_class(optimization["scheduler"]["_target_"])
        assert type(trainer.optimizers[0]) is get_class(optimization["optimizer"]["_target_"])
        assert np.isfinite(trainer.validate(model, data, verbose=False)[0]["val/loss"])
        assert np.isfinite(trainer.test(model, data, verbose=False)[0]["test/loss"])

    predictions = trainer.predict(model, data)
    if isinstance(model, ObjectFinder):
        assert len(predictions) == data.tile_count
        assert max(peaks["snr"].max() for peaks in predictions if len(peaks.get("snr", ()))) > 10
    else:
        values = torch.cat([features.values for features in predictions])
        assert values.shape == (len(data.samples), len(model.feature_names))
        assert set(predictions[0].stats) == set(model.stat_names)


def test_plain_trainer_checkpoint_loads_with_layout(sky_map_path, tmp_path):
    data, trainer = shorten_stream(create_sky_data(sky_map_path)), create_trainer(tmp_path)
    model = Autoencoder(data.layout, **SMALL_NETWORK)
    trainer.fit(model, data)
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(InputError, match=r"Pass layout=data\.layout"):
        Autoencoder.load_from_checkpoint(path)
    loaded = Autoencoder.load_from_checkpoint(path, layout=data.layout, **SMALL_NETWORK)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_object_finder_rejects_untiled_data(sky_map_path):
    with pytest.raises(InputError, match=r"data\.tiled\(\)"):
        MultiscaleFilters(create_sky_data(sky_map_path).layout)
