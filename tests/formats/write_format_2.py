"""Write format-2.tar.xz, a small project of simulated data.

Run it with Python 3.11 in a checkout of release 0.2.0 (commit 90fa4ba), whose modules it imports.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pandas as pd

import anomaly
from anomaly.pipeline.run import Run
from anomaly.review.session import Session
from anomaly.training.progress import ReportProgress
from tests.sky.skies import blob, random_sky, write_map
from tests.sweeps.commands import command

ARCHIVE = Path(__file__).with_name("format-2").absolute()
FORMAT_1_ARCHIVE = Path(__file__).with_name("format-1.tar.xz").absolute()
PROJECT_DIRECTORY = Path("/tmp/format-2/project")
MAPS = "data=healpix", "data.maps=maps"
STAMPS = "data=cutouts", "data.images=stamps", "data.size=40"
FIELD = "data=mosaic", "data.images=field.fits"
SCHEDULE = (
    *("trainer.max_epochs=3", "trainer.accelerator=cpu", "stream.steps_per_epoch=3"),
    *("stream.batch_size=2", "stream.validation_steps=1"),
)
NETWORK = "model.widths=[4,8]", "model.depths=[1,1]", "model.latent_size=8"
CUSTOM_CLASSES = (
    *("callbacks=cyclic", "model.optimizer._target_=torch.optim.AdamW"),
    "model.network._target_=anomaly.models.network.VggAutoencoder",
)
TRAININGS = {
    "multiscale": MAPS,
    "matched": (*MAPS, "model=matched"),
    "matched_implicit": (*MAPS, "data.patch_pixels=36", "data.patch_beams=18"),
    "compact": (*MAPS, "model=compact", *NETWORK, "data.patch_pixels=16"),
    "cyclic": (*MAPS, "model=compact", *NETWORK, "data.patch_pixels=16", *CUSTOM_CLASSES),
    "vgg19": (
        *MAPS,
        "model=vgg19",
        *NETWORK,
        "data.patch_pixels=16",
        "callbacks.lr_finder.steps=5",
    ),
    "encoder": (*STAMPS, "model=encoder", "model.width=4", "model.latent_size=8"),
    "combined": (*STAMPS, "model.encoder.width=4", "model.encoder.latent_size=8"),
    "galaxy_compact": (*STAMPS, "model=compact", *NETWORK, "data.size=16"),
}
DETECTIONS = {
    **{f"{name}_run": (f"checkpoint=runs/{name}",) for name in TRAININGS},
    "dbscan": ("checkpoint=runs/compact", "detector=dbscan"),
    "residual": ("checkpoint=runs/compact", "detector=significance"),
    "rx": (*MAPS, "model=rx"),
    "field": FIELD,
    "field_reader_1": (*FIELD, "data.reader=1"),
    "stamps": STAMPS,
    "charm": (*STAMPS, "model=charm", "detector.R=3"),
}


def write_inputs():
    for frequency_ghz in (100, 143):
        sky = random_sky(32, frequency_ghz) + 30 * blob(32, 40, 50, 1.6)
        write_map(Path(f"maps/map_{frequency_ghz}.fits"), sky, freq=frequency_ghz)
    shutil.unpack_archive(FORMAT_1_ARCHIVE, "../format-1")
    shutil.copy("../format-1/field.fits", "field.fits")
    shutil.copytree("../format-1/stamps", "stamps")


def run_trainings():
    def interrupt_training(self, trainer, *_):
        if trainer.current_epoch == 2:
            raise InterruptedError

    for name, overrides in TRAININGS.items():
        anomaly.train(*overrides, *SCHEDULE, f"output_dir=runs/{name}")
        interruption = mock.patch.object(ReportProgress, "on_before_backward", interrupt_training)
        with suppress(InterruptedError), interruption:
            anomaly.train(*overrides, *SCHEDULE, f"output_dir=runs/{name}_stopped")


def run_detections():
    for name, overrides in DETECTIONS.items():
        anomaly.detect(*overrides, "top=20", f"output_dir=runs/{name}")
    sweep = "-m", "checkpoint=runs/compact", "detector=statistical,reconstruction", "top=20"
    assert command("detect", *sweep, "output_dir=runs/sweep") is None
    pd.read_csv("runs/field/candidates.csv")[["ra", "dec"]][:3].to_csv("known.csv", index=False)
    anomaly.evaluate("run=runs/field", "catalogue=known.csv", "report=false")


def review_candidates():
    for name in ("field", "multiscale_run"):
        run = Run(f"runs/{name}")
        answers, rows = Session(run, []).answers, run.candidates.index.tolist()
        answers.revise(rows[1:3], {"answer": "interesting", "kind": "ring", "note": "½ sure, é"})
        answers.revise([rows[0], *rows[3:6]], {"answer": "ordinary"})
    anomaly.detect(*FIELD, "labels=runs/field/labels.csv", "learn=true", "output_dir=runs/ranker")
    anomaly.detect("ranker=runs/ranker", "output_dir=runs/ranked")


if __name__ == "__main__":
    PROJECT_DIRECTORY.mkdir(parents=True)
    os.chdir(PROJECT_DIRECTORY)
    write_inputs()
    run_trainings()
    run_detections()
    review_candidates()
    shutil.make_archive(ARCHIVE, "xztar", PROJECT_DIRECTORY)
    shutil.rmtree(PROJECT_DIRECTORY.parent)
