"""Vectorized least-squares curve fitting by dictionary matching."""

import numpy as np

from prostate_cad.imaging.volume import Array

_SCORES_PER_BATCH = 250_000  # Keeps the score matrix within the CPU cache.


def match_curves(curves: Array, models: Array) -> tuple[Array, Array]:
    """Return, for each row of `curves`, the index of the best-fitting row of `models` and its scale factor.

    The model is linear in the scale factor, so the factor is solved in closed form and clipped at 0.
    """
    norms = np.maximum(np.linalg.norm(models, axis=1), np.finfo(np.float32).tiny)
    unit_models = (models / norms[:, None]).astype(np.float32)
    model_indices = np.empty(len(curves), np.intp)
    batch_size = max(_SCORES_PER_BATCH // len(models), 1)
    for start in range(0, len(curves), batch_size):
        model_indices[start : start + batch_size] = (curves[start : start + batch_size] @ unit_models.T).argmax(axis=1)
    projections = np.einsum("vt,vt->v", curves, unit_models[model_indices])
    return model_indices, np.maximum(projections, 0) / norms[model_indices]


def match_delayed_curves(curves: Array, models: Array, coarse_indices: Array) -> tuple[Array, Array]:
    """Return each curve's shape index and scale factor, for `models` with axes (delay, shape, time).

    The delay is selected using only the shapes in `coarse_indices`.
    """
    coarse_matches, _ = match_curves(curves, models[:, coarse_indices].reshape(-1, models.shape[-1]))
    delay_indices = coarse_matches // len(coarse_indices)
    shape_indices, scale_factors = np.zeros(len(curves), np.intp), np.zeros(len(curves), np.float32)
    for delay_index in np.unique(delay_indices):
        curve_indices = np.flatnonzero(delay_indices == delay_index)
        shape_indices[curve_indices], scale_factors[curve_indices] = match_curves(
            curves[curve_indices], models[delay_index]
        )
    return shape_indices, scale_factors
