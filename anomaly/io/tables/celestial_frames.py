"""The celestial frames that tables state, and the conversion from them to ICRS."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from anomaly.errors import InputError

# By the FITS standard, an equinox with no system is FK4 before this year, and FK5 from it on.
FIRST_FK5_YEAR = 1984
# VOTable's COOSYS and FITS's RADESYS, by their letters and digits, as astropy's frames.
FRAMES = {
    "icrs": "icrs",
    **dict.fromkeys(("fk5", "eqfk5", "j2000"), "fk5"),
    **dict.fromkeys(("fk4", "eqfk4", "b1950"), "fk4"),
    "fk4noe": "fk4noeterms",
    **dict.fromkeys(("ecliptic", "eclfk5"), "barycentricmeanecliptic"),
    "galactic": "galactic",
}


def read_frame_keywords(header: Mapping[str, object]) -> tuple[str, str] | None:
    """Return the RADESYS and EQUINOX in `header`, with "" for one missing, or None for both."""
    values = {str(key).upper(): value for key, value in header.items()}
    system, equinox = values.get("RADESYS", values.get("RADECSYS", "")), values.get("EQUINOX", "")
    return (str(system), str(equinox)) if system or equinox else None


def convert_to_icrs(
    lon: np.ndarray, lat: np.ndarray, system: str, equinox: str, source: str | Path
) -> tuple[np.ndarray, np.ndarray]:
    """Convert degrees to ICRS. FK5 at J2000 is within 0.04″ of ICRS, and is returned unchanged.

    Raises:
        InputError: If `system` is not in `FRAMES`. The message names the file `source`.
    """
    year_match = re.search(r"[12][0-9]{3}(\.[0-9]*)?", equinox)
    year = float(year_match[0]) if year_match else None
    name = re.sub(r"[\W_]", "", system).lower()
    name = name or ("fk4" if year and year < FIRST_FK5_YEAR else "fk5")
    if name not in FRAMES:
        raise InputError(f"{source} has positions in the frame {system}. Convert them to ICRS.")
    frame = FRAMES[name]
    if frame == "icrs" or (frame == "fk5" and year in (None, 2000)):
        return lon, lat

    from astropy.coordinates import SkyCoord

    epoch = {"equinox": f"{'B' if 'fk4' in frame else 'J'}{year}"} if year else {}
    position = SkyCoord(lon, lat, unit="deg", frame=frame, **epoch).icrs
    return position.ra.deg, position.dec.deg
