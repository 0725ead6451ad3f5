"""Answers for samples without positions follow their pixels, or are marked as replaced."""

import io
import shutil
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from PIL import Image

import anomaly
from anomaly.errors import InputError
from anomaly.evaluation.labels.matching import LabelMatcher
from anomaly.evaluation.references import load_labels
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.io.cache import Cache
from anomaly.pipeline.run import Run
from anomaly.review.answers import AnswerFile
from anomaly.review.session import ReviewSession
from tests.support.galaxy_images import make_galaxies

STACK = make_galaxies(14, 32)
LABELS = Path("run/labels.csv")
DETECTION = "data=cutouts", "data.images=images", "data.size=32", "output_dir=run"


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    Path("run").mkdir()


def write_npy(stack):
    np.save("images/stack.npy", stack)


def write_hdf5(stack):
    with h5py.File("images/stack.h5", "w") as file:
        file["images"], file["id"] = stack, np.arange(len(stack))


def write_parquet(stack):
    def encode_png(image):
        Image.fromarray((image + 20).astype(np.uint8)).save(buffer := io.BytesIO(), "png")
        return {"bytes": buffer.getvalue(), "path": None}

    pd.DataFrame({"image": map(encode_png, stack)}).to_parquet("images/stack.parquet")


def write_fits_cube(stack):
    fits.writeto("images/stack.fits", stack, overwrite=True)


def write_fits_files(stack):
    for row, image in enumerate(stack):
        fits.writeto(f"images/{row:02}.fits.gz", image, overwrite=True)


def write_fits_extensions(stack):
    hdus = [fits.PrimaryHDU(), *map(fits.CompImageHDU, stack.astype(np.int16))]
    fits.HDUList(hdus).writeto("images/stamps.fits", overwrite=True)


def write_png_files(stack):
    for row, image in enumerate(stack):
        Image.fromarray((image + 20).astype(np.uint8)).save(f"images/{row:02}.png")


WRITERS = [
    *(write_npy, write_hdf5, write_parquet, write_fits_cube),
    *(write_fits_files, write_fits_extensions, write_png_files),
]


def load_data(**settings):
    return CutoutData(Cache(), images="images", **{"size": 32} | settings)


def open_answers(**settings):
    return AnswerFile(LABELS, LabelMatcher.from_data(load_data(**settings)))


def write_notes(answers, rows):
    for row in rows:
        answers.update_answers([row], {"answer": "interesting", "note": f"galaxy {row}"})


def get_notes(answers):
    return {row: answer.note for row, answer in answers.get_answers_by_row().items()}


def read_ids():
    return pd.read_csv(LABELS, dtype=str)["id"].tolist()


@pytest.mark.parametrize("write_images", WRITERS)
def test_answers_follow_permuted_pixels_and_return_with_replaced_ones(write_images):
    write_images(STACK)
    write_notes(open_answers(), [0, 5, 7])
    order = np.random.default_rng(0).permutation(len(STACK))
    permuted = STACK[order]
    permuted[order == 7] = STACK[7].T
    write_images(permuted)
    expected = {order.tolist().index(row): f"galaxy {row}" for row in (0, 5)}
    assert load_labels(load_data(), LABELS).rows.tolist() == list(expected)
    answers = open_answers(size=24, clean=False)
    assert get_notes(answers) == expected
    assert answers.get_interesting_table()[0]["note"].tolist() == [
        "galaxy 0",
        "galaxy 5",
        "galaxy 7",
    ]
    assert read_ids()[2].endswith(" (replaced)")
    write_images(STACK)
    assert get_notes(open_answers()) == {row: f"galaxy {row}" for row in (0, 5, 7)}
    assert read_ids() == load_data().samples["id"][[0, 5, 7]].tolist()


def test_checksum_is_independent_of_the_container_and_stable():
    write_npy(STACK.astype(">f8"))
    write_notes(open_answers(), [3])
    Path("images/stack.npy").unlink()
    write_fits_files(STACK[::-1])
    assert get_notes(open_answers()) == {10: "galaxy 3"}
    np.save("ones.npy", np.ones((2, 16, 16)))
    checksums = CutoutData(Cache(), images="ones.npy").coverage.checksums
    assert checksums.compute([0]) == ["px893a106828fbdb95"]


def test_identical_stamps_keep_separate_answers():
    stack = STACK[[0, 0, *range(2, 14)]]
    write_npy(stack)
    answers = open_answers()
    answers.update_answers([0], {"answer": "interesting"})
    answers.update_answers([1], {"answer": "artefact"})
    write_npy(stack[::-1])
    assert {row: answer.answer for row, answer in open_answers().get_answers_by_row().items()} == {
        12: "interesting",
        13: "artefact",
    }


def test_duplicate_stamp_does_not_widen_the_match_radius():
    write_npy(STACK[[0, 0, *range(2, 14)]])
    pd.DataFrame({"ra": 150.001 + np.arange(14) / 100, "dec": 2.001}).to_csv("positions.csv")
    Path("answers.csv").write_text("ra,dec,is_outlier\n150.051,2.001,1\n150.5,2.001,0\n")
    assert load_labels(load_data(catalogue="positions.csv"), "answers.csv").rows.tolist() == [5]


def test_stale_spreadsheet_does_not_undo_the_matching():
    write_npy(STACK)
    LABELS.write_text(stale_text := "id,is_outlier,note\nstack.npy[1],1,galaxy 1\n")
    write_notes(open_answers(), [2])
    write_npy(STACK[::-1])
    write_notes(open_answers(), [0])
    LABELS.write_text(stale_text)
    assert get_notes(open_answers()) == {12: "galaxy 1", 11: "galaxy 2", 0: "galaxy 0"}
    assert read_ids() == ["stack.npy[12]", "stack.npy[11]", "stack.npy[0]"]


def test_detection_into_a_reviewed_directory_updates_the_ids():
    write_npy(STACK)
    write_notes(ReviewSession(Run(anomaly.detect(*DETECTION)), []).answers, [2, 5])
    write_npy(STACK[::-1])
    anomaly.detect(*DETECTION, "overwrite=true")
    assert read_ids() == ["stack.npy[11]", "stack.npy[8]"]
    anomaly.export("run=run", f"labels={LABELS}")
    cutout = fits.getdata(next(Path("run/export/cutouts").glob("*npy_8.fits")))
    np.testing.assert_array_equal(cutout, STACK[5])


def write_released_labels(*ids):
    """The columns that release 0.2.0 wrote."""
    header = "id,is_outlier,answer,class,note,ra,dec,glon,glat,time,labels_format,revision\n"
    lines = [f"{name},1,interesting,ring,kept,,,,,2026-01-02T03:04:05Z,1,r0\n" for name in ids]
    LABELS.write_text(header + "".join(lines))


def test_released_labels_are_set_aside_only_where_their_file_changed():
    write_png_files(STACK)
    anomaly.detect(*DETECTION)
    write_released_labels("01.png", "02.png")
    Path("images/02.png").rename("images/new.png")
    Path("images/03.png").rename("images/02.png")
    assert load_labels(load_data(), LABELS).rows.tolist() == [1]
    anomaly.detect(*DETECTION, "overwrite=true")
    assert read_ids() == ["01.png", "02.png (replaced)"]
    session = ReviewSession(Run("run"), [])
    assert get_notes(session.answers) == {1: "kept"}
    assert session.build_accepted_table()["note"].tolist() == ["kept", "kept"]


def test_released_labels_survive_a_copy_and_gain_checksums():
    write_npy(STACK)
    anomaly.detect(*DETECTION)
    write_released_labels("stack.npy[1]")
    write_npy(STACK[::-1])
    with pytest.raises(InputError, match="changed after the review"):
        load_labels(load_data(), LABELS)
    write_npy(STACK)
    assert get_notes(open_answers()) == {1: "kept"}
    shutil.copy(LABELS, "copy.csv")
    write_npy(STACK[::-1])
    assert load_labels(load_data(), "copy.csv").rows.tolist() == [12]
