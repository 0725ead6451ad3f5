"""Detections in real Planck and WMAP maps."""

import pandas as pd
import pytest

import anomaly
from tests.support.sky_maps import compute_separation_deg


@pytest.mark.science
def test_autoencoder_finds_orion_and_ophiuchus_in_planck_maps(real_data, tmp_path):
    maps = f"data.maps={real_data}/sky/planck/HFI_SkyMap_*"
    short_training = "model=compact", "trainer.max_epochs=3"
    checkpoint = anomaly.train(
        maps, "data.galactic_cut_deg=10", *short_training, f"output_dir={tmp_path}/model"
    )
    run = anomaly.detect(f"checkpoint={checkpoint}", "top=20", f"output_dir={tmp_path}/run")
    candidates = pd.read_csv(run / "candidates.csv")
    for lon, lat in ((209, -19), (353, 17)):
        assert compute_separation_deg(lon, lat, candidates["glon"], candidates["glat"]).min() < 3.5


def test_masked_map_holes_give_no_detection_or_empty_candidate(real_data, tmp_path):
    maps = f"data.maps={real_data}/sky/wmap/*masked.fits"
    run = anomaly.detect("data=healpix", maps, "model=rx", f"output_dir={tmp_path}")
    assert pd.read_csv(run / "candidates.csv")["score"].between(0.01, 6).all()
