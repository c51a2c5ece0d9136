"""Checks that a sequence covers the gland and has physiologically plausible values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prostate_cad.detection.diffusion import STANDARD_B_VALUE, Diffusion
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import MrSequence, SliceGap
from prostate_cad.imaging.volume import Array, Grid, Volume

_MAX_MISSING_FRACTION = 0.2
_MAX_BLANK_FRACTION = 0.5
_WARN_MISSING_FRACTION = 0.05
PLAUSIBLE_GLAND_ADC = (600.0, 2300.0)
"""Range of the gland's median ADC in 1e-6 mm2/s, from diffuse cancer to almost free water."""
_MIN_NEIGHBOUR_CORRELATION = 0.25  # Neighbouring voxels are correlated in tissue; in noise their correlation is 0.
_SAMPLE_SPACING_MM = 2.0
# The high-b signal correlates negatively with the ADC. The correlation is 0 for noise and for an
# image misaligned by a few mm, and 0.4 or more for a low-b image.
_MAX_ADC_CORRELATION = -0.1
_MAX_ALIGNED_ADC_CORRELATION = 0.25
_CONTRAST_STEP_LPS = np.array([4.0, 0.0, 0.0])


@dataclass(frozen=True, eq=False)
class GlandSample:
    """Positions sampled uniformly from the gland."""

    positions_lps: Array

    @classmethod
    def from_zones(cls, zones: Volume) -> "GlandSample":
        if not zones.voxels.any():
            raise NotAnalysableError("No prostate was found in the T2.")
        strides = np.maximum(_SAMPLE_SPACING_MM // zones.grid.spacing_mm, 1).astype(int)
        subsampled_zones = zones.crop(tuple(slice(None, None, stride) for stride in strides.tolist()))
        return cls(subsampled_zones.grid.to_position_lps(np.argwhere(subsampled_zones.voxels)))

    def check_gaps(self, gaps: Sequence[SliceGap], sequence: MrSequence) -> None:
        for gap in gaps:
            distance_mm = (self.positions_lps - gap.position_lps) @ gap.normal_lps
            # The gland was segmented on an interpolated slice, so a gap adjacent to the gland also counts.
            radius_mm = 1.5 * gap.thickness_mm
            if gap.role.sequence is sequence and np.abs(distance_mm).min() < radius_mm:
                x, y, z = gap.position_lps
                raise NotAnalysableError(
                    f"A slice of the {gap.role.upper()} series is missing within the gland, at "
                    f"({x:.1f}, {y:.1f}, {z:.1f}) mm LPS. Send the series again."
                )

    def check_coverage(self, series_name: str, grid: Grid) -> tuple[str, ...]:
        return _check_missing_fraction(f"The {series_name} series misses", grid.contains(self.positions_lps))

    def check_signal(self, series_name: str, image: Volume) -> tuple[str, ...]:
        """Check the coverage and zero fraction of `image`. Zero can be valid, so `_MAX_BLANK_FRACTION` is high."""
        self.check_coverage(series_name, image.grid)
        signal_mask = image.sample_nearest(self.positions_lps) > 0
        return _check_missing_fraction(f"The {series_name} series is blank in", signal_mask, _MAX_BLANK_FRACTION)


def _check_missing_fraction(
    message_prefix: str, valid_mask: Array, max_fraction: float = _MAX_MISSING_FRACTION
) -> tuple[str, ...]:
    """Return a warning if a small fraction of `valid_mask` is false; raise `NotAnalysableError` at `max_fraction`."""
    missing_fraction = 1 - valid_mask.mean()
    message = f"{message_prefix} {missing_fraction:.0%} of the gland."
    if missing_fraction >= max_fraction:
        raise NotAnalysableError(message)
    return (message,) if missing_fraction >= _WARN_MISSING_FRACTION else ()


def check_diffusion(diffusion: Diffusion, gland_sample: GlandSample, is_dwi_aligned: bool) -> tuple[str, ...]:
    """Raise `NotAnalysableError` if `diffusion` is unusable; return warnings for minor defects.

    `is_dwi_aligned` is true if the DWI was confirmed to match the T2.
    """
    adc, dwi = (image.sample_nearest(gland_sample.positions_lps) for image in (diffusion.adc, diffusion.dwi))
    valid_mask = (adc > 0) & (dwi > 0)
    warnings = _check_missing_fraction("The diffusion images have no signal in", valid_mask)
    median_adc, (min_adc, max_adc) = np.median(adc[valid_mask]), PLAUSIBLE_GLAND_ADC
    if not min_adc <= median_adc <= max_adc:
        raise NotAnalysableError(
            f"The diffusion is implausible: the gland's median ADC is {median_adc:.4g} x 1e-6 mm2/s, "
            f"outside the range {min_adc:.0f} to {max_adc:.0f}. Check the ADC's unit and the b-values."
        )
    positions = gland_sample.positions_lps[valid_mask]
    for image_name, image in (("ADC map", diffusion.adc), ("diffusion-weighted image", diffusion.dwi)):
        if not _has_structure(image, positions):
            raise NotAnalysableError(f"The diffusion is implausible: its {image_name} is blank or only noise.")
    correlation = _compute_adc_correlation(diffusion, positions)
    if not correlation <= (_MAX_ALIGNED_ADC_CORRELATION if is_dwi_aligned else _MAX_ADC_CORRELATION):
        raise NotAnalysableError(
            "The diffusion is implausible: the diffusion-weighted image is not bright where the ADC is low "
            f"(correlation {correlation:.2f}). Check its b-value, and that both are from the same acquisition."
        )
    if correlation > _MAX_ADC_CORRELATION:
        return (*warnings, "The weighted diffusion image and the ADC map agree poorly.")
    return warnings


def _compute_adc_correlation(diffusion: Diffusion, positions_lps: Array) -> float:
    """Correlate the ADC with the log high-b signal, using local differences so that the coil profile cancels."""
    position_pairs = (positions_lps, positions_lps + _CONTRAST_STEP_LPS)
    adc, high_b = (
        np.array([image.sample_nearest(positions) for positions in position_pairs])
        for image in (diffusion.adc, diffusion.compute_dwi(STANDARD_B_VALUE))
    )
    valid_mask = (high_b > 0).all(axis=0)
    contrasts = np.diff([adc[:, valid_mask], np.log(high_b[:, valid_mask])], axis=1)[:, 0]
    return float(np.corrcoef(contrasts)[0, 1])


def _has_structure(image: Volume, positions_lps: Array) -> bool:
    values = image.sample_nearest(positions_lps)
    neighbour_values = image.sample_nearest(positions_lps + image.grid.steps_lps[image.grid.spacing_mm.argmin()])
    covariance = np.cov(values, neighbour_values)
    return bool(covariance[0, 1] > _MIN_NEIGHBOUR_CORRELATION * covariance.trace() / 2 + 1e-9)
