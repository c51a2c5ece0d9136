"""Conversion of any diffusion protocol to an ADC map and a computed DWI at one b-value."""

from dataclasses import dataclass, replace

import numpy as np

from prostate_cad.imaging.scan import Scan
from prostate_cad.imaging.volume import Array, Volume

STANDARD_B_VALUE = 1400.0
# Above this b-value the decay is not mono-exponential, so PI-RADS v2.1 excludes such images from the ADC fit.
MAX_MONO_EXPONENTIAL_B = 1000.0
_ADC_UNIT_MM2_PER_S = 1e-6
_ASSUMED_B_WARNING = (
    f"The high-b image states no b-value, so {STANDARD_B_VALUE:.0f} was assumed. "
    "If it is lower, the likelihoods are too low."
)


@dataclass(frozen=True, eq=False)
class Diffusion:
    adc: Volume
    """ADC map in 1e-6 mm2/s, with 0 for missing values."""
    dwi: Volume
    """Source image for computed DWIs, on the ADC grid."""
    b_value: float
    warnings: tuple[str, ...] = ()

    def compute_dwi(self, b_value: float) -> Volume:
        """Return the DWI extrapolated to `b_value`, with 0 where the ADC is missing."""
        decay = np.exp(np.float32((self.b_value - b_value) * _ADC_UNIT_MM2_PER_S) * self.adc.voxels)
        return self.adc.with_voxels(np.where(self.adc.voxels > 0, self.dwi.voxels * decay, 0))

    def translate(self, shift_lps: Array) -> "Diffusion":
        return replace(self, adc=self.adc.translate(shift_lps), dwi=self.dwi.translate(shift_lps))


def standardize_diffusion(scan: Scan) -> Diffusion:
    """Return the ADC map and source DWI of `scan`, preferring acquired DWIs to a scanner-calculated high-b image."""
    adc = _fit_adc(scan) if scan.adc is None else scan.adc
    dwi_by_b = {b: image for b, image in scan.dwi.items() if b >= MAX_MONO_EXPONENTIAL_B / 2}
    warnings: tuple[str, ...] = ()
    if not dwi_by_b and scan.high_b is not None:
        warnings = () if scan.high_b_value else (_ASSUMED_B_WARNING,)
        dwi_by_b = {scan.high_b_value or STANDARD_B_VALUE: scan.high_b}
    dwi_by_b = dwi_by_b or dict(scan.dwi)
    b_value = max((b for b in dwi_by_b if b <= MAX_MONO_EXPONENTIAL_B), default=min(dwi_by_b))
    clipped_adc = adc.with_voxels(np.nan_to_num(adc.voxels.astype(np.float32)).clip(0, 5000))
    return Diffusion(clipped_adc, dwi_by_b[b_value].resample(adc.grid), b_value, warnings)


def _fit_adc(scan: Scan) -> Volume:
    """Fit the ADC as the least-squares slope of the log signal against b."""
    b_values = sorted(scan.dwi)
    b_values = b_values[: max(sum(b <= MAX_MONO_EXPONENTIAL_B for b in b_values), 2)]
    grid = scan.dwi[b_values[0]].grid
    signal: Array = np.stack([scan.dwi[b].resample(grid).voxels for b in b_values])
    valid_mask = (signal > 0).all(axis=0)
    centred_b = np.array(b_values) - np.mean(b_values)
    slope = np.tensordot(centred_b / (centred_b @ centred_b), np.log(np.where(valid_mask, signal, 1)), 1)
    return Volume(-slope / _ADC_UNIT_MM2_PER_S, grid)
