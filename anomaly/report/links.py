"""URLs of external services for a sample's position. Nothing is fetched."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import numpy as np

from anomaly.data import SampleData

_MIN_FIELD_DEG = 1 / 120  # a smaller field shows little in ground-based surveys
_NORTHERN_DEC = -30  # SDSS and Pan-STARRS have nothing south of this
_SIMBAD_MAX_RADIUS_DEG = 20
_SDSS_PX, _SDSS_MAX_ARCSEC_PER_PX = 400, 60
_PANSTARRS_PX_PER_DEG, _PANSTARRS_MAX_PX = 4 * 3600, 6000


class _Target(NamedTuple):
    ra: float
    dec: float
    radius_deg: float  # of the object
    field_deg: float  # of the survey image

    @property
    def position(self) -> str:
        return f"{self.ra:.6f} {self.dec:+.6f}"


class _Service(NamedTuple):
    title: str
    url: str
    build_query: Callable[[_Target], dict[str, object]]
    min_dec: float = -90


_SERVICES = {
    "simbad": _Service(
        "SIMBAD",
        "https://simbad.cds.unistra.fr/simbad/sim-coo",
        lambda target: {
            "Coord": target.position,
            "Radius": f"{3600 * min(target.radius_deg, _SIMBAD_MAX_RADIUS_DEG):.0f}",
            "Radius.unit": "arcsec",
        },
    ),
    "aladin": _Service(
        "Aladin",
        "https://aladin.cds.unistra.fr/AladinLite/",
        lambda target: {"target": target.position, "fov": f"{target.field_deg:.4f}"},
    ),
    "sdss": _Service(
        "SDSS",
        "https://skyserver.sdss.org/dr18/SkyServerWS/ImgCutout/getjpeg",
        lambda target: {
            "ra": f"{target.ra:.6f}",
            "dec": f"{target.dec:.6f}",
            "scale": f"{min(3600 * target.field_deg / _SDSS_PX, _SDSS_MAX_ARCSEC_PER_PX):.3f}",
            "width": _SDSS_PX,
            "height": _SDSS_PX,
        },
        min_dec=_NORTHERN_DEC,
    ),
    "panstarrs": _Service(
        "Pan-STARRS",
        "https://ps1images.stsci.edu/cgi-bin/ps1cutouts",
        lambda target: {
            "pos": target.position,
            "filter": "color",
            "filetypes": "stack",
            "size": min(round(_PANSTARRS_PX_PER_DEG * target.field_deg), _PANSTARRS_MAX_PX),
        },
        min_dec=_NORTHERN_DEC,
    ),
}


def build_links(data: SampleData, row: int, record: Mapping[str, Any]) -> dict[str, str]:
    """Return the URL of each service that covers a sample, by title.

    Args:
        data: The searched data. Simulated data has no links.
        row: The sample's index.
        record: Its `ra` and `dec`, and on a map its `scale_deg` if measured.
    """
    if data.is_simulated or np.isnan(record["ra"]):
        return {}
    size_deg = record.get("scale_deg", 0) if data.presentation.as_map else 0
    target = _Target(
        record["ra"],
        record["dec"],
        max(size_deg / 2, data.coverage.min_match_radius_deg),
        np.fmax(data.compute_widths_deg(np.array([row]))[0], _MIN_FIELD_DEG),
    )
    services = (_SERVICES[name] for name in data.presentation.links)
    return {
        service.title: f"{service.url}?{urlencode(service.build_query(target), quote_via=quote)}"
        for service in services
        if target.dec >= service.min_dec
    }
