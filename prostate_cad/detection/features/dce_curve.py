"""The functional features of Viswanath 2009, section 2.6.2: the DCE signal at seven times."""

import numpy as np

from prostate_cad.detection.kinetics.bolus import UnusableDceError
from prostate_cad.imaging.scan import DceSeries
from prostate_cad.imaging.volume import Array

TIMES_AFTER_ARRIVAL_S = (0, 10, 20, 30, 50, 70, 90)
"""Sample times for a 149 s series, densest in the wash-in, where cancer differs most. The paper's were 95 s apart."""
AVERAGING_WINDOW_S = 8.0
"""Each feature is the curve's mean over this window, which reduces the noise of a fast series."""
_AVERAGING_POINT_COUNT = 9


def compute_curve_features(dce: DceSeries, arrival_s: float, gland_mask: Array) -> dict[str, Array]:
    """Return the signal at `TIMES_AFTER_ARRIVAL_S`, scaled so that the gland's median goes from 0 to 1.

    The scaling makes the features independent of the scanner and the dose.
    """
    duration_s = float(dce.times_s[-1] - arrival_s)
    if duration_s < TIMES_AFTER_ARRIVAL_S[-1] - AVERAGING_WINDOW_S:
        raise UnusableDceError(
            f"The DCE series ends {duration_s:.0f} s after the contrast agent arrives; "
            f"this model requires {TIMES_AFTER_ARRIVAL_S[-1] - AVERAGING_WINDOW_S:.0f} s."
        )
    window_offsets_s = np.linspace(-AVERAGING_WINDOW_S / 2, AVERAGING_WINDOW_S / 2, _AVERAGING_POINT_COUNT)
    times_s = arrival_s + np.add.outer(TIMES_AFTER_ARRIVAL_S[1:], window_offsets_s)
    identity_matrix = np.eye(len(dce.times_s))
    post_contrast_weights = np.stack(
        [np.interp(times_s, dce.times_s, frame_indicator).mean(axis=1) for frame_indicator in identity_matrix], 1
    )
    baseline_mask = dce.times_s <= arrival_s
    signal = np.tensordot(np.vstack([baseline_mask / baseline_mask.sum(), post_contrast_weights]), dce.frames, 1)
    first_median, last_median = np.median(signal[[0, -1]][:, gland_mask], axis=1)
    if last_median <= first_median:
        raise UnusableDceError(
            f"Most of the gland does not enhance: the median DCE signal is {first_median:g}, then {last_median:g}."
        )
    signal = (signal - first_median) / (last_median - first_median)
    return {
        f"dce_{time_s}_s": values.astype(np.float32)
        for time_s, values in zip(TIMES_AFTER_ARRIVAL_S, signal, strict=True)
    }
