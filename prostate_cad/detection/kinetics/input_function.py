"""The arterial input function (AIF), from a reference tissue or a population average."""

import numpy as np

from prostate_cad.detection.kinetics.tofts import PlasmaCurve
from prostate_cad.imaging.volume import Array

HAEMATOCRIT = 0.42
PARKER_ARRIVAL_S = 4.0
"""Time from the origin of the Parker curve to 10% of its peak."""

# Litjens II-D3 specifies no reference tissue. These values are typical of the normal peripheral
# zone, and determine the scale.
REFERENCE_KTRANS_PER_MIN = 0.1
REFERENCE_VE = 0.2
_MIN_REFERENCE_VOXEL_COUNT = 100
_FIRST_PASS_DURATION_S = 30.0


def compute_parker_aif(times_min: Array) -> Array:
    """Return the whole-blood population AIF of Parker 2006 in mmol/L: two Gaussians and an exponential tail."""

    def compute_bolus_pass(area: float, centre_min: float, width_min: float) -> Array:
        gaussian = np.exp(-0.5 * ((times_min - centre_min) / width_min) ** 2)
        return np.asarray(area * gaussian / (width_min * np.sqrt(2 * np.pi)))

    sigmoid = (1 + np.tanh(38.078 * (times_min - 0.483) / 2)) / 2
    tail = 1.050 * np.exp(-0.1685 * times_min) * sigmoid
    return np.asarray(compute_bolus_pass(0.809, 0.17046, 0.0563) + compute_bolus_pass(0.330, 0.365, 0.132) + tail)


def build_population_aif(arrival_s: float, end_s: float) -> PlasmaCurve:
    elapsed_s = np.arange(-10.0, end_s - arrival_s + 30)
    blood_millimolar = compute_parker_aif((elapsed_s + PARKER_ARRIVAL_S) / 60)
    return PlasmaCurve(arrival_s + elapsed_s, blood_millimolar / (1 - HAEMATOCRIT))


def estimate_reference_aif(tissue_millimolar: Array, times_s: Array, arrival_s: float) -> PlasmaCurve | None:
    """Solve the Tofts equation for the plasma curve, using normal tissue as the reference.

    `tissue_millimolar` is the peripheral zone, with axes (voxel, time). Voxels in the interquartile range
    of uptake count as normal, which excludes tumours, vessels and cysts. Return None if the zone is
    too small or the solution has no first-pass peak.
    """
    if len(tissue_millimolar) < _MIN_REFERENCE_VOXEL_COUNT:
        return None
    uptake_order = np.argsort(tissue_millimolar.sum(axis=1))
    quartile_count = len(uptake_order) // 4
    normal_indices = uptake_order[quartile_count:-quartile_count]
    reference_millimolar = tissue_millimolar[normal_indices].mean(axis=0) * (times_s > arrival_s)
    slope_per_min = 60 * np.diff(reference_millimolar) / np.diff(times_s)
    outflow = REFERENCE_KTRANS_PER_MIN / REFERENCE_VE * (reference_millimolar[1:] + reference_millimolar[:-1]) / 2
    plasma_millimolar = (slope_per_min + outflow) / REFERENCE_KTRANS_PER_MIN

    late_mask = times_s[:-1] >= arrival_s + _FIRST_PASS_DURATION_S
    first_pass_mask = ~late_mask & (times_s[1:] > arrival_s)
    if not (late_mask.any() and 0 < plasma_millimolar[late_mask].mean() < plasma_millimolar[first_pass_mask].mean()):
        return None
    # Only the mean between frames is determined, so the curve is piecewise constant; it extends past the last frame.
    edges_s = np.r_[times_s, times_s[-1] + _FIRST_PASS_DURATION_S]
    steps_s = np.column_stack([edges_s[:-1], edges_s[1:] - 1e-3]).ravel()
    return PlasmaCurve(steps_s, np.repeat(np.r_[plasma_millimolar, plasma_millimolar[-3:].mean()], 2))
