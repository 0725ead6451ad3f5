"""Each command's time and memory on simulated data, at one size and at ten times that or more."""

import tempfile
from pathlib import Path

from anomaly.hst.datamodules.demo import DemoData
from anomaly.io.cache import Cache
from anomaly.sky.demo import DemoSky
from benchmarks.timing import run_command


def generate_sky_commands(directory, nside):
    maps = DemoSky(Cache(directory / "cache"), nside=nside).directory / "band_*.fits"
    yield "train", "data=healpix", f"data.maps={maps}", f"output_dir={directory}/model"
    yield "detect", f"checkpoint={directory}/model", f"output_dir={directory}/run"


def generate_patch_commands(directory, count):
    model = "model=compact", "data.nside=512", "trainer.max_epochs=1", "find_lr=false"
    run_command("train", *model, f"output_dir={directory}/model", f"cache_dir={directory}/cache")
    overrides = f"data.random_patches={count}", "detector=dbscan"
    yield "detect", f"checkpoint={directory}/model", *overrides, f"output_dir={directory}/run"


def generate_galaxy_commands(directory, side_px):
    mosaic = DemoData(Cache(directory / "cache"), side_px=side_px).directory / "hst_demo.fits"
    yield "detect", "data=mosaic", f"data.images={mosaic}", f"output_dir={directory}/run"


# Each job's title, its two sizes, and how many times more work the second is.
JOBS = (
    ("Seven maps of Nside", generate_sky_commands, (256, 1024), 16),
    ("compact and dbscan, patches:", generate_patch_commands, (10_240, 102_400), 10),
    ("A mosaic of side", generate_galaxy_commands, (5_616, 17_760), 10),
)


def measure_commands(job, size):
    with tempfile.TemporaryDirectory() as name:
        commands = [*job(Path(name), size), ("evaluate", f"run={name}/run")]
        return {
            arguments[0]: run_command(*arguments, f"cache_dir={name}/cache")
            for arguments in commands
        }


def main():
    for title, job, sizes, growth in JOBS:
        small, large = (measure_commands(job, size) for size in sizes)
        print(f"{title} {sizes[0]:,} and {sizes[1]:,}, which is {growth} times the size")
        for stage, before in small.items():
            after = large[stage]
            print(
                f"  {stage}: {before.wall_s:.0f} s and {after.wall_s:.0f} s; "
                f"{before.private_gb:.1f} GB and {after.private_gb:.1f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
