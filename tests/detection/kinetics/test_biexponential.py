import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_cad.detection.kinetics.biexponential import fit_biexponential

TIMES_S = np.arange(0, 151, 3.0)
ONSETS_S = np.arange(24.0, 37, 2)
ELAPSED_S = np.maximum(TIMES_S - 30, 0)


def fit_curve(curve):
    curve_shape = fit_biexponential(curve[None], TIMES_S, ONSETS_S)
    return curve_shape.tau_s[0], curve_shape.late_wash_per_min[0]


@given(st.floats(4, 20), st.floats(0.1, 100))
def test_fit_biexponential_returns_time_constant_and_zero_late_wash_for_plateau(time_constant_s, amplitude):
    tau_s, late_wash_per_min = fit_curve(amplitude * (1 - np.exp(-ELAPSED_S / time_constant_s)))
    assert tau_s == pytest.approx(time_constant_s, rel=0.12)
    assert late_wash_per_min == pytest.approx(0, abs=0.04)


def test_fit_biexponential_returns_late_slope_relative_to_peak_for_washout():
    curve = np.exp(-ELAPSED_S / 200) - np.exp(-ELAPSED_S / 6)
    slope_per_min = (np.exp(-120 / 200) - np.exp(-80 / 200)) / 40 * 60
    assert fit_curve(curve)[1] == pytest.approx(slope_per_min / curve.max(), abs=0.03)


def test_fit_biexponential_returns_long_tau_and_positive_slope_for_linear_uptake():
    tau_s, late_wash_per_min = fit_curve(ELAPSED_S)
    assert tau_s == pytest.approx(0.632 * 120, rel=0.1)
    assert late_wash_per_min == pytest.approx(60 / 120, rel=0.15)
