"""Named morphological measures of galaxies. They need no training."""

from anomaly.models.morphology.model import Morphology

__all__ = ["Morphology"]
