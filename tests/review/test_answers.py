"""Reading, updating and recovering labels.csv."""

import csv
import multiprocessing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest

from anomaly.errors import InputError
from anomaly.evaluation.labels.matching import LabelMatcher
from anomaly.evaluation.labels.table import LabelTable
from anomaly.geometry import angle_to_chord, build_positions_from_icrs
from anomaly.io.tables import SampleNameIndex, read_labels
from anomaly.review.answers import AnswerFile

IDS = ["a.png", "=1+1.png", "deep/c, é.png", *(f"{number:03}.png" for number in range(40))]


def build_matcher(ids=IDS):
    """Return a matcher in which each of `IDS` has the same position in every run."""
    ra = [IDS.index(name) if name in IDS else 100 + row for row, name in enumerate(ids)]
    positions = build_positions_from_icrs(ra, [-1.5] * len(ids))
    return LabelMatcher(
        SampleNameIndex(ids), positions, angle_to_chord(2 / 3600), angle_to_chord(0.3 / 3600)
    )


def open_answers(directory, ids=IDS):
    return AnswerFile(directory / "labels.csv", build_matcher(ids))


def read_records(directory):
    with (directory / "labels.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_answers_are_readable_as_labels(tmp_path):
    answers = open_answers(tmp_path)
    for row, answer in enumerate(["artefact", "interesting", "ordinary"]):
        answers.update_answers([row], {"answer": answer})
    answers.update_answers([3], {"note": "come back to this"})

    labels = read_labels(answers.path)
    assert (labels["id"].tolist(), labels["is_outlier"].tolist()) == (IDS[:3], [False, True, False])
    saved = read_records(tmp_path)[2]
    assert (saved["ra"], saved["dec"], saved["labels_format"]) == ("2.0", "-1.5", "1")
    age = pd.Timestamp.now("UTC") - pd.Timestamp(saved["time"])
    assert pd.Timedelta(0) <= age < pd.Timedelta(hours=0.25)


@pytest.mark.parametrize("text", ["=SUM(A1)", '<b>"x";y\tz, é', "two\nlines", "007", "NA", "# no"])
def test_text_round_trips_and_is_not_a_formula(tmp_path, text):
    open_answers(tmp_path).update_answers(
        [1], {"answer": "interesting", "kind": text, "note": text}
    )
    assert open_answers(tmp_path).get_answers_by_row()[1][:3] == ("interesting", text, text)
    assert not any(cell.startswith("=") for cell in read_records(tmp_path)[0].values())


def test_undo_restores_the_previous_answer_or_none(tmp_path):
    answers = open_answers(tmp_path)
    first = answers.update_answers([0], {"answer": "artefact", "note": "spike"})
    (before,) = read_records(tmp_path)
    answers.undo(answers.update_answers([0], {"answer": "interesting"}))
    assert [record | {"revision": before["revision"]} for record in read_records(tmp_path)] == [
        before
    ]
    answers.undo(first)
    assert read_records(tmp_path) == []
    assert open_answers(tmp_path).get_answers_by_row() == {}


def test_concurrent_changes_are_not_undone_or_overwritten(tmp_path):
    first_writer, second_writer = open_answers(tmp_path), open_answers(tmp_path)
    changes = first_writer.update_answers([0, 1, 2], {"answer": "ordinary"})
    second_writer.update_answers([0], {"answer": "interesting", "note": "ring"})
    second_writer.update_answers([1], {"note": "faint"})
    assert first_writer.undo(changes) == [1, 2]
    (change,) = first_writer.update_answers([0, 1], {"answer": "ordinary"}, expected={"answer": ""})
    assert change.row == 1
    first_writer.update_answers([0], {"kind": "lens"})
    assert [v[:3] for v in second_writer.get_answers_by_row().values()] == [
        ("interesting", "lens", "ring"),
        ("ordinary", "", "faint"),
    ]


def answer_rows(directory, rows):
    answers = open_answers(directory)
    for row in rows:
        answers.update_answers([row], {"answer": "ordinary"})


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_concurrent_processes_lose_no_answer(tmp_path):
    fork = multiprocessing.get_context("fork")
    writers = [fork.Process(target=answer_rows, args=(tmp_path, range(n, 30, 2))) for n in (0, 1)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert sorted(read_labels(tmp_path / "labels.csv")["id"]) == sorted(IDS[:30])


def test_spreadsheet_edits_are_preserved_and_applied(tmp_path):
    answers = open_answers(tmp_path)
    answers.update_answers([0], {"answer": "ordinary"})
    answers.path.write_text(
        "File;Is outlier;Answer;Note;z;seen by\r\n"
        "a.png;TRUE;ordinary;second look;0,25;Ana\r\n"
        "elsewhere.png;no;artefact;;;Bo\r\n"
        "000;no;;;;Cy\r\n"
        "001.png;;;undecided;;\r\n",
        encoding="utf-8-sig",
    )
    assert {row: v.answer for row, v in answers.get_answers_by_row().items()} == {
        0: "interesting",
        3: "ordinary",
        4: "",
    }
    answers.update_answers([3], {"answer": ""})
    answers.update_answers([2], {"answer": "interesting"})
    columns = ["id", "is_outlier", "answer", "note", "z", "seen by"]
    assert [[record[name] for name in columns] for record in read_records(tmp_path)] == [
        ["a.png", "1", "interesting", "second look", "0,25", "Ana"],
        ["elsewhere.png", "0", "artefact", "", "", "Bo"],
        ["000.png", "", "", "", "", "Cy"],
        ["001.png", "", "", "undecided", "", ""],
        ["deep/c, é.png", "1", "interesting", "", "", ""],
    ]


def test_answers_follow_ids_when_rows_change(tmp_path):
    open_answers(tmp_path).update_answers([0, 1], {"answer": "interesting"})
    reordered = open_answers(tmp_path, ["new.png", "other.png", "a.png"])
    assert list(reordered.get_answers_by_row()) == [2]
    reordered.update_answers([0], {"answer": "ordinary"})
    assert list(open_answers(tmp_path).get_answers_by_row()) == [0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,is_outlier,labels_format\na.png,1,2\n", "newer release"),
        ("id,is_outlier\na.png,perhaps\n", "perhaps"),
        ("name,colour\na.png,red\n", "is_outlier"),
        ("id,is_outlier\na.png,1\na,0\n", "both"),
    ],
)
def test_invalid_file_is_rejected_and_unchanged(tmp_path, content, message):
    answers = open_answers(tmp_path)
    answers.path.write_text(content)
    for attempt in (
        lambda: answers.update_answers([1], {"note": "x"}),
        lambda: open_answers(tmp_path),
    ):
        with pytest.raises(InputError, match=message):
            attempt()
    assert answers.path.read_text() == content


def test_imported_answers_do_not_replace_existing_ones(tmp_path):
    previous_path = tmp_path / "earlier.csv"
    previous_path.write_text("id,file,is_outlier,note\n1,a,yes,old\n2,000,yes,old\n")
    answers = open_answers(tmp_path)
    answers.update_answers([0], {"answer": "artefact"})
    assert answers.import_answers(previous_path) == 1
    assert [v[:3] for v in open_answers(tmp_path).get_answers_by_row().values()] == [
        ("artefact", "", ""),
        ("interesting", "", "old"),
    ]
    assert float(read_records(tmp_path)[1]["ra"]) == 3
    previous_path.write_text("id,is_outlier\nother field,1\n")
    with pytest.raises(InputError, match="matches no sample"):
        answers.import_answers(previous_path)


def test_user_cells_and_comments_are_preserved_verbatim(tmp_path):
    cells = ["1.10", "12E3", "none", "-0.50", "007", "+02:15:00", "=A1*2", "1237648720693755918"]
    rows = "".join(f"{name},1,{cell},{cell}\n" for name, cell in zip(IDS[3:], cells, strict=False))
    (path := tmp_path / "labels.csv").write_text(f"# by Ana\nid,is_outlier,mine,note\n{rows}")
    answers = open_answers(tmp_path)
    answers.update_answers([0, 3], {"answer": "interesting"})
    comment, *table = path.read_text().splitlines()
    assert comment == "# by Ana"
    for name in ("mine", "note"):
        assert [record[name] for record in csv.DictReader(table)] == [*cells, ""]
    assert answers.get_interesting_table()[0]["mine"].tolist() == [*cells, ""]


def test_format_1_file_loads_completely(tmp_path):
    (tmp_path / "labels.csv").write_text(
        "id,is_outlier,answer,class,note,ra,dec,glon,glat,time,labels_format\n"
        "'=1+1.png,1,interesting,ring,'-1,1.0,-1.5,97.1,-61.9,2026-01-02T03:04:05Z,1\n"
        "a.png,0,artefact,,,0.0,-1.5,95.0,-61.5,2026-01-02T03:04:06Z,1\n"
        "000.png,,,,later,,,,,2026-01-02T03:04:07Z,1\n"
    )
    assert open_answers(tmp_path).get_answers_by_row() == {
        1: ("interesting", "ring", "-1", "2026-01-02T03:04:05Z"),
        0: ("artefact", "", "", "2026-01-02T03:04:06Z"),
        3: ("", "", "later", "2026-01-02T03:04:07Z"),
    }


class Spreadsheet:
    """Loads the file once, and saves that snapshot with semicolons."""

    def __init__(self, directory):
        self.path = directory / "labels.csv"
        self.table = pd.read_csv(self.path, dtype=str, keep_default_na=False).set_index("id")

    def save(self):
        self.table.to_csv(self.path, sep=";", encoding="utf-8-sig", lineterminator="\r\n")


def get_answer_values(answers):
    return {row: answer.answer for row, answer in answers.get_answers_by_row().items()}


@pytest.mark.parametrize("is_running", [True, False])
def test_stale_save_keeps_newer_answers_and_its_own_edits(tmp_path, is_running):
    answers = open_answers(tmp_path)
    answers.update_answers([3, 4, 5, 6, 7], {"answer": "ordinary"})
    spreadsheet = Spreadsheet(tmp_path)
    answers.update_answers([8, 3], {"answer": "interesting", "note": "ring"})
    answers.update_answers([4], {"answer": ""})
    spreadsheet.table = spreadsheet.table.drop("002.png").assign(mine="1.10")
    spreadsheet.table.loc["003.png", "is_outlier"] = "1"
    spreadsheet.table.loc["000.png", "class"] = "lens"
    spreadsheet.save()

    expected = {3: "interesting", 4: "", 6: "interesting", 7: "ordinary", 8: "interesting"}
    label_table = LabelTable.from_file(
        answers.path, build_matcher()
    )  # as evaluation does, with no review to help
    assert {record.row: record.cells["answer"] for record in label_table.records} == expected
    answers = answers if is_running else open_answers(tmp_path)
    assert get_answer_values(answers) == expected
    assert answers.get_answers_by_row()[3].content == ("interesting", "lens", "ring")
    assert [record["mine"] for record in read_records(tmp_path)] == ["1.10"] * 4 + [""]

    answers.update_answers([6], {"answer": "artefact"})
    spreadsheet.save()
    assert get_answer_values(answers) == expected | {6: "artefact"}


def test_the_newest_answer_and_all_answers_can_be_deleted(tmp_path):
    answers = open_answers(tmp_path)
    for row in (3, 4):
        answers.update_answers([row], {"answer": "ordinary"})
    spreadsheet = Spreadsheet(tmp_path)
    for remaining_count in (1, 0):
        spreadsheet.table = spreadsheet.table[:remaining_count]
        spreadsheet.save()
        assert list(get_answer_values(answers)) == [3][:remaining_count]
    answers.update_answers([5], {"answer": "ordinary"})
    spreadsheet.save()
    assert list(get_answer_values(answers)) == [5]
    answers.path.unlink()
    answers.update_answers([6], {"answer": "ordinary"})
    assert list(get_answer_values(open_answers(tmp_path))) == [6]


def test_rounded_ids_and_positions_are_restored(tmp_path):
    ids = [str(1237648720693755918 + n) for n in range(3)]
    positions = build_positions_from_icrs([150.123456, 150.133456, 150.143456], [2.345678] * 3)
    answers = AnswerFile(tmp_path / "labels.csv", replace(build_matcher(ids), positions=positions))
    answers.update_answers([0], {"answer": "interesting"})
    answers.update_answers([1], {"answer": "ordinary"})
    spreadsheet = Spreadsheet(tmp_path)
    answers.update_answers([1, 2], {"answer": "artefact"})
    spreadsheet.table.index = pd.Index(["1.23765E+18"] * 2, name="id")
    spreadsheet.table[["ra", "dec"]] = [["150,1235", "2,3457"], ["150,1335", "2,3457"]]
    spreadsheet.save()
    assert get_answer_values(answers) == {0: "interesting", 1: "artefact", 2: "artefact"}
    assert [record["id"] for record in read_records(tmp_path)] == ids


def test_failed_write_is_not_replayed(tmp_path, monkeypatch):
    answers = open_answers(tmp_path)
    answers.update_answers([0], {"answer": "ordinary"})
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", Mock(side_effect=PermissionError))
        with pytest.raises(PermissionError):
            answers.update_answers([1], {"answer": "ordinary"})
    assert list(get_answer_values(open_answers(tmp_path))) == [0]
