"""A detector that wraps scikit-learn's isolation forest (Liu, Ting and Zhou 2008)."""

from typing import Annotated

from pydantic import Field

from anomaly.detectors import thresholds
from anomaly.detectors.base import Arrays, Detection, Detector, Workspace
from anomaly.detectors.preprocessing import argsort_by_content, get_feature_values
from anomaly.samples import FeatureTable
from anomaly.validation import PositiveFraction, PositiveInt, Seed, validate_arguments


class IsolationForest(Detector):
    """Scores a sample by how few random splits isolate it.

    Args:
        trees: The number of trees.
        seed: The seed of the random subsamples and splits.
        count: The number of samples to flag. The default is 2% of them.
        pca: The fraction of the variance to retain by PCA. The default is no projection.

    Raises:
        InputError: If an argument is invalid.
    """

    @validate_arguments("detector")
    def __init__(
        self,
        trees: Annotated[int, Field(ge=1, le=100_000)] = 200,
        seed: Seed = 0,
        count: PositiveInt | None = None,
        pca: PositiveFraction | None = None,
    ) -> None:
        self.trees, self.seed, self.count, self.pca = trees, seed, count, pca

    def check_size(self, samples: int, features: int) -> None:
        thresholds.validate_sample_count(samples, self.count)

    def detect(self, table: FeatureTable, workspace: Workspace) -> Detection:
        self.check_size(*table.values.shape)

        def compute_scores() -> Arrays:
            from sklearn import ensemble

            values = get_feature_values(table, workspace, self.pca)
            forest = ensemble.IsolationForest(n_estimators=self.trees, random_state=self.seed)
            return {"score": -forest.fit(values[argsort_by_content(values)]).score_samples(values)}

        settings = (self.trees, self.seed, self.pca)
        score = workspace.get_or_compute("iforest", settings, compute_scores)["score"]
        return thresholds.flag_above(score, thresholds.compute_threshold(table, score, self.count))
