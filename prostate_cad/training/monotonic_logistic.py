"""Logistic regression for small training sets, with non-negative weights and a Gaussian prior on each."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from prostate_cad.detection.classifiers import LinearClassifier
from prostate_cad.imaging.volume import Array
from prostate_cad.training.learners import Samples

_INTERCEPT_PRIOR_STD = 10.0


@dataclass(frozen=True)
class GaussianPrior:
    """A prior on one weight. With a few hundred patients, the likelihood dominates the prior."""

    mean: float
    std: float


def fit_monotonic_logistic(samples: Samples, feature_priors: Mapping[str, GaussianPrior]) -> LinearClassifier:
    """Fit MAP weights for the features in `feature_priors`. A sample of weight 1 is one independent observation."""
    samples = samples.select_features([name for name in samples.feature_names if name in feature_priors])
    design_matrix = np.column_stack([samples.matrix.astype(float), np.ones(len(samples.labels))])
    priors = [*(feature_priors[name] for name in samples.feature_names), GaussianPrior(0.0, _INTERCEPT_PRIOR_STD)]
    prior_means = np.array([prior.mean for prior in priors])
    prior_stds = np.array([prior.std for prior in priors])
    signs = np.where(samples.labels, 1.0, -1.0)

    def compute_loss_and_gradient(z_scores: Array) -> tuple[float, Array]:
        margins = signs * (design_matrix @ (prior_means + prior_stds * z_scores))
        likelihood_gradient = (samples.weights * signs * expit(-margins)) @ design_matrix
        return (
            z_scores @ z_scores / 2 - samples.weights @ log_expit(margins),
            z_scores - prior_stds * likelihood_gradient,
        )

    lower_bounds = [*(-prior_means / prior_stds)[:-1], None]
    bounds = [(lower_bound, None) for lower_bound in lower_bounds]
    solution = minimize(compute_loss_and_gradient, np.zeros(len(priors)), jac=True, method="L-BFGS-B", bounds=bounds)
    *weights, intercept = prior_means + prior_stds * solution.x
    return LinearClassifier(samples.feature_names, np.maximum(weights, 0), float(intercept))
