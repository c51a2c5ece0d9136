"""Patient-level and voxel-level ROC curves. Tied scores share one point and count as one half in the area."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Array
from prostate_cad.training.metrics.matching import Outcome

VOXEL_LEVELS_PER_CLASS = 1024


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    sensitivity: float
    specificity: float
    accuracy: float


@dataclass(frozen=True, eq=False)
class RocCurve:
    """One point per threshold, descending from infinity. A score equal to the threshold is positive."""

    thresholds: Array
    false_positive_rates: Array
    sensitivities: Array
    positive_count: int
    negative_count: int

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.sensitivities, self.false_positive_rates))

    def get_sensitivities(self, false_positive_rates: ArrayLike) -> Array:
        rates = np.asarray(false_positive_rates, float)
        return np.asarray(np.interp(rates, self.false_positive_rates, self.sensitivities))

    def get_operating_point(self, threshold: float | None = None) -> OperatingPoint:
        """Return the point at `threshold` or, by default, the point nearest to perfect sensitivity and specificity."""
        if threshold is None:
            distances = np.hypot(self.false_positive_rates, 1 - self.sensitivities)
            threshold = float(self.thresholds[distances.argmin()])
        point_index = np.count_nonzero(self.thresholds >= threshold) - 1
        sensitivity = float(self.sensitivities[point_index])
        specificity = float(1 - self.false_positive_rates[point_index])
        correct_count = sensitivity * self.positive_count + specificity * self.negative_count
        accuracy = correct_count / (self.positive_count + self.negative_count)
        return OperatingPoint(threshold, sensitivity, specificity, accuracy)


def compute_roc(labels: ArrayLike, scores: ArrayLike) -> RocCurve:
    is_positive = np.asarray(labels, bool).ravel()
    values = np.asarray(scores, float).ravel()
    levels = _get_unique_scores(values)
    return _build_curve(levels, *_count_scores_by_class(levels, is_positive, values))


def compute_patient_roc(outcomes: Sequence[Outcome]) -> RocCurve:
    return compute_roc([outcome.is_significant for outcome in outcomes], [outcome.score for outcome in outcomes])


@dataclass(frozen=True, eq=False)
class VoxelScores:
    patient: str
    labels: Array
    scores: Array


@dataclass(frozen=True, eq=False)
class VoxelHistogram:
    """Per-class histograms of `VoxelScores`, which a bootstrap can sum without sorting the voxels again."""

    patient: str
    levels: Array
    positive_counts: Array
    negative_counts: Array

    @property
    def stratum(self) -> tuple[bool, bool]:
        return bool(self.positive_counts.any()), bool(self.negative_counts.any())


def build_histograms(studies: Sequence[VoxelScores]) -> list[VoxelHistogram]:
    """Return histograms whose shared levels are quantiles of each class, so the AUC error is below 0.001."""
    labels = [np.asarray(study.labels, bool).ravel() for study in studies]
    is_positive = np.concatenate(labels)
    scores = np.concatenate([study.scores.ravel() for study in studies])
    scores_by_class = (np.sort(scores[is_positive]), np.sort(scores[~is_positive]))
    quantiles = [class_scores[:: len(class_scores) // VOXEL_LEVELS_PER_CLASS + 1] for class_scores in scores_by_class]
    # NaN sorts last, so including each class's last score lets `_get_unique_scores` detect a NaN.
    levels = _get_unique_scores(np.concatenate([*quantiles, *(class_scores[-1:] for class_scores in scores_by_class)]))
    return [
        VoxelHistogram(study.patient, levels, *_count_scores_by_class(levels, study_labels, study.scores.ravel()))
        for study, study_labels in zip(studies, labels, strict=True)
    ]


def compute_voxel_roc(histograms: Sequence[VoxelHistogram]) -> RocCurve:
    """Return the curve of the pooled voxels. All `histograms` must come from one `build_histograms` call."""
    return _build_curve(
        histograms[0].levels,
        np.sum([histogram.positive_counts for histogram in histograms], axis=0),
        np.sum([histogram.negative_counts for histogram in histograms], axis=0),
    )


def _get_unique_scores(scores: Array) -> Array:
    if np.isnan(scores).any():
        raise ValueError(f"`scores` contains NaN in {np.isnan(scores).sum()} of {scores.size} elements.")
    return np.unique(scores)


def _count_scores_by_class(levels: Array, is_positive: Array, scores: Array) -> tuple[Array, Array]:
    level_indices = np.searchsorted(levels, scores, side="right") - 1
    return (
        np.bincount(level_indices[is_positive], minlength=len(levels)),
        np.bincount(level_indices[~is_positive], minlength=len(levels)),
    )


def _build_curve(levels: Array, positive_counts: Array, negative_counts: Array) -> RocCurve:
    tp_counts, fp_counts = (np.append(0, counts[::-1].cumsum()) for counts in (positive_counts, negative_counts))
    if not (tp_counts[-1] and fp_counts[-1]):
        raise UserError(f"An ROC curve requires cancer and normal samples, not {tp_counts[-1]} and {fp_counts[-1]}.")
    thresholds = np.append(np.inf, levels[::-1])
    return RocCurve(
        thresholds, fp_counts / fp_counts[-1], tp_counts / tp_counts[-1], int(tp_counts[-1]), int(fp_counts[-1])
    )
