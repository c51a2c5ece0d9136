"""The recipe of Viswanath 2009: T2 texture and DCE curve features, fused per voxel on the DCE grid."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from skimage.segmentation import watershed

from prostate_cad.detection.classifiers import FeatureTable
from prostate_cad.detection.features.dce_curve import compute_curve_features
from prostate_cad.detection.features.texture import compute_texture_features
from prostate_cad.detection.intensity import compute_intensity_landmarks, estimate_bias_field, standardize_intensity
from prostate_cad.detection.kinetics.bolus import find_bolus_arrival_s, resample_zones_to_dce
from prostate_cad.detection.preprocessing import PreprocessedScan
from prostate_cad.detection.recipes.recipe import FeatureMaps, Recipe, ReferenceData
from prostate_cad.detection.regions import Region, find_local_maxima, get_component
from prostate_cad.imaging.registration.affine import GLAND_MARGIN_MM, align_to_t2, smooth_for_grid
from prostate_cad.imaging.scan import DceSeries, MrSequence
from prostate_cad.imaging.volume import Array, Volume, get_bounding_box

T2_LANDMARKS_KEY = "t2_landmarks"
T2_INTENSITY_FEATURE = "t2_intensity"
PEAK_VOTES_FEATURE = "peak_votes"
ENHANCEMENT_DELAY_S = 40.0
"""Frames at least this long after the bolus arrival are averaged for registration."""
VOTE_SIGMA_MM = 2.0
"""Sigma for smoothing the vote map, because isolated voxels can have many votes. The paper has no candidate stage."""
PEAK_FRACTION = 0.7
MAX_REGIONS = 30

_SEQUENCES = frozenset({MrSequence.T2, MrSequence.DCE})


def compute_voxel_features(
    preprocessed: PreprocessedScan, sequences: frozenset[MrSequence], reference: ReferenceData
) -> FeatureMaps:
    assert preprocessed.scan.dce is not None
    dce = _crop_to_gland(preprocessed.scan.dce, preprocessed.zones)
    arrival_s = find_bolus_arrival_s(dce, preprocessed.zones)
    dce = _correct_dce_bias(dce, arrival_s)
    t2 = standardize_t2(preprocessed.scan.t2, preprocessed.zones, reference)
    grid = align_to_t2(_average_enhanced_frames(dce, arrival_s), t2, preprocessed.zones)
    zones = preprocessed.zones.resample(grid, nearest=True)
    gland_mask = zones.voxels > 0
    maps = compute_structural_features(t2, zones) | compute_curve_features(dce, arrival_s, gland_mask)
    return FeatureMaps(zones, gland_mask, maps)


def correct_t2_bias(t2: Volume, zones: Volume) -> tuple[Volume, Array]:
    """Return the bias-corrected T2 cropped around the gland, and the gland's intensity landmarks."""
    box = get_bounding_box(zones, GLAND_MARGIN_MM)
    cropped_t2 = t2.crop(box)
    voxels = cropped_t2.voxels / estimate_bias_field(cropped_t2)
    return cropped_t2.with_voxels(voxels), compute_intensity_landmarks(voxels[zones.voxels[box] > 0])


def standardize_t2(t2: Volume, zones: Volume, reference: ReferenceData) -> Volume:
    cropped_t2, landmarks = correct_t2_bias(t2, zones)
    return cropped_t2.with_voxels(
        standardize_intensity(cropped_t2.voxels, landmarks, np.asarray(reference[T2_LANDMARKS_KEY]))
    )


def compute_structural_features(t2: Volume, zones: Volume) -> dict[str, Array]:
    """Return the intensity and texture features of the standardized `t2`, on the grid of `zones`."""
    intensity = smooth_for_grid(t2, zones.grid).resample(zones.grid).voxels
    return {T2_INTENSITY_FEATURE: intensity, **compute_texture_features(intensity)}


def find_regions(likelihood: Volume) -> list[Region]:
    """Return one region per maximum, limited to its watershed basin to separate cancer from diffuse enhancement."""
    smoothed_likelihood = _smooth_likelihood(likelihood)
    peaks = find_local_maxima(smoothed_likelihood)[:MAX_REGIONS]
    markers = np.zeros(smoothed_likelihood.grid.shape, int)
    for label, peak in enumerate(peaks, 1):
        markers[peak] = label
    basins = watershed(-smoothed_likelihood.voxels, markers)
    regions = []
    for peak in peaks:
        threshold_mask = smoothed_likelihood.voxels >= PEAK_FRACTION * smoothed_likelihood.voxels[peak]
        mask = get_component(threshold_mask & (basins == markers[peak]), peak)
        regions.append(Region(mask, peak, smoothed_likelihood.grid.to_position_lps(np.argwhere(mask).mean(axis=0))))
    return regions


def compute_region_features(features: FeatureMaps, likelihood: Volume, regions: Sequence[Region]) -> FeatureTable:
    votes = _smooth_likelihood(likelihood).voxels
    return {PEAK_VOTES_FEATURE: np.array([votes[region.peak_zyx] for region in regions])}


def _smooth_likelihood(likelihood: Volume) -> Volume:
    sigma = VOTE_SIGMA_MM / likelihood.grid.spacing_mm
    return likelihood.with_voxels(ndimage.gaussian_filter(likelihood.voxels, sigma))


def _crop_to_gland(dce: DceSeries, zones: Volume) -> DceSeries:
    """Crop `dce` and make it canonical, because the Sobel-Kirsch operator is directional."""
    box = get_bounding_box(resample_zones_to_dce(dce, zones), GLAND_MARGIN_MM)
    frames = [dce.get_frame(index).crop(box).to_canonical() for index in range(len(dce.frames))]
    signal = np.stack([frame.voxels for frame in frames], dtype=np.float32)
    return DceSeries(signal, frames[0].grid, dce.times_s)


def _correct_dce_bias(dce: DceSeries, arrival_s: float) -> DceSeries:
    """Divide all frames by the bias field of the pre-contrast frames; coil sensitivity is constant."""
    baseline = Volume(dce.frames[dce.times_s <= arrival_s].mean(axis=0), dce.grid)
    return DceSeries(dce.frames / estimate_bias_field(baseline), dce.grid, dce.times_s)


def _average_enhanced_frames(dce: DceSeries, arrival_s: float) -> Volume:
    late_mask = dce.times_s >= min(arrival_s + ENHANCEMENT_DELAY_S, dce.times_s[-1])
    return Volume(dce.frames[late_mask].mean(axis=0), dce.grid)


RECIPE = Recipe(
    name="viswanath",
    gland_method="mantra",
    variants=(_SEQUENCES,),
    input_sequences=_SEQUENCES,
    should_correct_motion=True,
    compute_voxel_features=compute_voxel_features,
    find_regions=find_regions,
    compute_region_features=compute_region_features,
)
