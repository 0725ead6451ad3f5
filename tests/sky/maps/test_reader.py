import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

from anomaly.errors import InputError
from anomaly.sky.maps.reader import read_map_header, read_values

SKY = np.random.default_rng(0).normal(size=768).astype(np.float32)


def write_table(path, columns, **keywords):
    table = Table(columns, meta={"PIXTYPE": "HEALPIX", "ORDERING": "RING", "NSIDE": 8} | keywords)
    notes = fits.table_to_hdu(Table({"note": [1]}))
    fits.HDUList([fits.PrimaryHDU(), notes, fits.table_to_hdu(table)]).writeto(path)
    return path


def test_index_position_and_weight_columns_are_skipped(tmp_path):
    order = np.arange(768)[::-1]
    columns = {"HPXINDEX": order, "GLON": 0.4 * order, "HITS": order, "NHI": SKY[order]}
    file = read_map_header(write_table(tmp_path / "a.fits", columns, COORD="C"))
    np.testing.assert_array_equal(read_values(file), SKY)
    assert file.frame == "icrs"


def test_table_without_map_column_or_with_sparse_scheme_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"none of HITS, I_VAR .*data\.column"):
        read_map_header(write_table(tmp_path / "a.fits", {"HITS": SKY, "I_VAR": SKY}))
    with pytest.raises(InputError, match="INDXSCHM is 'SPARSE'"):
        read_map_header(
            write_table(tmp_path / "b.fits", {"PIX": [3], "VALUE": [1]}, INDXSCHM="SPARSE")
        )
