"""The classifiers of Viswanath 2009, Table 1, and the rules that fuse their decisions."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from prostate_cad.detection.classifiers import FeatureTable
from prostate_cad.detection.recipes.viswanath import T2_INTENSITY_FEATURE
from prostate_cad.imaging.volume import Array
from prostate_cad.training.learners import Learner, Samples

T2_INTENSITY_MODEL = "T2 intensity (naive Bayes)"
FUNCTIONAL_MODEL = "Functional"
TEXTURE_MODEL = "T2 with texture"
INTENSITY_FUSION = "Data level: functional and T2 intensity"
TEXTURE_FUSION = "Data level: functional and T2 with texture"
PRODUCT_FUSION = "Decision level: product"
OR_FUSION = "Decision level: OR"
AVERAGE_FUSION = "Decision level: average"

DECISION_RULES: dict[str, Callable[[Array, Array], Array]] = {
    # Section 3.1 fuses both classifiers' binary decisions at each threshold. Their product is 1
    # exactly where the lower score exceeds the threshold, and their OR where the higher score does.
    PRODUCT_FUSION: np.minimum,
    OR_FUSION: np.maximum,
    AVERAGE_FUSION: lambda first_scores, second_scores: (first_scores + second_scores) / 2,
}
_BAYES_BIN_COUNT = 64
_BAYES_SMOOTHING_BINS = 2.0


@dataclass(frozen=True, eq=False)
class NaiveBayes:
    """Equation 4 for one feature, with each class's distribution as a smoothed histogram."""

    bin_centres: Array
    posterior: Array

    @classmethod
    def fit(cls, values: Array, labels: Array) -> "NaiveBayes":
        min_value, max_value = np.percentile(values, (0.1, 99.9))
        edges = np.linspace(min_value, max_value, _BAYES_BIN_COUNT + 1)
        counts = [np.histogram(values[labels == label], edges)[0] for label in (True, False)]
        # Class counts are proportional to density times prior. The pseudocount handles empty bins.
        cancer_counts, normal_counts = ndimage.gaussian_filter1d(np.add(counts, 0.1), _BAYES_SMOOTHING_BINS)
        return cls((edges[:-1] + edges[1:]) / 2, cancer_counts / (cancer_counts + normal_counts))

    def predict(self, values: Array) -> Array:
        return np.asarray(np.interp(values, self.bin_centres, self.posterior))


def run_classifiers(
    training_samples: Samples, test_table: FeatureTable, functional_features: tuple[str, ...], fit_classifier: Learner
) -> dict[str, Array]:
    """Return each classifier's scores. Features not in `functional_features` are T2 features."""
    structural_features = tuple(name for name in training_samples.feature_names if name not in functional_features)
    features_by_model = {
        FUNCTIONAL_MODEL: functional_features,
        TEXTURE_MODEL: structural_features,
        INTENSITY_FUSION: (*functional_features, T2_INTENSITY_FEATURE),
        TEXTURE_FUSION: (*functional_features, *structural_features),
    }
    naive_bayes = NaiveBayes.fit(training_samples.table[T2_INTENSITY_FEATURE], training_samples.labels)
    scores = {T2_INTENSITY_MODEL: naive_bayes.predict(test_table[T2_INTENSITY_FEATURE])}
    scores |= {
        name: fit_classifier(training_samples.select_features(features)).predict(test_table)
        for name, features in features_by_model.items()
    }
    return scores | {
        name: fuse_scores(scores[FUNCTIONAL_MODEL], scores[TEXTURE_MODEL])
        for name, fuse_scores in DECISION_RULES.items()
    }
