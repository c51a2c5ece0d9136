"""T2 estimation from the T2-weighted and proton-density images (Litjens 2014, II-D1).

Their ratio is `gain * exp(-TE / T2)`: proton density and the coil profile cancel. The gain is
calibrated on muscle, whose T2 is known. T1 weighting is small in both images and is ignored.
"""

import numpy as np

from prostate_cad.detection.features.gaussian import ScaleSpace
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.volume import Array, Volume

MUSCLE_T2_MS = 40.0
TYPICAL_TE_MS = 100.0
MAX_T2_MS = 400.0
"""Fluid signal barely decays by the echo time, so longer estimates are dominated by noise."""
# Muscle has the shortest T2 around the gland, and occupies about twice this percentage of the
# surrounding tissue. Muscle has no reliable histogram peak.
_MUSCLE_PERCENTILE = 7
_MUSCLE_SIGMA_MM = 1.0
_MIN_VOXEL_COUNT = 500
# Proton density relative to the gland's median. Lower values are gas or bone, where the signal ratio is noise.
_MIN_DENSITY_RATIO = 0.4


def estimate_t2_map_ms(t2: Volume, proton_density: Volume, gland_mask: Array, te_ms: float) -> Array:
    """Return the T2 map. The inputs must share one grid that includes the muscles lateral to the gland."""
    density = proton_density.voxels
    tissue_mask = (density > _MIN_DENSITY_RATIO * np.median(density[gland_mask])) & (t2.voxels > 0)
    periprostatic_mask = tissue_mask & ~gland_mask
    if (voxel_count := np.count_nonzero(periprostatic_mask)) < _MIN_VOXEL_COUNT:
        raise NotAnalysableError(
            f"The proton-density image shows no muscle: {voxel_count} periprostatic voxels, minimum {_MIN_VOXEL_COUNT}."
        )
    smoothed_t2, smoothed_density = (
        ScaleSpace(image, _MUSCLE_SIGMA_MM, is_in_plane=True).compute_derivative("")[periprostatic_mask]
        for image in (t2, proton_density)
    )
    muscle_ratio = np.percentile(smoothed_t2 / smoothed_density, _MUSCLE_PERCENTILE)
    rate_per_ms = np.full(gland_mask.shape, 1 / MUSCLE_T2_MS, np.float32)
    rate_per_ms[tissue_mask] -= np.log(t2.voxels[tissue_mask] / density[tissue_mask] / muscle_ratio) / te_ms
    return np.asarray(1 / np.maximum(rate_per_ms, 1 / MAX_T2_MS))
