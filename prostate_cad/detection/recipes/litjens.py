"""The recipe of Litjens 2014: the voxel features of its Table I, and its candidate stage."""

from collections.abc import Sequence

import numpy as np

from prostate_cad.detection.classifiers import FeatureTable
from prostate_cad.detection.features.anatomy import compute_relative_distance, compute_relative_positions
from prostate_cad.detection.features.blobness import compute_blobness
from prostate_cad.detection.features.candidates import LIKELIHOOD_FEATURE, compute_candidate_features
from prostate_cad.detection.features.gaussian import compute_texture_bank
from prostate_cad.detection.features.t2_map import TYPICAL_TE_MS, estimate_t2_map_ms
from prostate_cad.detection.features.working_grid import to_working_grid
from prostate_cad.detection.preprocessing import PreprocessedScan
from prostate_cad.detection.recipes.recipe import FeatureMaps, Recipe, ReferenceData
from prostate_cad.detection.regions import Region
from prostate_cad.detection.smart_opening import find_opened_regions
from prostate_cad.imaging.scan import MrSequence, Role
from prostate_cad.imaging.volume import Array, Volume, get_bounding_box

PZ_CLASSIFIER_KEY = "peripheral_zone_classifier"
"""Reference data key of the classifier that predicts the zone from `compute_zone_features`."""
LITJENS_B_VALUE = 800.0
IS_DARK_BLOB_BY_MAP = {"adc": True, "tau": True, "late_wash": True, "ktrans": False, "kep": False}
_CONTEXT_MARGIN_MM = 20.0  # Covers the widest filter and the muscles next to the gland.
_CROP_MARGIN_MM = (0.0, 4.0, 4.0)  # Covers the rim of a candidate at the capsule.

BIPARAMETRIC_VARIANT = frozenset({MrSequence.T2, MrSequence.DIFFUSION})
KTRANS_VARIANT = BIPARAMETRIC_VARIANT | {MrSequence.KTRANS}
DCE_VARIANT = BIPARAMETRIC_VARIANT | {MrSequence.DCE}
DCE_AND_PD_VARIANT = DCE_VARIANT | {MrSequence.PROTON_DENSITY}


def compute_zone_features(preprocessed: PreprocessedScan) -> FeatureMaps:
    """Compute the intensity, texture and position features, which all variants use."""
    assert preprocessed.diffusion is not None
    zones = to_working_grid(preprocessed.zones, _CONTEXT_MARGIN_MM)
    box = get_bounding_box(zones, _CROP_MARGIN_MM)
    cropped_zones = zones.crop(box)
    t2 = _normalize_image(_resample_and_fill(preprocessed.scan.t2, zones), zones)
    maps = {
        "t2": t2.voxels[box],
        "adc": _resample_and_fill(preprocessed.diffusion.adc, zones, is_zero_missing=True).voxels[box],
        **compute_relative_positions(cropped_zones),
        "distance": compute_relative_distance(cropped_zones),
        **compute_texture_bank(t2, box),
    }
    return FeatureMaps(cropped_zones, cropped_zones.voxels > 0, maps)


def compute_voxel_features(
    preprocessed: PreprocessedScan, sequences: frozenset[MrSequence], reference: ReferenceData
) -> FeatureMaps:
    zone_features = compute_zone_features(preprocessed)
    classifier = reference[PZ_CLASSIFIER_KEY]
    assert not isinstance(classifier, np.ndarray)
    maps = {**zone_features.maps, "peripheral_zone": zone_features.predict_likelihood(classifier).voxels}

    zones = to_working_grid(preprocessed.zones, _CONTEXT_MARGIN_MM)
    box = get_bounding_box(zones, _CROP_MARGIN_MM)
    for name, image in _build_functional_images(preprocessed, sequences, zones).items():
        maps[name] = image.voxels[box]
        if name in IS_DARK_BLOB_BY_MAP:
            maps[f"{name}_blob"] = compute_blobness(image, box, is_dark=IS_DARK_BLOB_BY_MAP[name])
    if MrSequence.PROTON_DENSITY in sequences:
        maps["t2_map"] = _compute_t2_map(preprocessed, zones)[box]
    return FeatureMaps(zone_features.zones, zone_features.search_mask, maps)


def compute_region_features(features: FeatureMaps, likelihood: Volume, regions: Sequence[Region]) -> FeatureTable:
    maps = {**features.maps, LIKELIHOOD_FEATURE: likelihood.voxels}
    return compute_candidate_features(maps, features.zones, [region.mask for region in regions])


def _build_functional_images(
    preprocessed: PreprocessedScan, sequences: frozenset[MrSequence], zones: Volume
) -> dict[str, Volume]:
    diffusion, kinetics = preprocessed.diffusion, preprocessed.kinetics
    assert diffusion is not None
    images = {
        "adc": _resample_and_fill(diffusion.adc, zones, is_zero_missing=True),
        "b800": _normalize_image(_resample_and_fill(diffusion.compute_dwi(LITJENS_B_VALUE), zones), zones),
    }
    if sequences & {MrSequence.DCE, MrSequence.KTRANS}:
        assert preprocessed.scan.ktrans is not None
        images["ktrans"] = _normalize_image(_resample_and_fill(preprocessed.scan.ktrans, zones), zones)
    if MrSequence.DCE in sequences:
        assert kinetics is not None
        kinetic_maps = {"kep": kinetics.kep_per_min, "tau": kinetics.tau_s, "late_wash": kinetics.late_wash_per_min}
        images |= {name: _resample_and_fill(image, zones) for name, image in kinetic_maps.items()}
    return images


def _compute_t2_map(preprocessed: PreprocessedScan, zones: Volume) -> Array:
    scan = preprocessed.scan
    assert scan.proton_density is not None
    timing = scan.timings.get(Role.T2)
    return estimate_t2_map_ms(
        scan.t2.resample(zones.grid),
        scan.proton_density.resample(zones.grid),
        zones.voxels > 0,
        timing.te_ms if timing else TYPICAL_TE_MS,
    )


def _resample_and_fill(image: Volume, zones: Volume, *, is_zero_missing: bool = False) -> Volume:
    """Resample `image` to the grid of `zones`, and fill missing voxels with the gland's median.

    Zeros would create an edge, to which the texture and blob filters would respond.
    """
    valid_mask = image.voxels != 0 if is_zero_missing else np.ones(image.grid.shape, bool)
    weights = image.with_voxels(valid_mask).resample(zones.grid).voxels
    voxels = image.resample(zones.grid).voxels / np.maximum(weights, 0.5)
    resampled_valid_mask = weights >= 0.5
    gland_median = np.median(voxels[resampled_valid_mask & (zones.voxels > 0)])
    return zones.with_voxels(np.where(resampled_valid_mask, voxels, gland_median))


def _normalize_image(image: Volume, zones: Volume) -> Volume:
    """Divide `image` by its median in the gland, to remove a scanner-dependent scale."""
    values = image.voxels[(zones.voxels > 0) & (image.voxels > 0)]
    return image.with_voxels(image.voxels / np.median(values)) if values.size else image


RECIPE = Recipe(
    name="litjens",
    gland_method="atlas",
    variants=(DCE_AND_PD_VARIANT, DCE_VARIANT, KTRANS_VARIANT, BIPARAMETRIC_VARIANT),
    input_sequences=frozenset(MrSequence),
    # As in the paper, whose multi-scale features tolerate small shifts.
    should_correct_motion=False,
    compute_voxel_features=compute_voxel_features,
    find_regions=find_opened_regions,
    compute_region_features=compute_region_features,
)
