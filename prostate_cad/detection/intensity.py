"""Bias-field correction and intensity standardization: Viswanath 2009, section 2.4."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.volume import Array, Volume

LANDMARK_PERCENTILES = (1, 10, 20, 30, 40, 50, 60, 70, 80, 90, 99)
_FIT_SPACING_MM = 4.0
_FIT_ITERATION_COUNT = 30
_SPLINE_ORDER = 1
_BIAS_FIELD_FWHM = 0.7
"""Assumed FWHM of the log bias field. N4's default, tuned for the brain, leaves over 90% of a pelvic coil gradient."""
_AIR_SIGNAL_FRACTION = 0.1
"""Signal below this fraction of the median is treated as noise and excluded from the fit."""


def estimate_bias_field(image: Volume) -> Array:
    """Estimate the multiplicative coil bias field of `image`, normalized to a median of 1.

    The paper's ITK filter fits a polynomial, as does its successor N4 with a single linear B-spline
    span. More spans would absorb the contrast of the zones and of large tumours.
    """
    signal = image.voxels.astype(np.float32)
    if not (signal > 0).any():
        raise NotAnalysableError("Bias-field estimation failed: the image is blank around the gland.")
    strides = np.rint(_FIT_SPACING_MM / image.grid.spacing_mm).astype(int)
    strides = np.clip(strides, 1, np.maximum(np.array(signal.shape) // 4, 1))
    coarse_signal = signal[tuple(slice(stride // 2, None, stride) for stride in strides)]
    tissue_mask = coarse_signal > _AIR_SIGNAL_FRACTION * np.median(signal[signal > 0])
    sitk_image = sitk.GetImageFromArray(coarse_signal)
    n4_filter = sitk.N4BiasFieldCorrectionImageFilter()
    n4_filter.SetSplineOrder(_SPLINE_ORDER)
    n4_filter.SetNumberOfControlPoints([_SPLINE_ORDER + 1] * 3)
    n4_filter.SetMaximumNumberOfIterations([_FIT_ITERATION_COUNT])
    n4_filter.SetConvergenceThreshold(0)
    n4_filter.SetBiasFieldFullWidthAtHalfMaximum(_BIAS_FIELD_FWHM)
    n4_filter.Execute(sitk_image, sitk.GetImageFromArray(tissue_mask.astype(np.uint8)))
    log_field = sitk.GetArrayFromImage(n4_filter.GetLogBiasFieldAsImage(sitk_image))
    bias_field = np.exp(log_field - np.median(log_field))
    offset = -(strides // 2) / strides
    return np.asarray(ndimage.affine_transform(bias_field, 1 / strides, offset, signal.shape, order=1, mode="nearest"))


def compute_intensity_landmarks(gland_values: Array) -> Array:
    landmarks = np.percentile(gland_values, LANDMARK_PERCENTILES)
    if not (np.diff(landmarks) > 0).all():
        raise NotAnalysableError(
            f"The T2 is blank or saturated in the gland: the percentiles {landmarks.round(2).tolist()} must increase."
        )
    return np.asarray(landmarks)


def fit_standard_landmarks(patient_landmarks: Array) -> Array:
    """Return the mean of the rows of `patient_landmarks`, after rescaling each to [0, 1]."""
    shifted_landmarks = patient_landmarks - patient_landmarks[:, :1]
    return np.asarray((shifted_landmarks / shifted_landmarks[:, -1:]).mean(axis=0))


def standardize_intensity(voxels: Array, source_landmarks: Array, target_landmarks: Array) -> Array:
    """Map `voxels` piecewise linearly from `source_landmarks` to `target_landmarks`, extrapolating at both ends."""
    segment_indices = np.clip(np.searchsorted(source_landmarks, voxels) - 1, 0, len(source_landmarks) - 2)
    slopes = np.diff(target_landmarks) / np.diff(source_landmarks)
    return np.asarray(
        target_landmarks[segment_indices] + (voxels - source_landmarks[segment_indices]) * slopes[segment_indices],
        np.float32,
    )
