"""The current import path of each class that a released version may have stored."""

from collections.abc import Mapping
from typing import Any

# A key is a released path, relative to the package, and never changes. When a class is moved or
# renamed, update its value. Add a row for each new class that a config names or that saves
# callback state.
CURRENT_CLASS_PATHS = {
    "detectors.dbscan.Dbscan": "anomaly.detectors.dbscan.Dbscan",
    "detectors.iforest.IsolationForest": "anomaly.detectors.iforest.IsolationForest",
    "detectors.lof.LocalOutlierFactor": "anomaly.detectors.lof.LocalOutlierFactor",
    "detectors.neighbor.Neighbor": "anomaly.detectors.neighbor.Neighbor",
    "detectors.peculiarity.Peculiarity": "anomaly.detectors.peculiarity.Peculiarity",
    "detectors.reconstruction.Reconstruction": "anomaly.detectors.reconstruction.Reconstruction",
    "detectors.significance.Significance": "anomaly.detectors.significance.Significance",
    "detectors.statistical.Statistical": "anomaly.detectors.statistical.Statistical",
    "hst.candels.CandelsData": "anomaly.hst.datamodules.candels.CandelsData",
    "hst.cutouts.CutoutData": "anomaly.hst.datamodules.cutouts.CutoutData",
    "hst.demo.DemoData": "anomaly.hst.datamodules.demo.DemoData",
    "hst.mosaic.MosaicData": "anomaly.hst.datamodules.mosaic.MosaicData",
    "models.autoencoder.Autoencoder": "anomaly.models.autoencoder.Autoencoder",
    "models.charm.model.Charm": "anomaly.models.charm.model.Charm",
    "models.combined.Combined": "anomaly.models.combined.Combined",
    "models.encoder.model.Encoder": "anomaly.models.encoder.model.Encoder",
    "models.filters.matched.MatchedFilters": "anomaly.models.matched.model.MatchedFilters",
    "models.filters.rx.RX": "anomaly.models.rx.RX",
    "models.morphology.Morphology": "anomaly.models.morphology.Morphology",
    "models.morphology.model.Morphology": "anomaly.models.morphology.model.Morphology",
    "models.multiscale.model.MultiscaleFilters": (
        "anomaly.models.multiscale.model.MultiscaleFilters"
    ),
    "models.network.VggAutoencoder": "anomaly.models.network.VggAutoencoder",
    "models.pretrained.Pretrained": "anomaly.models.pretrained.Pretrained",
    "models.schedulers.DecayAndHalve": "anomaly.models.schedulers.DecayAndHalve",
    "models.schedulers.HalveOnPlateau": "anomaly.models.schedulers.HalveOnPlateau",
    "models.schedulers.TriangularCycle": "anomaly.models.schedulers.TriangularCycle",
    "models.schedulers.WarmAndFall": "anomaly.models.schedulers.WarmAndFall",
    "sky.datamodule.SkyData": "anomaly.sky.datamodule.SkyData",
    "sky.demo.DemoSky": "anomaly.sky.demo.DemoSky",
    "sky.planck.PlanckData": "anomaly.sky.planck.PlanckData",
    "training.lr_finder.RateFinder": "anomaly.training.lr_finder.RateFinder",
    "training.saving.KeepLastAndBest": "anomaly.training.checkpointing.KeepLastAndBest",
}


def migrate_class_paths(value: object) -> Any:
    """Return a copy of `value` in which each `_target_`, at any depth, is the current path.

    Dotted keys such as `model.network._target_` count too. Nothing is imported.
    """
    if isinstance(value, list):
        return [migrate_class_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _get_current_path(item) if str(key).endswith("_target_") else migrate_class_paths(item)
        for key, item in value.items()
    }


def migrate_callback_states(states: Mapping[str, object]) -> dict[str, Any]:
    """Return the callback states, which Lightning keys by class name, under the current names."""
    current_names = {
        released.rpartition(".")[2]: current.rpartition(".")[2]
        for released, current in CURRENT_CLASS_PATHS.items()
    }
    return {current_names.get(name, name): state for name, state in states.items()}


def _get_current_path(path: object) -> object:
    package, _, relative_path = str(path).partition(".")
    return CURRENT_CLASS_PATHS.get(relative_path, path) if package == "anomaly" else path
