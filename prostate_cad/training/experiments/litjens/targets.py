"""The paper's two targets, any cancer and high grade (II-J-2), and each reader's outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from prostate_cad.training.experiments.litjens.cross_validation import HeldOutResult
from prostate_cad.training.feature_store import StudyFeatures
from prostate_cad.training.metrics import GroundTruth, HitRule, Outcome, match
from prostate_cad.training.recipes.litjens import is_normal


@dataclass(frozen=True, eq=False)
class ReaderOutcomes:
    first_stage: Sequence[Outcome]
    both_stages: Sequence[Outcome]
    radiologists: Sequence[Outcome]
    """The outcomes of only the studies that have a PI-RADS score."""


def get_high_grade_target(study: StudyFeatures) -> GroundTruth | None:
    """Return None for a study with only low-grade cancer, which is neither positive nor normal."""
    return study.ground_truth if study.ground_truth.is_significant or is_normal(study.case) else None


def get_any_cancer_target(study: StudyFeatures) -> GroundTruth:
    """Count low-grade cancer as positive, omitting its lesions if ungraded marks make the location ambiguous."""
    ground_truth, marks = study.ground_truth, study.case.marks
    is_location_known = len(marks) == 1 or all(mark.isup is not None for mark in marks)
    lesions = ground_truth.lesions + (ground_truth.low_grade_lesions if is_location_known else ())
    return replace(ground_truth, is_significant=not is_normal(study.case), lesions=lesions, low_grade_lesions=())


def compute_outcomes(results: Sequence[HeldOutResult], ground_truths: Sequence[GroundTruth | None]) -> ReaderOutcomes:
    first_stage_outcomes, two_stage_outcomes, radiologist_outcomes = [], [], []
    for result, ground_truth in zip(results, ground_truths, strict=True):
        if ground_truth is None:
            continue
        match_candidates = partial(match, ground_truth, rule=HitRule.MARK, ignore_low_grade=True)
        first_stage_outcomes.append(match_candidates(result.maxima_likelihoods, result.maxima_lps))
        two_stage_outcomes.append(match_candidates(result.region_likelihoods, result.proposals.centres_lps))
        if (pirads := result.study.case.pirads) is not None:
            radiologist_outcomes.append(match_candidates([], [], study_score=pirads))
    return ReaderOutcomes(first_stage_outcomes, two_stage_outcomes, radiologist_outcomes)
