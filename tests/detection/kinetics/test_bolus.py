import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from prostate_cad.detection.kinetics.bolus import UnusableDceError, estimate_arrival_s, find_bolus_arrival_s
from tests.support.dce import BOLUS_ARRIVAL_S, TIMES_S, create_dce_scan


def create_ramp_signal(onset_s, times_s=TIMES_S):
    return 100 + 150 * np.clip((times_s - onset_s) / 40, 0, 1)


@given(st.floats(5, 80), st.floats(0.01, 1000))
@example(6.5, 1.0)
def test_estimate_arrival_returns_ramp_onset_for_any_gain(onset_s, gain):
    # With fewer than three baseline frames, the first enhancing frames bias the baseline median.
    tolerance_s = 0.01 if onset_s >= TIMES_S[2] else TIMES_S[1] / 4
    assert estimate_arrival_s(gain * create_ramp_signal(onset_s), TIMES_S) == pytest.approx(onset_s, abs=tolerance_s)


def test_estimate_arrival_is_robust_to_bright_first_frame_and_noise():
    signal = create_ramp_signal(30) + np.random.default_rng(0).normal(0, 2, len(TIMES_S))
    signal[0] = 160
    assert estimate_arrival_s(signal, TIMES_S) == pytest.approx(30, abs=3.5)


def test_estimate_arrival_accepts_single_baseline_frame_in_slow_series():
    times_s = np.arange(7) * 95.0
    assert 0 < estimate_arrival_s(create_ramp_signal(20, times_s), times_s) < 95


def test_find_bolus_arrival_is_accurate_to_one_frame():
    scan, zones = create_dce_scan()
    assert find_bolus_arrival_s(scan.dce, zones) == pytest.approx(BOLUS_ARRIVAL_S, abs=3.5)


@pytest.mark.parametrize(
    ("signal", "reason"),
    [
        (np.full(50, 100.0), "injection failed"),
        (create_ramp_signal(170), "injection failed"),
        (create_ramp_signal(-10), "starts after"),
        (create_ramp_signal(30) - 100, "subtraction"),
        (np.zeros(50), "blank"),
        (create_ramp_signal(30) * (np.arange(50) != 20), "blank"),
        (np.where(np.arange(50) == 20, np.nan, create_ramp_signal(30)), "NaN or infinite"),
    ],
)
def test_estimate_arrival_rejects_curve_without_valid_bolus(signal, reason):
    with pytest.raises(UnusableDceError, match=reason):
        estimate_arrival_s(signal, TIMES_S)
