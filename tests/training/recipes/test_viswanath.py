"""Training, experiments and serving of the Viswanath recipe on real cases."""

import json
from dataclasses import replace

import numpy as np
import pytest

from prostate_cad.detection.model.bundle import Bundle, get_default_bundle_directory
from prostate_cad.detection.pipeline import detect_lesions
from prostate_cad.dicom.parsing.encoding import read_attributes
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.training.cases import find_cases
from prostate_cad.training.experiments import viswanath as experiments
from prostate_cad.training.feature_store import FeatureStore
from prostate_cad.training.recipes.viswanath import TRAINING_CONFIG
from prostate_cad.training.train import train_bundle
from tests.support.service import Service

TRAINING_CASE_NAMES = [f"ProstateX-00{number:02}" for number in (0, 5, 12, 15, 7, 9, 10)]


@pytest.fixture(scope="module")
def feature_store(real_data_directory, tmp_path_factory):
    cases = [case for case in find_cases(real_data_directory) if case.name in TRAINING_CASE_NAMES]
    return FeatureStore(
        TRAINING_CONFIG, cases, real_data_directory, get_default_bundle_directory(), tmp_path_factory.mktemp("cache")
    )


@pytest.fixture(scope="module")
def bundle_directory(feature_store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle")
    train_bundle(feature_store, directory, "seven-patients")
    return directory


def test_service_analyses_held_out_study_without_diffusion(bundle_directory, unpack_archive, tmp_path):
    paths = (path for path in unpack_archive("dicom/ProstateX-0001").rglob("*") if path.is_file())
    headers = {path: read_attributes(path) for path in paths}
    uploaded_paths = [path for path, header in headers.items() if "EP" not in header.ScanningSequence]
    assert 0 < len(uploaded_paths) < len(headers)
    with Service(tmp_path, MODEL_DIR=bundle_directory) as service:
        service.upload_files(*uploaded_paths).raise_for_status()
        result = service.wait_for_result(headers[uploaded_paths[0]].StudyInstanceUID)
    assert result["model"]["recipe"] == "viswanath"
    assert set(result["series"]) == {"t2", "dce"}
    assert result["gland"]["volume_ml"] == pytest.approx(28, rel=0.6)  # The radiologist's measurement.
    assert 0 < result["likelihood"] < 1
    assert all(candidate["adc_mean"] is None for candidate in result["candidates"])


def test_detect_lesions_rejects_study_without_dce(bundle_directory, feature_store):
    scan = feature_store.cases[0].read_scan(frozenset({MrSequence.T2}))
    with pytest.raises(NotAnalysableError, match="DCE"):
        detect_lesions(scan, Bundle.load(bundle_directory))


def test_features_are_invariant_to_dce_axis_direction_and_scale(feature_store):
    (variant,) = TRAINING_CONFIG.recipe.variants
    preprocessed_scan = feature_store.preprocess_case(feature_store.cases[0])
    dce, reversed_box = preprocessed_scan.scan.dce, (slice(None, None, -1),) * 3
    flipped_dce = replace(dce, frames=4 * dce.frames[:, *reversed_box], grid=dce.grid.crop(reversed_box))
    original_features, flipped_features = (
        TRAINING_CONFIG.recipe.compute_voxel_features(
            replace(preprocessed_scan, scan=replace(preprocessed_scan.scan, dce=series)),
            variant,
            feature_store.get_reference(),
        )
        for series in (dce, flipped_dce)
    )
    assert len(original_features.maps) == 14
    for name in ("t2_sobel_kirsch", "dce_20_s"):
        assert (
            np.corrcoef(
                *(
                    features.maps[name][original_features.search_mask]
                    for features in (original_features, flipped_features)
                )
            )[0, 1]
            > 0.9
        )


def test_run_experiments_compares_both_cohorts_with_paper(feature_store, tmp_path, monkeypatch):
    monkeypatch.setattr(experiments, "MAX_SIMULATED_SECTIONS", 1)
    monkeypatch.setattr(experiments, "RESAMPLE_COUNT", 20)
    experiments.run_experiments(feature_store, tmp_path, run_count=2)
    dce_table, dce_comparison_table, ktrans_table, _, registration_table = json.loads(
        (tmp_path / "report.json").read_text()
    )["tables"]
    for table in (dce_table, ktrans_table):
        assert [row["Paper's AUC"] for row in table["rows"]] == [
            0.704, 0.682, 0.724, 0.748, 0.815, 0.659, 0.752, None,
        ]  # fmt: skip
    assert len(dce_comparison_table["rows"]) == 7
    errors_mm = {row["Method"]: row["Mean"] for row in registration_table["rows"]}
    assert errors_mm["COFEMI, reference outline"] < errors_mm["The best affine map"]
