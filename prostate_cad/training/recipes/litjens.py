"""Training as in Litjens 2014, II-J-1: from point marks, with a random forest at both stages."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np

from prostate_cad.detection.diffusion import standardize_diffusion
from prostate_cad.detection.model.bundle import get_default_bundle_directory
from prostate_cad.detection.preprocessing import PreprocessedScan
from prostate_cad.detection.recipes import litjens
from prostate_cad.detection.recipes.recipe import FeatureMaps, ReferenceData
from prostate_cad.detection.segmentation.network import GlandNetwork
from prostate_cad.errors import NotAnalysableError, UnreadableFileError, UserError
from prostate_cad.imaging.volume import Array
from prostate_cad.imaging.zones import PERIPHERAL_ZONE
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.learners import SEED, Samples, fit_gentle_boost, fit_random_forest
from prostate_cad.training.metrics import HitRule, reference_of
from prostate_cad.training.recipes.config import TrainingConfig

MARK_DIAMETER_MM = 10.0
"""The paper describes the 10 mm as the lesion size, so the value is a diameter and not a radius."""
# The paper specifies no voxel counts. Neighbouring voxels are correlated, so higher limits mainly add training time.
MAX_CANCER_VOXELS = 100
MAX_NORMAL_VOXELS = 300
_MAX_ZONE_VOXELS = 400
_MAX_ZONE_CASES = 100


def is_normal(case: LabelledCase) -> bool:
    """Return whether `case` has no cancer of any grade. As in the paper, a patient with ISUP 1 is not normal."""
    return case.significant is False and not case.isup


def sample_voxels(features: FeatureMaps, case: LabelledCase, rng: np.random.Generator) -> Samples:
    if is_normal(case):
        row_indices = rng.permutation(np.count_nonzero(features.search_mask))[:MAX_NORMAL_VOXELS]
        return Samples.from_rows(features.table, row_indices, np.zeros(len(row_indices), bool))
    indices_by_lesion = [
        rng.permutation(_select_cancer_rows(features, lesion.mark_lps))[:MAX_CANCER_VOXELS]
        for lesion in reference_of(case).lesions
    ]
    row_indices = np.unique(np.concatenate([np.zeros(0, int), *indices_by_lesion]))
    return Samples.from_rows(features.table, row_indices, np.ones(len(row_indices), bool))


def _select_cancer_rows(features: FeatureMaps, mark_lps: Array) -> Array:
    """Return row indices near `mark_lps` in the lower half of the local ADC and the upper half of Ktrans and kep."""
    positions_lps = features.zones.grid.to_position_lps(np.argwhere(features.search_mask))
    nearby_indices = np.flatnonzero(np.linalg.norm(positions_lps - mark_lps, axis=1) <= MARK_DIAMETER_MM / 2)
    is_selected = np.ones(len(nearby_indices), bool)
    for name, sign in {"adc": -1, "ktrans": 1, "kep": 1}.items():
        if name in features.table and nearby_indices.size:
            values = sign * features.table[name][nearby_indices]
            is_selected &= values >= np.median(values)
    return nearby_indices[is_selected]


def fit_reference(
    cases: Sequence[LabelledCase], data_directory: Path, excluded_patients: frozenset[str]
) -> ReferenceData:
    """Fit the peripheral-zone classifier (II-D2)."""
    samples_by_case = (_sample_zone_voxels(case, case.fingerprint) for case in cases)
    sample_sets = list(islice(filter(None, samples_by_case), _MAX_ZONE_CASES))
    if not sample_sets:
        raise UserError("Too few cases: no case has the T2 and diffusion that the litjens recipe requires.")
    return {litjens.PZ_CLASSIFIER_KEY: fit_gentle_boost(Samples.concatenate(sample_sets))}


@lru_cache(maxsize=4 * _MAX_ZONE_CASES)  # The folds' references share most of their cases.
def _sample_zone_voxels(case: LabelledCase, fingerprint: str) -> Samples | None:
    """Sample zone-labelled voxels. The shipped network segments a case without zones, so point marks suffice."""
    try:
        scan = case.read_scan(litjens.BIPARAMETRIC_VARIANT)
    except (NotAnalysableError, UnreadableFileError):
        return None  # `FeatureStore` reports the error as an exclusion reason.
    if not scan.sequences >= litjens.BIPARAMETRIC_VARIANT:
        return None
    t2 = scan.t2.to_canonical()
    zones = case.zones or GlandNetwork.load(get_default_bundle_directory() / GlandNetwork.FILE_NAME).segment(t2)
    zones = zones.resample(t2.grid, nearest=True)
    if not zones.voxels.any():
        return None
    features = litjens.compute_zone_features(PreprocessedScan(scan, zones, standardize_diffusion(scan)))
    is_peripheral = features.zones.voxels[features.search_mask] == PERIPHERAL_ZONE
    row_indices = np.random.default_rng(SEED).permutation(len(is_peripheral))[:_MAX_ZONE_VOXELS]
    return Samples.from_rows(features.table, row_indices, is_peripheral[row_indices])


TRAINING_CONFIG = TrainingConfig(
    litjens.RECIPE,
    fit_reference,
    sample_voxels,
    fit_voxel_classifier=fit_random_forest,
    fit_region_classifier=fit_random_forest,
    hit_rule=HitRule.MARK,
    can_supply_negatives=is_normal,
)
