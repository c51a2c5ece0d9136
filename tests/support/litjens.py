"""A reduced litjens recipe for tests: few patients, small forests and the network segmenter."""

from dataclasses import replace
from functools import partial

from prostate_cad.detection.model.bundle import get_default_bundle_directory
from prostate_cad.detection.segmentation.registry import NETWORK_METHOD
from prostate_cad.training.cases import find_cases
from prostate_cad.training.feature_store import FeatureStore
from prostate_cad.training.learners import fit_random_forest
from prostate_cad.training.recipes.litjens import TRAINING_CONFIG

CANCER_CASES, LOW_GRADE_CASES, NORMAL_CASES = ("0026", "0031", "0037", "0046"), ("0019",), ("0017", "0021", "0023")


def create_feature_store(real_data_directory, cache_directory, variants):
    """Create a feature store whose cases have point marks and grades, but no masks."""
    cases = [
        replace(case, zones_file=None, lesions_file=None)
        for case in find_cases(real_data_directory)
        if case.name.endswith(CANCER_CASES + LOW_GRADE_CASES + NORMAL_CASES)
    ]
    fit_small_forest = partial(fit_random_forest, tree_count=10)
    recipe = replace(TRAINING_CONFIG.recipe, gland_method=NETWORK_METHOD, variants=variants)
    training_config = replace(
        TRAINING_CONFIG, recipe=recipe, fit_voxel_classifier=fit_small_forest, fit_region_classifier=fit_small_forest
    )
    return FeatureStore(training_config, cases, real_data_directory, get_default_bundle_directory(), cache_directory)
