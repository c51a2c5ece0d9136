"""Pharmacokinetic maps of a DCE series (Litjens II-D3)."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from prostate_cad.detection.kinetics.biexponential import CurveShape, fit_biexponential
from prostate_cad.detection.kinetics.bolus import UnusableDceError, estimate_arrival_s, resample_zones_to_dce
from prostate_cad.detection.kinetics.concentration import to_concentration
from prostate_cad.detection.kinetics.input_function import build_population_aif, estimate_reference_aif
from prostate_cad.detection.kinetics.tofts import fit_tofts
from prostate_cad.imaging.scan import DceSeries, MrSequence, Scan
from prostate_cad.imaging.volume import Array, Grid, Volume, get_bounding_box
from prostate_cad.imaging.zones import PERIPHERAL_ZONE

MAX_FRAME_INTERVAL_S = 30.0
MIN_UPTAKE_DURATION_S = 60.0
SMOOTHING_SIGMA_MM = 1.2
"""In-plane Gaussian sigma, needed because single voxels of a fast series are too noisy to fit."""
ONSET_DELAYS_S = np.arange(-6.0, 19.0, 2.0)
"""Candidate delays of a voxel's onset relative to the gland's mean onset."""
_MIN_BASELINE_RATIO = 0.25  # Baseline signal over the gland's median baseline. Bounds the relative enhancement of air.
_MIN_UPTAKE_RATIO = 0.15  # Uptake over the gland's median uptake. Curves with less uptake are mostly noise.


@dataclass(frozen=True, eq=False)
class KineticMaps:
    """Maps on a subregion of the DCE grid. Tau and LateWash are fitted on first access.

    In non-enhancing voxels, such as fat and urine, tau is the time from arrival to the last frame
    and the other maps are 0.
    """

    ktrans_per_min: Volume
    kep_per_min: Volume
    ve: Volume
    arrival_s: float
    methods: Mapping[str, str]
    """Methods used for `concentration` and `input_function`, as reported in the result."""
    enhancing_mask: Volume
    curves_millimolar: Array
    """Concentration, with axes (enhancing voxel, time)."""
    times_s: Array

    @property
    def tau_s(self) -> Volume:
        return _to_volume(self._curve_shape.tau_s, self.enhancing_mask, self.times_s[-1] - self.arrival_s)

    @property
    def late_wash_per_min(self) -> Volume:
        return _to_volume(self._curve_shape.late_wash_per_min, self.enhancing_mask)

    @cached_property
    def _curve_shape(self) -> CurveShape:
        return fit_biexponential(self.curves_millimolar, self.times_s, self.arrival_s + ONSET_DELAYS_S)


def fit_kinetics(scan: Scan, zones: Volume, margin_mm: float | None = 5.0) -> KineticMaps:
    """Fit the gland's bounding box plus `margin_mm`, or the entire series if `margin_mm` is None.

    `zones` may be on any grid. Raise `NotAnalysableError` if the series cannot be fitted.
    """
    dce = require_fast_dce(scan)
    zones = resample_zones_to_dce(dce, zones)
    box = (slice(None),) * 3 if margin_mm is None else get_bounding_box(zones, margin_mm)
    grid, labels = dce.grid.crop(box), zones.voxels[box].ravel()
    signal = _extract_smoothed_curves(dce.frames[:, *box], grid)
    arrival_s = estimate_arrival_s(signal[labels > 0].mean(axis=0), dce.times_s)
    if (duration_s := dce.times_s[-1] - arrival_s) < MIN_UPTAKE_DURATION_S:
        raise UnusableDceError(
            f"The DCE series ends {duration_s:.0f} s after the contrast agent arrives; "
            f"the kinetic fit requires {MIN_UPTAKE_DURATION_S:.0f} s."
        )

    baseline = signal[:, dce.times_s <= arrival_s].mean(axis=1, keepdims=True)
    min_baseline = _MIN_BASELINE_RATIO * float(np.median(baseline[labels > 0]))
    signal_ratio = 1 + (signal - baseline) / np.maximum(baseline, min_baseline)
    concentration = to_concentration(scan, grid, signal_ratio, baseline[:, 0], labels > 0)
    curves = concentration.curves_millimolar

    reference_aif = estimate_reference_aif(curves[labels == PERIPHERAL_ZONE], dce.times_s, arrival_s)
    aif = reference_aif or build_population_aif(arrival_s, dce.times_s[-1])
    uptake = curves.sum(axis=1).reshape(grid.shape)
    min_uptake = _MIN_UPTAKE_RATIO * np.median(uptake.ravel()[labels > 0])
    enhancing_mask = Volume(uptake > min_uptake, grid)
    curves = curves[enhancing_mask.voxels.ravel()]
    tofts_fit = fit_tofts(curves, dce.times_s, aif, ONSET_DELAYS_S)
    return KineticMaps(
        ktrans_per_min=_to_volume(tofts_fit.ktrans_per_min, enhancing_mask),
        kep_per_min=_to_volume(tofts_fit.kep_per_min, enhancing_mask),
        ve=_to_volume(tofts_fit.ve, enhancing_mask),
        arrival_s=arrival_s,
        methods={
            "concentration": concentration.method,
            "input_function": "reference tissue" if reference_aif else "population (Parker)",
        },
        enhancing_mask=enhancing_mask,
        curves_millimolar=curves,
        times_s=dce.times_s,
    )


def require_fast_dce(scan: Scan) -> DceSeries:
    """Return `scan.dce`. Raise `UnusableDceError` if it is missing, or has too few or too sparse frames."""
    if scan.dce is None:
        raise UnusableDceError(scan.unusable_reasons.get(MrSequence.DCE, "The study has no DCE series."))
    if len(scan.dce.times_s) < 5:
        raise UnusableDceError(f"The DCE series has only {len(scan.dce.times_s)} frames; 5 are needed.")
    interval_s = float(np.median(np.diff(scan.dce.times_s)))
    if interval_s > MAX_FRAME_INTERVAL_S:
        raise UnusableDceError(
            f"The DCE frames are {interval_s:.0f} s apart; the fit requires {MAX_FRAME_INTERVAL_S:.0f} s or less."
        )
    return scan.dce


def _extract_smoothed_curves(frames: Array, grid: Grid) -> Array:
    """Return the smoothed signal, with axes (voxel, time)."""
    sigmas = np.where(grid.spacing_mm < 2 * SMOOTHING_SIGMA_MM, SMOOTHING_SIGMA_MM / grid.spacing_mm, 0)
    smoothed_frames = ndimage.gaussian_filter(frames, (0, *sigmas), output=np.float32, truncate=2.5)
    return np.ascontiguousarray(smoothed_frames.reshape(len(frames), -1).T)


def _to_volume(values: Array, mask: Volume, fill_value: float = 0.0) -> Volume:
    voxels = np.full(mask.grid.shape, fill_value, np.float32)
    voxels[mask.voxels] = values
    return mask.with_voxels(voxels)
