import numpy as np
import pytest
from PIL import Image

from anomaly.errors import InputError
from anomaly.hst.datamodules.cutouts import CutoutData
from anomaly.io.tables import SampleNameIndex

IDS = ["g000.png", "x/a.png", "y/a.png", "y/b.png", "e\u0301.png", "7.5", "more/g000.png"]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("g000", [0]),
        ("y\\a.png", [2]),
        ("./b", [3]),
        ("é", [4]),
        ("7", []),
        ("a.png", [1, 2]),
        ("fieldA/g000.png", [0]),
        ("fieldA/more/g000", [6]),
        ("D:\\fieldA\\y\\b.png", [3]),
        ("fieldB/g000.png", []),
        ("y/g000.png", []),
        ("elsewhere/fieldA/g000.png", []),
    ],
)
def test_name_matches_only_file_in_named_directories(name, rows, tmp_path):
    names = SampleNameIndex(IDS, lambda: [tmp_path / "fieldA" / sample_id for sample_id in IDS])
    assert names.find_rows(name) == rows


def test_catalogue_matches_stamps_by_file_name(cache, tmp_path):
    directory, path = tmp_path / "fieldA", tmp_path / "catalogue.csv"
    for name in IDS[:4]:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(0).integers(255, size=(32, 32), dtype="u1")).save(
            directory / name
        )
    path.write_text("file,z\nfieldB/g000.png,1\nfieldA/x/a.png,2\nb,3\n")
    samples = CutoutData(cache, images=directory, catalogue=path, size=32).samples
    assert samples["z"].fillna(0).tolist() == [0, 2, 0, 3]
    path.write_text("file,z\na.png,1\n")
    with pytest.raises(InputError, match=r"could be 'x/a\.png' or 'y/a\.png'"):
        _ = CutoutData(cache, images=directory, catalogue=path, size=32).samples
