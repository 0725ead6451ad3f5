"""A detector that thresholds the significance computed by the model."""

from anomaly.detectors.base import Detection, Detector, Workspace
from anomaly.detectors.preprocessing import validate_finite
from anomaly.detectors.thresholds import compute_threshold, flag_above
from anomaly.samples import FeatureTable
from anomaly.validation import NonNegativeFloat, PositiveFloat, validate_arguments


class Significance(Detector):
    """Scores a sample by the significance that the model computed.

    Args:
        threshold: The significance above which to flag. The default follows `false_alarms`.
        false_alarms: The maximum expected number of false alarms. The default is 1.

    Raises:
        InputError: If an argument is invalid.
    """

    required_stats = ("significance",)

    @validate_arguments("detector")
    def __init__(
        self, threshold: NonNegativeFloat | None = None, false_alarms: PositiveFloat | None = None
    ) -> None:
        self.threshold = threshold
        self.max_false_alarms = (false_alarms or 1.0) if threshold is None else None

    def check_size(self, samples: int, features: int) -> None:
        """Accept a table of any shape."""

    def detect(self, table: FeatureTable, workspace: Workspace) -> Detection:
        score = table.stats["significance"].astype(float)
        validate_finite(score, "significances")
        threshold = (
            compute_threshold(table, score, None) if self.threshold is None else self.threshold
        )
        return flag_above(score, threshold)
