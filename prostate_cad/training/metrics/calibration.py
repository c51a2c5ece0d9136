"""Calibration of predicted likelihoods: Brier score and reliability bins."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from prostate_cad.imaging.volume import Array


@dataclass(frozen=True)
class CalibrationBin:
    lower_edge: float
    upper_edge: float
    count: int
    mean_likelihood: float
    positive_fraction: float


def compute_brier_score(labels: ArrayLike, likelihoods: ArrayLike) -> float:
    return float(np.mean((_to_probabilities(likelihoods) - np.asarray(labels, bool)) ** 2))


def compute_calibration_bins(labels: ArrayLike, likelihoods: ArrayLike, bin_count: int = 5) -> list[CalibrationBin]:
    """Return the non-empty bins among `bin_count` bins of equal width. A bin includes its lower edge."""
    is_positive, probabilities = np.asarray(labels, bool), _to_probabilities(likelihoods)
    bin_indices = np.digitize(probabilities, np.arange(1, bin_count) / bin_count)
    return [
        CalibrationBin(
            lower_edge=bin_index / bin_count,
            upper_edge=(bin_index + 1) / bin_count,
            count=int(np.count_nonzero(bin_indices == bin_index)),
            mean_likelihood=float(probabilities[bin_indices == bin_index].mean()),
            positive_fraction=float(is_positive[bin_indices == bin_index].mean()),
        )
        for bin_index in np.unique(bin_indices).tolist()
    ]


def _to_probabilities(likelihoods: ArrayLike) -> Array:
    values = np.asarray(likelihoods, float)
    values = np.where(np.isneginf(values), 0.0, values)  # A study without candidates scores -inf.
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"`likelihoods` must be between 0 and 1, not {values.min()} to {values.max()}.")
    return values
