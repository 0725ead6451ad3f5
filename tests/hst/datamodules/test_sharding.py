"""Searches of many files: sharding, parallel workers, and damaged or added files."""

import gzip
import io
import re

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from PIL import Image, ImageOps

import anomaly
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.hst.datamodules.mosaic import MosaicData
from anomaly.io.parallel_cache import partition_files
from anomaly.io.tables import read_fits
from anomaly.pipeline.run import Run
from anomaly.storage import score_table
from tests.support.galaxy_images import (
    make_field,
    make_galaxies,
    make_position_grid,
    make_tan_header,
    pixels_to_sky,
    read_all_samples,
    save_fits,
)


def save_tile(directory, index, name="{}.fits"):
    """Each tile shares a column of sources with the next."""
    image = make_field(make_position_grid(300), (300, 300), width=2 + index / 3, seed=index)
    return save_fits(directory / name.format(index), image, make_tan_header(left=200 * index))


def run_detection(directory, data_name, name, *overrides):
    arguments = f"data={data_name}", f"data.images={directory}/in", f"output_dir={directory}/{name}"
    return Run(
        anomaly.detect(
            *arguments, f"cache_dir={directory}/cache-{name}", "overwrite=true", *overrides
        )
    )


def assert_same_files(run, other):
    for name in ("scores.fits", "candidates.csv"):
        assert (run.directory / name).read_bytes() == (other.directory / name).read_bytes()


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_added_tile_reuses_cache_and_result_is_independent_of_core_count(
    directory, caplog, monkeypatch
):
    for index in (0, 2):
        save_tile(directory, index)
    assert len(run_detection(directory.parent, "mosaic", "grown").scores) == 18
    save_tile(directory, 1)
    caplog.set_level("INFO", "anomaly")
    caplog.clear()
    incremental = run_detection(directory.parent, "mosaic", "grown")
    assert re.findall(r"\d+ of \d+ \w+ are left", caplog.text) == [
        "1 of 3 mosaics are left",
        "1 of 3 parts are left",
    ]
    assert len(incremental.scores) == 21
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert_same_files(incremental, run_detection(directory.parent, "mosaic", "afresh"))
    search = incremental.search
    expected_features = search.model.predict_step(read_all_samples(search.data)).values
    np.testing.assert_array_equal(search.features.values, expected_features)


def test_damaged_tiles_are_skipped_and_reported(directory, caplog):
    save_tile(directory, 0)
    truncated = save_tile(directory, 1)
    truncated.write_bytes(truncated.read_bytes()[:50_000])
    weights = save_fits(directory / "2_wht.fits.gz", np.ones((300, 300), np.float32))
    weights.write_bytes(gzip.compress(b"lost"))
    save_tile(directory, 2)
    compressed = directory / "3.fits.fz"
    fits.HDUList(
        [fits.PrimaryHDU(), fits.CompImageHDU(make_field(make_position_grid(400)))]
    ).writeto(compressed)
    content = bytearray(compressed.read_bytes())
    content[50_000:52_000] = bytes(2000)
    compressed.write_bytes(content)
    run = run_detection(directory.parent, "mosaic", "run")
    assert set(run.scores["image"]) == {"0.fits"}
    lines = (run.directory / "skipped.txt").read_text().splitlines()
    names = sorted(line.split()[0].rpartition("/")[2] for line in lines)
    assert names == ["1.fits", "2.fits", "2_wht.fits.gz", "3.fits.fz"]
    assert "Skipped 4 " in caplog.text


def test_damaged_store_chunk_skips_only_its_stamps(directory, tmp_path, monkeypatch):
    stamps = make_galaxies(24, 32)
    with h5py.File(directory / "a.h5", "w") as file:
        images = file.create_dataset("images", data=stamps, chunks=(4, 32, 32), compression="gzip")
        images.id.write_direct_chunk((8, 0, 0), b"no deflated data")
    (directory / "b.h5").write_bytes(b"nothing of the kind")
    pd.DataFrame({"z": range(24), "field": "deep"}).to_csv(tmp_path / "c.csv", index=False)
    monkeypatch.setattr(score_table, "PARQUET_MIN_ROWS", 20)
    run = run_detection(tmp_path, "cutouts", "run", f"data.catalogue={tmp_path}/c.csv")
    readable_rows = [*range(8), *range(12, 24)]
    assert run.scores["id"].tolist() == [f"a.h5[{n}]" for n in readable_rows]
    assert run.scores["z"].tolist() == readable_rows
    assert len((run.directory / "skipped.txt").read_text().splitlines()) == 5
    assert run.candidates["id"].iloc[0] == "a.h5[5]"
    search = run.search
    expected_features = search.model.predict_step(read_all_samples(search.data)).values
    np.testing.assert_array_equal(search.features.values, expected_features)
    tables = (
        pd.read_parquet(run.directory / "scores.parquet"),
        read_fits(run.directory / "scores.fits"),
    )
    pd.testing.assert_frame_equal(*tables)


def test_stamp_files_use_under_one_kilobyte_of_cache_each(directory):
    for index, stamp in enumerate(make_galaxies(200, 32)):
        Image.fromarray((20 + 2 * stamp).astype(np.uint8)).save(directory / f"{index}.jpg")
    run_detection(directory.parent, "cutouts", "run")
    assert sum(f.stat().st_size for f in directory.parent.glob("cache-run/*/*/*")) < 200 * 1000


def test_added_file_changes_only_one_partition():
    files = [(f"tile_{n:05}.jpg", 5000) for n in range(20_000)]
    before, after = (
        {tuple(file_list[group]) for group in partition_files(file_list)}
        for file_list in (files[:7] + files[8:], files)
    )
    assert 20 < len(after) < 80
    assert sum(map(len, after)) == len(files)
    assert len(before - after) == 1


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"orientation": 6}, {"mode": "L"}])
def test_jpeg_decoding_matches_pillow(cache, directory, options):
    rgb = np.random.default_rng(0).integers(150, size=(32, 32, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif.update({274: options["orientation"]} if "orientation" in options else {})
    image = Image.fromarray(rgb).convert(options.get("mode", "RGB"))
    image.save(saved := io.BytesIO(), "jpeg", exif=exif if exif else b"", **options)
    (directory / "a.jpg").write_bytes(saved.getvalue())
    expected = np.atleast_3d(ImageOps.exif_transpose(Image.open(saved)))[::-1].transpose(2, 0, 1)
    stamp = read_all_samples(CutoutData(cache, images=directory, size=32)).image[0]
    np.testing.assert_allclose(stamp, expected / 255, atol=1e-7)


def test_coverage_extends_to_tile_corners(cache, directory):
    image = make_field(make_position_grid(300), (300, 300))
    image[100:200, 100:200] = 0
    save_fits(directory / "a.fits", image)
    save_fits(directory / "b.fits", image, make_tan_header(left=1000))
    x, y = np.random.default_rng(0).integers([-50, -50], [1350, 350], (20_000, 2)).T
    in_hole = (abs(x % 1000 - 149.5) < 48) & (abs(y - 149.5) < 48)
    expected = (x >= 0) & (x % 1000 < 300) & (y >= 0) & (y < 300) & ~in_hole
    covered = MosaicData(cache, images=directory).coverage.contains(*pixels_to_sky(np.c_[x, y]))
    np.testing.assert_array_equal(covered, expected)
