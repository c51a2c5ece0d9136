"""Comparison of a recipe or bundle with the baseline and default bundle. Headings are stable keys of `report.json`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from prostate_cad.detection.model.bundle import Bundle, get_default_bundle_directory
from prostate_cad.detection.segmentation.segmenter import hash_patient_id
from prostate_cad.errors import UserError
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.training import metrics, report
from prostate_cad.training.cases.images import PicaiStudy
from prostate_cad.training.evaluation.scoring import StudyEvaluation, cross_validate_detector, evaluate_study
from prostate_cad.training.feature_store import FeatureStore, StudyFeatures, Variant
from prostate_cad.training.metrics import Outcome
from prostate_cad.training.progress import map_with_progress
from prostate_cad.training.recipes import get_training_config
from prostate_cad.training.train import select_variants

REPORT_FILE = "report.html"
_BOTH_STAGES_LABEL = "Both stages"
_PICAI_OVERLAP_NOTE = (
    " PI-CAI is not fully held out: the shipped gland network, reference data and detector "
    "were trained on some of its patients under different IDs."
)


def evaluate_recipe(store: FeatureStore, fold_count: int, output_directory: Path) -> str:
    """Cross-validate each variant, write the report, and return its text summary."""
    results_by_variant = {
        variant: cross_validate_detector(store, variant, store.get_studies(variant), fold_count)
        for variant in select_variants(store)
    }
    method_description = (
        f"{fold_count}-fold cross-validation by patient. Both stages, the second-stage model selection and "
        "the threshold were fitted inside each fold, and every gland was segmented by a model that "
        "was not trained on that patient."
    )
    return _write_detector_report(
        f"The {store.config.recipe.name} recipe", method_description, store, results_by_variant, output_directory
    )


def evaluate_bundle(store: FeatureStore, bundle_directory: Path, output_directory: Path) -> str:
    """Evaluate a bundle without refitting, write the report, and return its text summary."""
    bundle = Bundle.load(bundle_directory)
    store = _create_bundle_store(store, bundle, bundle_directory)
    results_by_variant = {
        detector.sequences: map_with_progress(
            partial(evaluate_study, store.config, detector), studies, "Scoring", store.on_progress
        )
        for detector in bundle.detectors
        if _can_evaluate(studies := store.get_studies(detector.sequences))
    }
    if not results_by_variant:
        raise UserError(
            "Evaluating a bundle requires patients that it was not trained on and that have its sequences: some "
            "with a located cancer and some without cancer. To cross-validate, pass --recipe."
        )
    method_description = "The bundle was evaluated without refitting, on the patients that it was not trained on."
    return _write_detector_report(
        f"The bundle {bundle.name} {bundle.version}", method_description, store, results_by_variant, output_directory
    )


def _create_bundle_store(store: FeatureStore, bundle: Bundle, directory: Path) -> FeatureStore:
    training_patient_keys = set(bundle.training_data.patient_keys)
    return replace(
        store,
        config=get_training_config(bundle.recipe.name),
        cases=[case for case in store.cases if hash_patient_id(case.patient) not in training_patient_keys],
        segmenter_directory=directory,
        fixed_reference=bundle.reference,
    )


def _can_evaluate(studies: Sequence[StudyFeatures]) -> bool:
    has_lesion = any(study.ground_truth.lesions for study in studies)
    return has_lesion and not all(study.ground_truth.is_significant for study in studies)


def _write_detector_report(
    title: str,
    method_description: str,
    store: FeatureStore,
    results_by_variant: Mapping[Variant, Sequence[StudyEvaluation]],
    output_directory: Path,
) -> str:
    default_bundle = Bundle.load()
    default_store = _create_bundle_store(store, default_bundle, get_default_bundle_directory())
    sections, summary_lines = [], []
    for variant, results in results_by_variant.items():
        section_title = "With " + ", ".join(sequence for sequence in MrSequence if sequence in variant)
        blocks = [
            *_build_detection_blocks(store, variant, results),
            _build_operating_point_table(results),
            *_build_calibration_blocks(results),
            *_build_comparison_blocks(store, default_store, default_bundle, results),
            _build_case_table(results),
        ]
        sections.append(report.Section(section_title, blocks))
        estimates = metrics.summarize_outcomes([result.final_outcome for result in results])
        summary_lines.append(f"{section_title}, {len(results)} studies:")
        summary_lines += [f"  {metric_name}: {estimate}" for metric_name, estimate in estimates.items()]
    if exclusion_reasons := store.get_exclusion_reasons(list(results_by_variant)[-1]):
        table = report.Table("Cases left out", ["Case", "Reason"], list(exclusion_reasons.items()))
        sections.append(report.Section("Not used", [table]))
        summary_lines.append(f"{len(exclusion_reasons)} cases were excluded; the report lists the reasons.")
    if any(isinstance(case.image_source, PicaiStudy) for case in store.cases):
        method_description += _PICAI_OVERLAP_NOTE
    report.write_report(output_directory / REPORT_FILE, title, sections, summary=method_description)
    return "\n".join([*summary_lines, ""])


def _build_detection_blocks(
    store: FeatureStore, variant: Variant, results: Sequence[StudyEvaluation]
) -> list[report.Block]:
    outcomes = [result.final_outcome for result in results]
    baselines = {"First stage": [result.first_stage_outcome for result in results]}
    if MrSequence.DIFFUSION in variant:
        studies = store.get_studies(variant)
        baselines["Untrained rule"] = [study.baseline_outcome for study in studies if study.baseline_outcome]
    detectors = {_BOTH_STAGES_LABEL: outcomes, **baselines}
    return [
        report.detection_table("Detection", detectors),
        report.froc_plot("Lesions", detectors),
        report.plot_roc("Patients", detectors),
        report.build_comparison_table("How far both stages are ahead", outcomes, baselines),
    ]


def _build_operating_point_table(results: Sequence[StudyEvaluation]) -> report.Table:
    def compute_operating_point(outcomes: Sequence[Outcome]) -> tuple[float, float]:
        curve = metrics.compute_froc(outcomes)
        return curve.sensitivities[-1], curve.false_positive_rates[-1]

    operating_point = metrics.compute_confidence_band(
        [result.reported_outcome for result in results], compute_operating_point
    )
    histograms = metrics.build_histograms([result.voxel_scores for result in results])
    voxel_auc = metrics.compute_bootstrap_estimate(
        histograms, lambda resample: metrics.compute_voxel_roc(resample).auc, resample_count=200
    )
    return report.Table(
        "As reported",
        ["Lesion sensitivity", "False positives per normal case", "Voxel AUC"],
        [[*operating_point.to_estimates(), voxel_auc]],
        note="Sensitivity and false positives count only the candidates that a result lists.",
    )


def _build_calibration_blocks(results: Sequence[StudyEvaluation]) -> list[report.Block]:
    outcomes = [result.final_outcome for result in results]
    reported_outcomes = [result.reported_outcome for result in results]
    predictions_by_level = {
        "Studies": (
            np.array([outcome.is_significant for outcome in outcomes]),
            np.array([max(outcome.score, 0) for outcome in outcomes]),
        ),
        "Listed candidates": (
            np.concatenate([outcome.is_hit for outcome in reported_outcomes]),
            np.concatenate([outcome.candidate_scores for outcome in reported_outcomes]),
        ),
    }
    predictions_by_level = {name: pair for name, pair in predictions_by_level.items() if len(pair[0])}
    rows: list[list[report.Cell]] = [
        [name, len(labels), labels.mean(), likelihoods.mean(), metrics.compute_brier_score(labels, likelihoods)]
        for name, (labels, likelihoods) in predictions_by_level.items()
    ]
    columns = ["Of", "Count", "Share with cancer", "Mean likelihood", "Brier score"]
    bins = {name: metrics.compute_calibration_bins(*pair) for name, pair in predictions_by_level.items()}
    return [report.Table("Calibration", columns, rows), report.plot_calibration("Calibration", bins)]


def _build_comparison_blocks(
    store: FeatureStore, default_store: FeatureStore, default_bundle: Bundle, results: Sequence[StudyEvaluation]
) -> list[report.Block]:
    """Compare `results` with `default_bundle`, using its preferred detector for each study, as at inference."""
    config = replace(default_store.config, hit_rule=store.config.hit_rule)
    case_names = {result.case.name for result in results}
    has_shared_cases = any(case.name in case_names for case in default_store.cases)
    inputs_by_name = {
        study.case.name: (detector, study)
        for detector in reversed(default_bundle.detectors)
        if has_shared_cases
        for study in default_store.get_studies(detector.sequences)
        if study.case.name in case_names
    }
    if not _can_evaluate([study for _, study in inputs_by_name.values()]):
        return ["Too few of these patients are outside the shipped model's training set for a comparison with it."]
    outcomes = [result.final_outcome for result in results if result.case.name in inputs_by_name]
    baselines = {
        "Shipped model": map_with_progress(
            lambda outcome: evaluate_study(config, *inputs_by_name[outcome.name]).final_outcome,
            outcomes,
            "Shipped model",
            store.on_progress,
        )
    }
    return [
        report.detection_table("On patients new to the shipped model", {_BOTH_STAGES_LABEL: outcomes, **baselines}),
        report.build_comparison_table("How far this is ahead of the shipped model", outcomes, baselines),
    ]


def _build_case_table(results: Sequence[StudyEvaluation]) -> report.Table:
    rows: list[list[report.Cell]] = [
        [
            result.case.name,
            "yes" if result.case.significant else "no",
            result.case.isup,
            max(result.final_outcome.score, 0.0),
            len(result.reported_outcome.lesion_scores),
            int(np.isfinite(result.reported_outcome.lesion_scores).sum()),
            int(result.reported_outcome.is_false_positive.sum()),
        ]
        for result in sorted(results, key=lambda result: -result.final_outcome.score)
    ]
    columns = ["Case", "Significant", "ISUP", "Likelihood", "Lesions", "Found", "False"]
    return report.Table("Cases", columns, rows)
