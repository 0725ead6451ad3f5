"""Overrides, callbacks and files for tests that run whole jobs."""

from lightning import Callback

from anomaly.io.cache_command import run_cache_command

TINY_MODEL = (
    *("model=compact", "model.widths=[4,8]", "model.depths=[1,1]", "model.latent_size=16"),
    *("trainer.max_epochs=2", "stream.steps_per_epoch=10", "stream.batch_size=8"),
    *("stream.validation_steps=1", "find_lr=false"),
)
DETECTORS = ("statistical", "dbscan", "reconstruction", "neighbor", "iforest", "lof")


class CorruptWeights(Callback):
    """Sets weights to NaN in the second epoch, as a diverging optimiser would."""

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch == 1:
            next(model.parameters()).data.fill_(float("nan"))


class ClearCache(Callback):
    """Runs `anomaly-cache clear` while the training uses the cache."""

    def on_train_start(self, trainer, model):
        run_cache_command(["clear", "--cache-dir", str(trainer.datamodule.cache.root)])


def write_file(directory, *names):
    """Write a user's files `names`, and return a function that checks that they are unchanged."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("mine")
    return lambda: [(directory / name).read_text() for name in names] == ["mine"] * len(names)
