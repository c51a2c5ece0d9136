"""Tests of `train` and `evaluate` on a small data set of real, cropped cases."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from prostate_cad.detection.classifiers import LinearClassifier
from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.detection.segmentation.segmenter import hash_patient_id
from prostate_cad.training import two_stage
from prostate_cad.training.cases import find_cases
from prostate_cad.training.evaluation.scoring import cross_validate_detector
from prostate_cad.training.feature_store import FeatureStore
from prostate_cad.training.recipes import get_training_config
from prostate_cad.training.train import select_variants
from tests.support.command import run_cli

POSITIVE_CASES = ("0018", "0031", "0035", "0040")
NEGATIVE_CASES = ("0017", "0021", "0022", "0023")


def create_dataset(real_data_directory, directory, case_numbers):
    """Link cases under new names, so that they are outside the default model's training set."""
    for case_number in case_numbers:
        case_directory = directory / f"case-{case_number}"
        case_directory.mkdir(parents=True)
        for name in ("t2.nii.gz", "adc.nii.gz", "dwi.nii.gz", "lesions.nii.gz", "acquisition.json"):
            (case_directory / name).symlink_to(real_data_directory / f"cases/ProstateX-{case_number}" / name)
    return directory


def read_report_tables(directory):
    return {table["title"]: table["rows"] for table in json.loads((directory / "report.json").read_text())["tables"]}


@pytest.fixture(scope="module")
def training_directory(real_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    create_dataset(real_data_directory, directory / "cases", POSITIVE_CASES + NEGATIVE_CASES)
    arguments = ("--out", directory / "bundle", "--cache", directory / "cache", "--folds", 4)
    cli_result = run_cli("train", directory / "cases", *arguments)
    assert cli_result.exit_code == 0, cli_result.stderr
    return directory


def test_train_fits_detectors_only_for_available_sequences(training_directory):
    bundle = Bundle.load(training_directory / "bundle")
    assert [sorted(detector.sequences) for detector in bundle.detectors] == [["diffusion", "t2"]]
    assert (bundle.training_data.studies, bundle.detectors[0].prevalence) == (8, 0.5)
    assert hash_patient_id("case-0018") in bundle.training_data.patient_keys


def test_train_report_compares_with_untrained_rule_and_default_model(training_directory):
    tables = read_report_tables(training_directory / "bundle")
    rows = {row["Detector"]: row for row in tables["Detection"]}
    assert set(rows) == {"Both stages", "First stage", "Untrained rule"}
    assert rows["Both stages"]["Sensitivity at 1 FP"]["value"] >= 0.75
    assert tables["On patients new to the shipped model"][1]["Patients"] == 8


def test_detect_uses_trained_bundle(training_directory, real_data_directory, tmp_path):
    case_directory = real_data_directory / "cases/ProstateX-0000"
    cli_result = run_cli("detect", case_directory, "--out", tmp_path, "--model-dir", training_directory / "bundle")
    assert cli_result.exit_code == 0
    assert json.loads((tmp_path / "result.json").read_text())["model"]["name"] == "site"


def test_train_reuses_cache_and_reproduces_bundle(training_directory, tmp_path):
    mtimes_ns = {path: path.stat().st_mtime_ns for path in (training_directory / "cache").rglob("*.joblib")}
    arguments = ("--out", tmp_path, "--cache", training_directory / "cache", "--no-report")
    assert run_cli("train", training_directory / "cases", *arguments).exit_code == 0
    assert {path: path.stat().st_mtime_ns for path in (training_directory / "cache").rglob("*.joblib")} == mtimes_ns
    assert Bundle.load(tmp_path).version == Bundle.load(training_directory / "bundle").version


def test_evaluate_excludes_training_patients_of_bundle(training_directory, real_data_directory, tmp_path):
    arguments = (
        "--model-dir",
        training_directory / "bundle",
        "--out",
        tmp_path,
        "--cache",
        training_directory / "cache",
    )
    cli_result = run_cli("evaluate", training_directory / "cases", *arguments)
    assert cli_result.exit_code == 2
    assert "not trained on" in cli_result.stderr
    mixed_dataset = create_dataset(real_data_directory, tmp_path / "mixed", ("0018", "0046", "0024"))
    assert run_cli("evaluate", mixed_dataset, *arguments).exit_code == 0
    assert {row["Case"] for row in read_report_tables(tmp_path)["Cases"]} == {"case-0046", "case-0024"}


def test_cross_validation_excludes_held_out_patients_from_every_fit(training_directory, monkeypatch):
    dataset_directory = training_directory / "cases"
    config = get_training_config("default")
    feature_store = FeatureStore(
        config,
        find_cases(dataset_directory),
        dataset_directory,
        training_directory / "bundle",
        training_directory / "cache",
    )
    variant = config.recipe.variants[-1]
    training_studies, held_out_flags = set(), []
    fit_voxel_model, fit_region_model = two_stage.fit_voxel_model, two_stage.fit_region_model

    def wrap_fit_function(fit_model, get_study):
        return lambda config, training_inputs: (
            training_studies.update(map(get_study, training_inputs)) or fit_model(config, training_inputs)
        )

    def check_held_out(config, detector, study):
        held_out_flags.append(study not in training_studies and len(training_studies) == 7)
        training_studies.clear()

    monkeypatch.setattr(two_stage, "fit_voxel_model", wrap_fit_function(fit_voxel_model, lambda study: study))
    monkeypatch.setattr(
        two_stage, "fit_region_model", wrap_fit_function(fit_region_model, lambda proposals: proposals.study)
    )
    monkeypatch.setattr("prostate_cad.training.evaluation.scoring.evaluate_study", check_held_out)
    cross_validate_detector(feature_store, variant, feature_store.get_studies(variant), fold_count=None)
    assert held_out_flags == [True] * 8


def test_fit_detector_selects_alternative_learner_when_primary_fails_validation(training_directory):
    def fit_constant_classifier(samples):
        return LinearClassifier(("large",), np.zeros(1), 10.0)

    dataset_directory, default_config = training_directory / "cases", get_training_config("default")
    failing_config = replace(
        default_config,
        fit_region_classifier=fit_constant_classifier,
        alternative_region_learners=(default_config.fit_region_classifier,),
    )
    feature_store = FeatureStore(
        failing_config,
        find_cases(dataset_directory),
        dataset_directory,
        training_directory / "bundle",
        training_directory / "cache",
    )
    variant = default_config.recipe.variants[-1]
    detector, _ = two_stage.fit_detector(failing_config, variant, feature_store.get_studies(variant))
    assert "capped_peak" in detector.region_classifier.features


@pytest.mark.parametrize(("ktrans_count", "variant_count"), [(4, 1), (5, 2)])
def test_select_variants_omits_variant_with_too_few_patients(ktrans_count, variant_count):
    def create_studies(count_per_class):
        return [
            SimpleNamespace(
                case=SimpleNamespace(patient=f"{has_cancer}-{patient_index}"),
                ground_truth=SimpleNamespace(is_significant=has_cancer),
                samples=SimpleNamespace(labels=np.array([has_cancer])),
            )
            for has_cancer in (True, False)
            for patient_index in range(count_per_class)
        ]

    config = get_training_config("default")
    ktrans_variant, base_variant = config.recipe.variants
    studies_by_variant = {ktrans_variant: create_studies(ktrans_count), base_variant: create_studies(9)}
    feature_store = SimpleNamespace(config=config, get_studies=studies_by_variant.get)
    assert select_variants(feature_store) == [ktrans_variant, base_variant][-variant_count:]


def test_train_lists_excluded_cases_without_report(real_data_directory, tmp_path):
    dataset_directory = create_dataset(
        real_data_directory, tmp_path / "cases", (*POSITIVE_CASES, *NEGATIVE_CASES[1:], "0028")
    )
    # Case 0028 has a single b-value, so its ADC map cannot be computed from the DWI.
    (dataset_directory / "case-0028/adc.nii.gz").unlink()
    (dataset_directory / "case-0018/lesions.nii.gz").unlink()
    (dataset_directory / "cases.csv").write_text("case,isup\ncase-0018,2\n")
    arguments = ("--out", tmp_path / "out", "--cache", tmp_path / "cache", "--no-report")
    cli_result = run_cli("train", dataset_directory, *arguments)
    assert cli_result.exit_code == 0, cli_result.stderr
    assert "(case-0028): The diffusion series is missing" in cli_result.stderr
    assert "(case-0018): Its cancer has no mask or mark" in cli_result.stderr


def test_train_reports_case_and_file_of_corrupt_mask(real_data_directory, tmp_path):
    dataset_directory = create_dataset(real_data_directory, tmp_path / "cases", ("0018", "0017"))
    (dataset_directory / "case-0018/lesions.nii.gz").unlink()
    (dataset_directory / "case-0018/lesions.nii.gz").write_text("no image")
    cli_result = run_cli("train", dataset_directory, "--out", tmp_path / "out", "--cache", tmp_path / "cache")
    assert cli_result.exit_code == 2
    assert "case-0018, lesions.nii.gz cannot be read" in cli_result.stderr


def test_train_rejects_too_few_cases_and_reports_minimum(real_data_directory, tmp_path):
    dataset_directory = create_dataset(real_data_directory, tmp_path / "cases", ("0018", "0017", "0021"))
    cli_result = run_cli("train", dataset_directory, "--out", tmp_path / "out", "--cache", tmp_path / "cache")
    assert cli_result.exit_code == 2
    assert "requires 3 patients with a located cancer" in cli_result.stderr
    assert not (tmp_path / "out").exists()
