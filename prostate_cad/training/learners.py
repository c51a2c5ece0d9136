"""Classifier fitting, and conversion of fitted scikit-learn models to plain arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from prostate_cad.detection.classifiers import Classifier, FeatureTable, LinearClassifier, TreeEnsemble, to_matrix
from prostate_cad.imaging.volume import Array

SEED = 0
# Litjens 2014, section II-E.
BOOSTED_STUMP_COUNT = 100
FOREST_TREE_COUNT = 300
FOREST_MIN_SPLIT_FRACTION = 0.001
# Viswanath 2009 does not specify the tree count; more trees have little effect.
BAGGED_TREE_COUNT = 50
_STUMP_THRESHOLD_COUNT = 255


@dataclass(frozen=True, eq=False)
class Samples:
    table: FeatureTable
    labels: Array
    """True for cancer."""
    weights: Array
    """Per-sample weights. Only logistic regression uses them."""

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(self.table)

    @property
    def matrix(self) -> Array:
        return to_matrix(self.table, self.feature_names)

    @staticmethod
    def from_rows(table: FeatureTable, rows: Array, labels: Array) -> "Samples":
        """Return the `rows` of `table` (indices or a mask) with unit weights. `labels` covers only those rows."""
        return Samples({name: values[rows] for name, values in table.items()}, labels, np.ones(len(labels)))

    def select_features(self, feature_names: Sequence[str]) -> "Samples":
        return Samples({name: self.table[name] for name in feature_names}, self.labels, self.weights)

    @staticmethod
    def concatenate(sample_sets: Sequence["Samples"]) -> "Samples":
        sample_sets = [samples for samples in sample_sets if len(samples.labels)]
        feature_names = sample_sets[0].feature_names if sample_sets else ()
        return Samples(
            {name: np.concatenate([samples.table[name] for samples in sample_sets]) for name in feature_names},
            np.concatenate([np.zeros(0, bool), *(samples.labels for samples in sample_sets)]),
            np.concatenate([np.zeros(0), *(samples.weights for samples in sample_sets)]),
        )


Learner = Callable[[Samples], Classifier]


def fit_linear_discriminant(samples: Samples) -> LinearClassifier:
    discriminant = LinearDiscriminantAnalysis().fit(samples.matrix.astype(float), samples.labels)
    return LinearClassifier(samples.feature_names, discriminant.coef_[0], float(discriminant.intercept_[0]))


def fit_random_forest(samples: Samples, tree_count: int = FOREST_TREE_COUNT) -> TreeEnsemble:
    """Fit a forest of regression trees with the settings of Litjens 2014."""
    forest = RandomForestRegressor(
        tree_count,
        max_depth=len(samples.feature_names),
        min_samples_split=FOREST_MIN_SPLIT_FRACTION,
        max_features="sqrt",
        random_state=SEED,
    ).fit(samples.matrix, samples.labels)
    return _convert_forest(samples.feature_names, forest, lambda value: value[:, 0, 0])


def fit_bagged_trees(samples: Samples, tree_count: int = BAGGED_TREE_COUNT, min_leaf_samples: int = 2) -> TreeEnsemble:
    """Fit bagged trees that split by information gain, as in C4.5, and each vote 0 or 1."""
    forest = RandomForestClassifier(
        tree_count, criterion="entropy", max_features=None, min_samples_leaf=min_leaf_samples, random_state=SEED
    ).fit(samples.matrix, samples.labels)
    return _convert_forest(samples.feature_names, forest, lambda value: value[:, 0].argmax(axis=1))


def _convert_forest(
    feature_names: tuple[str, ...], forest: Any, get_leaf_value: Callable[[Array], Array]
) -> TreeEnsemble:
    trees = [estimator.tree_ for estimator in forest.estimators_]
    node_counts = [tree.node_count for tree in trees]
    root_indices = np.cumsum([0, *node_counts[:-1]])
    children = np.concatenate([np.stack([tree.children_left, tree.children_right], axis=1) for tree in trees])
    return TreeEnsemble(
        feature_names,
        root_indices.astype(np.int32),
        np.concatenate([tree.feature for tree in trees]).astype(np.int32),
        np.concatenate([tree.threshold for tree in trees]),
        np.where(children < 0, -1, children + np.repeat(root_indices, node_counts)[:, None]).astype(np.int32),
        np.concatenate([get_leaf_value(tree.value) for tree in trees]).astype(np.float32),
        "mean",
    )


def fit_gentle_boost(samples: Samples, stump_count: int = BOOSTED_STUMP_COUNT) -> TreeEnsemble:
    """Fit GentleBoost: each stump is the weighted least-squares fit to labels of -1 and 1."""
    columns = samples.matrix.T
    quantile_levels = np.linspace(0, 1, _STUMP_THRESHOLD_COUNT + 1)[:-1]
    thresholds = np.quantile(columns, quantile_levels, axis=1, method="lower").T
    bin_indices = np.stack([np.searchsorted(*pair) for pair in zip(thresholds, columns, strict=True)])
    signs = np.where(samples.labels, 1.0, -1.0)
    weights = np.full(len(signs), 1 / len(signs))
    node_features = np.zeros((stump_count, 3), np.int32)
    node_thresholds = np.zeros((stump_count, 3))
    node_values = np.zeros((stump_count, 3), np.float32)
    for stump_index in range(stump_count):
        feature_index, split_index, left_mean, right_mean = _find_best_stump(bin_indices, signs, weights)
        weights = weights * np.exp(-signs * np.where(bin_indices[feature_index] <= split_index, left_mean, right_mean))
        weights /= weights.sum()
        node_features[stump_index, 0] = feature_index
        node_thresholds[stump_index, 0] = thresholds[feature_index, split_index]
        node_values[stump_index, 1:] = 2 * left_mean, 2 * right_mean  # The additive model is half the log odds.
    root_indices = np.arange(stump_count, dtype=np.int32) * 3
    children = np.full((3 * stump_count, 2), -1, np.int32)
    children[root_indices] = root_indices[:, None] + [1, 2]
    return TreeEnsemble(
        samples.feature_names,
        root_indices,
        node_features.ravel(),
        node_thresholds.ravel(),
        children,
        node_values.ravel(),
        "log_odds_sum",
    )


def _find_best_stump(bin_indices: Array, signs: Array, weights: Array) -> tuple[int, int, float, float]:
    """Return the feature and split index with the lowest squared error, and the mean label on each side."""

    def sum_values_by_side(values: Array) -> Array:
        cumulative_sums = np.cumsum([np.bincount(row, values, _STUMP_THRESHOLD_COUNT + 1) for row in bin_indices], 1)
        return np.stack([cumulative_sums[:, :-1], cumulative_sums[:, -1:] - cumulative_sums[:, :-1]])

    signed_sums = sum_values_by_side(weights * signs)
    means = signed_sums / (sum_values_by_side(weights) + 1e-12)
    error_reductions = (signed_sums * means).sum(axis=0)
    feature_index, split_index = np.unravel_index(error_reductions.argmax(), error_reductions.shape)
    left_mean, right_mean = means[:, feature_index, split_index]
    return int(feature_index), int(split_index), float(left_mean), float(right_mean)
