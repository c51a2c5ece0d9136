"""Model selection by per-study losses on held-out studies."""

from collections.abc import Sequence

import numpy as np

from prostate_cad.detection.classifiers import Classifier
from prostate_cad.training.learners import Samples

_MARGIN_STANDARD_ERRORS = 2.0  # With a few dozen patients, differences in loss are mostly noise.


def compute_log_loss(classifier: Classifier, samples: Samples) -> float:
    predictions = classifier.predict(samples.table) if len(samples.labels) else np.zeros(0)
    return float(-np.log(np.where(samples.labels, predictions, 1 - predictions).clip(1e-6)).sum())


def select_model(losses: Sequence[Sequence[float]]) -> int:
    """Return the index of the selected model: 0, unless another has significantly lower paired `losses`."""
    loss_reductions = np.subtract(losses[0], losses)
    standard_errors = loss_reductions.std(axis=1, ddof=1) / np.sqrt(loss_reductions.shape[1])
    return int(np.argmax(loss_reductions.mean(axis=1) - _MARGIN_STANDARD_ERRORS * standard_errors))
