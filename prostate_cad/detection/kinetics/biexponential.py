"""The curve-type parameters tau and LateWash, from a bi-exponential fit (Litjens II-D3).

The model is `A (1 - exp(-t / rise)) exp(-wash t)`, with t measured from the onset. Its two rates
are poorly identifiable, so both parameters are derived from the fitted curve, which is stable.
"""

from dataclasses import dataclass

import numpy as np

from prostate_cad.detection.kinetics.matching import match_delayed_curves
from prostate_cad.imaging.volume import Array

_RISE_TIMES_S = np.geomspace(1.5, 150, 40)
_WASHOUT_RATES_PER_MIN = np.sinh(np.linspace(-1.5, 3, 25)) * 0.12  # Densest around 0 (a plateau).
_COARSE_INDICES = np.arange(40 * 25).reshape(40, 25)[1::4, 2::3].ravel()
_LATE_PHASE_FRACTION = 1 / 3


@dataclass(frozen=True, eq=False)
class CurveShape:
    tau_s: Array
    """Time from onset to 63% of the peak; the time constant if the curve ends in a plateau."""
    late_wash_per_min: Array
    """Slope over the last third of the curve, as a fraction of its peak. Washout is negative."""


def fit_biexponential(curves: Array, times_s: Array, onsets_s: Array) -> CurveShape:
    """Fit each row of `curves`, selecting its onset from `onsets_s`."""
    model_curves = np.stack([_build_model_curves(times_s - onset_s) for onset_s in onsets_s])
    shape_indices, _ = match_delayed_curves(curves, model_curves, _COARSE_INDICES)

    elapsed_s = np.linspace(0, times_s[-1] - np.median(onsets_s), 601)
    unit_curves = _build_model_curves(elapsed_s)
    unit_curves /= unit_curves.max(axis=1, keepdims=True)
    tau_s = elapsed_s[(unit_curves >= 1 - 1 / np.e).argmax(axis=1)]
    late_index = round((len(elapsed_s) - 1) * (1 - _LATE_PHASE_FRACTION))
    late_wash_per_min = 60 * (unit_curves[:, -1] - unit_curves[:, late_index]) / (elapsed_s[-1] - elapsed_s[late_index])
    return CurveShape(tau_s[shape_indices].astype(np.float32), late_wash_per_min[shape_indices].astype(np.float32))


def _build_model_curves(elapsed_s: Array) -> Array:
    clipped_times_s = np.maximum(elapsed_s, 0)
    rise_terms = -np.expm1(-clipped_times_s / _RISE_TIMES_S[:, None])
    washout_terms = np.exp(-clipped_times_s / 60 * _WASHOUT_RATES_PER_MIN[:, None])
    return np.asarray((rise_terms[:, None] * washout_terms).reshape(-1, len(clipped_times_s)))
