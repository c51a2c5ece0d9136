"""Estimation of the bolus arrival time, and checks that the series contains a bolus."""

import numpy as np

from prostate_cad.detection.quality_control import GlandSample
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import DceSeries
from prostate_cad.imaging.volume import Array, Volume

MIN_ENHANCEMENT = 0.15
_MIN_BASELINE_DURATION_S = 2.0
_SLOW_FRAME_INTERVAL_S = 15.0  # At longer frame intervals, protocols usually have a single baseline frame.


class UnusableDceError(NotAnalysableError):
    """An unreliable DCE series. The study can be analysed without it; the message becomes a warning in the result."""


def find_bolus_arrival_s(dce: DceSeries, gland: Volume) -> float:
    """Return the onset time of enhancement in the mask `gland` (on any grid). Frames up to it are the baseline."""
    return estimate_arrival_s(dce.frames[:, resample_zones_to_dce(dce, gland).voxels > 0].mean(axis=1), dce.times_s)


def resample_zones_to_dce(dce: DceSeries, zones: Volume) -> Volume:
    """Resample `zones` to the grid of `dce`. Raise `NotAnalysableError` if its coverage is insufficient."""
    GlandSample.from_zones(zones).check_coverage("DCE", dce.grid)
    return zones.resample(dce.grid, nearest=True)


def estimate_arrival_s(signal: Array, times_s: Array) -> float:
    """Return the time at which the line through 10% and 30% of the rise of `signal` crosses the baseline."""
    if not np.isfinite(signal).all():
        raise UnusableDceError("The DCE series contains NaN or infinite values.")
    first_signal, peak_signal = float(signal[0]), float(signal.max())
    if first_signal <= 0.05 * peak_signal or signal.min() < first_signal / 2:
        raise UnusableDceError(
            "The DCE series has blank frames or contains subtraction images; the acquired images are required."
        )
    baseline = float(np.median(signal[signal <= first_signal + 0.1 * (peak_signal - first_signal)]))
    if float(signal[len(signal) // 2 :].mean()) < baseline * (1 + MIN_ENHANCEMENT):
        raise UnusableDceError(
            f"The gland enhances by less than {MIN_ENHANCEMENT:.0%} in the DCE series: "
            "the injection failed, or came before or after the series."
        )
    rise_fraction = (signal - baseline) / (peak_signal - baseline)
    time_10_percent_s, time_30_percent_s = (_find_crossing_s(rise_fraction, times_s, level) for level in (0.1, 0.3))
    arrival_s = max(float(time_10_percent_s - (time_30_percent_s - time_10_percent_s) / 2), float(times_s[0]))
    if arrival_s - times_s[0] < _MIN_BASELINE_DURATION_S and times_s[1] - times_s[0] < _SLOW_FRAME_INTERVAL_S:
        raise UnusableDceError("The DCE series starts after the contrast agent arrived.")
    return arrival_s + 1e-6  # The epsilon prevents rounding from excluding the last baseline frame.


def _find_crossing_s(rise_fraction: Array, times_s: Array, level: float) -> float:
    """Return the time at which `rise_fraction` crosses `level`, searching backwards from the upslope.

    The first frame is often bright, because it precedes the steady state.
    """
    upslope_index = 1 + int(np.argmax(rise_fraction[1:] >= 0.6))
    start_index = int(np.flatnonzero(np.r_[True, rise_fraction[1:upslope_index] < level])[-1])
    return float(np.interp(level, rise_fraction[start_index : start_index + 2], times_s[start_index : start_index + 2]))
