"""The compiled inner loop of `TreeEnsemble.predict`."""

import numba
import numpy as np

from prostate_cad.imaging.volume import Array

_BLOCK_SIZE = 512  # One block of samples and one tree fit in the CPU cache together.


@numba.njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def sum_leaves(
    samples: Array, roots: Array, split_feature: Array, threshold: Array, children: Array, value: Array
) -> Array:
    leaf_sums = np.zeros(len(samples))
    for block_start in range(0, len(samples), _BLOCK_SIZE):
        for root in roots:
            for row in range(block_start, min(block_start + _BLOCK_SIZE, len(samples))):
                node = root
                while children[node, 0] >= 0:
                    node = children[node, int(samples[row, split_feature[node]] > threshold[node])]
                leaf_sums[row] += value[node]
    return leaf_sums
