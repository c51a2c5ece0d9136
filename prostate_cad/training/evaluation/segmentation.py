"""Held-out accuracy and input rejection of a segmenter. Headings and group names are stable keys of `report.json`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from prostate_cad.detection.segmentation.network import GlandNetwork
from prostate_cad.detection.segmentation.registry import get_segmenter_class
from prostate_cad.detection.segmentation.segmenter import Segmenter, compute_dice
from prostate_cad.detection.segmentation.validation import check_anatomy
from prostate_cad.errors import NotAnalysableError, UserError
from prostate_cad.imaging.volume import Array, Volume
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.evaluation import perturbations
from prostate_cad.training.evaluation.motion_correction import evaluate_motion_correction
from prostate_cad.training.metrics import compute_confidence_band
from prostate_cad.training.progress import ProgressCallback
from prostate_cad.training.report import Cell, Section, Table, write_report
from prostate_cad.training.segmentation.examples import get_zone_masks, has_full_fov

_MAX_PERTURBATION_CASES = 25
_MAX_MOTION_CASES = 100
_TRUNCATION_FRACTIONS = (0.05, 0.1, 0.2, 0.3, 0.4)
_TRUNCATION_BIN_EDGES = (0.0, 0.08, 0.13, 0.18, 0.23, 0.28, 1.0)
_METRIC_NAMES = ("Gland Dice", "Median", "Peripheral zone", "The rest", "Volume error, %")


@dataclass(frozen=True, eq=False)
class _SegmentationScore:
    patient: str
    metrics: Array
    """Dice of the gland, the peripheral zone and the rest of the gland, and the relative volume error."""
    is_rejected: bool
    stratum: None = None


def evaluate_segmenter(
    method: str,
    model_directory: Path,
    cases: Sequence[LabelledCase],
    on_progress: ProgressCallback,
    output_directory: Path,
) -> str:
    """Write `report.html` to `output_directory` and return its text summary."""
    segmenter_class = get_segmenter_class(method)
    if not (model_directory / segmenter_class.FILE_NAME).is_file():
        raise UserError(f"The bundle {model_directory} has no {segmenter_class.FILE_NAME}.")
    segmenter = segmenter_class.load(model_directory / segmenter_class.FILE_NAME)
    segmented_cases = [case for case in cases if case.zones_file]
    if not segmented_cases:
        raise UserError("No case has a zones mask to compare the segmentation with.")
    scores_by_group: dict[str, list[_SegmentationScore]] = defaultdict(list)
    full_fov_cases, rows = [], []
    for completed_count, case in enumerate(segmented_cases, 1):
        t2, zones = _load_t2_and_zones(case)
        score = _score_segmentation(segmenter, case.patient, t2, zones)
        fov_label = "Whole T2s" if has_full_fov(t2.grid) else "Crops"
        scores_by_group[f"{fov_label}, {case.zones_source or 'unstated'} labels"].append(score)
        rows.append([case.name, *score.metrics.tolist(), "refused" if score.is_rejected else ""])
        full_fov_cases += [case] * has_full_fov(t2.grid)
        on_progress("Segmentation", completed_count, len(segmented_cases))
    scores_by_group = dict(sorted(scores_by_group.items(), reverse=True))
    scores_by_group["All"] = [score for scores in scores_by_group.values() for score in scores]
    overlap_table = _build_score_table("Held-out overlap", scores_by_group)
    sections = [Section("Gland and zones", [overlap_table])]
    if isinstance(segmenter, GlandNetwork):
        if full_fov_cases:
            sections.append(_build_robustness_section(segmenter, full_fov_cases[:_MAX_PERTURBATION_CASES], on_progress))
        motion_table = evaluate_motion_correction(segmenter, segmented_cases[:_MAX_MOTION_CASES], on_progress)
        sections.append(Section("Alignment", [motion_table]))
    columns = ["Case", _METRIC_NAMES[0], *_METRIC_NAMES[2:], "Verdict"]
    sections.append(Section("Cases", [Table("Each case", columns, rows)]))
    write_report(output_directory / "report.html", f"Gland segmentation: {method}", sections)
    return "".join(
        f"{name} ({case_count}): gland Dice {mean_dice}, median {median_dice}\n"
        for name, case_count, mean_dice, median_dice, *_ in overlap_table.rows
    )


def _load_t2_and_zones(case: LabelledCase) -> tuple[Volume, Volume]:
    t2, zones = case.t2.to_canonical(), case.zones
    assert zones is not None
    return t2, zones.resample(t2.grid, nearest=True)


def _score_segmentation(segmenter: Segmenter, patient: str, t2: Volume, zones: Volume) -> _SegmentationScore:
    held_out_model = segmenter.exclude_patient(patient)
    if isinstance(held_out_model, GlandNetwork):
        predicted_zones, is_rejected = _segment_and_validate_gland(held_out_model, t2)
    else:
        predicted_zones, is_rejected = held_out_model.segment(t2), False
    mask_pairs = [(predicted_zones.voxels > 0, zones.voxels > 0)]
    mask_pairs += [
        (predicted_mask.voxels, expected_mask.voxels)
        for predicted_mask, expected_mask in zip(get_zone_masks(predicted_zones), get_zone_masks(zones), strict=True)
    ]
    volume_error_percent = 100 * abs(
        np.count_nonzero(predicted_zones.voxels) / (np.count_nonzero(zones.voxels) or 1) - 1
    )
    return _SegmentationScore(
        patient, np.array([*(compute_dice(*pair) for pair in mask_pairs), volume_error_percent]), is_rejected
    )


def _segment_and_validate_gland(network: GlandNetwork, t2: Volume) -> tuple[Volume, bool]:
    segmentation = network.predict_gland(t2)
    try:
        check_anatomy(segmentation, t2)
    except NotAnalysableError:
        return segmentation.zones, True
    return segmentation.zones, False


def _build_score_table(title: str, scores_by_group: dict[str, list[_SegmentationScore]]) -> Table:
    def summarize_scores(scores: Sequence[_SegmentationScore]) -> Array:
        metric_values = np.array([score.metrics for score in scores])
        return np.insert(metric_values.mean(axis=0), 1, np.median(metric_values[:, 0]))

    rows: list[list[Cell]] = [
        [
            name,
            len(scores),
            *compute_confidence_band(scores, summarize_scores).to_estimates(),
            min(float(score.metrics[0]) for score in scores),
            sum(score.is_rejected for score in scores),
        ]
        for name, scores in scores_by_group.items()
    ]
    note = "Means with 95% bootstrap intervals. Only the network rejects images; rejected cases are still scored."
    return Table(title, ["Group", "Cases", *_METRIC_NAMES, "Worst", "Refused"], rows, note, decimals=3)


def _build_robustness_section(
    network: GlandNetwork, cases: Sequence[LabelledCase], on_progress: ProgressCallback
) -> Section:
    scores_by_perturbation: dict[str, list[_SegmentationScore]] = defaultdict(list)
    rejections_by_perturbation: dict[str, list[bool]] = defaultdict(list)
    truncation_results = []
    for completed_count, case in enumerate(cases, 1):
        t2, zones = _load_t2_and_zones(case)
        held_out_model = network.exclude_patient(case.patient)
        for name, apply_perturbation in perturbations.VALID_PERTURBATIONS.items():
            scores_by_perturbation[name].append(
                _score_segmentation(network, case.patient, *apply_perturbation(t2, zones))
            )
        for name, apply_perturbation in perturbations.INVALID_PERTURBATIONS.items():
            rejections_by_perturbation[name].append(
                _segment_and_validate_gland(held_out_model, apply_perturbation(t2, zones)[0])[1]
            )
        for side_index in range(6):
            target_fraction = _TRUNCATION_FRACTIONS[(completed_count + side_index) % len(_TRUNCATION_FRACTIONS)]
            truncated_t2, removed_fraction = perturbations.truncate_gland(
                t2, zones, side_index // 2, (1, -1)[side_index % 2], target_fraction
            )
            truncation_results.append((removed_fraction, _segment_and_validate_gland(held_out_model, truncated_t2)[1]))
        on_progress("Perturbations", completed_count, len(cases))
    for min_fraction, max_fraction in pairwise(_TRUNCATION_BIN_EDGES):
        name = f"{min_fraction:.0%} to {max_fraction:.0%} of the gland cut off"
        rejections_by_perturbation[name] = [
            is_rejected
            for removed_fraction, is_rejected in truncation_results
            if min_fraction <= removed_fraction < max_fraction
        ]
    rows: list[list[Cell]] = [
        [name, len(rejections), sum(rejections)] for name, rejections in rejections_by_perturbation.items()
    ]
    score_table = _build_score_table("Robustness", scores_by_perturbation)
    return Section("Altered whole T2s", [score_table, Table("Refusal", ["Image", "Runs", "Refused"], rows)])
