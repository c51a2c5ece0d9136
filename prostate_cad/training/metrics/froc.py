"""FROC analysis: lesion sensitivity against false positives per normal case (Litjens 2014, II-J-2)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Array
from prostate_cad.training.metrics.matching import Outcome


@dataclass(frozen=True, eq=False)
class FrocCurve:
    """A step function with one point per threshold, descending from infinity. A score at the threshold is positive."""

    thresholds: Array
    false_positive_rates: Array
    """False positives per normal case."""
    sensitivities: Array

    def _find_threshold_index(self, max_rate: ArrayLike) -> Array:
        return np.asarray(np.searchsorted(self.false_positive_rates, np.asarray(max_rate), side="right") - 1)

    def get_sensitivities(self, max_rate: ArrayLike) -> Array:
        return np.asarray(self.sensitivities[self._find_threshold_index(max_rate)])

    def get_threshold(self, max_rate: float) -> float:
        """Return the lowest threshold with at most `max_rate` false positives per normal case."""
        return float(self.thresholds[self._find_threshold_index(max_rate)])

    def compute_partial_area(self, min_rate: float = 0.1, max_rate: float = 10.0) -> float:
        """Return the area from `min_rate` to `max_rate`, on a linear false-positive axis (Litjens 2014, III-3)."""
        edges = np.clip(np.append(self.false_positive_rates, np.inf), min_rate, max_rate)
        return float(np.diff(edges) @ self.sensitivities)


def compute_froc(outcomes: Sequence[Outcome]) -> FrocCurve:
    """Compute the curve. False positives count only in normal cases: in a cancer case they may be true lesions."""
    normal_outcomes = [outcome for outcome in outcomes if not outcome.is_significant]
    normal_count, lesion_count = len(normal_outcomes), sum(len(outcome.lesion_scores) for outcome in outcomes)
    if not (normal_count and lesion_count):
        raise UserError(f"An FROC curve requires a normal case and a lesion; got {normal_count=}, {lesion_count=}.")
    hit_scores = np.sort(np.concatenate([outcome.lesion_scores for outcome in outcomes]))
    false_positive_scores = np.sort(np.concatenate([outcome.false_positive_scores for outcome in normal_outcomes]))
    thresholds = np.unique(np.concatenate([hit_scores[np.isfinite(hit_scores)], false_positive_scores, [np.inf]]))[::-1]
    false_positive_counts = len(false_positive_scores) - np.searchsorted(false_positive_scores, thresholds)
    hit_counts = lesion_count - np.searchsorted(hit_scores, thresholds)
    return FrocCurve(thresholds, false_positive_counts / normal_count, hit_counts / lesion_count)
