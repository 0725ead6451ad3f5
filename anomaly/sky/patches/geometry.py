"""The smoothing and patch sizes, and their defaults for a given map resolution."""

import math
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from anomaly.errors import InputError
from anomaly.sky.maps.healpix import compute_pixel_deg
from anomaly.validation import validate_arguments

PAPER_SMOOTH_DEG = 0.15
PAPER_PATCH_FWHMS = 2 / PAPER_SMOOTH_DEG
_MAX_DEFAULT_PATCH_DEG = 40.0
_MIN_NSIDE = 8


@validate_arguments("data")
@dataclass(frozen=True)
class PatchGeometry:
    """The settings that determine a patch model's input, which its checkpoint therefore fixes."""

    smooth_deg: Annotated[float, Field(ge=0, le=30)] | None = None
    patch_deg: Annotated[float, Field(ge=0.01, le=90)] | None = None
    patch_beams: Annotated[float, Field(ge=1)] | None = None
    patch_pixels: Annotated[int, Field(ge=4, le=1024)] | None = None
    scaling: Literal["paper", "linear"] | None = None

    def merge_checkpoint(self, trained: dict[str, Any]) -> "PatchGeometry":
        """Return the `trained` geometry, after checking that no setting conflicts with it."""
        for name, value in asdict(self).items():
            trained_value = trained[name]
            is_close = isinstance(trained_value, float) and math.isclose(
                value or 0, trained_value, rel_tol=1e-3
            )
            if value is not None and value != trained_value and not is_close:
                raise InputError(
                    f"data.{name}={value} conflicts with the checkpoint, which was trained with "
                    f"{trained_value}. Remove the override, or retrain."
                )
        return PatchGeometry(**trained)

    def resolve_defaults(self, coarsest_nside: int) -> dict[str, Any]:
        """Return all settings, with unset ones in the paper's proportions to the resolution."""
        if coarsest_nside < _MIN_NSIDE:
            raise InputError(
                f"data.maps: Nside {coarsest_nside} is too coarse to cut patches from. "
                f"Use maps of Nside {_MIN_NSIDE} or more."
            )
        smooth_deg = self.smooth_deg
        if smooth_deg is None:
            smooth_deg = compute_default_resolution_deg(coarsest_nside)
        patch_fwhms = self.patch_beams or PAPER_PATCH_FWHMS
        patch_deg = patch_fwhms * compute_resolution_deg(smooth_deg, coarsest_nside)
        return {
            "smooth_deg": float(smooth_deg),
            "patch_deg": float(self.patch_deg or min(patch_deg, _MAX_DEFAULT_PATCH_DEG)),
            "patch_beams": float(patch_fwhms),
            "patch_pixels": self.patch_pixels or 32,
            "scaling": self.scaling or "paper",
        }


def compute_resolution_deg(smooth_deg: float, coarsest_nside: int) -> float:
    """Return the FWHM of the working resolution: `smooth_deg`, but at least 2.5 pixels."""
    return max(smooth_deg, 2.5 * compute_pixel_deg(coarsest_nside))


def compute_default_resolution_deg(nside: int) -> float:
    """Return the working resolution of maps at `nside` with the paper's smoothing."""
    return compute_resolution_deg(PAPER_SMOOTH_DEG, nside)
