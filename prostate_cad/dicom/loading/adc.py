"""Scaling of an ADC map to 1e-6 mm2/s, inferred from its values: declared units are unreliable."""

import math

import numpy as np

from prostate_cad.imaging.volume import Array, Volume

# In the centre of a pelvis, the 90th percentile of ADC lies between that of soft tissue and that of
# urine. The bounds differ by less than a factor of ten, so at most one power of ten matches.
_TISSUE_PERCENTILE = 90
_TISSUE_ADC_RANGE = (700.0, 4500.0)
_MIN_CORRELATION = 0.7
_MEDIAN_RATIO_RANGE = (0.7, 1.4)


def infer_unit_factor(values: Array) -> float | None:
    """Return the power of ten that scales `values` into the tissue ADC range, or None."""
    centre_values = _crop_centre(values)
    positive_values = centre_values[centre_values > 0]
    if not positive_values.size:
        return None
    unscaled_tissue_adc = float(np.percentile(positive_values, _TISSUE_PERCENTILE))
    min_adc, max_adc = _TISSUE_ADC_RANGE
    factor = 10.0 ** math.ceil(math.log10(min_adc / unscaled_tissue_adc))
    return factor if unscaled_tissue_adc * factor <= max_adc else None


def is_consistent_with_dwi(adc: Volume, low_b_image: Volume, high_b_image: Volume, b_span: float) -> bool:
    """Return whether `adc`, in 1e-6 mm2/s, matches the signal decay between the two images."""
    adc_values, low_b_signal, high_b_signal = (
        _crop_centre(volume.voxels)
        for volume in (adc.resample(low_b_image.grid, nearest=True), low_b_image, high_b_image)
    )
    valid_mask = (adc_values > 0) & (high_b_signal > 0) & (low_b_signal > np.median(low_b_signal))
    if valid_mask.sum() < 100 or not np.ptp(adc_values[valid_mask]):
        return False
    computed_adc = np.log(low_b_signal[valid_mask] / high_b_signal[valid_mask]) / b_span * 1e6
    min_ratio, max_ratio = _MEDIAN_RATIO_RANGE
    return bool(
        min_ratio * np.median(computed_adc) < np.median(adc_values[valid_mask]) < max_ratio * np.median(computed_adc)
        and np.corrcoef(adc_values[valid_mask], computed_adc)[0, 1] > _MIN_CORRELATION
    )


def _crop_centre(values: Array) -> Array:
    height, width = values.shape[-2:]
    return values[..., height // 4 : height - height // 4, width // 4 : width - width // 4]
