"""Plain-language explanations of a sample's score."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from anomaly.evaluation.subsampling import subsample_rows
from anomaly.pipeline.run import Run
from anomaly.report.formatting import format_angle, format_false_alarms, format_number, pluralise

_REFERENCE_COUNT = 4000  # samples that represent the ordinary population
_MAX_FEATURES = 3
_MIN_DEVIATION = 2.0  # robust standard deviations within which a feature is not mentioned
_KIND_PHRASES = {
    "merger": "A possible merger",
    "clumpy": "Possibly clumpy",
    "ring": "A possible ring",
    "lens": "A possible lens",
    "other": "Unlike the others",
}
_MEASURE_PHRASES = {
    "bend": "bent shape",
    "distortion": "distorted outline",
    "twist": "twisted shape",
    "companion": "close companion",
    "arc": "thin, curved arc",
    "asymmetry": "lopsided shape",
}


class PeakDescription(NamedTuple):
    """The properties of a peak, from which both its text and its image are derived."""

    shape: str | None
    size_deg: float  # NaN where unknown
    band: int | None  # with the largest reconstruction error, else the highest significance
    sign: str  # in that band; "" where it was not measured, or has none


class ScoreExplainer:
    """Explains a sample's score in sentences. Call it with a row of the run's scores."""

    def __init__(self, run: Run) -> None:
        self.run, self.data = run, run.search.data
        self.presentation, self.stats = self.data.presentation, run.search.features.stats

    def __call__(self, row: int) -> list[str]:
        """Return short sentences about the sample at `row`, the most important first."""
        record = self.get_record(row)
        sentences = [
            _explain_artefact(record),
            *self._explain_peak(record),
            *self._explain_kind(record),
        ]
        sentences += self._explain_features(row, record)
        return [sentence for sentence in [*sentences, *_explain_false_alarms(record)] if sentence]

    def get_record(self, row: int) -> dict[str, Any]:
        """Return a sample's columns in the scores, or in the candidates' table if it is listed."""
        return self._candidates.get(row) or self.run.scores.iloc[row].to_dict()

    def describe_peak(self, record: Mapping[str, Any]) -> PeakDescription | None:
        """Describe a sample's peak, if the model finds peaks.

        The catalogue's measurements come first, so that a card agrees with `candidates.csv`.
        An autoencoder's band is its `peak_band`: the error images may be empty in the others.
        """
        if not {"peak_x", "significance"} & self.stats.keys():
            return None
        filtered = self._get_filter_shape(record)
        if f"amplitude_{record.get('band')}" in record and _is_same_shape(
            record["shape"], filtered
        ):
            return PeakDescription(
                record["shape"], record["scale_deg"], *self._get_band_and_sign(record)
            )
        size_deg = record.get("scale_px", np.nan) * (self.presentation.pixel_deg or np.nan)
        band = int(record["peak_band"]) if "peak_band" in self.stats else None
        return PeakDescription(filtered, size_deg, band, "")

    def get_category(self, record: Mapping[str, Any]) -> str | None:
        """Return the sample's filter category: "artefact", its shape or its kind."""
        if _explain_artefact(record):
            return "artefact"
        peak = self.describe_peak(record)
        return peak.shape if peak else _get_kind(record)

    def get_peak_band(self, row: int) -> int | None:
        """Return the index of the band with the strongest anomaly, or None if unknown."""
        record, bands = self.get_record(row), self.data.layout.bands
        if peak := self.describe_peak(record):
            return peak.band
        return bands.index(str(record["band"])) if str(record.get("band")) in bands else None

    def _get_band_and_sign(self, record: Mapping[str, Any]) -> tuple[int, str]:
        """Return the band index of a measured candidate, and the candidate's sign in that band.

        For a polarised object, the index is that of the stronger of Q and U.
        """
        bands = self.data.layout.bands
        if "peak_band" in self.stats:
            index = int(record["peak_band"])
            return index, "cold" if record[f"amplitude_{bands[index]}"] < 0 else "hot"
        name = str(record["band"])
        if record["sign"] == "polarised":
            name = max(f"{name}_Q", f"{name}_U", key=lambda n: abs(record[f"amplitude_{n}"]))
        return bands.index(name), "" if record["sign"] == "mixed" else record["sign"]

    @cached_property
    def _candidates(self) -> dict[Any, Any]:
        return self.run.candidates.to_dict("index")

    @cached_property
    def _reference_values(self) -> np.ndarray:
        table = self.run.search.reference_search.features
        rows = table.non_artefact_rows
        return table.values[rows[subsample_rows(len(rows), _REFERENCE_COUNT)]]

    @cached_property
    def _centre_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's median and robust scale in the reference sample.

        The scale is at least half the standard deviation, for features that are mostly 0.
        """
        low, centre, high = np.quantile(self._reference_values, [0.16, 0.5, 0.84], axis=0)
        scale = np.maximum((high - low) / 2, self._reference_values.std(0, dtype=float) / 2)
        return centre, np.where(scale > 0, scale, np.inf)

    def _compute_deviations(self, row: int) -> np.ndarray:
        centre, scale = self._centre_and_scale
        return (self.run.search.features.values[row] - centre) / scale

    def _explain_kind(self, record: Mapping[str, Any]) -> list[str]:
        kind, reason = _get_kind(record), _get_text(record, "reason")
        if kind not in _KIND_PHRASES:
            return []
        sentence = _KIND_PHRASES[kind] if reason else "No clear peculiarity"
        if reason == "colour":
            sentence += ", for its colour"
        elif reason in self.stats and reason != kind:
            sentence += f", for its {_MEASURE_PHRASES.get(reason, reason.replace('_', ' '))}"
        percentage = format_number(100 * 10 ** -record[f"score_{kind}"], 2)
        return [f"{sentence}.", f"Its score for the kind “{kind}” is in the top {percentage}%."]

    def _explain_features(self, row: int, record: Mapping[str, Any]) -> list[str]:
        """Describe the sample's most unusual features, starting with the detector's `reason`."""
        table, deviations = self.run.search.features, self._compute_deviations(row)
        strength = np.abs(deviations) * self._is_scored
        if record.get("reason") in self.stats and record["reason"] in table.names:
            strength[table.names.index(record["reason"])] = np.inf
        is_colour = record.get("reason") == "colour"
        sentences = ["Its colour, or that of a part, is unlike the others'."] if is_colour else []
        for column in np.argsort(-strength)[:_MAX_FEATURES]:
            high = deviations[column] >= 0
            value, reference_values = table.values[row, column], self._reference_values[:, column]
            fraction = min(
                np.mean(reference_values < value if high else reference_values > value), 0.999
            )
            if strength[column] > _MIN_DEVIATION and fraction > 0.5:
                name = table.names[column].replace("_", " ")
                sentences.append(
                    f"{name[0].upper()}{name[1:]}: {'higher' if high else 'lower'} than in "
                    f"{fraction:.1%} of {pluralise(self.presentation.noun)}."
                )
        return sentences

    @cached_property
    def _is_scored(self) -> np.ndarray:
        """A mask of the features that the detector used: all, or its `required_stats`."""
        names, required_stats = (
            self.run.search.features.names,
            self.run.search.detector.required_stats,
        )
        return np.isin(names, required_stats) if required_stats else np.ones(len(names), bool)

    def _explain_peak(self, record: Mapping[str, Any]) -> list[str]:
        if (peak := self.describe_peak(record)) is None:
            return []
        bands = self.data.layout.bands
        band = None if peak.band is None else bands[peak.band]
        shape = peak.shape or "spot"
        if "peak_x" in self.stats and peak.sign and shape != self._get_filter_shape(record):
            shape = f"feature, fitted best by a {shape}"
        sentence = " ".join(filter(None, ["A", peak.sign, shape])).replace("A e", "An e")
        if peak.shape == "point":
            sentence += " source"
        elif peak.size_deg > 0:
            sentence += f" of about {format_angle(peak.size_deg)}"
        if "peak_sign" in self.stats and not peak.sign:
            sentence += f" that is {'brighter' if record['peak_sign'] > 0 else 'fainter'} than "
            sentence += "the model expects"
        if band and len(bands) > 1:
            criterion = "with its largest error" if "peak_band" in self.stats else "clearest"
            sentence += f", {criterion} in band {band}"
        sentences = [
            f"{sentence}.",
            self._explain_strength(record, band) if band and peak.sign else "",
        ]
        if "peak_x" not in self.stats:
            sentences.append(
                f"Its signal-to-noise ratio, from all bands, is {format_number(record['snr'])}."
            )
        if significances := self._get_significances(record):
            listed = ", ".join(f"{name} {sigma:.1f}σ" for name, sigma in significances.items())
            sentences.append(f"The filter of each shape gives: {listed}.")
        if "e_max" in self.stats:
            ratio = record["e_max"] / self._median_e_max
            sentences.append(
                f"Its largest squared error is {format_number(ratio)} times the median one."
            )
        return sentences

    def _explain_strength(self, record: Mapping[str, Any], band: str) -> str:
        if np.isfinite(record.get(f"flux_{band}", np.nan)):
            flux, error = (
                format_number(record[f"flux_{band}"]),
                format_number(record[f"flux_err_{band}"], 2),
            )
            return f"Its flux in band {band} is {flux} ± {error} Jy."
        unit = self.data.photometry.band_units.get(band, "map units")
        return (
            f"Its amplitude in band {band} is {format_number(record[f'amplitude_{band}'])} {unit}."
        )

    def _get_filter_shape(self, record: Mapping[str, Any]) -> str | None:
        return next(iter(self._get_significances(record)), None)

    def _get_significances(self, record: Mapping[str, Any]) -> dict[str, float]:
        """Return the significance of each of the model's shapes, highest first."""
        names = sorted((n for n in self.stats if n.endswith("_sigma")), key=lambda n: -record[n])
        return {name.removesuffix("_sigma"): record[name] for name in names}

    @cached_property
    def _median_e_max(self) -> float:
        return float(np.median(self.stats["e_max"])) or np.nan


def _get_kind(record: Mapping[str, Any]) -> str | None:
    """Return the detector's kind for a sample. A user's `kind` column has no score: ignore it."""
    return record["kind"] if f"score_{record.get('kind')}" in record else None


def _is_same_shape(fitted: str, filtered: str | None) -> bool:
    """Return whether the photometry fitted the filter's detection, not just a part of it."""
    return filtered in (None, fitted) or (fitted in ("ring", "line") and filtered != "texture")


def _explain_artefact(record: Mapping[str, Any]) -> str:
    return (
        f"Likely an artefact: {artefact_type}."
        if (artefact_type := _get_text(record, "artefact"))
        else ""
    )


def _get_text(record: Mapping[str, object], column: str) -> str:
    """Read a column of text, in which a CSV file's empty cell is NaN."""
    return value if isinstance(value := record.get(column), str) else ""


def _explain_false_alarms(record: Mapping[str, Any]) -> Iterator[str]:
    if "false_alarms" not in record:
        return
    expected = format_false_alarms(record["false_alarms"])
    yield f"Data without anomalies would give {expected} candidates this strong."
    if "p_value" in record:
        yield (
            "The chance that such data gives any at all is p = "
            f"{format_number(record['p_value'], 2)}."
        )
