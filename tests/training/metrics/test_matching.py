from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Grid, Volume
from prostate_cad.training.cases import LabelledCase, Mark
from prostate_cad.training.cases.images import CaseDirectory
from prostate_cad.training.metrics import GroundTruth, HitRule, Lesion, match, reference_of
from tests.support.outcomes import MISSED_SCORE


def create_points_on_x_axis(*x_positions):
    return np.array([(x, 0, 0) for x in x_positions], float)


def create_marked_lesions(*x_positions):
    return tuple(Lesion(point) for point in create_points_on_x_axis(*x_positions))


def create_case(**labels):
    return LabelledCase("a", "a", CaseDirectory(Path()), **labels)


LINE_GROUND_TRUTH = GroundTruth("a", "a", True, (Lesion(np.zeros(3), create_points_on_x_axis(*range(21))),))


@pytest.mark.parametrize(
    ("rule", "peak_x", "centre_x", "is_hit"),
    [
        (HitRule.MASK, 25, 99, True),
        (HitRule.MASK, 25.1, 0, False),
        (HitRule.MARK, 99, -10, True),
        (HitRule.MARK, 0, 10.1, False),
    ],
)
def test_match_uses_peak_for_mask_rule_and_centre_for_mark_rule(rule, peak_x, centre_x, is_hit):
    outcome = match(
        LINE_GROUND_TRUTH, [0.7], create_points_on_x_axis(peak_x), create_points_on_x_axis(centre_x), rule=rule
    )
    assert outcome.lesion_scores.tolist() == [0.7 if is_hit else MISSED_SCORE]
    assert outcome.is_false_positive.tolist() == [not is_hit]


def test_match_uses_mark_rule_for_lesion_without_mask():
    outcome = match(
        GroundTruth("a", "a", True, create_marked_lesions(0)),
        [0.7],
        create_points_on_x_axis(99),
        create_points_on_x_axis(9),
    )
    assert outcome.lesion_scores.tolist() == [0.7]


def test_match_does_not_count_duplicate_hit_as_false_positive():
    outcome = match(LINE_GROUND_TRUTH, [0.4, 0.9, 0.6], create_points_on_x_axis(0, 20, 60))
    assert outcome.lesion_scores.tolist() == [0.9]
    assert outcome.is_false_positive.tolist() == [False, False, True]


def test_match_assigns_candidate_to_at_most_one_lesion():
    outcome = match(GroundTruth("a", "a", True, create_marked_lesions(0, 12)), [0.7], create_points_on_x_axis(6))
    assert sorted(outcome.lesion_scores) == [MISSED_SCORE, 0.7]


def test_match_prioritises_hit_count_over_distance():
    outcome = match(
        GroundTruth("a", "a", True, create_marked_lesions(0, 12)), [0.9, 0.5], create_points_on_x_axis(4, -5)
    )
    assert outcome.lesion_scores.tolist() == [0.5, 0.9]


@given(
    st.lists(st.integers(0, 30), max_size=3), st.lists(st.tuples(st.integers(0, 30), st.integers(-1, 2)), max_size=4)
)
def test_match_maximises_detected_lesions_at_every_threshold(mark_x_positions, candidates):
    x_positions, scores = [x for x, _ in candidates], [score for _, score in candidates]
    outcome = match(
        GroundTruth("a", "a", True, create_marked_lesions(*mark_x_positions)),
        scores,
        create_points_on_x_axis(*x_positions),
    )
    for threshold in range(-1, 3):
        candidate_positions = [x for x, score in candidates if score >= threshold] + [999] * len(mark_x_positions)
        max_hit_count = max(
            sum(abs(x - mark_x) <= 10 for x, mark_x in zip(assignment, mark_x_positions, strict=True))
            for assignment in permutations(candidate_positions, len(mark_x_positions))
        )
        assert (outcome.lesion_scores >= threshold).sum() == max_hit_count


@pytest.mark.parametrize(
    ("ignore_low_grade", "expected_is_false_positive", "expected_score"),
    [(False, [True, True], 0.9), (True, [False, True], 0.2)],
)
def test_match_ignores_low_grade_hit_when_requested(ignore_low_grade, expected_is_false_positive, expected_score):
    ground_truth = reference_of(create_case(isup=1, is_significant_by_grade=False, marks=(Mark((0, 0, 0), False),)))
    outcome = match(ground_truth, [0.9, 0.2], create_points_on_x_axis(3, 40), ignore_low_grade=ignore_low_grade)
    assert (outcome.is_false_positive.tolist(), outcome.score) == (expected_is_false_positive, expected_score)


def test_match_counts_lesions_as_missed_without_candidates():
    outcome = match(LINE_GROUND_TRUTH, [], [])
    assert (outcome.lesion_scores.tolist(), outcome.score) == ([MISSED_SCORE], MISSED_SCORE)


def test_match_rejects_nan_score():
    with pytest.raises(ValueError, match="finite"):
        match(LINE_GROUND_TRUTH, [np.nan], create_points_on_x_axis(0))


def test_reference_of_uses_mask_components_and_centroid_of_unmarked_lesion(tmp_path):
    voxels = np.zeros((3, 4, 60), np.uint8)
    voxels[0, 0, 0] = voxels[1, 1, 1] = 1  # These touch at a corner.
    voxels[2, 3, 40:43] = 3
    Volume(voxels, Grid.create_axial(voxels.shape, (3, 2, 1), (100, 0, 0))).write(tmp_path / "m.nii.gz")
    marks = (Mark((102, 2, 3), True), Mark((120, 0, 0), True))
    ground_truth = reference_of(create_case(lesions_file=tmp_path / "m.nii.gz", marks=marks))
    assert [lesion.mark_lps.tolist() for lesion in ground_truth.lesions] == [[102, 2, 3], [141, 6, 6]]


def test_reference_of_uses_significant_marks_without_mask():
    marks = (Mark((1, 2, 3), True), Mark((4, 5, 6), False))
    (lesion,) = reference_of(create_case(marks=marks, is_significant_by_marks=True)).lesions
    assert lesion.mark_lps.tolist() == [1, 2, 3]


def test_reference_of_rejects_unlabelled_case():
    with pytest.raises(UserError, match="no grade, lesion mask or mark"):
        reference_of(create_case())
