"""Training of a model bundle from labelled cases."""

import shutil
import textwrap
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np

from prostate_cad.detection.classifiers import FeatureTable
from prostate_cad.detection.model.bundle import list_segmenter_files, write_bundle
from prostate_cad.detection.model.manifest import TrainingData
from prostate_cad.detection.segmentation.registry import get_segmenter_class
from prostate_cad.detection.segmentation.segmenter import hash_patient_id
from prostate_cad.errors import UserError
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.feature_store import FeatureStore, Variant
from prostate_cad.training.learners import SEED, Samples
from prostate_cad.training.two_stage import MIN_PATIENTS, build_region_samples, fit_detector, has_min_patient_count

PREFERRED_MIN_PATIENTS = 5
"""The patient count per class below which a variant must not take precedence over one trained on more patients."""
_SELF_TEST_SAMPLE_COUNT = 64
_MAX_NAME_LIST_LENGTH = 120


def select_variants(store: FeatureStore) -> list[Variant]:
    """Return the trainable variants with `PREFERRED_MIN_PATIENTS` per class, or all of them if none has that many."""
    trainable_variants = list_trainable_variants(store)
    preferred_variants = [
        variant
        for variant in trainable_variants
        if has_min_patient_count(store.get_studies(variant), PREFERRED_MIN_PATIENTS)
    ]
    return preferred_variants or trainable_variants


def list_trainable_variants(store: FeatureStore) -> list[Variant]:
    """Return the variants with `MIN_PATIENTS` per class. Raise UserError if there is none."""
    variants = store.config.recipe.variants
    trainable_variants = [variant for variant in variants if has_min_patient_count(store.get_studies(variant))]
    if not trainable_variants:
        raise UserError(
            f"Too few cases: the {store.config.recipe.name} recipe requires {MIN_PATIENTS} "
            f"patients with a located cancer and {MIN_PATIENTS} without cancer. "
            f"{len(store.get_studies(variants[-1]))} cases can be used.\n{format_exclusions(store)}"
        )
    return trainable_variants


def format_exclusions(store: FeatureStore) -> str:
    """Return one line per reason for which cases are fully or partly excluded from the smallest variant."""
    variant = store.config.recipe.variants[-1]
    unlocated_reason = "Its cancer has no mask or mark in or near the gland, so it has no positive samples."
    reasons = {
        study.case.name: unlocated_reason
        for study in store.get_studies(variant)
        if study.ground_truth.is_significant and not study.samples.labels.any()
    }
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    for name, reason in (reasons | store.get_exclusion_reasons(variant)).items():
        names_by_reason[reason].append(name)
    return "".join(
        f"Fully or partly excluded, {len(case_names)} of {len(store.cases)} "
        f"({textwrap.shorten(', '.join(case_names), _MAX_NAME_LIST_LENGTH, placeholder=' ...')}): {reason}\n"
        for reason, case_names in names_by_reason.items()
    )


def train_bundle(
    store: FeatureStore, bundle_directory: Path, name: str, extra_segmenters: Collection[str] = ()
) -> None:
    """Write a bundle with one detector per selected variant, plus `extra_segmenters` for the `segment` command."""
    detectors, self_test_inputs = [], []
    cases_by_name: dict[str, LabelledCase] = {}
    for variant in select_variants(store):
        studies = store.get_studies(variant)
        detector, proposals = fit_detector(store.config, variant, studies, store.on_progress)
        detectors.append(detector)
        self_test_inputs.append(_build_self_test_inputs(Samples.concatenate([study.samples for study in studies])))
        region_samples = Samples.concatenate(
            [build_region_samples(store.config, study_proposals) for study_proposals in proposals]
        )
        if not region_samples.labels.any():
            raise UserError(
                f"Too few cases: the first stage detects no cancer in {len(proposals)} held-out studies, "
                "so the second stage has no positive samples."
            )
        self_test_inputs.append(_build_self_test_inputs(region_samples))
        cases_by_name |= {study.case.name: study.case for study in studies}
    training_data = TrainingData(
        studies=len(cases_by_name),
        significant_studies=sum(bool(case.significant) for case in cases_by_name.values()),
        patient_keys=sorted({hash_patient_id(case.patient) for case in cases_by_name.values()}),
    )
    reference = store.get_reference()
    bundle_directory.mkdir(parents=True, exist_ok=True)
    if not bundle_directory.samefile(store.segmenter_directory):
        extra_file_names = (get_segmenter_class(method).FILE_NAME for method in extra_segmenters)
        for file_name in {*list_segmenter_files(store.config.recipe), *extra_file_names}:
            shutil.copyfile(store.segmenter_directory / file_name, bundle_directory / file_name)
    write_bundle(bundle_directory, name, store.config.recipe, reference, detectors, self_test_inputs, training_data)


def _build_self_test_inputs(samples: Samples) -> FeatureTable:
    """Return each feature's quantiles, shuffled: typical values that contain no individual patient's data."""
    rng = np.random.default_rng(SEED)
    quantile_levels = np.linspace(0.01, 0.99, _SELF_TEST_SAMPLE_COUNT)
    return {
        name: rng.permutation(np.quantile(values, quantile_levels)).astype(np.float32)
        for name, values in samples.table.items()
    }
