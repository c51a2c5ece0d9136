"""95% percentile intervals and paired tests. Patients are resampled by stratum, so every resample has both classes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from prostate_cad.imaging.volume import Array

RESAMPLE_COUNT = 2000
_PERCENTILES = (2.5, 97.5)


class BootstrapSample(Protocol):
    @property
    def patient(self) -> str: ...

    @property
    def stratum(self) -> Hashable: ...


S = TypeVar("S", bound=BootstrapSample)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float  # The field names are keys of `report.json`.
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True, eq=False)
class ConfidenceBand:
    """Pointwise confidence intervals for several values, such as the points of a curve."""

    values: Array
    lower_bounds: Array
    upper_bounds: Array

    def to_estimates(self) -> list[Estimate]:
        return [Estimate(*row) for row in np.c_[self.values, self.lower_bounds, self.upper_bounds].tolist()]


@dataclass(frozen=True)
class PairedDifference:
    estimate: Estimate
    """The first detector's statistic minus the second's."""
    p_value: float
    """The two-sided p-value."""


def compute_confidence_band(
    studies: Sequence[S],
    compute_statistic: Callable[[Sequence[S]], ArrayLike],
    *,
    resample_count: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> ConfidenceBand:
    values = np.asarray(compute_statistic(studies), float)
    resamples = _resample_indices(studies, resample_count, seed)
    samples = np.array([compute_statistic([studies[index] for index in indices]) for indices in resamples], float)
    return ConfidenceBand(values, *np.percentile(samples, _PERCENTILES, axis=0))


def compute_bootstrap_estimate(
    studies: Sequence[S],
    compute_statistic: Callable[[Sequence[S]], float],
    *,
    resample_count: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> Estimate:
    band = compute_confidence_band(studies, compute_statistic, resample_count=resample_count, seed=seed)
    return band.to_estimates()[0]


def compare_statistics(
    first_studies: Sequence[S],
    second_studies: Sequence[S],
    compute_values: Callable[[Sequence[S]], ArrayLike],
    *,
    resample_count: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> list[PairedDifference]:
    """Run a paired bootstrap test. Both inputs must list the same studies in the same order."""
    if [study.patient for study in first_studies] != [study.patient for study in second_studies]:
        raise ValueError("`first_studies` and `second_studies` must have the same patients in the same order.")

    def compute_differences(indices: Sequence[int]) -> Array:
        first_values, second_values = (
            compute_values([studies[index] for index in indices]) for studies in (first_studies, second_studies)
        )
        # Rounding error must not break a tie.
        return np.atleast_1d(np.subtract(first_values, second_values).round(12))

    samples = np.array(
        [compute_differences(indices) for indices in _resample_indices(first_studies, resample_count, seed)]
    )
    band = ConfidenceBand(compute_differences(range(len(first_studies))), *np.percentile(samples, _PERCENTILES, axis=0))
    tail_counts = np.minimum((samples <= 0).sum(axis=0), (samples >= 0).sum(axis=0))
    p_values = np.minimum(2 * (tail_counts + 1) / (resample_count + 1), 1)
    return list(map(PairedDifference, band.to_estimates(), p_values.tolist()))


def compare_statistic(
    first_studies: Sequence[S],
    second_studies: Sequence[S],
    compute_value: Callable[[Sequence[S]], float],
    *,
    resample_count: int = RESAMPLE_COUNT,
    seed: int = 0,
) -> PairedDifference:
    return compare_statistics(first_studies, second_studies, compute_value, resample_count=resample_count, seed=seed)[0]


def _resample_indices(studies: Sequence[BootstrapSample], resample_count: int, seed: int) -> Iterator[list[int]]:
    """Yield each resample's indices into `studies`. The sampled patients do not depend on the order of `studies`."""
    indices_by_patient: dict[str, list[int]] = defaultdict(list)
    for index, study in enumerate(studies):
        indices_by_patient[study.patient].append(index)
    strata: dict[frozenset[Hashable], list[list[int]]] = defaultdict(list)
    for _, study_indices in sorted(indices_by_patient.items()):
        strata[frozenset(studies[index].stratum for index in study_indices)].append(study_indices)
    rng = np.random.default_rng(seed)
    for _ in range(resample_count):
        yield [
            index
            for patient_groups in strata.values()
            for patient_index in rng.integers(len(patient_groups), size=len(patient_groups)).tolist()
            for index in patient_groups[patient_index]
        ]
