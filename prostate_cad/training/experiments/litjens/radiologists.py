"""Comparison of the detector with radiologists' PI-RADS scores on the same patients (II-J-3)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from prostate_cad.training import metrics, report
from prostate_cad.training.experiments.litjens.targets import ReaderOutcomes
from prostate_cad.training.metrics import Outcome

_PIRADS_THRESHOLDS = (5, 4, 3, 2)


@dataclass(frozen=True)
class PairedScore:
    """The evaluated score and the PI-RADS score of one study."""

    patient: str
    stratum: bool
    """Whether the study has cancer. The bootstrap stratifies by this attribute."""
    score: float
    pirads: float


def compute_sensitivity_at_pirads(paired_scores: Sequence[PairedScore], threshold: int) -> float:
    """Return the scores' sensitivity at the radiologists' specificity for PI-RADS `threshold`."""
    labels = [paired_score.stratum for paired_score in paired_scores]
    pirads_scores = [paired_score.pirads for paired_score in paired_scores]
    operating_point = metrics.compute_roc(labels, pirads_scores).get_operating_point(threshold)
    curve = metrics.compute_roc(labels, [paired_score.score for paired_score in paired_scores])
    return float(curve.sensitivities[curve.false_positive_rates <= 1 - operating_point.specificity + 1e-9].max())


def build_radiologist_blocks(reader_outcomes: ReaderOutcomes, resample_count: int) -> list[report.Block]:
    radiologist_outcomes = reader_outcomes.radiologists
    if len({outcome.is_significant for outcome in radiologist_outcomes}) < 2:
        return ["Too few studies have a PI-RADS score for a comparison with radiologists."]
    outcome_by_name = {outcome.name: outcome for outcome in reader_outcomes.both_stages}
    detector_outcomes = [outcome_by_name[outcome.name] for outcome in radiologist_outcomes]

    def compute_auc(outcomes: Sequence[Outcome]) -> float:
        return metrics.compute_patient_roc(outcomes).auc

    difference = metrics.compare_statistic(
        detector_outcomes, radiologist_outcomes, compute_auc, resample_count=resample_count
    )
    estimates = [
        metrics.compute_bootstrap_estimate(outcomes, compute_auc, resample_count=resample_count)
        for outcomes in (radiologist_outcomes, detector_outcomes)
    ]
    rows: list[list[report.Cell]] = [
        ["Patient AUROC", None, *estimates, difference.estimate, difference.p_value],
        *(
            _build_threshold_row(detector_outcomes, radiologist_outcomes, threshold, resample_count)
            for threshold in _PIRADS_THRESHOLDS
        ),
    ]
    return [
        report.Table(
            "Against radiologists",
            ["Figure", "Specificity", "Radiologists", "Both stages", "Difference", "p"],
            rows,
            note=f"The {len(radiologist_outcomes)} studies with a PI-RADS score. The radiologists selected the "
            "biopsy sites, so the ground truth is biased in their favour.",
        ),
        report.plot_roc("Against radiologists", {"Both stages": detector_outcomes, "PI-RADS": radiologist_outcomes}),
    ]


def _build_threshold_row(
    detector_outcomes: Sequence[Outcome], radiologist_outcomes: Sequence[Outcome], threshold: int, resample_count: int
) -> list[report.Cell]:
    operating_point = metrics.compute_patient_roc(radiologist_outcomes).get_operating_point(threshold)
    pirads_scores = [outcome.score for outcome in radiologist_outcomes]
    detector_scores, radiologist_scores = (
        [
            PairedScore(outcome.patient, outcome.is_significant, score, pirads)
            for outcome, score, pirads in zip(radiologist_outcomes, scores, pirads_scores, strict=True)
        ]
        for scores in (
            [outcome.score for outcome in detector_outcomes],
            [pirads >= threshold for pirads in pirads_scores],
        )
    )
    compute_sensitivity = partial(compute_sensitivity_at_pirads, threshold=threshold)
    difference = metrics.compare_statistic(
        detector_scores, radiologist_scores, compute_sensitivity, resample_count=resample_count
    )
    return [
        f"Sensitivity at PI-RADS {threshold} or more",
        operating_point.specificity,
        operating_point.sensitivity,
        compute_sensitivity(detector_scores),
        difference.estimate,
        difference.p_value,
    ]
