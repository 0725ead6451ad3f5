"""Training and scoring vgg19: ours against plain float32 Lightning on the same network."""

import argparse
import copy
import time
from functools import partial

import healpy as hp
import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset

from anomaly.config.build import build_data, build_model
from anomaly.config.request import compose_request
from anomaly.config.trainer import choose_devices
from anomaly.data.stream import TrainingStream
from anomaly.distributed.launcher import configure_rank_logging
from anomaly.models.components.denoising import corrupt_images, kl_loss, l2_loss
from anomaly.stages.train import resolve_training_settings
from benchmarks.timing import print_comparison


class BaselineModule(LightningModule):
    """The paper's model in unoptimised float32 Lightning."""

    def __init__(self, model):
        super().__init__()
        self.network = copy.deepcopy(model.network).to(memory_format=torch.contiguous_format)
        self.lr = model.lr

    def training_step(self, image):
        output = self.network(corrupt_images(image, 0.02, 0.5))
        return 5 * l2_loss(image, output, 1) + kl_loss(image, output, 1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


class HealpyPatches(Dataset):
    def __init__(self, data):
        self.bands, self.projection = np.ascontiguousarray(data.sky.values.T), data.projection
        self.positions = data.samples[["glon", "glat"]].sample(frac=1, random_state=0).to_numpy()

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        view = hp.projector.GnomonicProj(
            rot=tuple(self.positions[index % len(self.positions)]),
            xsize=self.projection.size_px,
            reso=60 * self.projection.pixel_deg,
        )
        vec2pix = partial(hp.vec2pix, hp.npix2nside(self.bands.shape[1]))
        return np.stack([view.projmap(band, vec2pix) for band in self.bands]).astype("f4")


class StepTimer(Callback):
    """Measures the seconds per step after the warm-up, and the fraction spent between steps."""

    def __init__(self, warmup_steps, clock):
        self.warmup_steps, self.clock, self.starts, self.ends = warmup_steps, clock, [], []

    def on_train_batch_start(self, *_):
        self.starts.append(self.clock())

    def on_train_batch_end(self, trainer, *_):
        if torch.cuda.is_available() and trainer.global_step in (
            self.warmup_steps,
            trainer.max_steps,
        ):
            torch.cuda.synchronize()
        self.ends.append(self.clock())

    def compute_step_seconds(self):
        starts, ends = (
            np.array(self.starts[self.warmup_steps :]),
            np.array(self.ends[self.warmup_steps - 1 :]),
        )
        total = ends[-1] - ends[0]
        return total / len(starts), (starts - ends[:-1]).sum() / total


def build_components(*overrides):
    configure_rank_logging()
    settings = resolve_training_settings(
        compose_request("train", ["data=sky_demo", "model=vgg19", *overrides])
    )
    data = build_data(settings.data, settings.cache_dir)
    return data, build_model(settings.model, data.layout), choose_devices(settings)


def time_training(model, loader, devices, precision, warmup_steps, steps, clock):
    timer = StepTimer(warmup_steps, clock)
    Trainer(
        accelerator=devices.accelerator,
        devices=1,
        precision=precision,
        benchmark=True,
        max_steps=warmup_steps + steps,
        limit_val_batches=0,
        callbacks=[timer],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    ).fit(model, loader)
    return timer.compute_step_seconds()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    data, model, devices = build_components("trainer.accelerator=cpu")
    data.stream = TrainingStream(batch_size=options.batch_size)
    baseline, clock = BaselineModule(model), time.process_time
    reference_model = copy.deepcopy(model)
    loader = DataLoader(HealpyPatches(data), options.batch_size)
    step_seconds, _ = time_training(
        model, data, devices, devices.precision, 1, options.steps, clock
    )
    peer_seconds, _ = time_training(baseline, loader, devices, "32-true", 1, options.steps, clock)
    title = f"{options.batch_size} patches, {devices.precision}"
    print_comparison(f"Training vgg19 on {title}", step_seconds, "plain Lightning", peer_seconds, 2)

    batch = data.read(np.arange(options.batch_size))
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=devices.precision != "32-true")
    model.eval(), baseline.eval()
    with torch.inference_mode():
        seconds, image = [], batch.image.contiguous()
        for score in (autocast(lambda: model.predict_step(batch)), lambda: baseline.network(image)):
            score()
            start = clock()
            score()
            seconds.append(clock() - start)
    print_comparison(f"Scoring {title}", seconds[0], "plain float32", seconds[1], 2)

    reference_model.load_state_dict(model.state_dict())
    with torch.no_grad():
        losses = []
        for measure in (autocast(reference_model.losses), reference_model.losses):
            torch.manual_seed(0)
            losses.append(float(measure(batch)["loss"]))
    print(f"Loss of the trained weights on one batch: {losses[0]:.0f}; in float32 {losses[1]:.0f}")


if __name__ == "__main__":
    main()
