"""Mutual information from joint histograms, in nats."""

import numpy as np

from prostate_cad.imaging.volume import Array


def quantize_values(values: Array, bin_count: int) -> Array:
    """Return quantile bin indices, which are invariant to scale and robust to outliers."""
    edges = np.quantile(values, np.arange(1, bin_count) / bin_count)
    return np.searchsorted(edges, values, side="right")


def build_joint_histogram(first_bins: Array, second_bins: Array, weights: Array | None = None) -> Array:
    """Count each pair of bin indices. The three arrays are broadcast together."""
    row_count, column_count = int(first_bins.max()) + 1, int(second_bins.max()) + 1
    cells = first_bins * column_count + second_bins
    flat_weights = None if weights is None else np.broadcast_to(weights, cells.shape).ravel()
    return np.bincount(cells.ravel(), flat_weights, row_count * column_count).reshape(row_count, column_count)


def compute_pointwise_mi(histogram: Array) -> Array:
    """Return log(p(a, b) / (p(a) p(b))) over the last two axes, with 0 for an empty cell."""
    marginal_product = histogram.sum(axis=-1, keepdims=True) * histogram.sum(axis=-2, keepdims=True)
    scaled_joint = histogram * histogram.sum(axis=(-2, -1), keepdims=True)
    return np.asarray(
        np.log(np.divide(scaled_joint, marginal_product, out=np.ones(histogram.shape), where=histogram > 0))
    )


def compute_mutual_information(histogram: Array) -> Array:
    """Return the mutual information of the joint histograms in the last two axes."""
    weighted_sum = (histogram * compute_pointwise_mi(histogram)).sum(axis=(-2, -1))
    return np.asarray(weighted_sum / histogram.sum(axis=(-2, -1)))
