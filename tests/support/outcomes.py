"""Factories for detector outcomes with given scores."""

import numpy as np

from prostate_cad.training.metrics import Outcome

MISSED_SCORE = -np.inf


def create_cancer_outcome(patient, *lesion_scores, false_positive_scores=()):
    detected_scores = [score for score in lesion_scores if score != MISSED_SCORE]
    scores = np.array([*detected_scores, *false_positive_scores], float)
    is_on_lesion = np.arange(len(scores)) < len(detected_scores)
    max_score = scores.max(initial=MISSED_SCORE)
    lesion_score_array = np.array(lesion_scores, float)
    return Outcome(patient, patient, True, max_score, lesion_score_array, scores, is_on_lesion, ~is_on_lesion)


def create_normal_outcome(patient, *false_positive_scores):
    scores = np.array(false_positive_scores, float)
    is_false_positive = np.ones(len(false_positive_scores), bool)
    max_score = scores.max(initial=MISSED_SCORE)
    return Outcome(patient, patient, False, max_score, np.empty(0), scores, ~is_false_positive, is_false_positive)
