import io
import pickle

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from astropy.io import fits
from astropy.table import Table
from PIL import Image

from anomaly.errors import InputError
from anomaly.hst.datamodules.cutouts import CutoutData
from tests.support.galaxy_images import make_galaxies, rank_samples, read_all_samples

COUNTS = np.stack([make_galaxies(16), 2 * make_galaxies(16)[:, ::-1]], axis=1)  # in g and z
BANDS_LAST = np.ascontiguousarray(COUNTS.transpose(0, 2, 3, 1))
BYTES = (10 + 2 * np.stack([make_galaxies(16) * gain for gain in (1, 0.8, 0.5)], -1)).astype(
    np.uint8
)
IDS = [str(4546570706448635521 + n) for n in range(16)]
RA, DEC = 150 + np.arange(16) / 10, np.full(16, -2.0)
COLUMNS = {"object_id": np.array(IDS, np.int64), "ra": RA, "dec": DEC}


def encode_png(image):
    Image.fromarray(image).save(content := io.BytesIO(), "png")
    return content.getvalue()


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, chunks=(5, *array.shape[1:]))


def write_npy_bands_first(directory):
    np.save(directory / "a.npy", COUNTS)


def write_npy_bands_last(directory):
    np.save(directory / "a.npy", BANDS_LAST.astype(">f8"))


def write_npy_per_stamp(directory):
    for n, stamp in enumerate(COUNTS):
        np.save(directory / f"{n:02}.npy", stamp)


def write_fits_stack(directory):
    hdus = [fits.PrimaryHDU(COUNTS), fits.table_to_hdu(Table(COLUMNS))]
    fits.HDUList(hdus).writeto(directory / "a.fits.gz")


def write_multimodal_universe(directory):
    for name, rows in (("healpix=1", np.s_[:9]), ("healpix=2", np.s_[9:])):
        arrays = {"image_array": COUNTS[:, ::-1], "image_ivar": np.ones_like(COUNTS)}
        arrays |= {"image_band": np.tile([b"DES-Z", b"DES-G"], (16, 1)), "image_mask": COUNTS > -9}
        arrays |= {"image_rgb": BYTES, "image_model": COUNTS, "object_mask": BYTES[..., 0]}
        (directory / name).mkdir()
        shard_arrays = {key: array[rows] for key, array in (arrays | COLUMNS).items()}
        write_hdf5(directory / name / "001-of-001.hdf5", **shard_arrays)


def write_multimodal_universe_parquet(directory):
    images = [
        {
            "band": ["DES-G", "DES-Z"],
            "flux": s.tolist(),
            "ivar": (0 * s + 1).tolist(),
            "scale": [0.26] * 2,
        }
        for s in COUNTS
    ]
    pq.write_table(
        pa.table({"image": images, **COLUMNS}), directory / "a.parquet", row_group_size=6
    )


def write_parquet_tensors(directory):
    images = pa.FixedShapeTensorArray.from_numpy_ndarray(BANDS_LAST)
    pq.write_table(pa.table({"cutout": images, **COLUMNS}), directory / "a.parquet")


def write_cutana(directory):
    for name, rows in (("batch_0", np.s_[:9]), ("batch_1", np.s_[9:])):
        group = zarr.open_group(directory / name / "images.zarr", mode="w")
        group.create_array("images", data=BANDS_LAST[rows], chunks=(4, 48, 48, 2))
        table = pd.DataFrame({"source_id": IDS, "ra": RA, "dec": DEC})[rows]
        table.to_parquet(directory / name / "images_metadata.parquet")


def write_zarr_2_array(directory):
    zarr.create_array(directory / "a.zarr", data=COUNTS, zarr_format=2)


def write_galaxy10(directory):
    write_hdf5(directory / "Galaxy10_DECals.h5", images=BYTES, ans=np.arange(16), ra=RA, dec=DEC)


def write_npy_scaled(directory):
    np.save(directory / "a.npy", BYTES / 255)


def write_parquet_pictures(directory):
    images = [{"bytes": encode_png(image), "path": None} for image in BYTES]
    pq.write_table(pa.table({"image": images, **COLUMNS}), directory / "a.parquet")


def write_hdf5_pictures(directory):
    with h5py.File(directory / "a.h5", "w") as file:
        images = file.create_dataset("images", (16,), h5py.vlen_dtype(np.uint8))
        for n, image in enumerate(BYTES):
            images[n] = np.frombuffer(encode_png(image), np.uint8)


COUNTS_WRITERS = [
    *(
        write_npy_bands_first,
        write_npy_bands_last,
        write_npy_per_stamp,
        write_fits_stack,
        write_multimodal_universe,
        write_multimodal_universe_parquet,
    ),
    *(write_parquet_tensors, write_cutana, write_zarr_2_array),
]
PICTURE_WRITERS = [write_galaxy10, write_npy_scaled, write_parquet_pictures, write_hdf5_pictures]
WRITERS_WITHOUT_IDS = [
    write_npy_bands_first,
    write_npy_bands_last,
    write_npy_per_stamp,
    write_zarr_2_array,
    write_galaxy10,
    write_npy_scaled,
    write_hdf5_pictures,
]


@pytest.fixture(scope="module")
def file_results(tmp_path_factory, shared_cache):
    """Return the stamps and candidates for the counts and the pictures, stored one per file."""
    directory = tmp_path_factory.mktemp("files")
    for n in range(16):
        fits.writeto(directory / f"{n:02}.fits", COUNTS[n], fits.Header({"BANDS": "gz"}))
        (directory / f"{n:02}.png").write_bytes(encode_png(BYTES[n]))
    data_modules = (
        CutoutData(shared_cache, images=f"{directory}/*.{end}", size=64) for end in ("fits", "png")
    )
    return [(read_all_samples(data).image, rank_samples(data)) for data in data_modules]


@pytest.mark.parametrize("write", COUNTS_WRITERS + PICTURE_WRITERS)
def test_store_ranking_matches_same_stamps_in_files(write, file_results, cache, tmp_path):
    (directory := tmp_path / "store").mkdir()
    write(directory)
    data = CutoutData(cache, images=directory, size=64)
    stamps, expected = file_results[write in PICTURE_WRITERS]
    assert sum(path.stat().st_size for path in cache.root.glob("sto*/**/*")) < 20_000
    np.testing.assert_allclose(read_all_samples(data).image, stamps, atol=1e-4)
    candidates = rank_samples(data)
    rows = pd.Index(data.samples["id"]).get_indexer(candidates["id"])
    assert rows.tolist() == [int(name[:2]) for name in expected["id"]]
    assert rows[0] == 5
    if write not in WRITERS_WITHOUT_IDS:
        assert data.samples["id"].tolist() == IDS
    if write not in WRITERS_WITHOUT_IDS or write is write_galaxy10:
        np.testing.assert_allclose(data.samples[["ra", "dec"]].T, [RA, DEC])
    assert not list(cache.root.glob("stamps/*/pixels"))
    shuffled = pickle.loads(pickle.dumps(data)).read([14, 2, 14, 8]).image
    np.testing.assert_allclose(shuffled, stamps[[14, 2, 14, 8]], atol=1e-4)


def test_store_with_several_arrays_requires_key(cache, tmp_path):
    write_hdf5(tmp_path / "a.h5", train=COUNTS, test=COUNTS[:7, 0])
    with pytest.raises(InputError, match=r"holds test, train.*data\.key=test"):
        _ = CutoutData(cache, images=tmp_path / "a.h5").samples
    samples = CutoutData(cache, images=tmp_path / "a.h5", key="test").samples
    assert samples["id"].tolist() == [f"a.h5[{n}]" for n in range(7)]
    with pytest.raises(InputError, match="no such image array"):
        _ = CutoutData(cache, images=tmp_path / "a.h5", key="valid").samples


def test_catalogue_with_one_row_per_stamp_is_joined_by_order(cache, tmp_path):
    np.save(tmp_path / "a.npy", COUNTS[:, 0])
    pd.DataFrame(COLUMNS).to_csv(tmp_path / "c.csv", index=False)
    samples = CutoutData(cache, images=tmp_path / "a.npy", catalogue=tmp_path / "c.csv").samples
    assert samples["object_id"].astype(str).tolist() == IDS
    np.testing.assert_allclose(samples["ra"], RA)


def test_zero_weight_in_store_is_invalid(cache, tmp_path):
    weights = np.ones_like(COUNTS)
    weights[3, :, :20] = 0
    write_hdf5(tmp_path / "a.h5", image_array=COUNTS, image_ivar=weights)
    artefacts = CutoutData(cache, images=tmp_path).samples["artefact"]
    assert artefacts[artefacts != ""].to_dict() == {3: "border"}


def test_modified_zarr_chunk_invalidates_cache(cache, tmp_path):
    array = zarr.create_array(tmp_path / "a.zarr", data=COUNTS)
    original_key = CutoutData(cache, images=tmp_path / "a.zarr").key
    array[0] = 0
    data = CutoutData(cache, images=tmp_path / "a.zarr")
    assert data.key != original_key
    assert data.samples["artefact"][0] == "blank"


@pytest.mark.parametrize("name", ["a.npy", "a.h5", "a.parquet"])
def test_damaged_store_error_names_file(name, cache, tmp_path):
    (tmp_path / name).write_bytes(b"nothing of the kind")
    with pytest.raises(InputError, match=f"{name} is not a readable array store"):
        _ = CutoutData(cache, images=tmp_path / name).samples


def test_oversized_store_stamps_are_rejected_before_reading(cache, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("images", (9, 90_000, 90_000), "f4", chunks=(1, 100, 100))
    with pytest.raises(InputError, match="more pixels than a stamp may"):
        _ = CutoutData(cache, images=tmp_path).samples


def test_unrelated_arrays_among_stamp_files_are_skipped(cache, tmp_path, caplog):
    Image.fromarray(BYTES[1]).save(tmp_path / "a.png")
    (tmp_path / "b.tif").write_bytes(encode_png(BYTES[0]))
    np.save(tmp_path / "features.npy", np.ones((30, 30)))
    (tmp_path / "model.h5").write_bytes(b"something else")
    assert CutoutData(cache, images=tmp_path).samples["id"].tolist() == ["a.png", "b.tif"]
    assert "model.h5" in caplog.text


@pytest.mark.parametrize("suffix", ["h5", "parquet"])
def test_bands_that_differ_by_row_keep_their_names(suffix, cache, tmp_path):
    images = np.concatenate([COUNTS, 3 * COUNTS[:, :1, :, ::-1]], axis=1)
    images[[0, 7], 0] = 0
    bands = np.tile(["g", "r", "z"], (16, 1))
    write_hdf5(tmp_path / "control.h5", image_flux=images, image_band=bands.astype("S"))
    shuffled = images.copy()
    shuffled[[0, 7]], bands[[0, 7]] = images[[0, 7]][:, [1, 2, 0]], ["r", "z", ""]
    shuffled[3], bands[3] = images[3, ::-1], ["z", "r", "g"]
    path = tmp_path / f"a.{suffix}"
    if suffix == "h5":
        write_hdf5(path, image_flux=shuffled, image_band=bands.astype("S"))
    else:
        rows = zip(bands, shuffled, strict=True)
        cells = [{"band": b[b != ""].tolist(), "flux": f[b != ""].tolist()} for b, f in rows]
        pq.write_table(pa.table({"image": cells}), path)
    actual, expected = (
        CutoutData(cache, images=p, size=48) for p in (path, tmp_path / "control.h5")
    )
    assert actual.layout.bands == ("g", "r", "z")
    np.testing.assert_array_equal(read_all_samples(actual).image, read_all_samples(expected).image)
    exported = list(actual.originals.iter_images(actual.samples.iloc[[0, 3]], None))
    names = [(row, image.name) for row, image in exported]
    assert names == [(0, "r"), (0, "z"), (3, "g"), (3, "r"), (3, "z")]
    for row, image in exported:
        np.testing.assert_array_equal(image.pixels, images[row, "grz".index(image.name)])


@pytest.mark.parametrize("images", [COUNTS, BYTES.transpose(0, 3, 1, 2)])
def test_missing_zarr_chunks_are_reported(images, cache, tmp_path, caplog):
    zarr.create_array(tmp_path / "a.zarr", data=images, chunks=(4, 1, 48, 48))
    for chunk in [*tmp_path.glob("a.zarr/c/0/*/0/0"), tmp_path / "a.zarr/c/2/1/0/0"]:
        chunk.unlink()
    artefacts = CutoutData(cache, images=tmp_path).samples["artefact"]
    assert artefacts.tolist() == ["blank"] * 4 + [""] * 12
    assert "4 of 16 stamps hold no data, and are ranked last: a.zarr[0]," in caplog.text
    assert "4 of 16 stamps have fewer bands than others: a.zarr[8]," in caplog.text


@pytest.mark.parametrize(
    "cells", [COUNTS.tolist(), list(map(encode_png, BYTES))], ids=["lists", "png"]
)
def test_null_parquet_cells_are_skipped_and_named(cells, cache, tmp_path):
    cells = [None if row in (0, 9) else cell for row, cell in enumerate(cells)]
    pq.write_table(pa.table({"image": cells}), tmp_path / "a.parquet")
    data = CutoutData(cache, images=tmp_path)
    assert len(data.samples) == 14
    assert data.skipped_inputs == [
        f"a.parquet[{row}]: the image is null or empty." for row in (0, 9)
    ]


def test_leading_blank_rows_do_not_change_colours(cache, tmp_path):
    np.save(tmp_path / "a.npy", COUNTS)
    np.save(tmp_path / "b.npy", np.concatenate([np.zeros((70, *COUNTS.shape[1:]), "f4"), COUNTS]))
    expected, actual = (CutoutData(cache, images=tmp_path / n, size=48) for n in ("a.npy", "b.npy"))
    np.testing.assert_array_equal(
        read_all_samples(actual).image[70:], read_all_samples(expected).image
    )
