from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_cad.errors import UserError
from prostate_cad.training.cases import LabelledCase, assign_folds, split_by_patient
from prostate_cad.training.cases.images import CaseDirectory


def create_cases(patient_ids):
    """Return one case per entry of `patient_ids`. Every third patient has cancer."""
    return [
        LabelledCase(
            str(study_index), str(patient_id), CaseDirectory(Path()), is_significant_by_grade=patient_id % 3 == 0
        )
        for study_index, patient_id in enumerate(patient_ids)
    ]


@given(st.lists(st.integers(0, 30)), st.integers(2, 7) | st.none())
def test_split_by_patient_tests_each_study_once_without_patient_leakage(patient_ids, fold_count):
    cases = create_cases([0, 1, *patient_ids])
    folds = split_by_patient(cases, fold_count)
    assert sorted(case.name for fold in folds for case in fold.test_cases) == sorted(case.name for case in cases)
    for fold in folds:
        assert fold.test_cases
        assert len(fold.train_cases) + len(fold.test_cases) == len(cases)
        assert {case.patient for case in fold.train_cases}.isdisjoint(case.patient for case in fold.test_cases)


def test_split_by_patient_stratifies_by_significance():
    for fold in split_by_patient(create_cases(range(30)), 5):
        assert sorted(case.significant for case in fold.test_cases) == [False] * 4 + [True] * 2


def test_assign_folds_depends_on_seed_but_not_case_order():
    cases = create_cases(range(30))
    assert assign_folds(cases, 5) == assign_folds(cases[::-1], 5) != assign_folds(cases, 5, seed=1)


def test_split_by_patient_rejects_single_patient():
    with pytest.raises(UserError, match="two patients"):
        split_by_patient(create_cases([4, 4]), 5)
