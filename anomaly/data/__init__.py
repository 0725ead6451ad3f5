"""The data module interface that the sky and galaxy tracks implement."""

from anomaly.data.coverage import Coverage
from anomaly.data.datamodule import ReferenceFiles, SampleData
from anomaly.data.injection import Injector
from anomaly.data.originals import Originals
from anomaly.data.photometry import BandPixels, Photometry
from anomaly.data.presentation import Presentation
from anomaly.data.shards import Shard

__all__ = [
    "BandPixels",
    "Coverage",
    "Injector",
    "Originals",
    "Photometry",
    "Presentation",
    "ReferenceFiles",
    "SampleData",
    "Shard",
]
