from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.detection.pipeline import detect_lesions
from prostate_cad.detection.preprocessing import preprocess_scan
from prostate_cad.detection.recipes import litjens
from prostate_cad.detection.recipes.recipe import FeatureMaps
from prostate_cad.imaging.case_directory import read_case_directory
from prostate_cad.imaging.volume import Grid, Volume, read_volume
from prostate_cad.training.cases import LabelledCase, Mark
from prostate_cad.training.cases.images import CaseDirectory
from prostate_cad.training.metrics import compute_roc
from prostate_cad.training.recipes.litjens import sample_voxels
from prostate_cad.training.two_stage import fit_detector
from tests.support.litjens import create_feature_store

GRID = Grid.create_axial((7, 30, 30), (3.0, 1.0, 1.0))


def sample_synthetic_case(isup, mark_lps=(15.0, 15.0, 9.0)):
    """Sample a case in which ADC equals x, Ktrans equals y, and the gland is x >= 12."""
    z, y, x = np.indices(GRID.shape)
    features = FeatureMaps(Volume(x >= 12, GRID), x >= 12, {"adc": x, "ktrans": y, "z": z})
    case = LabelledCase(
        "case", "patient", CaseDirectory(Path()), isup=isup, is_significant_by_grade=isup >= 2,
        marks=(Mark(mark_lps, isup >= 2),),
    )  # fmt: skip
    return sample_voxels(features, case, np.random.default_rng(0))


def test_sample_voxels_selects_low_adc_high_ktrans_gland_voxels_near_mark():
    samples = sample_synthetic_case(isup=3)
    x, y, z = samples.table.values()
    assert samples.labels.all()
    assert (x.min(), x.max(), y.min()) == (12, 15, 15)
    assert np.sqrt((x - 15) ** 2 + (y - 15) ** 2 + (3 * z - 9) ** 2).max() == 5


def test_sample_voxels_takes_negatives_only_from_cancer_free_patients():
    assert sample_synthetic_case(isup=0).labels.tolist() == [False] * 300
    assert len(sample_synthetic_case(isup=1).labels) == 0


def test_sample_voxels_returns_no_samples_for_mark_outside_gland():
    assert len(sample_synthetic_case(isup=3, mark_lps=(2.0, 15.0, 9.0)).labels) == 0


@pytest.fixture(scope="module")
def feature_store(real_data_directory, tmp_path_factory):
    variants = (litjens.KTRANS_VARIANT, litjens.BIPARAMETRIC_VARIANT)
    return create_feature_store(real_data_directory, tmp_path_factory.mktemp("cache"), variants)


@pytest.fixture(scope="module")
def held_out_study(real_data_directory):
    case_directory = real_data_directory / "cases" / "ProstateX-0000"
    scan = replace(read_case_directory(case_directory), ktrans=None)
    return scan, read_volume(case_directory / "zones.nii.gz"), read_volume(case_directory / "lesions.nii.gz")


def test_compute_voxel_features_uses_only_variant_sequences(feature_store, held_out_study):
    scan, zones, _ = held_out_study
    preprocessed_scan = preprocess_scan(scan, zones, litjens.RECIPE.input_sequences, should_correct_motion=False)
    all_features, dce_features, ktrans_features, biparametric_features = (
        litjens.compute_voxel_features(preprocessed_scan, variant, feature_store.get_reference())
        for variant in litjens.RECIPE.variants
    )
    assert len(all_features.maps) == 4 + 5 + 4 + 30 + 5  # The five feature types of Table I.
    assert all_features.maps.keys() - dce_features.maps.keys() == {"t2_map"}
    assert ktrans_features.maps.keys() - biparametric_features.maps.keys() == {"ktrans", "ktrans_blob"}
    assert not [name for name in ktrans_features.maps if name.startswith(("kep", "tau", "late"))]
    assert np.isfinite(list(all_features.maps.values())).all()

    is_peripheral = all_features.zones.voxels[all_features.search_mask] == 1
    assert compute_roc(is_peripheral, all_features.table["peripheral_zone"]).auc > 0.85
    t2_ms = all_features.table["t2_map"]
    assert 40 < np.median(t2_ms[~is_peripheral]) < np.median(t2_ms[is_peripheral]) < 200


def test_detectors_trained_on_marks_analyse_study_with_and_without_dce(feature_store, held_out_study):
    scan, _, lesions = held_out_study
    recipe, default_bundle = feature_store.config.recipe, Bundle.load()
    detectors = tuple(
        fit_detector(feature_store.config, variant, feature_store.get_studies(variant))[0]
        for variant in recipe.variants
    )
    bundle = replace(default_bundle, recipe=recipe, reference=feature_store.get_reference(), detectors=detectors)
    result_with_dce, result_without_dce = detect_lesions(scan, bundle), detect_lesions(replace(scan, dce=None), bundle)

    assert result_with_dce.methods["input_function"] == "reference tissue"
    assert result_without_dce.methods["sequences"] == "t2, diffusion"
    assert "trained without" in " ".join(result_without_dce.warnings)
    gland_mask = result_with_dce.maps.zones.voxels > 0
    cancer_mask = lesions.resample(scan.t2.grid, nearest=True).voxels > 0
    likelihood = result_with_dce.maps.likelihood.voxels  # Trained on four cancers: not an accuracy test.
    assert likelihood[gland_mask & cancer_mask].mean() > likelihood[gland_mask & ~cancer_mask].mean()
