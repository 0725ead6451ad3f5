"""Matching of labels and user ids to samples."""

import csv
import io
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from astropy.table import MaskedColumn, Table
from PIL import Image

from anomaly import detect, evaluate
from anomaly.errors import InputError
from anomaly.evaluation.references import load_labels
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.pipeline.run import Run
from anomaly.review.app import create_app
from anomaly.review.session import ReviewSession
from anomaly.sky.demo import DemoSky
from tests.support.galaxy_images import make_field, make_position_grid, pixels_to_sky, save_fits

NAMES = ["c.png", "x/a.png", "y/a.png", "y/b.png", *(f"z{n:02}.png" for n in range(16))]
ARCSEC = 1 / 3600
RA, DEC = 150.1234567 + np.arange(len(NAMES)) * 30 * ARCSEC, 0.0123456
RA[2] = RA[1] + 1.5 * ARCSEC  # a close pair


@pytest.fixture(scope="module")
def stamp_directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("stamps") / "fieldA", np.random.default_rng(0)
    radius = np.hypot(*np.indices((32, 32)) - 15.5)
    for name in NAMES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        flux = 200 * np.exp(-((radius / rng.uniform(3, 6)) ** 2)) + rng.normal(20, 3, radius.shape)
        Image.fromarray(flux.astype(np.uint8)).save(directory / name)
    pd.DataFrame({"file": NAMES, "ra": RA, "dec": DEC})[:-1].to_csv(
        directory.parent / "positions.csv"
    )
    return directory


@pytest.fixture
def match_labels(stamp_directory, cache, tmp_path):
    data = CutoutData(
        cache, images=stamp_directory, catalogue=stamp_directory.parent / "positions.csv", size=32
    )

    def match(text):
        (tmp_path / "labels.csv").write_text(text)
        labels = load_labels(data, tmp_path / "labels.csv")
        return dict(zip(labels.rows.tolist(), labels.is_outlier.tolist(), strict=True))

    return match


def format_position(row, east_arcsec=0):
    return f"{RA[row] + east_arcsec * ARCSEC},{DEC}"


def test_file_names_match_only_within_their_directory(match_labels, caplog):
    rows = "y\\a.png,1\nb,0\nfieldA/z00.png,1\nfieldB/c.png,1\n./y/b.png,0\n"
    assert match_labels("id,is_outlier\n" + rows) == {2: True, 3: False, 4: True}
    assert "1 of 5 labels match no sample" in caplog.text


def test_file_column_is_used_when_id_is_a_row_number(match_labels):
    assert match_labels("id,file,is_outlier\n1,z01.png,1\n2,z00.png,0\n") == {5: True, 4: False}


def test_position_overrides_id(match_labels):
    rows = f"c.png,1,{format_position(5)}\nx/a.png,0,{format_position(2)}\n"
    rows += f"z02.png,1,10.5,20.5\nz03.png,0,,\n,1,{format_position(8)}\n"
    assert match_labels("id,is_outlier,ra,dec\n" + rows) == {5: True, 2: False, 7: False, 8: True}


def test_label_of_absent_object_does_not_match_its_neighbor(match_labels):
    exact = f"1,{format_position(5)}\n0,{format_position(6)}\n"
    assert match_labels(f"is_outlier,ra,dec\n{exact}1,{format_position(7, 1.5)}\n") == {
        5: True,
        6: False,
    }
    approximate = (
        f"1,{format_position(5, 0.3)}\n0,{format_position(6, 0.4)}\n0,{format_position(5, -1.5)}\n"
    )
    assert match_labels(f"is_outlier,ra,dec\n{approximate}") == {5: True, 6: False}


def test_id_resolves_ambiguous_position(match_labels):
    rows = f"y/a.png,1,{format_position(1, 0.7)}\nz05.png,0,{RA[9]:.2f},{DEC:.2f}\n"
    rows += f"{NAMES[-1]},1,{format_position(-1)}\n"
    assert match_labels("id,is_outlier,ra,dec\n" + rows) == {2: True, 9: False, 19: True}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("c.png,maybe\n", "is 'maybe' for 'c.png'"),
        ("c.png,-1\n", "is '-1'"),
        (",1\n", "no id"),
        ("c.png,1\nc.png,0\n", "both as an outlier and not"),
        ("b.png,1\ny/b.png,0\n", "both as an outlier and not"),
        (f"c.png,1\nother,0,{format_position(0)}\n", "both as an outlier and not"),
        ("a.png,1\n", "could be 'x/a.png' or 'y/a.png'"),
        (f"pair,1,{format_position(1, 0.7)}\n", "could be 'x/a.png' or 'y/a.png'"),
        ("fieldB/c.png,1\n", "no sample is named 'fieldB/c.png'"),
        ("c.png,1,10.5,20.5\n", "no sample is the object at RA 10.5"),
        ("c.png,\n", "contains no answers"),
        ("", "contains no answers"),
    ],
)
def test_invalid_or_ambiguous_labels_are_rejected(rows, cause, match_labels):
    with pytest.raises(InputError, match=cause):
        match_labels("id,is_outlier,ra,dec\n" + rows)


def test_sky_label_matches_its_patch_or_the_nearest(cache, tmp_path):
    data, path = DemoSky(cache, nside=32), tmp_path / "labels.csv"
    labels = data.samples.loc[[5, 50], ["id", "ra", "dec"]].assign(is_outlier=1)
    labels["dec"] += np.array([0.4, 0.05]) * data.projection.patch_deg
    labels.loc[50, "id"] = "of another grid"
    labels.to_csv(path, index=False)
    assert load_labels(data, path).rows.tolist() == [5, 50]


def test_labels_follow_objects_after_catalogue_row_is_removed(tmp_path):
    save_fits(tmp_path / "field.fits", make_field(make_position_grid(400)))
    options = "data=mosaic", f"data.images={tmp_path / 'field.fits'}", "data.size=32"
    positions = Run(detect(*options, f"output_dir={tmp_path / 'found'}")).scores[["ra", "dec"]]
    runs = []
    for start in (0, 1):
        positions[start:].to_csv(path := tmp_path / f"{start}.csv", index=False)
        runs.append(
            Run(detect(*options, f"data.catalogue={path}", f"output_dir={path.with_suffix('')}"))
        )
    first_answers = ReviewSession(runs[0], []).answers
    first_answers.update_answers([0, 3], {"answer": "interesting"})
    first_answers.update_answers([1], {"answer": "ordinary"})

    labels = load_labels(runs[1].search.data, first_answers.path)
    assert (labels.rows.tolist(), labels.is_outlier.tolist()) == ([2, 0], [True, False])
    shutil.copy(first_answers.path, runs[1].directory)
    session = ReviewSession(runs[1], [])
    session.answers.update_answers([0], {"note": "plain"})
    assert {row: answer.answer for row, answer in session.answers.get_answers_by_row().items()} == {
        2: "interesting",
        0: "ordinary",
    }
    np.testing.assert_allclose(
        session.build_accepted_table()[["ra", "dec"]], positions.iloc[[0, 3]], atol=1e-9
    )


def test_row_id_without_position_follows_its_object_after_reordering(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixel_positions = make_position_grid(400)
    save_fits(tmp_path / "field.fits", make_field(pixel_positions))
    catalogue = pd.DataFrame(dict(zip(("ra", "dec"), pixels_to_sky(pixel_positions), strict=True)))
    catalogue.to_csv("catalogue.csv", index=False)
    options = "data=mosaic", "data.images=field.fits", "data.catalogue=catalogue.csv"
    options += "data.size=32", "overwrite=true"
    labels_path = detect(*options, "output_dir=first") / "labels.csv"
    labels_path.write_text("id,is_outlier\nrow1,1\nrow2,0\n")

    catalogue[::-1].to_csv("catalogue.csv", index=False)
    for directory in ("second", "first"):
        data = Run(detect(*options, f"output_dir={directory}")).search.data
        labelled = data.samples.iloc[load_labels(data, labels_path).rows]
        np.testing.assert_allclose(labelled[["ra", "dec"]], catalogue[:2], rtol=0, atol=1e-6)


def read_csv_column(text, name):
    return {line["id"]: line[name] for line in csv.DictReader(io.StringIO(text))}


@pytest.mark.parametrize("file_format", ["csv", "fits", "votable"])
def test_long_ids_keep_all_digits_with_blank_and_missing_rows(
    file_format, stamp_directory, tmp_path
):
    numbers = MaskedColumn(1237648720693755918 + np.arange(len(NAMES)), mask=RA[4] == RA)
    path, directory = tmp_path / "catalogue", tmp_path / "run"
    Table({"file": NAMES, "ra": RA, "dec": [DEC] * len(RA), "objid": numbers})[1:].write(
        path, format=file_format
    )
    expected = dict(zip(NAMES, map(str, numbers.data.data), strict=True))
    expected |= {NAMES[0]: "", NAMES[4]: ""}
    options = (
        "data=cutouts",
        f"data.images={stamp_directory}",
        "data.size=32",
        f"data.catalogue={path}",
    )
    detect(*options, f"catalogue={path}", f"output_dir={directory}")

    def read_fits_ids(file):
        table = Table.read(file, format="fits")
        return {n: str(v or "") for n, v in zip(table["id"], table["objid"].tolist(), strict=True)}

    assert read_csv_column((directory / "candidates.csv").read_text(), "objid") == expected
    assert read_fits_ids(directory / "scores.fits") == expected
    assert (
        read_csv_column((directory / "matches.csv").read_text(), "match")[NAMES[5]]
        == expected[NAMES[5]]
    )
    session = ReviewSession(Run(directory), [])
    session.answers.update_answers(range(len(NAMES)), {"answer": "interesting"})
    client = create_app(session).test_client()
    assert ["objid", expected[NAMES[5]]] in client.get("/api/objects/5").json["record"]
    assert read_csv_column(client.get("/api/accepted.csv").text, "objid") == expected
    assert read_fits_ids(io.BytesIO(client.get("/api/accepted.fits").data)) == expected
    if file_format == "csv":  # a report takes seconds
        evaluate(f"run={directory}")
        page = (directory / "report.html").read_text()
        assert all(number in page for number in expected.values())


def test_non_utf8_names_appear_in_report_and_review(stamp_directory, tmp_path, capsys):
    non_utf8_directory = tmp_path / os.fsdecode(b"caf\xe9")
    images = shutil.copytree(stamp_directory, non_utf8_directory / "stamps")
    (images / "z00.png").rename(images / f"{non_utf8_directory.name}.png")
    (labels := non_utf8_directory / f"{non_utf8_directory.name}.csv").write_text(
        "id,is_outlier\nz01,1\nz02,0\nz03,0\n"
    )
    (tmp_path / "link").symlink_to(images)
    options = "data=cutouts", f"data.images={tmp_path / 'link'}", "data.size=32"
    run = Run(
        detect(*options, f"output_dir={tmp_path / 'run'}").rename(
            non_utf8_directory / non_utf8_directory.name
        )
    )
    evaluate(f"run='{run.directory}'", f"labels='{labels}'")
    assert r"caf\xe9/report.html" in capsys.readouterr().out
    assert "caf" in (run.directory / "report.html").read_text()
    assert "caf" in (run.directory / "metrics.json").read_text()

    session = ReviewSession(run, [], labels)
    session.answers.update_answers(range(len(NAMES)), {"answer": "interesting"})
    client = create_app(session).test_client()
    for route in ("run", "answered", "accepted.csv", "accepted.fits"):
        assert b"caf" in client.get(f"/api/{route}").data
    session.answers.path.write_text("id,is_outlier\nz01,perhaps\n")
    assert "perhaps" in client.post("/api/news", json={"since": 0}).text
