"""The sky paper's reconstruction detector: the M samples with the largest reconstruction error."""

from typing import Literal

from anomaly.detectors import thresholds
from anomaly.detectors.base import Detection, Detector, Workspace
from anomaly.detectors.preprocessing import validate_finite
from anomaly.samples import FeatureTable
from anomaly.validation import PositiveInt, validate_arguments


class Reconstruction(Detector):
    """Scores a sample by the model's reconstruction error.

    Args:
        M: The number of samples to flag. The default is 2% of them.
        error: "e_max" for the maximum pixel error, or "e_r" for the mean error.

    Raises:
        InputError: If an argument is invalid.
    """

    @validate_arguments("detector")
    def __init__(
        self, M: PositiveInt | None = None, error: Literal["e_r", "e_max"] = "e_max"
    ) -> None:
        self.M, self.error = M, error
        self.required_stats = (error,)

    def check_size(self, samples: int, features: int) -> None:
        thresholds.validate_at_most("M", self.M, samples, f"{samples:,} samples")

    def detect(self, table: FeatureTable, workspace: Workspace) -> Detection:
        self.check_size(*table.values.shape)
        score = table.stats[self.error].astype(float)
        validate_finite(score, "reconstruction errors")
        return thresholds.flag_above(score, thresholds.compute_threshold(table, score, self.M))
