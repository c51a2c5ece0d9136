"""The functions and settings that define a recipe's training."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from prostate_cad.detection.recipes.recipe import FeatureMaps, Recipe, ReferenceData
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.learners import Learner, Samples
from prostate_cad.training.metrics import HitRule


@dataclass(frozen=True)
class TrainingConfig:
    recipe: Recipe
    fit_reference: Callable[[Sequence[LabelledCase], Path, frozenset[str]], ReferenceData]
    """The function that fits reference data from the cases, the data directory and the excluded patients."""
    sample_voxels: Callable[[FeatureMaps, LabelledCase, np.random.Generator], Samples]
    fit_voxel_classifier: Learner
    fit_region_classifier: Learner
    alternative_region_learners: tuple[Learner, ...] = ()
    """Alternatives that replace `fit_region_classifier` if significantly better on held-out patients."""
    hit_rule: HitRule = HitRule.MASK
    can_supply_negatives: Callable[[LabelledCase], bool] = field(default=lambda case: True)
