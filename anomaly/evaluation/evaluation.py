"""The metrics of one run against its references: labels, a catalogue and a mask."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from anomaly.evaluation.metrics.reference_metrics import (
    CatalogueMetrics,
    LabelMetrics,
    MaskMetrics,
    get_non_artefact_rows,
)
from anomaly.evaluation.references import (
    OptionalPath,
    load_catalogue,
    load_labels,
    validate_references,
)
from anomaly.evaluation.schema import METRICS_FORMAT, MetricsFile, Section
from anomaly.io.files import to_absolute_path, write_text
from anomaly.io.tables import write_csv
from anomaly.pipeline.candidates import locate_hits
from anomaly.pipeline.run import Run

DEFAULT_MASKED_FRACTION = 0.2


@dataclass(frozen=True)
class Evaluation:
    """A run's metrics against each kind of reference, or None where it has none."""

    run: Run
    labels: LabelMetrics | None
    catalogue: CatalogueMetrics | None
    mask: MaskMetrics | None
    reference_order: list[str]  # the available references, in order of priority

    @classmethod
    def from_run(
        cls,
        run: Run,
        mask: OptionalPath,
        catalogue: OptionalPath,
        labels: OptionalPath,
        p: float = DEFAULT_MASKED_FRACTION,
        radius_arcsec: float | None = None,
    ) -> "Evaluation":
        """Evaluate `run`. A reference that is None defaults to the run's, then to the data's.

        Args:
            run: A finished detection.
            mask: A HEALPix foreground mask.
            catalogue: A table of known objects.
            labels: A table of samples with `is_outlier`.
            p: The masked fraction above which a sample counts as masked.
            radius_arcsec: The catalogue match radius. By default it is derived from the data.

        Raises:
            InputError: If a reference is missing, invalid or does not apply to the data.
        """
        radius_deg = radius_arcsec and radius_arcsec / 3600
        run_references = run.settings.references
        data, provided = run.search.data, {"labels": labels, "catalogue": catalogue, "mask": mask}
        order = sorted(provided, key=lambda name: (not provided[name], not run_references[name]))
        defaults = data.reference_files
        files = {
            name: provided[name] or run_references[name] or defaults.get_path(name)
            for name in order
        }
        validate_references(data, files["mask"], files["catalogue"], files["labels"])
        paths = {name: to_absolute_path(file) for name, file in files.items() if file}
        labels, catalogue, mask = map(paths.get, provided)
        return cls(
            run,
            LabelMetrics.from_run(run, load_labels(data, labels)) if labels else None,
            CatalogueMetrics.from_run(run, load_catalogue(data, catalogue, radius_deg))
            if catalogue
            else None,
            MaskMetrics.from_run(run, Path(mask), p) if mask else None,
            list(paths),
        )

    @property
    def headline_metrics(self) -> dict[str, float]:
        """The run's metrics in order of priority. Higher is better; an undefined value is 0."""
        by_reference = {name: getattr(self, name) for name in self.reference_order}
        return {
            f"{name}_{metric_name}": float(
                np.nan_to_num(metrics.summary["methods"]["run"][metric_name])
            )
            for name, metrics in by_reference.items()
            for metric_name in metrics.headline_keys
        }

    def format_summary_lines(self) -> list[str]:
        """Return a line per reference: its primary metric, with those of brightness and chance."""
        lines = []
        for name in self.reference_order:
            metrics = getattr(self, name)
            methods = metrics.summary["methods"]
            if reason := metrics.unusable_reason:
                lines.append(f"{name}={metrics.summary['file']} gives no metric: {reason}")
            for metric_name in metrics.headline_keys[:1]:
                run_value, brightness, chance = (values[metric_name] for values in methods.values())
                lines.append(
                    f"{name}_{metric_name}: {run_value:.3f} "
                    f"(brightness {brightness:.3f}, chance {chance:.3f})"
                )
        return lines

    @cached_property
    def outliers(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Sample rows and whether each is a true outlier, from the labels or else the catalogue.

        A sample is matched at its candidate position, which for a patch is its peak.
        """
        if self.labels:
            return self.labels.rows, self.labels.truth
        if self.catalogue and len(objects := self.catalogue.catalogue.objects):
            scores = self.run.scores
            positions, _ = locate_hits(self.run.search.data, scores)
            matched = objects.find_pairs(positions.join(scores.filter(["scale_deg"]))).query_indices
            rows = np.union1d(get_non_artefact_rows(scores), matched)
            return rows, np.isin(rows, matched)
        return None

    def write_results(self, directory: Path, studies: Section) -> None:
        """Write `metrics.json`, including `studies`, and any `matches.csv` to `directory`."""
        run = self.run
        content: dict[str, object] = {
            "format": METRICS_FORMAT,
            **{group: component.name for group, component in run.settings.components.items()},
            "samples": len(run.scores),
            "flagged": int(run.scores["flagged"].sum()),
            "candidates": len(run.candidates),
            "headline": self.headline_metrics,
            **{name: getattr(self, name).summary for name in self.reference_order},
            **studies,
        }
        if self.catalogue:
            write_csv(self.catalogue.matches, directory / "matches.csv")
        write_text(directory / "metrics.json", MetricsFile.from_results(content).to_json())
