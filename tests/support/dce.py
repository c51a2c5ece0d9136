"""DCE series with known kinetics, simulated by integrating the model's differential equation."""

import numpy as np
from scipy.integrate import odeint

from prostate_cad.imaging.scan import DceSeries, Role, Scan, SequenceTiming
from prostate_cad.imaging.volume import Grid, Volume

DCE_TIMING = SequenceTiming(tr_ms=4.0, te_ms=1.5, flip_deg=15.0)
PD_TIMING = SequenceTiming(tr_ms=800.0, te_ms=1.5, flip_deg=10.0)
TIMES_S = np.arange(50) * 3.5
BOLUS_ARRIVAL_S = 30.0
GRID = Grid.create_axial((6, 32, 32), (4.0, 1.5, 1.5))
TUMOUR_REGION = (slice(2, 4), slice(8, 16), slice(8, 16))
TUMOUR_VOXEL, PERIPHERAL_VOXEL, TRANSITION_VOXEL, FAT_VOXEL = (2, 12, 12), (2, 24, 16), (2, 12, 22), (2, 0, 0)


def simulate_concentration_curve(times_s, ktrans, ve, arrival_s=BOLUS_ARRIVAL_S):
    def compute_plasma_concentration(time_s):
        elapsed_s = max(time_s - arrival_s, 0)
        return 1.2 * elapsed_s * np.exp(-elapsed_s / 6) + 1.3 * (1 - np.exp(-elapsed_s / 10))

    def compute_derivative(concentration, time_s):
        return ktrans / 60 * (compute_plasma_concentration(time_s) - concentration / ve)

    return odeint(compute_derivative, 0, times_s, hmax=1)[:, 0]


def simulate_gradient_echo(rate_per_s, timing):
    e1, flip_rad = np.exp(-timing.tr_ms / 1000 * rate_per_s), np.radians(timing.flip_deg)
    return 10_000 * np.sin(flip_rad) * (1 - e1) / (1 - e1 * np.cos(flip_rad))


def create_dce_scan(times_s=TIMES_S, arrival_s=BOLUS_ARRIVAL_S, tumour_t1_s=1.6):
    """Return a scan and its zones. Ktrans is 0 in fat, 0.1 and 0.2 in the zones, 0.5 in the tumour."""
    zones = np.zeros(GRID.shape, np.uint8)
    zones[1:5, 4:20, 4:28], zones[1:5, 20:28, 4:28] = 2, 1
    tissue_labels = zones.copy()
    tissue_labels[TUMOUR_REGION] = 3
    kinetic_parameters = [(0, 1), (0.1, 0.2), (0.2, 0.3), (0.5, 0.25)]
    curves = np.column_stack(
        [simulate_concentration_curve(times_s, *ktrans_and_ve, arrival_s) for ktrans_and_ve in kinetic_parameters]
    )
    rate_per_s = 1 / np.array([1.6, 1.6, 1.6, tumour_t1_s])
    frames = simulate_gradient_echo(rate_per_s + 4.0 * curves, DCE_TIMING)[:, tissue_labels]
    scan = Scan(
        t2=Volume(np.ones(GRID.shape), GRID),
        proton_density=Volume(simulate_gradient_echo(rate_per_s, PD_TIMING)[tissue_labels], GRID),
        dce=DceSeries(frames, GRID, times_s),
        timings={Role.DCE: DCE_TIMING, Role.PROTON_DENSITY: PD_TIMING},
        field_strength_t=3.0,
    )
    return scan, Volume(zones, GRID)
