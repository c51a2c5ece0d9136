import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_cad.detection.features.t2_map import estimate_t2_map_ms
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.volume import Grid, Volume

GRID = Grid.create_axial((4, 40, 40), (3.0, 1.0, 1.0))
GLAND_MASK = np.zeros(GRID.shape, bool)
GLAND_MASK[:, 10:30, 10:30] = True


@given(st.floats(0.01, 100), st.floats(80, 130))
def test_estimate_t2_map_is_invariant_to_gain_coil_profile_and_echo_time(gain, te_ms):
    true_t2_ms = np.full(GRID.shape, 130.0)  # Fat.
    true_t2_ms[:, :, :8], true_t2_ms[GLAND_MASK], true_t2_ms[:, 20:25, 20:25] = 40, 160, 70
    density = np.broadcast_to(np.linspace(300, 500, 40)[:, None], GRID.shape).copy()
    density[:, 34:, 15:25] = 0  # Gas in the rectum.
    t2 = gain * density * np.exp(-te_ms / true_t2_ms)
    estimated_t2_ms = estimate_t2_map_ms(Volume(t2, GRID), Volume(density, GRID), GLAND_MASK, te_ms)
    np.testing.assert_allclose(estimated_t2_ms[GLAND_MASK], true_t2_ms[GLAND_MASK], rtol=0.06)


def test_estimate_t2_map_rejects_blank_proton_density():
    t2 = Volume(np.ones(GRID.shape), GRID)
    with pytest.raises(NotAnalysableError, match="no muscle"):
        estimate_t2_map_ms(t2, t2.with_voxels(np.zeros(GRID.shape)), GLAND_MASK, 100)
