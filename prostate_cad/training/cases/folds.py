"""Stratified cross-validation splits, grouped by patient."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from prostate_cad.errors import UserError
from prostate_cad.training.cases.case import LabelledCase

StratumKey = Callable[[LabelledCase], Hashable]


@dataclass(frozen=True)
class Fold:
    train_cases: tuple[LabelledCase, ...]
    test_cases: tuple[LabelledCase, ...]


def _get_significance(case: LabelledCase) -> Hashable:
    return case.significant


def assign_folds(
    cases: Sequence[LabelledCase], fold_count: int, *, seed: int = 0, get_stratum: StratumKey = _get_significance
) -> dict[str, int]:
    """Return each patient's fold index. Fold sizes differ by at most one patient, overall and in every stratum.

    The result depends on the patient IDs and `seed`, not on the order of `cases`.
    """
    strata_by_patient: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        strata_by_patient[case.patient].add(repr(get_stratum(case)))

    def get_sort_key(patient: str) -> tuple[list[str], bytes]:
        return sorted(strata_by_patient[patient]), hashlib.sha256(f"{seed}/{patient}".encode()).digest()

    return {patient: index % fold_count for index, patient in enumerate(sorted(strata_by_patient, key=get_sort_key))}


def split_by_patient(
    cases: Sequence[LabelledCase],
    fold_count: int | None = None,
    *,
    seed: int = 0,
    get_stratum: StratumKey = _get_significance,
) -> list[Fold]:
    """Return `fold_count` stratified folds; leave-one-patient-out if it is None or exceeds the patient count."""
    patient_count = len({case.patient for case in cases})
    fold_count = patient_count if fold_count is None else min(fold_count, patient_count)
    if fold_count < 2:
        raise UserError(
            f"Cross-validation requires at least two patients and two folds, not {patient_count} and {fold_count}."
        )
    fold_by_patient = assign_folds(cases, fold_count, seed=seed, get_stratum=get_stratum)
    return [
        Fold(
            train_cases=tuple(case for case in cases if fold_by_patient[case.patient] != fold_index),
            test_cases=tuple(case for case in cases if fold_by_patient[case.patient] == fold_index),
        )
        for fold_index in range(fold_count)
    ]
