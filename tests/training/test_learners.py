import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression

from prostate_cad.training import learners
from prostate_cad.training.learners import Samples
from prostate_cad.training.monotonic_logistic import GaussianPrior, fit_monotonic_logistic


def create_samples(sample_count, seed=0, slopes=(2.0, 1.0, 0.0)):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(sample_count, 3)).astype(np.float32)
    labels = values @ slopes + rng.logistic(size=sample_count) > 1
    return Samples(dict(zip("abc", values.T, strict=True)), labels, np.ones(sample_count))


TRAIN_SAMPLES, TEST_SAMPLES = create_samples(400), create_samples(600, seed=1)


def test_fit_random_forest_matches_sklearn():
    sklearn_model = RandomForestRegressor(
        20, max_depth=3, min_samples_split=0.001, max_features="sqrt", random_state=0
    ).fit(TRAIN_SAMPLES.matrix, TRAIN_SAMPLES.labels)
    classifier = learners.fit_random_forest(TRAIN_SAMPLES, tree_count=20)
    assert classifier.predict(TEST_SAMPLES.table) == pytest.approx(sklearn_model.predict(TEST_SAMPLES.matrix), abs=1e-6)


def test_fit_bagged_trees_predicts_vote_fraction():
    sklearn_model = RandomForestClassifier(
        10, criterion="entropy", max_features=None, min_samples_leaf=2, random_state=0
    ).fit(TRAIN_SAMPLES.matrix, TRAIN_SAMPLES.labels)
    votes = np.mean([tree.predict(TEST_SAMPLES.matrix) for tree in sklearn_model.estimators_], axis=0)
    assert learners.fit_bagged_trees(TRAIN_SAMPLES, tree_count=10).predict(TEST_SAMPLES.table) == pytest.approx(votes)


def test_fit_linear_discriminant_matches_sklearn():
    sklearn_model = LinearDiscriminantAnalysis().fit(TRAIN_SAMPLES.matrix, TRAIN_SAMPLES.labels)
    predictions = learners.fit_linear_discriminant(TRAIN_SAMPLES).predict(TEST_SAMPLES.table)
    assert predictions == pytest.approx(sklearn_model.predict_proba(TEST_SAMPLES.matrix)[:, 1], abs=1e-5)


def test_fit_gentle_boost_fits_mean_label_per_side_with_one_stump():
    table = {"x": np.arange(8.0)}
    labels = np.array([0, 0, 0, 0, 1, 1, 0, 1], bool)
    classifier = learners.fit_gentle_boost(Samples(table, labels, np.ones(8)), stump_count=1)
    # Up to x = 3 the mean label is -1, and above x = 3 the mean label is (1 + 1 - 1 + 1) / 4.
    expected_likelihoods = 1 / (1 + np.exp(-2 * np.repeat([-1, 0.5], 4)))
    assert classifier.predict(table) == pytest.approx(expected_likelihoods, abs=1e-6)


def test_fit_gentle_boost_fits_interval_with_multiple_stumps():
    table = {"x": np.linspace(-3, 3, 200)}
    labels = np.abs(table["x"]) < 1
    classifier = learners.fit_gentle_boost(Samples(table, labels, np.ones(200)))
    assert ((classifier.predict(table) > 0.5) == labels).all()


def test_fit_monotonic_logistic_overrides_wrong_prior_with_large_sample():
    samples = create_samples(20_000, slopes=(2.0, 1.0, 0.5))
    classifier = fit_monotonic_logistic(samples, dict.fromkeys("abc", GaussianPrior(5.0, 1.0)))
    sklearn_model = LogisticRegression(C=1e6).fit(samples.matrix, samples.labels)
    assert classifier.weights == pytest.approx(sklearn_model.coef_[0], abs=0.02)


def test_fit_monotonic_logistic_keeps_weights_non_negative():
    samples = create_samples(2000, slopes=(2.0, -2.0, 1.0))
    weights = fit_monotonic_logistic(samples, dict.fromkeys("abc", GaussianPrior(1.0, 1.0))).weights
    assert weights[1] == 0
    assert (weights[[0, 2]] > 0.4).all()
