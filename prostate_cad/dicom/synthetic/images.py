"""Simulation of each MR sequence on the synthetic pelvis."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.ndimage import gaussian_filter

from prostate_cad.dicom.synthetic import pelvis
from prostate_cad.imaging.scan import SequenceTiming
from prostate_cad.imaging.volume import Array, Grid, Volume

B_VALUES = (50.0, 800.0)
T2_TIMING = SequenceTiming(tr_ms=5000, te_ms=105, flip_deg=150)
DWI_TIMING = SequenceTiming(tr_ms=3500, te_ms=70, flip_deg=90)
PD_TIMING = SequenceTiming(tr_ms=800, te_ms=1.5, flip_deg=14)
DCE_TIMING = SequenceTiming(tr_ms=5, te_ms=1.5, flip_deg=14)
DCE_TIMES_S = tuple(7.0 * phase for phase in range(20))
BOLUS_ARRIVAL_S = 24.0

_SLICE_THICKNESS_MM = 3.0
_SLICE_COUNT = 20
_RELAXIVITY_L_PER_MMOL_S = 4.0


@dataclass(frozen=True)
class Phantom:
    """The parameters that determine the pixel data."""

    lesion_side: pelvis.Side | None
    seed: int
    tilt_deg: float
    pixel_ratio: float

    def build_grid(self, row_count: int, column_count: int, pixel_mm: float) -> Grid:
        spacing_mm = (_SLICE_THICKNESS_MM, pixel_mm * self.pixel_ratio, pixel_mm)
        shape = (_SLICE_COUNT, round(row_count / self.pixel_ratio), column_count)
        steps_lps = Grid.create_axial(shape, spacing_mm).steps_lps @ self._compute_rotation()
        return Grid(shape, np.zeros(3), steps_lps).with_spacing(spacing_mm, shape, pelvis.GLAND_CENTRE_LPS)

    def _compute_rotation(self) -> Array:
        """Return the slice rotation: mainly about the left-right axis, as in clinical protocols."""
        rotation = np.eye(3)
        for (first_axis, second_axis), tilt_fraction in (((1, 2), 1.0), ((0, 2), 0.2), ((0, 1), 0.3)):
            angle = np.radians(self.tilt_deg * tilt_fraction)
            plane_rotation = np.eye(3)
            plane_rotation[[first_axis, second_axis], [first_axis, second_axis]] = np.cos(angle)
            plane_rotation[[first_axis, second_axis], [second_axis, first_axis]] = np.sin(angle), -np.sin(angle)
            rotation = rotation @ plane_rotation
        return rotation

    def label_tissues(self, grid: Grid) -> Array:
        return pelvis.generate_tissue_labels(grid, self.lesion_side, self.seed)

    def simulate_acquisition(self, signal: Array, grid: Grid, noise_std: float, rng_stream: int) -> Volume:
        """Return `signal` as a 12-bit magnitude image with in-plane blur and noise."""
        rng = np.random.default_rng([self.seed, rng_stream])
        noisy_signal = gaussian_filter(signal, (0, 0.6, 0.6)) + rng.normal(0, noise_std, signal.shape)
        return Volume(np.abs(noisy_signal).clip(0, 4095).round().astype(np.uint16), grid)


def _get_tissue_values(field_name: str) -> Array:
    return np.array([getattr(tissue, field_name) for tissue in pelvis.TISSUES], np.float32)


@lru_cache(maxsize=4)
def simulate_t2(phantom: Phantom) -> Volume:
    grid = phantom.build_grid(192, 200, 0.75)
    tissue_labels = phantom.label_tissues(grid)
    texture = 0.7 * (
        pelvis.generate_smooth_noise(grid, 2.0, phantom.seed) + pelvis.generate_smooth_noise(grid, 5.0, phantom.seed)
    )
    signal = _get_tissue_values("t2_signal")[tissue_labels] * np.exp(
        _get_tissue_values("texture_strength")[tissue_labels] * texture
    )
    return phantom.simulate_acquisition(signal, grid, noise_std=14, rng_stream=0)


@lru_cache(maxsize=4)
def simulate_diffusion(phantom: Phantom) -> tuple[dict[float, Volume], Volume]:
    """Return the DWI volumes by b-value, and the ADC map that a scanner would derive from them."""
    grid = phantom.build_grid(72, 64, 2.0)
    tissue_labels = phantom.label_tissues(grid)
    adc = _get_tissue_values("adc")[tissue_labels] * (1 + 0.04 * pelvis.generate_smooth_noise(grid, 5.0, phantom.seed))
    water_signal = _get_tissue_values("water_signal")[tissue_labels]
    low_b_volume, high_b_volume = (
        phantom.simulate_acquisition(
            water_signal * np.exp(-b_value * adc * 1e-6), grid, noise_std=2, rng_stream=int(b_value)
        )
        for b_value in B_VALUES
    )
    unscaled_adc = np.log(np.maximum(low_b_volume.voxels, 1) / np.maximum(high_b_volume.voxels, 1)) / np.ptp(B_VALUES)
    fitted_adc = np.where(low_b_volume.voxels > 35, (unscaled_adc * 1e6).clip(0, 4095).round(), 0).astype(np.uint16)
    return dict(zip(B_VALUES, (low_b_volume, high_b_volume), strict=True)), Volume(fitted_adc, grid)


@lru_cache(maxsize=4)
def simulate_dce(phantom: Phantom) -> tuple[Volume, list[Volume]]:
    """Return the proton-density volume and the DCE phases."""
    grid = phantom.build_grid(64, 64, 2.0)
    tissue_labels = phantom.label_tissues(grid)
    rates_per_s = 1 / _get_tissue_values("t1_s") + _RELAXIVITY_L_PER_MMOL_S * _compute_concentrations()

    def simulate_gradient_echo(rate_per_s: Array, timing: SequenceTiming, rng_stream: int) -> Volume:
        flip_rad, e1 = np.radians(timing.flip_deg), np.exp(-timing.tr_ms / 1000 * rate_per_s)
        signal = 8000 * np.sin(flip_rad) * (1 - e1) / (1 - np.cos(flip_rad) * e1)
        return phantom.simulate_acquisition(signal[tissue_labels], grid, noise_std=3, rng_stream=rng_stream)

    phases = [simulate_gradient_echo(rate, DCE_TIMING, 2 + index) for index, rate in enumerate(rates_per_s)]
    return simulate_gradient_echo(rates_per_s[0], PD_TIMING, 1), phases


def _compute_concentrations() -> Array:
    """Return Tofts concentrations in mmol/L by phase and tissue, for an input with a first pass and slow washout."""
    step_min = 0.5 / 60
    elapsed_min = np.arange(0, (DCE_TIMES_S[-1] - BOLUS_ARRIVAL_S) / 60 + step_min, step_min)
    first_pass_curve = 9 * (elapsed_min / 0.1) ** 2 * np.exp(2 - 2 * elapsed_min / 0.1)
    plasma_curve = first_pass_curve + 1.8 * (1 - np.exp(-elapsed_min / 0.15)) * np.exp(-0.17 * elapsed_min)
    curves = []
    for tissue in pelvis.TISSUES:
        impulse_response = tissue.ktrans_per_min * np.exp(-tissue.ktrans_per_min / tissue.ve * elapsed_min)
        curve = np.convolve(plasma_curve, impulse_response)[: len(elapsed_min)] * step_min
        curves.append(np.interp(DCE_TIMES_S, BOLUS_ARRIVAL_S + elapsed_min * 60, curve))
    return np.transpose(curves)
