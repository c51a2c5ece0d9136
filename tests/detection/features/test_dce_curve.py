import numpy as np
import pytest

from prostate_cad.detection.features.dce_curve import compute_curve_features
from prostate_cad.detection.kinetics.bolus import UnusableDceError
from prostate_cad.imaging.scan import DceSeries
from prostate_cad.imaging.volume import Grid

GRID = Grid.create_axial((1, 1, 3), (3, 1, 1))
GLAND_MASK = np.ones(GRID.shape, bool)


def create_ramp_series(times_s, arrival_s, slopes=(1, 2, 6), gain=1):
    signal = gain * (100 + np.outer(np.maximum(times_s - arrival_s, 0), slopes))
    return DceSeries(signal.reshape(-1, *GRID.shape), GRID, times_s)


@pytest.mark.parametrize(("frame_interval_s", "arrival_s", "gain"), [(3.5, 28, 1), (2, 50, 40), (95, 0, 0.01)])
def test_curve_features_are_invariant_to_frame_rate_arrival_and_gain(frame_interval_s, arrival_s, gain):
    dce = create_ramp_series(np.arange(0, 200, frame_interval_s), arrival_s, gain=gain)
    steepest_curve = [values[0, 0, 2] for values in compute_curve_features(dce, arrival_s, GLAND_MASK).values()]
    # The median voxel's signal rises by 2/s x 90 s = 180 up to the last time point; this voxel's signal by 6/s.
    assert steepest_curve == pytest.approx(np.array([0, 10, 20, 30, 50, 70, 90]) * 6 / 180, abs=1e-5)


def test_compute_curve_features_rejects_short_series():
    with pytest.raises(UnusableDceError, match="ends 60 s after"):
        compute_curve_features(create_ramp_series(np.arange(0.0, 91, 3), 30), 30, GLAND_MASK)


def test_compute_curve_features_rejects_non_enhancing_gland():
    with pytest.raises(UnusableDceError, match="does not enhance"):
        compute_curve_features(create_ramp_series(np.arange(0.0, 150, 3), 30, slopes=(0, 0, 6)), 30, GLAND_MASK)
