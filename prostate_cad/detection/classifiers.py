"""Trained classifiers stored as plain arrays, so that library upgrades cannot change their output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit

from prostate_cad.imaging.volume import Array

FeatureTable = Mapping[str, Array]
"""Feature arrays by name, with one value per sample."""


def to_matrix(table: FeatureTable, feature_names: tuple[str, ...]) -> Array:
    return np.stack([table[name] for name in feature_names], axis=1, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class LinearClassifier:
    """Logistic regression model."""

    features: tuple[str, ...]
    weights: Array
    intercept: float

    def predict_log_odds(self, table: FeatureTable) -> Array:
        return np.asarray(to_matrix(table, self.features) @ self.weights + self.intercept)

    def predict(self, table: FeatureTable) -> Array:
        return np.asarray(expit(self.predict_log_odds(table)))


@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    """Decision trees with nodes as rows of shared arrays; a leaf has child index -1. Bundles store the field names."""

    features: tuple[str, ...]
    roots: Array
    split_feature: Array
    threshold: Array
    children: Array
    """Child indices per node: the first for values <= `threshold`, the second for greater values."""
    value: Array
    combine: Literal["mean", "log_odds_sum"]

    def predict(self, table: FeatureTable) -> Array:
        # numba is slow to import, and the default recipe has no trees.
        from prostate_cad.detection.tree_traversal import sum_leaves

        leaf_sums = sum_leaves(
            to_matrix(table, self.features), self.roots, self.split_feature, self.threshold, self.children, self.value
        )
        return np.asarray(leaf_sums / len(self.roots) if self.combine == "mean" else expit(leaf_sums))


Classifier = LinearClassifier | TreeEnsemble
