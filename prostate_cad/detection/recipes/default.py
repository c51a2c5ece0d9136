"""The default recipe: the two stages of Litjens 2014 on a few scanner-independent features.

Every feature increases with the likelihood of cancer, so that training can constrain all weights to be non-negative.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from scipy import ndimage
from scipy.special import logit

from prostate_cad.detection.classifiers import FeatureTable
from prostate_cad.detection.diffusion import STANDARD_B_VALUE
from prostate_cad.detection.features.gland_frame import GlandFrame
from prostate_cad.detection.features.working_grid import to_working_grid
from prostate_cad.detection.preprocessing import PreprocessedScan
from prostate_cad.detection.recipes.recipe import FeatureMaps, Recipe, ReferenceData
from prostate_cad.detection.regions import Region, grow_regions
from prostate_cad.detection.segmentation.registry import NETWORK_METHOD
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.imaging.volume import Array, Volume
from prostate_cad.imaging.zones import PERIPHERAL_ZONE, TRANSITION_ZONE

# Keys of the reference data (in log odds of significant cancer). Bundles store these keys and the feature names.
LESION_PRIOR_KEY = "lesion_places"
ADC_SLOPE_KEY = "log_odds_per_adc"
TZ_VOLUME_SLOPE_KEY = "log_odds_per_log_transition_zone_ml"

SMOOTHING_SIGMA_MM = 1.5
_FINE_SIGMA_MM = 0.75
SEARCH_MARGIN_MM = 3.5
"""Search margin around the gland, so that undersegmentation does not exclude a lesion at the capsule."""
_CONTEXT_MARGIN_MM = 8.0
_ASYMMETRY_TOLERANCE_MM = 4.0
# ADC values below this range are fibrous tissue or noise, and are clipped so that they do not score above cancer.
ADC_RANGE = (650.0, 1600.0)
_TYPICAL_ADC = 1000.0
_TYPICAL_TZ_VOLUME_ML = 33.0
_TYPICAL_ENHANCEMENT = 1.0
# Even a definite lesion is often low-grade: in PI-CAI, only two thirds of PI-RADS 5 lesions are
# significant cancer. The evidence for the presence of a lesion is therefore capped.
_MAX_PEAK_LOG_ODDS = 2.0
_LOG_BRIGHTNESS_RANGE = np.log([1.5, 2.25])
_MIN_SIGNIFICANT_ML = 0.5  # Minimum volume of a significant cancer in PI-RADS v2.1.
_PEAK_FRACTION = 0.25  # Yields regions of about the volume of the expert segmentations.

_BIPARAMETRIC_SEQUENCES = frozenset({MrSequence.T2, MrSequence.DIFFUSION})


def compute_voxel_features(
    preprocessed: PreprocessedScan, sequences: frozenset[MrSequence], reference: ReferenceData
) -> FeatureMaps:
    scan, diffusion = preprocessed.scan, preprocessed.diffusion
    assert diffusion is not None
    zones = to_working_grid(preprocessed.zones, _CONTEXT_MARGIN_MM)
    gland_mask, gland_frame = zones.voxels > 0, GlandFrame.from_zones(zones)
    gland_distance_mm = ndimage.distance_transform_edt(~gland_mask, zones.grid.spacing_mm).astype(np.float32)
    search_mask = gland_distance_mm <= SEARCH_MARGIN_MM

    computed_dwi = diffusion.compute_dwi(STANDARD_B_VALUE)
    high_b = _compute_log_ratio(_smooth_image(computed_dwi, zones), gland_mask, 0.5, 4.0)
    adc = _smooth_image(diffusion.adc, zones, _FINE_SIGMA_MM, fill_value=ADC_RANGE[1])
    maps = {
        "bright_high_b": high_b,
        "focal_high_b": _normalize_by_zone(_smooth_image(computed_dwi, zones, _FINE_SIGMA_MM), zones, 0.5, 4),
        "high_b_asymmetry": _compute_asymmetry(high_b, zones, gland_frame),
        "low_adc": (adc.clip(*ADC_RANGE) - _TYPICAL_ADC) * np.asarray(reference[ADC_SLOPE_KEY], "f4"),
        "dark_t2": -_normalize_by_zone(_smooth_image(scan.t2, zones), zones, 0.55, 1.5),
        "lesion_place": gland_frame.sample_table(np.asarray(reference[LESION_PRIOR_KEY]), search_mask),
        "within_outline": -gland_distance_mm / SEARCH_MARGIN_MM,
    }
    if MrSequence.KTRANS in sequences:
        assert scan.ktrans is not None
        maps["enhancement"] = _normalize_by_zone(_smooth_image(scan.ktrans, zones), zones, 0.7, 6.0)
    tz_volume_log_odds = compute_log_tz_volume(zones) * float(np.asarray(reference[TZ_VOLUME_SLOPE_KEY]))
    return FeatureMaps(zones, search_mask, maps, {"small_transition_zone": tz_volume_log_odds})


def compute_log_tz_volume(zones: Volume) -> float:
    """Return the log ratio of the transition zone volume to `_TYPICAL_TZ_VOLUME_ML`."""
    volume_ml = np.count_nonzero(zones.voxels == TRANSITION_ZONE) * zones.grid.voxel_ml
    return float(np.log(np.clip(volume_ml / _TYPICAL_TZ_VOLUME_ML, 0.25, 6)))


def compute_region_features(features: FeatureMaps, likelihood: Volume, regions: Sequence[Region]) -> FeatureTable:
    def compute_upper_quartile(name: str) -> Array:
        return np.array([np.quantile(features.maps[name][region.mask], 0.75) for region in regions])

    peak_likelihoods = np.array([likelihood.voxels[region.peak_zyx] for region in regions], float)
    peak_log_odds = logit(peak_likelihoods.clip(1e-7, 1 - 1e-7))
    gland_brightness = np.where(features.zones.voxels, features.maps["bright_high_b"], 0)
    brightness = np.array([gland_brightness[region.mask].max() for region in regions], float)
    volumes_ml = np.array([region.mask.sum() for region in regions]) * likelihood.grid.voxel_ml
    table = {
        "peak": peak_log_odds,
        "capped_peak": np.minimum(peak_log_odds, _MAX_PEAK_LOG_ODDS),
        "brightness": brightness,
        "capped_brightness": brightness.clip(*_LOG_BRIGHTNESS_RANGE) - _LOG_BRIGHTNESS_RANGE[0],
        "low_adc_quartile": compute_upper_quartile("low_adc"),
        "large": np.log(np.clip(volumes_ml / _MIN_SIGNIFICANT_ML, 1, 8)),
        **{name: np.full(len(regions), value) for name, value in features.study_features.items()},
    }
    if "enhancement" in features.maps:
        table["enhancement_quartile"] = compute_upper_quartile("enhancement") - _TYPICAL_ENHANCEMENT
    return table


def _smooth_image(image: Volume, zones: Volume, sigma_mm: float = SMOOTHING_SIGMA_MM, fill_value: float = 0.0) -> Array:
    """Resample `image` to the grid of `zones` and smooth it over its valid (positive) voxels.

    Scanners mask the periprostatic fat with zeros, which would attenuate a lesion at the capsule.
    Where less than half of the kernel is valid, the result is blended towards `fill_value`.
    """
    values, valid_fraction = (
        ndimage.gaussian_filter(volume.resample(zones.grid).voxels, sigma_mm / zones.grid.spacing_mm)
        for volume in (image, image.with_voxels(image.voxels > 0))
    )
    return np.asarray((values + fill_value * (0.5 - valid_fraction).clip(0)) / valid_fraction.clip(0.5))


def _compute_median(voxels: Array, mask: Array) -> float:
    valid_values = voxels[mask & (voxels > 0)]
    return float(np.median(valid_values)) if valid_values.size else 1.0


def _compute_log_ratio(voxels: Array, mask: Array, min_ratio: float, max_ratio: float) -> Array:
    return np.asarray(np.log(np.clip(voxels / _compute_median(voxels, mask), min_ratio, max_ratio)))


def _normalize_by_zone(voxels: Array, zones: Volume, min_ratio: float, max_ratio: float) -> Array:
    """Return the log ratio of `voxels` to their zone's median, blended at the zone boundary."""
    gland_mask, peripheral_mask = zones.voxels > 0, zones.voxels == PERIPHERAL_ZONE
    sigma = 2 * SMOOTHING_SIGMA_MM / zones.grid.spacing_mm
    peripheral_weight, gland_weight = (
        ndimage.gaussian_filter(mask, sigma, output=np.float32) for mask in (peripheral_mask, gland_mask)
    )
    peripheral_fraction = peripheral_weight / np.maximum(gland_weight, 1e-6)
    zone_median = peripheral_fraction * _compute_median(voxels, peripheral_mask) + (
        1 - peripheral_fraction
    ) * _compute_median(voxels, gland_mask & ~peripheral_mask)
    return np.asarray(np.log(np.clip(voxels / zone_median, min_ratio, max_ratio)))


def _compute_asymmetry(voxels: Array, zones: Volume, gland_frame: GlandFrame) -> Array:
    """Return the excess of each value over the maximum near the contralateral position."""
    radius_voxels = np.rint(_ASYMMETRY_TOLERANCE_MM / zones.grid.spacing_mm).astype(int)
    contralateral_max = gland_frame.mirror_voxels(ndimage.maximum_filter(voxels, 2 * radius_voxels + 1))
    return np.asarray((voxels - np.maximum(contralateral_max, 0)).clip(0))


RECIPE = Recipe(
    name="default",
    gland_method=NETWORK_METHOD,
    variants=(_BIPARAMETRIC_SEQUENCES | {MrSequence.KTRANS}, _BIPARAMETRIC_SEQUENCES),
    input_sequences=frozenset(MrSequence),
    should_correct_motion=True,
    compute_voxel_features=compute_voxel_features,
    find_regions=partial(grow_regions, peak_fraction=_PEAK_FRACTION),
    compute_region_features=compute_region_features,
)
