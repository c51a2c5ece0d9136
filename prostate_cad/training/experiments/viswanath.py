"""Report of the experiments of Viswanath 2009. Titles, column names and row labels are stored in report.json."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from scipy import stats

from prostate_cad.detection.preprocessing import PreprocessedScan
from prostate_cad.detection.recipes import viswanath
from prostate_cad.detection.recipes.recipe import FeatureMaps
from prostate_cad.errors import NotAnalysableError, UnreadableFileError
from prostate_cad.histology.cofemi import build_cofemi_metric, build_intensity_metric
from prostate_cad.histology.section_registration import register_section
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.imaging.volume import get_bounding_box
from prostate_cad.training import metrics
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.experiments import fusion
from prostate_cad.training.experiments.fusion_cross_validation import (
    FOLD_COUNT,
    RUN_COUNT,
    FusionResults,
    GlandVoxels,
    cross_validate_fusion,
    sum_histograms,
)
from prostate_cad.training.experiments.simulated_sections import MAX_WARP_MM, find_largest_slice, simulate_section
from prostate_cad.training.feature_store import FeatureStore
from prostate_cad.training.progress import track_progress
from prostate_cad.training.report import Block, Cell, Section, Table, plot_roc, write_report
from prostate_cad.training.segmentation.examples import has_full_fov

PUBLISHED_RESULTS = {
    fusion.T2_INTENSITY_MODEL: (0.704, 0.774),
    fusion.FUNCTIONAL_MODEL: (0.682, 0.825),
    fusion.TEXTURE_MODEL: (0.724, 0.808),
    fusion.INTENSITY_FUSION: (0.748, 0.848),
    fusion.TEXTURE_FUSION: (0.815, 0.861),
    fusion.PRODUCT_FUSION: (0.659, 0.855),
    fusion.OR_FUSION: (0.752, 0.842),
}
"""AUC and accuracy reported in the paper."""
KTRANS_FEATURE = "ktrans"
MAX_SIMULATED_SECTIONS = 20
RESAMPLE_COUNT = 1000


def run_experiments(store: FeatureStore, output_directory: Path, run_count: int = RUN_COUNT) -> None:
    (variant,) = store.config.recipe.variants
    dce_studies = [
        GlandVoxels.from_features(study.case, study.load_maps())
        for study in store.get_studies(variant)
        if study.case.lesions_file
    ]
    dce_features = tuple(name for study in dce_studies[:1] for name in study.table if name.startswith("dce_"))
    ktrans_studies, exclusion_messages = _load_ktrans_studies(store)
    sections = [
        Section("The DCE curve as the functional channel", _run_fusion(store, dce_studies, dce_features, run_count)),
        Section(
            "A supplied Ktrans map as the functional channel",
            [*_run_fusion(store, ktrans_studies, (KTRANS_FEATURE,), run_count), *exclusion_messages],
        ),
        Section("COLLINARUS on mock sections", _evaluate_registration(store)),
    ]
    write_report(
        output_directory / "report.html",
        "Viswanath 2009: data-level against decision-level fusion",
        sections,
        summary=f"Voxels inside the MANTRA segmentation, in {FOLD_COUNT}-fold cross-validation repeated {run_count} "
        "times. Folds are split by patient, whereas the paper split by slice, and each patient is "
        "held out from the model that segments the gland. The paper's cohort and labels differ from these.",
    )


def _preprocess_t2(store: FeatureStore, case: LabelledCase) -> PreprocessedScan:
    return store.preprocess_case(case, case.read_scan(frozenset({MrSequence.T2})))


def _load_ktrans_studies(store: FeatureStore) -> tuple[list[GlandVoxels], list[str]]:
    """Load the cases with a Ktrans map and a lesion mask, and return a message per exclusion."""
    cases = [case for case in store.cases if case.ktrans_file and case.lesions_file]
    studies, exclusion_messages = [], []
    for case in track_progress(cases, "Features with Ktrans", store.on_progress):
        try:
            studies.append(GlandVoxels.from_features(case, _compute_ktrans_features(store, case)))
        except (NotAnalysableError, UnreadableFileError) as error:
            exclusion_messages.append(f"{case.name} was excluded. {error}")
    return studies, exclusion_messages


def _compute_ktrans_features(store: FeatureStore, case: LabelledCase) -> FeatureMaps:
    """Compute features on the Ktrans grid, without registration; scale Ktrans by its gland median."""
    preprocessed_scan, supplied_ktrans = _preprocess_t2(store, case), case.ktrans
    assert supplied_ktrans is not None
    ktrans = supplied_ktrans.to_canonical()
    zones = preprocessed_scan.zones.resample(ktrans.grid, nearest=True)
    gland_values = ktrans.voxels[(zones.voxels > 0) & (ktrans.voxels > 0)]
    if not gland_values.size:
        raise NotAnalysableError("Its Ktrans map is empty in the gland.")
    box = get_bounding_box(zones, ktrans.grid.spacing_mm)
    zones = zones.crop(box)
    t2 = viswanath.standardize_t2(
        preprocessed_scan.scan.t2, preprocessed_scan.zones, store.get_reference(frozenset({case.patient}))
    )
    maps = viswanath.compute_structural_features(t2, zones)
    return FeatureMaps(zones, zones.voxels > 0, {**maps, KTRANS_FEATURE: ktrans.voxels[box] / np.median(gland_values)})


def _run_fusion(
    store: FeatureStore, studies: Sequence[GlandVoxels], functional_features: tuple[str, ...], run_count: int
) -> list[Block]:
    patient_count = len({study.case.patient for study in studies})
    cancer_patient_count = len({study.case.patient for study in studies if study.cancer_mask.any()})
    cohort_summary = f"{patient_count} patients, {cancer_patient_count} of them with annotated cancer inside the gland"
    if cancer_patient_count < FOLD_COUNT:
        return [f"Not run: {FOLD_COUNT} patients with cancer are required, and there are {cohort_summary}."]
    results = store.get_or_compute_entry(
        "fusion",
        ([(study.case.patient, study.table, study.cancer_mask) for study in studies], run_count),
        lambda: cross_validate_fusion(studies, functional_features, run_count, store.on_progress),
    )
    curves = {
        name: metrics.compute_voxel_roc(sum_histograms(runs))
        for name, runs in results.items()
        if name in PUBLISHED_RESULTS
    }
    return [
        f"{cohort_summary}: {sum(int(study.cancer_mask.sum()) for study in studies):,} voxels of cancer among "
        f"{sum(len(study.cancer_mask) for study in studies):,}.",
        _build_results_table(results),
        _build_t_test_table(results),
        plot_roc("Voxel ROC over all runs", curves),
    ]


def _compute_auc(histograms: Sequence[metrics.VoxelHistogram]) -> float:
    return metrics.compute_voxel_roc(histograms).auc


def _compute_accuracy(histograms: Sequence[metrics.VoxelHistogram]) -> float:
    return metrics.compute_voxel_roc(histograms).get_operating_point().accuracy


def _compute_within_patient_auc(histograms: Sequence[metrics.VoxelHistogram]) -> float:
    return float(np.mean([_compute_auc([histogram]) for histogram in histograms if all(histogram.stratum)]))


def _build_results_table(results: FusionResults) -> Table:
    def generate_row(name: str, runs: list[list[metrics.VoxelHistogram]]) -> Iterator[Cell]:
        yield name
        for compute_metric in (_compute_auc, _compute_accuracy):
            values = [compute_metric(run) for run in runs]
            yield from (float(np.mean(values)), float(np.std(values, ddof=1)))
        yield metrics.compute_bootstrap_estimate(sum_histograms(runs), _compute_auc, resample_count=RESAMPLE_COUNT)
        yield float(np.mean([_compute_within_patient_auc(run) for run in runs]))
        yield from PUBLISHED_RESULTS.get(name, (None, None))

    measured_columns = ["AUC", "AUC SD", "Accuracy", "Accuracy SD", "AUC over all runs", "AUC within patients"]
    return Table(
        "Our results beside the paper's Figure 6",
        ["Classifier", *measured_columns, "Paper's AUC", "Paper's accuracy"],
        [list(generate_row(name, runs)) for name, runs in results.items()],
        note="AUC and accuracy pool the voxels of all patients; means and SDs are over the runs. "
        "Accuracy is at the point of each run's curve nearest (0, 1). The 95% interval comes "
        "from resampling patients. The AUC within patients is the mean over those with cancer, "
        "the closest equivalent of the paper's mean over slices with cancer.",
        decimals=3,
    )


def _build_t_test_table(results: FusionResults) -> Table:
    fusion_runs = results[fusion.TEXTURE_FUSION]

    def generate_row(name: str, baseline_runs: list[list[metrics.VoxelHistogram]]) -> Iterator[Cell]:
        yield name
        for compute_metric in (_compute_auc, _compute_accuracy):
            t_test = stats.ttest_rel(
                *([compute_metric(run) for run in classifier_runs] for classifier_runs in (fusion_runs, baseline_runs))
            )
            yield from (float(t_test.statistic), f"{t_test.pvalue:.2g}")
        difference = metrics.compare_statistic(
            sum_histograms(fusion_runs), sum_histograms(baseline_runs), _compute_auc, resample_count=RESAMPLE_COUNT
        )
        yield from (difference.estimate, difference.p_value)

    return Table(
        "Data-level fusion with texture against each of the others (the paper's Table 2)",
        ["Against", "AUC: t", "AUC: p", "Accuracy: t", "Accuracy: p", "AUC difference", "p over patients"],
        [list(generate_row(name, runs)) for name, runs in results.items() if name != fusion.TEXTURE_FUSION],
        note="Paired, two-sided t-tests over the runs; a positive t favours data-level fusion. The "
        "runs share their patients, so those p-values show only that a difference is not due to "
        "the split. The last two columns resample patients, so they generalize to new patients.",
        decimals=3,
    )


def _evaluate_registration(store: FeatureStore) -> list[Block]:
    cases = track_progress(store.cases, "Simulated sections", store.on_progress)
    case_errors = (_measure_registration_errors_mm(store, case) for case in cases if case.zones_file)
    errors_by_case = list(islice(filter(None, case_errors), MAX_SIMULATED_SECTIONS))
    if not errors_by_case:
        return ["Not run: full field-of-view T2s with zone labels are required."]
    errors_by_method = {name: np.array([errors[name] for errors in errors_by_case]) for name in errors_by_case[0]}
    return [
        f"The largest slice of each of {len(errors_by_case)} glands was masked, rotated, warped smoothly by "
        f"up to {MAX_WARP_MM:g} mm, and given an uneven, noisy stain that is not monotonic in "
        "the T2's intensity. These are simulated sections, not real histology.",
        Table(
            "Each case's mean error inside the gland, in mm",
            ["Method", "Mean", "Median", "Worst", "Cases under 1 mm"],
            [
                [name, errors_mm.mean(), float(np.median(errors_mm)), errors_mm.max(), int((errors_mm < 1).sum())]
                for name, errors_mm in errors_by_method.items()
            ],
            note="The section is masked with the reference segmentation, so the MANTRA rows show the "
            "effect of segmentation error.",
        ),
    ]


def _measure_registration_errors_mm(store: FeatureStore, case: LabelledCase) -> dict[str, float]:
    """Return the mean error by method, or {} if the T2 is unreadable or is a crop, which may truncate the gland."""
    try:
        preprocessed_scan, zones = _preprocess_t2(store, case), case.zones
    except (NotAnalysableError, UnreadableFileError):
        return {}
    t2 = preprocessed_scan.scan.t2
    if zones is None or not has_full_fov(t2.grid):
        return {}
    gland = zones.resample(t2.grid, nearest=True)
    slice_index = find_largest_slice(gland)
    section = simulate_section(t2, gland, slice_index, np.random.default_rng(list(case.name.encode())))
    errors = {"The best affine map": section.compute_affine_error_mm(gland)}
    for mask_name, gland_mask in (("reference", gland), ("MANTRA's", preprocessed_scan.zones)):
        for name, build_metric in (("COFEMI", build_cofemi_metric), ("Plain MI", build_intensity_metric)):
            registration = register_section(section.image, t2, gland_mask, slice_index, build_metric)
            errors[f"{name}, {mask_name} outline"] = float(section.compute_errors_mm(registration).mean())
    return errors
