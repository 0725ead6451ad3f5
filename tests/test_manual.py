"""Run the manual's commands and Python examples on small inputs, and check its links."""

import re
import runpy
import shlex
import shutil
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.nddata import Cutout2D
from astropy.table import Table
from PIL import Image

from anomaly.hst.datamodules.demo import DemoData
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.sky.simulator import simulate_sky
from tests.conftest import ROOT
from tests.support.commands import run_command

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND_PATTERN = re.compile(
    r"^ *(?:PYTHONPATH=\. )?(?:python |anomaly-)(train|detect|evaluate|export)(?:\.py)? (.*)$",
    re.MULTILINE,
)
# Commands that need a download or a cluster, or that depend on such a command.
SKIP_PATTERN = re.compile(r"planck_paper|hst_paper|candels|slurm|pretrained|runs/(paper|tables)")
SHORT_TRAINING = "trainer.max_epochs=1", "stream.steps_per_epoch=3", "stream.validation_steps=1"
# Runs that a page may use without creating them.
PREREQUISITE_RUNS = {
    "runs/sky": ("detect", "data=healpix data.maps=maps model=rx output_dir=runs/sky"),
    "runs/field": (
        "detect",
        "data=mosaic data.images=field.fits data.catalogue=sources.csv output_dir=runs/field",
    ),
}


def extract_commands(page):
    matches = COMMAND_PATTERN.findall(page.read_text().replace("\\\n", ""))
    return [(stage, line) for stage, line in matches if not SKIP_PATTERN.search(line)]


def add_speed_overrides(stage, overrides):
    """Return `overrides`, extended with settings that make the command fast."""
    if stage in ("evaluate", "export"):
        return overrides
    keys = {override.partition("=")[0] for override in overrides}
    extra_overrides = [*SHORT_TRAINING, "find_lr=false"] if stage == "train" else []
    if "ckpt_path" in keys:
        extra_overrides.append("trainer.max_epochs=2")
    elif "data=hst_demo" in overrides:
        extra_overrides.append("data.side_px=1500")
    elif not keys & {"checkpoint", "data.maps", "data.images"}:
        extra_overrides.append("data.nside=64")
    extra_overrides += ["hydra.sweeper.n_trials=2"] if "hydra/sweeper=optuna" in overrides else []
    return [*overrides, *extra_overrides, "overwrite=true"]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory, shared_cache):
    """Create a directory with every input file that the manual's examples use."""
    directory = tmp_path_factory.mktemp("user")
    for name, seed in (("maps", 1), ("other", 2)):
        (directory / name).mkdir()
        simulate_sky(directory / name, 64, seed, None)
        (directory / name / "mask.fits").replace(directory / "ut78.fits")
        (directory / name / "truth.csv").replace(directory / "known.csv")
    demo = DemoData(shared_cache, side_px=1500).directory / "hst_demo.fits"
    field = MosaicData(shared_cache, images=shutil.copy(demo, directory / "field.fits"))
    sources = field.samples[["id", "ra", "dec"]].assign(redshift=field.samples["x"] / 1e3)
    sources.to_csv(directory / "sources.csv", index=False)
    labels = sources[["id"]].assign(is_outlier=sources.index < 5)
    labels.to_csv(directory / "labels.csv", index=False)
    Table.read(directory / "known.csv").write(directory / "clusters.fits")
    (directory / "stamps").mkdir()
    for index, image in enumerate(field.read(np.arange(30)).image):
        Image.fromarray((255 * image[0]).byte().numpy()).save(directory / f"stamps/{index}.png")
    np.save(directory / "images.npy", field.read(np.arange(30)).image.numpy())
    # In counts, like the mosaic whose ranker the manual applies to this store.
    pixels, positions = fits.getdata(demo), field.samples[["x", "y"]][:30].to_numpy()
    with h5py.File(directory / "stack.h5", "w") as stack:
        stack["images"] = [Cutout2D(pixels, xy, 122, mode="partial").data for xy in positions]

    architecture = (ROOT / "docs/architecture.md").read_text()
    (directory / "mine.py").write_text(
        re.search(r"```python\n(.*?)```", architecture, re.DOTALL)[1]
    )
    for name, content in re.findall(r"\| `(mine/.*?)` \| `(.*?)` \|", architecture):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    experiments = (ROOT / "docs/experiments.md").read_text()
    (directory / "custom.py").write_text(
        re.search(r"```python\n(.*?)```", experiments, re.DOTALL)[1]
    )
    return directory


@pytest.mark.science
@pytest.mark.parametrize("page", list(filter(extract_commands, PAGES)), ids=lambda page: page.name)
def test_documented_commands_run(page, working_directory, monkeypatch):
    monkeypatch.chdir(working_directory)
    monkeypatch.setattr(sys, "path", [str(working_directory), *sys.path])
    text = page.read_text()
    prerequisites = [
        job
        for run, job in PREREQUISITE_RUNS.items()
        if f"run={run}" in text and f"_dir={run}" not in text
    ]
    for stage, line in prerequisites + extract_commands(page):
        if "runs/field/labels.csv" in line:
            labels = pd.read_csv("runs/field/candidates.csv", usecols=["id", "rank"])
            labels.assign(is_outlier=labels["rank"] % 5 == 0).to_csv("runs/field/labels.csv")
        assert (
            run_command(stage, *add_speed_overrides(stage, shlex.split(line, comments=True)))
            is None
        ), line
    if page.name.startswith("tutorial"):
        run_python_blocks(page)
        assert Image.open("first.png").width > 100


def run_python_blocks(page):
    exec("".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {})


def test_python_examples_run(working_directory, monkeypatch, capsys):
    monkeypatch.chdir(working_directory)
    run_python_blocks(ROOT / "docs/python.md")
    assert ".png" in capsys.readouterr().out


def test_settings_page_matches_configs():
    expected = runpy.run_path(ROOT / "docs/write_settings.py")["render_page"]()
    assert (ROOT / "docs/settings.md").read_text() == expected, "run `make docs`"


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_relative_links_resolve():
    links = [
        (page.name, page.parent / target if target else page, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    broken_links = [
        (page_name, target_path, anchor)
        for page_name, target_path, anchor in links
        if not target_path.exists() or (anchor and anchor not in extract_anchors(target_path))
    ]
    assert links
    assert broken_links == []
