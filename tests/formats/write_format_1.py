"""Writes format-1.tar.xz, a small project of simulated data. Run it in a checkout of e0ad018."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from anomaly.cache import Cache
from astropy.io import fits
from PIL import Image

import anomaly
from anomaly.hst.mosaic import MosaicData
from anomaly.hst.simulate import simulate_mosaic
from anomaly.pipeline.run import Run
from anomaly.review.session import Session
from anomaly.training.progress import ReportProgress
from tests.sky.skies import blob, random_sky, write_map

ARCHIVE, PROJECT = Path(__file__).with_name("format-1").absolute(), Path("/tmp/format-1/project")
MAPS = "data=healpix", "data.maps=maps"
TINY = (
    *("model=compact", "model.widths=[4,8]", "model.depths=[1,1]", "model.latent_size=8"),
    *("stream.batch_size=4", "stream.steps_per_epoch=6", "stream.validation_steps=2"),
    *("callbacks.lr_finder.steps=5", "trainer.accelerator=cpu"),
)


def write_inputs():
    for ghz in (100, 143):
        sky = random_sky(32, ghz) + 30 * blob(32, 40, 50, 1.6)
        write_map(Path(f"maps/map_{ghz}.fits"), sky, freq=ghz)
    simulate_mosaic(Path("field.fits"), 600, 0)
    pixels, header = fits.getdata("field.fits", header=True, memmap=False)
    fits.CompImageHDU(pixels, header, quantize_level=2).writeto("field.fits", overwrite=True)
    Path("stamps").mkdir()
    stamps = MosaicData(Cache(), images="field.fits", size=40).read(np.arange(14)).image
    for number, stamp in enumerate(stamps):
        Image.fromarray((255 * stamp[0]).byte().numpy()).save(f"stamps/g{number:03}.png")


def train():
    def stop(self, trainer, *_):
        if trainer.global_step == 12:
            raise InterruptedError

    compact = *MAPS, *TINY, "data.patch_pixels=16", "trainer.max_epochs=5"
    anomaly.train(*compact, "output_dir=runs/compact")
    with suppress(InterruptedError), mock.patch.object(ReportProgress, "on_before_backward", stop):
        anomaly.train(*compact, "output_dir=runs/stopped")
    brief = "trainer.max_epochs=1", "stream.steps_per_epoch=4", "stream.validation_steps=1"
    anomaly.train(*MAPS, *brief, "output_dir=runs/matched")
    stamps = "data=cutouts", "data.images=stamps", "data.size=16", "trainer.max_epochs=1"
    anomaly.train(*stamps, *TINY, "output_dir=runs/galaxy_model")


def detect_and_review():
    anomaly.detect("checkpoint=runs/compact", "detector=dbscan", "top=20", "output_dir=runs/dbscan")
    anomaly.detect("checkpoint=runs/matched", "top=20", "output_dir=runs/sky")
    anomaly.detect("checkpoint=runs/galaxy_model", "output_dir=runs/stamps")
    field = "data=mosaic", "data.images=field.fits"
    anomaly.detect(*field, "output_dir=runs/field")
    pd.read_csv("runs/field/candidates.csv")[["ra", "dec"]][:3].to_csv("known.csv", index=False)
    anomaly.evaluate("run=runs/field", "catalogue=known.csv", "report=false")
    for name in ("field", "sky"):
        run = Run(f"runs/{name}")
        answers, rows = Session(run, []).answers, run.candidates.index.tolist()
        answers.revise(rows[1:3], {"answer": "interesting", "kind": "ring", "note": "½ sure, é"})
        answers.revise([rows[0], *rows[3:6]], {"answer": "ordinary"})
    anomaly.detect(*field, "labels=runs/field/labels.csv", "output_dir=runs/taught")


if __name__ == "__main__":
    PROJECT.mkdir(parents=True)
    os.chdir(PROJECT)
    write_inputs()
    train()
    detect_and_review()
    shutil.make_archive(ARCHIVE, "xztar", PROJECT)
    shutil.rmtree(PROJECT.parent)
