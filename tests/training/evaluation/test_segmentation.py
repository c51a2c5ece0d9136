import json
from dataclasses import replace

import pytest

from prostate_cad.detection.model.bundle import get_default_bundle_directory
from prostate_cad.errors import UserError
from prostate_cad.training.cases import find_cases
from prostate_cad.training.evaluation.segmentation import evaluate_segmenter
from prostate_cad.training.progress import ignore_progress


def test_evaluate_segmenter_reports_groups_and_rejections(real_data_directory, tmp_path):
    cases_by_name = {case.name: case for case in find_cases(real_data_directory)}
    # The crop's `zones_source` is overridden so that the groups differ in label source too.
    cases = [cases_by_name["decathlon-37"], replace(cases_by_name["ProstateX-0017"], zones_source="model")]
    summary = evaluate_segmenter("network", get_default_bundle_directory(), cases, ignore_progress, tmp_path)
    tables = json.loads((tmp_path / "report.json").read_text())["tables"]
    rows_by_title = {table["title"]: table["rows"] for table in tables}
    groups = {row["Group"]: row for row in rows_by_title["Held-out overlap"]}
    assert list(groups) == ["Whole T2s, expert labels", "Crops, model labels", "All"]
    assert 0.85 < groups["All"]["Gland Dice"]["value"] < 0.97
    assert {"Image": "Only the hip", "Runs": 1, "Refused": 1} in rows_by_title["Refusal"]
    large_shift_rows = [row for row in rows_by_title["Known shifts"] if row["Moved by, mm"] == 25]
    assert [(row["Cases"], row["Refused"]) for row in large_shift_rows] == [(1, 1)]
    assert "All (2): gland Dice" in summary


def test_evaluate_segmenter_names_missing_segmenter_file(tmp_path):
    with pytest.raises(UserError, match=r"has no gland_atlas\.npz"):
        evaluate_segmenter("atlas", tmp_path, [], ignore_progress, tmp_path)
