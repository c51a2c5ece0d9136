"""The recipe interface: the stages of the detection pipeline that vary by method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from prostate_cad.detection.classifiers import Classifier, FeatureTable
from prostate_cad.detection.preprocessing import PreprocessedScan
from prostate_cad.detection.regions import Region
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.imaging.volume import Array, Volume

ReferenceData = Mapping[str, Array | Classifier]
"""Trained data for feature computation, such as intensity landmarks or a spatial lesion prior."""


@dataclass(frozen=True, eq=False)
class FeatureMaps:
    """Voxel features in a box around the gland, on the recipe's working grid."""

    zones: Volume
    search_mask: Array
    """The voxels to classify."""
    maps: Mapping[str, Array]
    study_features: Mapping[str, float] = field(default_factory=dict)
    """Study-level features, for the region classifier."""

    @cached_property
    def table(self) -> FeatureTable:
        return {name: values[self.search_mask] for name, values in self.maps.items()}

    def predict_likelihood(self, classifier: Classifier) -> Volume:
        # A NaN likelihood is never a local maximum, and would suppress the maxima around it.
        if invalid_names := [name for name, values in self.table.items() if not np.isfinite(values).all()]:
            raise NotAnalysableError(f"The voxel features {', '.join(invalid_names)} contain NaN or infinite values.")
        voxels = np.zeros(self.search_mask.shape, np.float32)
        voxels[self.search_mask] = classifier.predict(self.table)
        return self.zones.with_voxels(voxels)


@dataclass(frozen=True)
class Recipe:
    name: str
    gland_method: str
    variants: tuple[frozenset[MrSequence], ...]
    """The sequences that each detector requires, in order of preference."""
    input_sequences: frozenset[MrSequence]
    """All sequences read from a study, including those used only for reported values."""
    should_correct_motion: bool
    compute_voxel_features: Callable[[PreprocessedScan, frozenset[MrSequence], ReferenceData], FeatureMaps]
    """Feature extractor, which must use only the sequences in its second argument."""
    find_regions: Callable[[Volume], list[Region]]
    compute_region_features: Callable[[FeatureMaps, Volume, Sequence[Region]], FeatureTable]
    """Feature extractor, which is called with the likelihood map and at least one region."""


@dataclass(frozen=True)
class Detector:
    """The two trained stages of one variant."""

    sequences: frozenset[MrSequence]
    voxel_classifier: Classifier
    region_classifier: Classifier
    threshold: float
    """Minimum likelihood of a reported candidate."""
    prevalence: float
    """Fraction of the training patients with significant cancer."""


def propose_regions(recipe: Recipe, features: FeatureMaps, likelihood: Volume) -> tuple[list[Region], FeatureTable]:
    """Return the regions of `likelihood` and their feature table, which is empty if there are none."""
    regions = recipe.find_regions(likelihood)
    return regions, recipe.compute_region_features(features, likelihood, regions) if regions else {}


def score_regions(classifier: Classifier, region_features: FeatureTable) -> Array:
    """Return the second-stage likelihood of each region."""
    return classifier.predict(region_features) if region_features else np.zeros(0)
