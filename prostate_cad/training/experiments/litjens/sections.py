"""Report sections for each experiment and cohort. Titles and column names are stored in report.json."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from prostate_cad.detection.recipes import litjens
from prostate_cad.training import metrics, report
from prostate_cad.training.experiments.litjens import importance, targets
from prostate_cad.training.experiments.litjens.cross_validation import (
    FOLD_COUNT,
    FOREST_LABEL,
    Experiment,
    run_leave_one_patient_out,
)
from prostate_cad.training.experiments.litjens.ktrans import build_ktrans_sections
from prostate_cad.training.experiments.litjens.radiologists import build_radiologist_blocks
from prostate_cad.training.feature_store import FeatureStore, Variant
from prostate_cad.training.metrics import VoxelHistogram, VoxelScores
from prostate_cad.training.metrics.bootstrap import RESAMPLE_COUNT
from prostate_cad.training.progress import track_progress
from prostate_cad.training.recipes.litjens import is_normal
from prostate_cad.training.train import list_trainable_variants

_VARIANT_TITLES = {
    litjens.DCE_AND_PD_VARIANT: "All sequences",
    litjens.DCE_VARIANT: "T2, diffusion and DCE",
    litjens.KTRANS_VARIANT: "T2, diffusion and Ktrans",
    litjens.BIPARAMETRIC_VARIANT: "T2 and diffusion",
}
_METHOD_SUMMARY = (
    "Each patient is held out from the classifiers and from the atlases that segment the gland. "
    "A hit is within 10 mm of the mark. Patients with ISUP 1 are never counted as normal. "
    "The paper used a different cohort of 347 patients, so its results are not directly comparable."
)
_PUBLISHED_RESULTS = report.Table(
    "Litjens 2014, both stages",
    ["Target", *metrics.DETECTION_METRICS, "Voxel AUC"],
    [["High grade", 0.83, None, 0.82, None, 9.06, None], ["Any cancer", 0.81, 0.42, 0.75, 0.89, 8.74, 0.89]],
)


def run_experiments(store: FeatureStore, output_directory: Path, resample_count: int = RESAMPLE_COUNT) -> None:
    sections = [report.Section("The paper's figures", [_PUBLISHED_RESULTS])]
    for variant in _select_variants(store):
        experiment = run_leave_one_patient_out(store, store.get_studies(variant))
        sections += _build_cohort_sections(store, _VARIANT_TITLES[variant], experiment, resample_count)
    sections += build_ktrans_sections(store)
    if exclusion_reasons := store.get_exclusion_reasons(litjens.BIPARAMETRIC_VARIANT):
        table = report.Table("Cases left out", ["Case", "Reason"], list(exclusion_reasons.items()))
        sections.append(report.Section("Not used", [table]))
    report.write_report(
        output_directory / "report.html", "The experiments of Litjens 2014", sections, summary=_METHOD_SUMMARY
    )


def _select_variants(store: FeatureStore) -> list[Variant]:
    """Return the trainable variants, omitting `DCE_VARIANT` if it adds no studies to `DCE_AND_PD_VARIANT`."""
    study_counts = {variant: len(store.get_studies(variant)) for variant in list_trainable_variants(store)}
    if study_counts.get(litjens.DCE_VARIANT) == study_counts.get(litjens.DCE_AND_PD_VARIANT):
        study_counts.pop(litjens.DCE_VARIANT, None)
    return list(study_counts)


def _build_cohort_sections(
    store: FeatureStore, title: str, experiment: Experiment, resample_count: int
) -> list[report.Section]:
    studies = [result.study for result in experiment.results]
    significant_count = sum(study.ground_truth.is_significant for study in studies)
    normal_count = sum(is_normal(study.case) for study in studies)
    cohort_summary = (
        f"{len(studies)} studies: {significant_count} with high-grade cancer (ISUP 2 or more), "
        f"{len(studies) - significant_count - normal_count} with ISUP 1, and {normal_count} normal."
    )
    target_getters = {"high grade": targets.get_high_grade_target, "any cancer": targets.get_any_cancer_target}
    detection_blocks = {
        name: _build_detection_blocks(
            targets.compute_outcomes(experiment.results, list(map(get_target, studies))), resample_count
        )
        for name, get_target in target_getters.items()
    }
    blocks_by_topic = {
        **detection_blocks,
        "classifiers": _build_classifier_blocks(experiment, resample_count),
        "importance": _build_importance_blocks(store, experiment, resample_count),
    }
    return [report.Section(f"{title}: {name}", [cohort_summary, *blocks]) for name, blocks in blocks_by_topic.items()]


def _build_detection_blocks(outcomes: targets.ReaderOutcomes, resample_count: int) -> list[report.Block]:
    first_stage_outcomes = {"First stage": outcomes.first_stage}
    outcomes_by_stage = {"Both stages": outcomes.both_stages, **first_stage_outcomes}
    return [
        report.detection_table("Detection", outcomes_by_stage, resample_count=resample_count),
        report.froc_plot("Lesions", outcomes_by_stage),
        report.plot_roc("Patients", outcomes_by_stage),
        report.build_comparison_table(
            "How far both stages are ahead", outcomes.both_stages, first_stage_outcomes, resample_count=resample_count
        ),
        *build_radiologist_blocks(outcomes, resample_count),
    ]


def _build_classifier_blocks(experiment: Experiment, resample_count: int) -> list[report.Block]:
    """Reproduce the paper's Figure 3."""
    scores_by_level = {
        "Voxels": [result.voxel_scores for result in experiment.results],
        "Candidates": [result.candidate_scores for result in experiment.results],
    }
    comparisons = [_compare_classifiers(level, scores, resample_count) for level, scores in scores_by_level.items()]
    return [*(table for table, _ in comparisons), *(plot for _, plot in comparisons)]


def _compare_classifiers(
    title: str, study_scores: Sequence[Mapping[str, VoxelScores]], resample_count: int
) -> tuple[report.Table, report.Plot]:
    histograms_by_classifier = {
        name: metrics.build_histograms([scores[name] for scores in study_scores]) for name in study_scores[0]
    }
    rows: list[list[report.Cell]] = []
    for name, histograms in histograms_by_classifier.items():
        comparison_cells: list[report.Cell] = [None, None]
        if name != FOREST_LABEL:
            difference = metrics.compare_statistic(
                histograms_by_classifier[FOREST_LABEL], histograms, _compute_auc, resample_count=resample_count
            )
            comparison_cells = [difference.estimate, difference.p_value]
        rows.append([name, _estimate_auc(histograms, resample_count), *comparison_cells])
    curves = {name: metrics.compute_voxel_roc(histograms) for name, histograms in histograms_by_classifier.items()}
    forest_roc = curves[FOREST_LABEL]
    note = f"Samples: {forest_roc.positive_count:,} from cancers and {forest_roc.negative_count:,} from normal studies."
    columns = ["Classifier", "AUC", "The forest is ahead by", "p"]
    return report.Table(title, columns, rows, note, decimals=3), report.plot_roc(title, curves)


def _build_importance_blocks(store: FeatureStore, experiment: Experiment, resample_count: int) -> list[report.Block]:
    """Reproduce the paper's Table II."""
    folds_by_level = {
        "Voxels": importance.build_voxel_folds(experiment),
        "Candidates": importance.build_candidate_folds(experiment, store.config),
    }
    cohort_key = [result.study.maps_path.name for result in experiment.results]
    blocks: list[report.Block] = [
        f"AUC of a random forest trained on only these features, in {FOLD_COUNT}-fold cross-validation by patient. "
        "The AUC of the best single feature is optimistic because of multiple comparisons."
    ]
    for level, folds in folds_by_level.items():
        build_tables = partial(_build_importance_tables, store, level, folds, resample_count)
        blocks += store.get_or_compute_entry("importance", (cohort_key, level, resample_count), build_tables)
    return blocks


def _build_importance_tables(
    store: FeatureStore, level: str, folds: Sequence[importance.SampleFold], resample_count: int
) -> list[report.Table]:
    def compute_histograms(features: Sequence[str], tree_count: int) -> list[VoxelHistogram]:
        return metrics.build_histograms(importance.cross_validate_features(features, folds, tree_count))

    features = folds[0].training_samples.feature_names
    features_by_source = {**importance.group_by_source(features), "All": list(features)}
    source_rows: list[list[report.Cell]] = [
        [
            source,
            len(source_features),
            _estimate_auc(compute_histograms(source_features, importance.TREES_PER_SEQUENCE), resample_count),
        ]
        for source, source_features in features_by_source.items()
    ]
    auc_by_feature = {
        feature: _compute_auc(compute_histograms([feature], importance.TREES_PER_FEATURE))
        for feature in track_progress(features, f"Importance in {level.lower()}", store.on_progress)
    }
    feature_rows: list[list[report.Cell]] = [
        [feature, importance.get_feature_source(feature), auc_by_feature[feature]]
        for feature in sorted(auc_by_feature, key=auc_by_feature.__getitem__, reverse=True)
    ]
    return [
        report.Table(f"{level}, by sequence", ["Source", "Features", "AUC"], source_rows),
        report.Table(f"{level}, by feature", ["Feature", "Source", "AUC"], feature_rows),
    ]


def _compute_auc(histograms: Sequence[VoxelHistogram]) -> float:
    return metrics.compute_voxel_roc(histograms).auc


def _estimate_auc(histograms: Sequence[VoxelHistogram], resample_count: int) -> metrics.Estimate:
    return metrics.compute_bootstrap_estimate(histograms, _compute_auc, resample_count=resample_count)
