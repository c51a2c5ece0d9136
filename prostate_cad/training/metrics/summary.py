"""The summary metrics in every detector report."""

from collections.abc import Sequence

from prostate_cad.training.metrics.bootstrap import RESAMPLE_COUNT, Estimate, compute_confidence_band
from prostate_cad.training.metrics.froc import compute_froc
from prostate_cad.training.metrics.matching import Outcome
from prostate_cad.training.metrics.roc import compute_patient_roc

_FALSE_POSITIVE_RATES = (0.1, 1, 10)
DETECTION_METRICS = (
    "Patient AUROC",
    *(f"Sensitivity at {rate} FP" for rate in _FALSE_POSITIVE_RATES),
    "Partial FROC area",
)


def compute_detection_metrics(outcomes: Sequence[Outcome]) -> list[float]:
    curve = compute_froc(outcomes)
    sensitivities = curve.get_sensitivities(_FALSE_POSITIVE_RATES)
    return [compute_patient_roc(outcomes).auc, *sensitivities, curve.compute_partial_area()]


def summarize_outcomes(
    outcomes: Sequence[Outcome], *, resample_count: int = RESAMPLE_COUNT, seed: int = 0
) -> dict[str, Estimate]:
    band = compute_confidence_band(outcomes, compute_detection_metrics, resample_count=resample_count, seed=seed)
    return dict(zip(DETECTION_METRICS, band.to_estimates(), strict=True))
