from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from prostate_cad.detection.recipes import litjens
from prostate_cad.training import two_stage
from prostate_cad.training.cases import Mark
from prostate_cad.training.experiments.litjens import cross_validation, importance, run_experiments, targets
from prostate_cad.training.experiments.litjens.radiologists import PairedScore, compute_sensitivity_at_pirads
from prostate_cad.training.metrics import GroundTruth, Lesion
from tests.support.litjens import create_feature_store


@pytest.fixture(scope="module")
def feature_store(real_data_directory, tmp_path_factory):
    return create_feature_store(real_data_directory, tmp_path_factory.mktemp("cache"), (litjens.BIPARAMETRIC_VARIANT,))


def test_leave_one_patient_out_excludes_test_patient_from_both_stages(feature_store, tmp_path, monkeypatch):
    """Record the training patients of each stage; the second stage inherits those of its input likelihoods."""
    studies = feature_store.get_studies(litjens.BIPARAMETRIC_VARIANT)
    training_patients, patients_by_proposals, evaluated_patients = {}, {}, []

    def fit_voxel_model(config, training_studies):
        training_patients["voxels"] = {study.case.patient for study in training_studies}
        return two_stage.fit_voxel_model(config, training_studies)

    def fit_region_model(config, training_proposals):
        keys = [
            (proposals.study.case.patient, proposals.peak_likelihoods.tobytes()) for proposals in training_proposals
        ]
        training_patients["regions"] = set().union(*(patients_by_proposals[key] | {key[0]} for key in keys))
        return two_stage.fit_region_model(config, training_proposals)

    def build_proposals(recipe, study, *maps):
        proposals, patient = two_stage.build_proposals(recipe, study, *maps), study.case.patient
        patients_by_proposals[patient, proposals.peak_likelihoods.tobytes()] = training_patients["voxels"]
        assert patient not in training_patients["voxels"] | training_patients.get("regions", set())
        if "regions" in training_patients:
            assert len(training_patients["voxels"]) == len(studies) - 1
            evaluated_patients.append(patient)
        return proposals

    spies = {spy.__name__: spy for spy in (fit_voxel_model, fit_region_model, build_proposals)}
    monkeypatch.setattr(cross_validation, "two_stage", SimpleNamespace(**vars(two_stage) | spies))
    monkeypatch.setattr(cross_validation, "_ALTERNATIVE_LEARNERS", {})
    cross_validation.run_leave_one_patient_out(replace(feature_store, cache_directory=tmp_path), studies)
    assert sorted(evaluated_patients) == sorted(study.case.patient for study in studies)


def test_run_experiments_reports_every_experiment_and_cohort_counts(feature_store, tmp_path, monkeypatch):
    monkeypatch.setattr(importance, "TREES_PER_FEATURE", 1)
    monkeypatch.setattr(importance, "TREES_PER_SEQUENCE", 2)
    run_experiments(feature_store, tmp_path, resample_count=20)
    html = (tmp_path / "report.html").read_text()
    assert "8 studies: 4 with high-grade cancer (ISUP 2 or more), 1 with ISUP 1, and 3" in html
    for fragment in ("GentleBoost", "PI-RADS 4 or more", "adc_symmetry", "Voxels, by sequence"):
        assert fragment in html


@pytest.mark.parametrize(("mark_count", "expected_lesion_count"), [(1, 1), (2, 0)])
def test_targets_include_isup_1_in_any_cancer_but_not_in_high_grade(mark_count, expected_lesion_count):
    study = SimpleNamespace(
        ground_truth=GroundTruth("case", "patient", False, low_grade_lesions=(Lesion(np.zeros(3)),) * mark_count),
        case=SimpleNamespace(significant=False, isup=1, marks=(Mark((0, 0, 0), False),) * mark_count),
    )
    assert targets.get_high_grade_target(study) is None
    assert targets.get_any_cancer_target(study).is_significant
    assert len(targets.get_any_cancer_target(study).lesions) == expected_lesion_count


@pytest.mark.parametrize(("threshold", "expected_sensitivity"), [(5, 1 / 3), (4, 2 / 3), (2, 1)])
def test_compute_sensitivity_at_pirads_uses_radiologist_specificity(threshold, expected_sensitivity):
    score_rows = [(True, 0.9, 5), (False, 0.8, 4), (True, 0.7, 3), (False, 0.4, 2), (True, 0.1, 4)]
    paired_scores = [PairedScore("patient", *score_row) for score_row in score_rows]
    assert compute_sensitivity_at_pirads(paired_scores, threshold) == pytest.approx(expected_sensitivity)
