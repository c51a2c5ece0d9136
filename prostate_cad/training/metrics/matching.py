"""Matching of candidates to ground-truth lesions."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from prostate_cad.imaging.volume import Array
from prostate_cad.training.metrics.lesions import (
    MARK_HIT_RADIUS_MM,
    MASK_HIT_RADIUS_MM,
    GroundTruth,
    Lesion,
    compute_distances_mm,
)


class HitRule(StrEnum):
    MASK = "mask"
    """The peak lies within 5 mm of the mask. A lesion without a mask falls back to `MARK`."""
    MARK = "mark"
    """The centre lies within 10 mm of the mark (Litjens 2014, II-J-2)."""


@dataclass(frozen=True, eq=False)
class Outcome:
    """A detector's result on one study. A score of -inf means no detection."""

    name: str
    patient: str
    is_significant: bool
    score: float
    """The study-level score."""
    lesion_scores: Array
    """For each lesion, the score of its matched candidate."""
    candidate_scores: Array
    is_hit: Array
    """For each candidate, whether it is within the hit radius of a lesion, including duplicate hits."""
    is_false_positive: Array
    """For each candidate, whether it is neither a hit nor ignored."""

    @cached_property
    def false_positive_scores(self) -> Array:
        return np.asarray(self.candidate_scores[self.is_false_positive])

    @property
    def stratum(self) -> tuple[bool, bool]:
        """The bootstrap stratum, which ensures that every resample has a normal case and a lesion."""
        return self.is_significant, len(self.lesion_scores) > 0


def match(
    reference: GroundTruth,
    scores: ArrayLike,
    peaks_lps: ArrayLike,
    centres_lps: ArrayLike | None = None,
    *,
    rule: HitRule = HitRule.MASK,
    ignore_low_grade: bool = False,
    study_score: float | None = None,
) -> Outcome:
    """Match a study's candidates to the lesions in `reference`, at most one lesion per candidate. Public API.

    `centres_lps` defaults to `peaks_lps`, and `study_score` to the highest score of a candidate that is not ignored.
    For a rejected study, pass no candidates, so that its lesions count as missed.
    """
    candidate_scores = np.asarray(scores, float)
    if not np.isfinite(candidate_scores).all():
        raise ValueError(f"`scores` must be finite, not {candidate_scores[~np.isfinite(candidate_scores)].tolist()}.")
    peak_positions = np.reshape(peaks_lps, (len(candidate_scores), 3))
    centre_positions = peak_positions if centres_lps is None else np.reshape(centres_lps, (len(candidate_scores), 3))

    def find_hits(lesion: Lesion) -> Array:
        if rule is HitRule.MASK and lesion.voxels_lps is not None:
            return compute_distances_mm(peak_positions, lesion.voxels_lps) <= MASK_HIT_RADIUS_MM
        return compute_distances_mm(centre_positions, lesion.mark_lps) <= MARK_HIT_RADIUS_MM

    def build_hit_matrix(lesions: Sequence[Lesion]) -> Array:
        return np.array([find_hits(lesion) for lesion in lesions], bool).reshape(len(lesions), len(candidate_scores))

    hit_matrix = build_hit_matrix(reference.lesions)
    is_hit = hit_matrix.any(axis=0)
    is_ignored = build_hit_matrix(reference.low_grade_lesions if ignore_low_grade else ()).any(axis=0) & ~is_hit
    return Outcome(
        reference.name,
        reference.patient,
        reference.is_significant,
        score=float(candidate_scores[~is_ignored].max(initial=-np.inf)) if study_score is None else study_score,
        lesion_scores=_assign_candidates(hit_matrix, candidate_scores),
        candidate_scores=candidate_scores,
        is_hit=np.asarray(is_hit),
        is_false_positive=np.asarray(~is_hit & ~is_ignored),
    )


def _assign_candidates(hit_matrix: Array, scores: Array) -> Array:
    """Return each lesion's score under the assignment that maximises the detected lesions at every threshold.

    The assignment with the highest rank sum has this property. Assigning each candidate to its
    nearest lesion does not: that lesion may be the only one that a lower-scoring candidate hits.
    """
    ranks = np.unique(scores, return_inverse=True)[1] + 1
    lesion_indices, candidate_indices = linear_sum_assignment(hit_matrix * ranks, maximize=True)
    is_matched = hit_matrix[lesion_indices, candidate_indices]
    lesion_scores = np.full(len(hit_matrix), -np.inf)
    lesion_scores[lesion_indices[is_matched]] = scores[candidate_indices[is_matched]]
    return lesion_scores
