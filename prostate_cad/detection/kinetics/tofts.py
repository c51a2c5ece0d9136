"""The standard Tofts model (Tofts 1999), fitted to all voxels at once."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from prostate_cad.detection.kinetics.matching import match_delayed_curves
from prostate_cad.imaging.volume import Array

KEP_PER_MIN = np.geomspace(0.02, 20, 235)  # Steps of 3%, which is the resolution of the fitted kep.
_COARSE_INDICES = np.arange(0, len(KEP_PER_MIN), 9)


@dataclass(frozen=True, eq=False)
class PlasmaCurve:
    """An input function: plasma concentration, linear between samples and 0 before the first."""

    times_s: Array
    concentration_millimolar: Array


@dataclass(frozen=True, eq=False)
class ToftsFit:
    ktrans_per_min: Array
    kep_per_min: Array

    @property
    def ve(self) -> Array:
        """Volume fraction, clipped at 1. A curve that is still rising at its end can imply a larger value."""
        return np.asarray(np.minimum(self.ktrans_per_min / self.kep_per_min, 1))


def fit_tofts(
    concentration_millimolar: Array, times_s: Array, plasma: PlasmaCurve, delays_s: ArrayLike = (0.0,)
) -> ToftsFit:
    """Fit each row of `concentration_millimolar`, selecting its delay relative to `plasma` from `delays_s`."""
    responses = _compute_unit_responses(plasma)
    sample_times_s = times_s - np.asarray(delays_s)[:, None]
    fractional_indices = np.interp(sample_times_s, plasma.times_s, np.arange(len(responses)))
    lower_indices = np.minimum(fractional_indices.astype(int), len(responses) - 2)
    upper_weight = (fractional_indices - lower_indices)[..., None]
    models = (1 - upper_weight) * responses[lower_indices] + upper_weight * responses[lower_indices + 1]
    kep_indices, ktrans = match_delayed_curves(concentration_millimolar, models.transpose(0, 2, 1), _COARSE_INDICES)
    return ToftsFit(ktrans, KEP_PER_MIN[kep_indices].astype(np.float32))


def _compute_unit_responses(plasma: PlasmaCurve) -> Array:
    """Return the tissue curves for a Ktrans of 1/min, with axes (time, kep), by exact convolution."""
    decay_exponents = np.diff(plasma.times_s)[:, None] / 60 * KEP_PER_MIN
    decay_factors = np.exp(-decay_exponents)
    mean_decay_factors = -np.expm1(-decay_exponents) / decay_exponents
    plasma_millimolar = plasma.concentration_millimolar[:, None]
    inflow = (
        plasma_millimolar[1:] * (1 - mean_decay_factors) + plasma_millimolar[:-1] * (mean_decay_factors - decay_factors)
    ) / KEP_PER_MIN
    responses = np.zeros((len(plasma.times_s), len(KEP_PER_MIN)))
    for step in range(len(inflow)):
        responses[step + 1] = responses[step] * decay_factors[step] + inflow[step]
    return responses
