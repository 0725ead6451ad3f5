"""Runs that predate map validation open, even if their maps are now rejected or trimmed."""

import json

import healpy as hp
import numpy as np
import pytest

import anomaly
from anomaly.errors import InputError
from anomaly.evaluation.references import load_labels
from anomaly.sky.datamodule import SkyData
from tests.support.sky_maps import make_blob, make_random_sky, write_map


def test_run_on_mislabelled_map_opens_with_its_labels(cache, tmp_path):
    path = write_map(tmp_path / "a.fits", hp.reorder(make_random_sky(32), r2n=True))
    overrides = "data=healpix", f"data.maps={path}", "model=rx", "detector.null_skies=0"
    directory = anomaly.detect(*overrides, "data.ordering=ring", output_dir=tmp_path / "run")
    record = json.loads((directory / "run.json").read_text())
    del record["settings"]["data"]["ordering"]  # as release 0.2 stored it
    (directory / "run.json").write_text(json.dumps(record))
    run = anomaly.Run(directory, str(cache.root))
    run.candidates.head(3)[["id"]].assign(is_outlier=1).to_csv(
        directory / "labels.csv", index=False
    )

    labels = load_labels(run.search.data, directory / "labels.csv")
    assert labels.rows.tolist() == run.candidates.index[:3].tolist()
    # The unvalidated cache entries must not let a new job accept the map.
    with pytest.raises(InputError, match="ORDERING=RING"):
        SkyData(cache, maps=path, scaling="linear").read(np.arange(1))


@pytest.mark.parametrize("as_tiles", [False, True])
def test_unvalidated_maps_keep_tapered_pixels_and_duplicate_bands(cache, tmp_path, as_tiles):
    weights = hp.ud_grade(1.0 * (make_blob(256, 30, 40, 20) < 0.5), 64)
    values = (30 + make_random_sky(64)) * weights
    paths = [write_map(tmp_path / f"{name}.fits", values) for name in "ab"]

    def count_valid_pixels(**settings):
        data = SkyData(cache, galactic_cut_deg=0, **settings)
        return len(data.tiled().tiling.finest.pixels) if as_tiles else data.sky.valid.sum()

    assert count_valid_pixels(maps=paths, validate_maps=False) == (weights > 0).sum()
    assert count_valid_pixels(maps=paths[0]) < (weights > 0).sum()
    with pytest.raises(InputError, match="is a duplicate"):
        count_valid_pixels(maps=paths)
