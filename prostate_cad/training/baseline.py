"""The untrained baseline to which every detector is compared."""

import numpy as np
from scipy import ndimage

from prostate_cad.detection.diffusion import STANDARD_B_VALUE, Diffusion
from prostate_cad.detection.regions import find_local_maxima
from prostate_cad.imaging.volume import Array, Volume, get_bounding_box

_SMOOTHING_MM = 1.5


def find_high_b_peaks(diffusion: Diffusion, zones: Volume) -> tuple[Array, Array]:
    """Return the log ratios to the gland median and the LPS positions of the gland's local maxima at b = 1400."""
    zones = zones.crop(get_bounding_box(zones, 4 * _SMOOTHING_MM))
    zones = zones.resample(zones.grid.with_spacing((zones.grid.spacing_mm[0], 1, 1)), nearest=True)
    gland_mask = zones.voxels > 0
    high_b_voxels = diffusion.compute_dwi(STANDARD_B_VALUE).resample(zones.grid).voxels
    smoothed_voxels = ndimage.gaussian_filter(high_b_voxels, _SMOOTHING_MM / zones.grid.spacing_mm)
    signal_ratios = gland_mask * smoothed_voxels / np.median(smoothed_voxels[gland_mask])
    peaks_zyx = np.array(find_local_maxima(zones.with_voxels(signal_ratios)), int).reshape(-1, 3)
    return np.log(signal_ratios[tuple(peaks_zyx.T)]), zones.grid.to_position_lps(peaks_zyx)
