"""Feature extraction: from images with fixed samples, or from tiles in which objects are found."""

from anomaly.models.base import FeatureModel, ObjectFinder
from anomaly.pipeline.extraction.base import FeatureExtractor
from anomaly.pipeline.extraction.images import ImageExtractor
from anomaly.pipeline.extraction.tiles import TileExtractor

__all__ = ["FeatureExtractor", "get_extractor_class"]


def get_extractor_class(model_class: type[FeatureModel]) -> type[FeatureExtractor]:
    """Return the class that extracts the features of a `model_class`."""
    return TileExtractor if issubclass(model_class, ObjectFinder) else ImageExtractor
