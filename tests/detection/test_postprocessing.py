from prostate_cad.detection.postprocessing import select_candidates

SCORES = [0.3, 0.9, 0.5, 0.1, 0.5, 0.7, 0.2]


def test_select_candidates_includes_threshold_and_keeps_order_of_ties():
    assert select_candidates(SCORES, 0.5) == [1, 5, 2, 4]


def test_select_candidates_returns_at_most_five_indices():
    assert select_candidates(SCORES, 0.0) == [1, 5, 2, 4, 0]


def test_select_candidates_fills_rank_of_rejected_region():
    assert select_candidates(SCORES, 0.0, lambda index: index != 5) == [1, 2, 4, 0, 6]
