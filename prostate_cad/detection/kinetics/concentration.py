"""Conversion of signal to contrast agent concentration, by the spoiled gradient-echo equation."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from prostate_cad.imaging.scan import Role, Scan, SequenceTiming
from prostate_cad.imaging.volume import Array, Grid

# Typical relaxivity and T1. An error in either scales all curves equally, and cancels against the reference tissue.
RELAXIVITY_L_PER_MMOL_S = 4.0
GLAND_T1_S = {1.5: 1.3, 3.0: 1.6}
"""Typical T1 of the gland by field strength in tesla."""

_TISSUE_T1_S = np.geomspace(0.2, 5.0, 200)
_PLAUSIBLE_GLAND_T1_S = (0.8, 2.8)
_MAX_RECOVERY = 0.98  # Closer to full recovery, the inverted equation is dominated by noise.


@dataclass(frozen=True, eq=False)
class Concentration:
    curves_millimolar: Array
    """Concentration curves, with axes (voxel, time)."""
    method: str


def compute_recovery(t1_s: ArrayLike, timing: SequenceTiming) -> Array:
    """Return the steady-state signal as a fraction of the signal at full recovery between pulses."""
    e1 = np.exp(-timing.tr_ms / 1000 / np.asarray(t1_s))
    return np.asarray((1 - e1) / (1 - e1 * np.cos(np.radians(timing.flip_deg))))


def compute_concentration(
    signal_ratio: Array, t1_s: ArrayLike, timing: SequenceTiming, relaxivity: float = RELAXIVITY_L_PER_MMOL_S
) -> Array:
    """Return mmol/L by inverting the signal equation. `signal_ratio` is signal / baseline; `t1_s` is pre-contrast."""
    recovery = np.minimum(signal_ratio * compute_recovery(t1_s, timing), _MAX_RECOVERY)
    e1 = (1 - recovery) / (1 - recovery * np.cos(np.radians(timing.flip_deg)))
    rate_per_s = -np.log(e1) / (timing.tr_ms / 1000)
    return np.asarray((rate_per_s - 1 / np.asarray(t1_s)) / relaxivity)


def estimate_t1_s(signal_ratio: Array, dce_timing: SequenceTiming, pd_timing: SequenceTiming) -> Array:
    """Estimate T1 from `signal_ratio`, the pre-contrast DCE signal over the proton-density signal."""
    dce_signal, density_signal = (
        np.sin(np.radians(timing.flip_deg)) * compute_recovery(_TISSUE_T1_S, timing)
        for timing in (dce_timing, pd_timing)
    )
    return np.asarray(np.interp(-signal_ratio, -dce_signal / density_signal, _TISSUE_T1_S))


def to_concentration(scan: Scan, grid: Grid, signal_ratio: Array, baseline: Array, gland_mask: Array) -> Concentration:
    """Convert `signal_ratio` by the most accurate method that is consistent with the images.

    The first axis of each array is the flattened `grid`. The header timing is validated, because
    turbo-FLASH series report the time between shots as TR, not the time between pulses, and the
    signal equation does not hold for that value.
    """
    field_strength_t = min(GLAND_T1_S, key=lambda nominal_t: abs(nominal_t - (scan.field_strength_t or 3.0)))
    typical_t1_s = GLAND_T1_S[field_strength_t]
    if timing := scan.timings.get(Role.DCE):
        measured_t1_s = _measure_t1_s(scan, grid, baseline, typical_t1_s)
        t1_s = np.full(len(baseline), typical_t1_s) if measured_t1_s is None else measured_t1_s
        min_t1_s, max_t1_s = _PLAUSIBLE_GLAND_T1_S
        peak_recoveries = signal_ratio[gland_mask].max(axis=1) * compute_recovery(t1_s[gland_mask], timing)
        if min_t1_s < np.median(t1_s[gland_mask]) < max_t1_s and np.percentile(peak_recoveries, 99) < 0.9:
            t1_source = "assumed T1" if measured_t1_s is None else "T1 from proton density"
            curves = compute_concentration(signal_ratio, t1_s[:, None], timing)
            return Concentration(curves.astype(np.float32), f"signal equation, {t1_source}")
    curves = (signal_ratio - 1) / (typical_t1_s * RELAXIVITY_L_PER_MMOL_S)
    return Concentration(curves, "linear in enhancement, assumed T1")


def _measure_t1_s(scan: Scan, grid: Grid, baseline: Array, default_t1_s: float) -> Array | None:
    if scan.proton_density is None or Role.PROTON_DENSITY not in scan.timings:
        return None
    density = scan.proton_density.resample(grid).voxels.ravel()
    coverage_mask = density > density.max() / 1000
    t1_s = np.full(len(baseline), default_t1_s)
    t1_s[coverage_mask] = estimate_t1_s(
        baseline[coverage_mask] / density[coverage_mask], scan.timings[Role.DCE], scan.timings[Role.PROTON_DENSITY]
    )
    return t1_s
