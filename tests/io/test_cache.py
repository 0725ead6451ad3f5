"""The cache serves no stale or partial entry, and clearing it removes only its own files."""

import resource
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import anomaly
from anomaly.errors import InputError
from anomaly.io.cache import Cache
from anomaly.io.cache_command import run_cache_command
from anomaly.io.manifest import record_written_files
from tests.conftest import ROOT
from tests.support.jobs import TINY_MODEL, write_file


def clear_cache(cache, *flags):
    run_cache_command(["clear", *flags, "--cache-dir", str(cache.root)])


def test_clear_removes_only_cache_entries(checkpoint, cache, capsys):
    run = cache.root / "runs/sky"
    anomaly.detect(f"checkpoint={checkpoint}", f"cache_dir={cache.root}", f"output_dir={run}")
    cache.get_staging_directory("features", "interrupted")
    are_user_files_intact = write_file(
        cache.root,
        *("obs/20240101120000123456/frame.fits", "obs/20240101120000123456.draft/frame.fits"),
        *("features/thesis/notes.txt", "downloads/planck/mine.fits"),
    )
    write_file(next(cache.root.glob("bands/*/")), "note.txt")
    write_file(cache.root, "downloads/planck/fetched.fits", "downloads/planck/edited.fits")
    record_written_files(cache.root / "downloads/planck", ["fetched.fits", "edited.fits"])
    (cache.root / "downloads/planck/edited.fits").write_text("mine now")

    run_cache_command(["--cache-dir", str(cache.root)])
    assert "bands            2 entries" in capsys.readouterr().out
    clear_cache(cache)
    assert not [*cache.root.rglob("*.npy"), *cache.root.glob("features/*.draft")]
    assert (cache.root / "downloads/planck/fetched.fits").exists()
    clear_cache(cache, "--downloads")
    assert sorted(p.name for p in cache.root.glob("downloads/planck/*")) == [
        "edited.fits",
        "mine.fits",
    ]
    assert are_user_files_intact()
    assert len(list(cache.root.rglob("note.txt"))) == 1
    anomaly.evaluate(f"run={run}", "report=false")


def test_clear_is_rejected_while_job_runs(maps, cache, tmp_path):
    overrides = (
        f"data.maps={maps}",
        *TINY_MODEL,
        f"cache_dir={cache.root}",
        f"output_dir={tmp_path}/a",
    )
    clear_callback = "callbacks.clear={_target_:tests.support.jobs.ClearCache}"
    with pytest.raises(InputError, match="A job is using"):
        anomaly.train(*overrides, clear_callback)
    assert list(cache.root.rglob("*.npy"))
    clear_cache(cache)
    assert not list(cache.root.rglob("*.npy"))


def test_truncated_array_is_not_published(cache):
    def build(directory):
        np.save(directory / "sources.npy", np.ones(300))

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        with pytest.raises(OSError, match="sources.npy|too large|written"):  # noqa: RUF043
            cache.get_or_build("sources", "key", build)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert np.load(cache.get_or_build("sources", "key", build) / "sources.npy").sum() == 300


def test_source_change_changes_entry_path(tmp_path):
    def get_entry_path_in_copy():
        code = (
            "from anomaly.io.cache import Cache; print(Cache().get_entry_path('features', 'key'))"
        )
        return subprocess.check_output(
            [sys.executable, "-c", code], cwd=tmp_path, text=True
        ).strip()

    shutil.copytree(ROOT / "anomaly", tmp_path / "anomaly", ignore=shutil.ignore_patterns("__pyc*"))
    assert get_entry_path_in_copy() == str(Cache().get_entry_path("features", "key"))
    with (tmp_path / "anomaly/models/components/denoising.py").open("a") as source:
        source.write("FIXED = True\n")
    assert get_entry_path_in_copy() != str(Cache().get_entry_path("features", "key"))
