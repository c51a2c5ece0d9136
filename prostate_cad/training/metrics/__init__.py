"""Detection metrics: candidate matching, ROC and FROC curves, calibration, and confidence intervals."""

from prostate_cad.training.metrics.bootstrap import (
    Estimate,
    compare_statistic,
    compare_statistics,
    compute_bootstrap_estimate,
    compute_confidence_band,
)
from prostate_cad.training.metrics.calibration import CalibrationBin, compute_brier_score, compute_calibration_bins
from prostate_cad.training.metrics.froc import FrocCurve, compute_froc
from prostate_cad.training.metrics.lesions import GroundTruth, Lesion, reference_of
from prostate_cad.training.metrics.matching import HitRule, Outcome, match
from prostate_cad.training.metrics.roc import (
    RocCurve,
    VoxelHistogram,
    VoxelScores,
    build_histograms,
    compute_patient_roc,
    compute_roc,
    compute_voxel_roc,
)
from prostate_cad.training.metrics.summary import DETECTION_METRICS, compute_detection_metrics, summarize_outcomes

__all__ = [
    "DETECTION_METRICS",
    "CalibrationBin",
    "Estimate",
    "FrocCurve",
    "GroundTruth",
    "HitRule",
    "Lesion",
    "Outcome",
    "RocCurve",
    "VoxelHistogram",
    "VoxelScores",
    "build_histograms",
    "compare_statistic",
    "compare_statistics",
    "compute_bootstrap_estimate",
    "compute_brier_score",
    "compute_calibration_bins",
    "compute_confidence_band",
    "compute_detection_metrics",
    "compute_froc",
    "compute_patient_roc",
    "compute_roc",
    "compute_voxel_roc",
    "match",
    "reference_of",
    "summarize_outcomes",
]
