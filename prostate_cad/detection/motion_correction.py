"""Estimation of the gland's translation between the T2 and another sequence.

Sequences differ in contrast but have the same edges, so the similarity metric compares edge
directions (normalized gradient fields). The metric is a cross-correlation, evaluated for all
translations at once, so the search needs no initialization and has no local optima.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from prostate_cad.detection.segmentation.patches import build_patch_grid, regrid_volume
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.registration.correlation import compute_ncc
from prostate_cad.imaging.scan import DceSeries
from prostate_cad.imaging.separable_filters import blur_voxels
from prostate_cad.imaging.volume import Array, Grid, Volume, get_bounding_box

MAX_MOTION_MM = 15.0
"""Maximum plausible patient motion between sequences. A larger offset suggests a geometry error."""

_MAX_DWI_ADC_OFFSET_MM = 5.0

# Scores range from -1 to 1. A T2 scores 0.25 to 0.45 against the same patient's ADC map, and up to
# about 0.2 against another patient's.
_HIGH_MATCH_SCORE = 0.25
_MODERATE_MATCH_SCORE = 0.15
_MIN_MATCH_SCORE = 0.1
_MIN_SCORE_GAIN = 1.1
_MIN_DISTANT_SCORE_GAIN = 1.3
_EDGE_SIGMA_PIXELS = 0.67


@dataclass(frozen=True)
class _SearchConfig:
    pixel_mm: float
    margin_mm: tuple[float, float, float]
    """Margin around the gland that is included in the template."""
    radius_mm: tuple[float, float, float]


# The gland moves relative to the pelvis, so the local search uses a small margin. The wide search
# includes the pelvis, because the gland alone could match the bladder.
_LOCAL_SEARCH = _SearchConfig(1.5, margin_mm=(6, 6, 6), radius_mm=(18, 18, 18))
_WIDE_SEARCH = _SearchConfig(3.0, margin_mm=(12, 36, 36), radius_mm=(45, 90, 90))


@dataclass(frozen=True, eq=False)
class T2Edges:
    """Edge fields of a canonical T2 around the gland, cached per search configuration."""

    t2: Volume
    zones: Volume
    """Zone labels on the grid of `t2`."""
    _cache: dict[_SearchConfig, tuple[Grid, Array, Array]] = field(default_factory=dict, init=False)

    def get_template(self, search_config: _SearchConfig) -> tuple[Grid, Array, Array]:
        """Return the grid for `search_config`, the edge channels on it, and the voxel weights."""
        if search_config not in self._cache:
            self._cache[search_config] = _compute_template(self.t2, self.zones, search_config)
        return self._cache[search_config]


def estimate_motion(t2_edges: T2Edges, moving_image: Volume) -> Array:
    """Return the translation (LPS, mm) that aligns `moving_image` with the T2.

    Return zeros unless the translation improves the score by the factor `_MIN_SCORE_GAIN`. Raise
    `NotAnalysableError` if the offset exceeds `MAX_MOTION_MM` or no translation matches.
    """
    scores = _score_shifts(t2_edges, moving_image, _LOCAL_SEARCH)
    max_score = scores.voxels.max()
    motion_scores = scores if max_score >= _HIGH_MATCH_SCORE else _score_shifts(t2_edges, moving_image, _WIDE_SEARCH)
    _reject_excessive_motion(motion_scores)
    if max_score < _MIN_MATCH_SCORE:
        raise NotAnalysableError(
            "It shows none of the anatomy of the T2: it has no signal, is only noise, or shows something else."
        )
    shift_lps = _find_best_shift(scores)
    zero_shift_score = scores.voxels[tuple(size // 2 for size in scores.grid.shape)]
    is_improvement = max_score >= _MIN_SCORE_GAIN * zero_shift_score
    return shift_lps if is_improvement and np.linalg.norm(shift_lps) <= MAX_MOTION_MM else np.zeros(3)


def is_aligned(t2_edges: T2Edges, dwi: Volume, shift_lps: Array) -> bool:
    """Return whether `dwi` matches the T2 after translation by `shift_lps`, the shift of its ADC map.

    A high-b image may have too little structure to confirm a match. Raise `NotAnalysableError` if a
    different translation scores significantly higher.
    """
    for search_config in (_LOCAL_SEARCH, _WIDE_SEARCH):
        scores = _score_shifts(t2_edges, dwi, search_config)
        max_score, score_at_shift = scores.voxels.max(), _get_max_score(scores, _MAX_DWI_ADC_OFFSET_MM, shift_lps)
        if max_score > max(_MIN_DISTANT_SCORE_GAIN * score_at_shift, _MODERATE_MATCH_SCORE):
            distance_mm = np.linalg.norm(_find_best_shift(scores) - shift_lps)
            raise NotAnalysableError(
                f"The diffusion-weighted image is offset by {distance_mm:.0f} mm from its ADC map."
            )
        if score_at_shift >= _MODERATE_MATCH_SCORE:
            return True
    return False


def average_late_frames(dce: DceSeries) -> Volume:
    """Return the mean of the second half of the frames; the pre-contrast gland has too few edges to align."""
    return Volume(dce.frames[len(dce.frames) // 2 :].mean(axis=0, dtype=np.float32), dce.grid)


def _get_max_score(scores: Volume, radius_mm: float, shift_lps: ArrayLike = 0.0) -> float:
    shifts_lps = scores.grid.to_position_lps(np.moveaxis(np.indices(scores.grid.shape), 0, -1))
    return float(scores.voxels[np.linalg.norm(shifts_lps - shift_lps, axis=-1) <= radius_mm].max())


def _reject_excessive_motion(scores: Volume) -> None:
    """Raise `NotAnalysableError` if the best shift exceeds `MAX_MOTION_MM`. The message can be a result warning."""
    # Use 2/3 of `MAX_MOTION_MM`, so that the slope of a peak just beyond that limit does not count as a match.
    max_local_score = _get_max_score(scores, MAX_MOTION_MM * 2 / 3)
    distance_mm = np.linalg.norm(_find_best_shift(scores))
    score_threshold = max(_MIN_DISTANT_SCORE_GAIN * max_local_score, _MIN_MATCH_SCORE)
    if distance_mm > MAX_MOTION_MM and scores.voxels.max() > score_threshold:
        raise NotAnalysableError(
            f"It is offset by {distance_mm:.0f} mm from the T2, and at most {MAX_MOTION_MM:.0f} mm is corrected."
        )


def _compute_template(t2: Volume, zones: Volume, search_config: _SearchConfig) -> tuple[Grid, Array, Array]:
    gland = zones.with_voxels(zones.voxels > 0).crop(get_bounding_box(zones, 5.0))
    gland_grid = zones.grid.crop(get_bounding_box(zones))
    extent_mm = gland_grid.spacing_mm * gland_grid.shape + np.multiply(search_config.margin_mm, 2)
    grid = build_patch_grid(t2.grid, gland_grid.centre_lps, extent_mm, search_config.pixel_mm, multiple=1)
    blurred_gland = blur_voxels(regrid_volume(gland, grid).voxels, search_config.margin_mm / grid.spacing_mm / 2)
    weight = np.minimum(6 * blurred_gland / blurred_gland.max(), 1)
    fixed_image = regrid_volume(t2, grid)
    return grid, _compute_edge_field(fixed_image, fixed_image.voxels != 0), weight


def _score_shifts(t2_edges: T2Edges, moving_image: Volume, search_config: _SearchConfig) -> Volume:
    """Return the match score for every shift of `moving_image`; each voxel's position is its shift."""
    grid, fixed_edges, weight = t2_edges.get_template(search_config)
    radius_voxels = np.ceil(search_config.radius_mm / grid.spacing_mm - 1e-3).astype(int)
    padded_grid = grid.with_spacing(grid.spacing_mm, tuple((grid.shape + 2 * radius_voxels).tolist()))
    padded_image = moving_image.resample(padded_grid, fill_value=np.nan)
    moving_edges = _compute_edge_field(padded_image, np.isfinite(padded_image.voxels))

    scores = compute_ncc(fixed_edges, weight, moving_edges)
    return Volume(scores, Grid(scores.shape, radius_voxels @ grid.steps_lps, -grid.steps_lps))


def _compute_edge_field(image: Volume, valid_mask: Array) -> Array:
    """Return five channels whose dot product is high for parallel edges of either polarity."""
    values = np.sqrt(np.maximum(np.nan_to_num(image.voxels, posinf=0), 0))
    smoothed_values = blur_voxels(values, (0, _EDGE_SIGMA_PIXELS, _EDGE_SIGMA_PIXELS))
    gradient = np.array(np.gradient(smoothed_values, *image.grid.spacing_mm.tolist()))
    interior_mask = ndimage.minimum_filter(valid_mask, (3, 5, 5))
    squared_magnitude = (gradient**2).sum(axis=0)
    median_squared_magnitude = np.median(squared_magnitude[interior_mask][::3]) if interior_mask.any() else 0
    z, y, x = gradient * interior_mask / np.sqrt(squared_magnitude + median_squared_magnitude + 1e-20)
    traceless_components = ((x * x - y * y) / 2, (2 * z * z - x * x - y * y) / 12**0.5, x * y, x * z, y * z)
    return np.stack(traceless_components, dtype=np.float32)


def _find_best_shift(scores: Volume) -> Array:
    """Return the position of the maximum of `scores`, with parabolic refinement along each axis."""
    values = scores.voxels
    max_index = np.array(np.unravel_index(values.argmax(), values.shape))
    peak_index = max_index.astype(float)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        if 0 < max_index[axis] < values.shape[axis] - 1:
            previous_score, peak_score, next_score = (
                values[tuple(max_index + direction * step)] for direction in (-1, 0, 1)
            )
            peak_index[axis] += (next_score - previous_score) / max(
                2 * (2 * peak_score - previous_score - next_score), 1e-12
            )
    return scores.grid.to_position_lps(peak_index)
