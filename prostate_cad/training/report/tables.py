"""The standard tables of a detector evaluation."""

from collections.abc import Mapping, Sequence

from prostate_cad.training import metrics
from prostate_cad.training.metrics.bootstrap import RESAMPLE_COUNT
from prostate_cad.training.report.blocks import Cell, Table


def detection_table(
    title: str, detectors: Mapping[str, Sequence[metrics.Outcome]], *, resample_count: int = RESAMPLE_COUNT
) -> Table:
    """Return a table with one row of counts and metrics for each detector. Public API."""
    rows: list[list[Cell]] = [
        [
            name,
            len({outcome.patient for outcome in outcomes}),
            sum(len(outcome.lesion_scores) for outcome in outcomes),
            sum(not outcome.is_significant for outcome in outcomes),
            *metrics.summarize_outcomes(outcomes, resample_count=resample_count).values(),
        ]
        for name, outcomes in detectors.items()
    ]
    return Table(
        title,
        ["Detector", "Patients", "Lesions", "Normal cases", *metrics.DETECTION_METRICS],
        rows,
        note="FP is false positives per normal case. The partial area runs from 0.1 to 10 FP and "
        f"is 9.9 at best. Intervals are 95%, from {resample_count:,} resamples of the patients.",
    )


def build_comparison_table(
    title: str,
    outcomes: Sequence[metrics.Outcome],
    baselines: Mapping[str, Sequence[metrics.Outcome]],
    *,
    resample_count: int = RESAMPLE_COUNT,
) -> Table:
    rows: list[list[Cell]] = []
    for name, baseline_outcomes in baselines.items():
        differences = metrics.compare_statistics(
            outcomes, baseline_outcomes, metrics.compute_detection_metrics, resample_count=resample_count
        )
        for metric_name, difference in zip(metrics.DETECTION_METRICS, differences, strict=True):
            rows.append([name, metric_name, difference.estimate, difference.p_value])
    return Table(
        title,
        ["Against", "Figure", "Difference", "p"],
        rows,
        note="Paired bootstrap over patients, with 95% intervals. The p-values are two-sided and "
        "are not corrected for the number of comparisons.",
        decimals=3,
    )
