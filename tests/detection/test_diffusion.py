import numpy as np
import pytest

from prostate_cad.detection.diffusion import standardize_diffusion
from prostate_cad.imaging.scan import Scan
from prostate_cad.imaging.volume import Grid, Volume

GRID = Grid.create_axial((1, 1, 3), (3, 2, 2))
ADC = Volume(np.array([[[700.0, 1400.0, 2000.0]]]), GRID)


def simulate_dwi(b):
    return ADC.with_voxels(500 * np.exp(-b * 1e-6 * ADC.voxels))


@pytest.mark.parametrize(
    "scan_fields",
    [
        {"dwi": {b: simulate_dwi(b) for b in (50, 400, 800)}},
        {"dwi": {b: simulate_dwi(b) for b in (0, 2000)}},
        {"adc": ADC, "dwi": {800: simulate_dwi(800)}},
        {"adc": ADC, "dwi": {0: simulate_dwi(0)}},
        {"adc": ADC, "high_b": simulate_dwi(1000), "high_b_value": 1000},
    ],
)
def test_standardize_diffusion_returns_same_adc_and_b1400_for_each_protocol(scan_fields):
    diffusion = standardize_diffusion(Scan(ADC, **scan_fields))
    assert diffusion.adc.voxels == pytest.approx(ADC.voxels, rel=1e-4)
    assert diffusion.compute_dwi(1400).voxels == pytest.approx(simulate_dwi(1400).voxels, rel=1e-4)


def test_standardize_diffusion_excludes_high_b_noise_floor_from_adc():
    dwi = {0: simulate_dwi(0), 800: simulate_dwi(800), 2000: ADC.with_voxels(np.full(GRID.shape, 99.0))}
    assert standardize_diffusion(Scan(ADC, dwi=dwi)).adc.voxels == pytest.approx(ADC.voxels, rel=1e-4)


def test_compute_dwi_returns_zero_for_missing_adc():
    masked_adc = ADC.with_voxels(ADC.voxels * [0, 1, 1])
    assert standardize_diffusion(Scan(ADC, masked_adc, {800: simulate_dwi(800)})).compute_dwi(1400).voxels[0, 0, 0] == 0
