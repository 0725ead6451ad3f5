"""How sky samples are identified and displayed."""

import pandas as pd

from anomaly.data import Presentation


def create_presentation(noun: str, pixel_deg: float) -> Presentation:
    """Return the display options for samples that reports call `noun`."""
    links = "simbad", "aladin"
    return Presentation(
        noun, "RdBu_r", pixel_deg, "galactic", links, as_map=True, show_all_bands=True
    )


def format_position_ids(positions: pd.DataFrame) -> list[str]:
    """Return an id from each row's `glon` and `glat`, so that a label stays with its position."""
    coordinates = positions[["glon", "glat"]].to_numpy().tolist()
    return [f"G{lon:08.4f}{lat:+08.4f}" for lon, lat in coordinates]
