import base64
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from prostate_cad.training.metrics import Estimate, compute_calibration_bins, compute_roc
from prostate_cad.training.report import (
    Section,
    Table,
    build_comparison_table,
    detection_table,
    froc_plot,
    plot_calibration,
    plot_roc,
    write_report,
)
from tests.support.outcomes import MISSED_SCORE, create_cancer_outcome, create_normal_outcome

PERFECT_OUTCOMES = [
    create_cancer_outcome("a", 0.9),
    create_cancer_outcome("b", 0.8),
    create_normal_outcome("c", 0.1),
    create_normal_outcome("d"),
]
NO_DETECTION_OUTCOMES = [
    create_cancer_outcome("a", MISSED_SCORE),
    create_cancer_outcome("b", MISSED_SCORE),
    create_normal_outcome("c"),
    create_normal_outcome("d"),
]


def render_report(directory, *blocks, title="Report"):
    write_report(directory / "out" / "report.html", title, [Section(title, blocks)], summary=title)
    tables = json.loads((directory / "out" / "report.json").read_bytes())["tables"]
    return (directory / "out" / "report.html").read_text("utf-8"), tables


def test_write_report_rounds_html_and_keeps_full_precision_in_json(tmp_path):
    cells = [np.int64(1500), np.float32(0.375), Estimate(0.8249, -0.001, 1.0), np.nan, None, "é"]
    html, (table,) = render_report(tmp_path, Table("Metrics", list("abcdef"), [cells]))
    rendered_cells = re.findall(r"<td[^>]*>(.*?)</td>", html)
    assert rendered_cells == ["1,500", "0.38", "0.82 <small>0.00 to 1.00</small>", *"\N{EN DASH}" * 2, "é"]
    estimate = {"value": 0.8249, "low": -0.001, "high": 1.0}
    assert table["rows"] == [{"a": 1500, "b": 0.375, "c": estimate, "d": None, "e": None, "f": "é"}]


def test_write_report_escapes_text_and_embeds_all_images(tmp_path):
    text = '_<b id="x">$\\nonsense$ & --> {{ 7 * 7 }}'
    html, (table,) = render_report(
        tmp_path,
        text,
        Table(text, [text], [[text]], note=text),
        plot_roc(text, {text: PERFECT_OUTCOMES, "voxels": compute_roc([0, 1], [0, 1])}),
        froc_plot(text, {text: PERFECT_OUTCOMES}),
        plot_calibration(text, {text: compute_calibration_bins([0, 1], [0.1, 0.9])}),
        title=text,
    )
    assert "<b " not in html
    assert "<p>_&lt;b id=&#34;x&#34;&gt;" in html
    assert table["rows"] == [{text: text}]
    sources = re.findall(r' src="([^"]*)"', html)
    assert len(sources) == 3
    for source in sources:
        svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))
        assert ElementTree.fromstring(svg).tag.endswith("svg")
        assert b"nonsense$" in svg


def test_standard_tables_contain_counts_metrics_and_differences(tmp_path):
    _, (metrics_table, comparison_table) = render_report(
        tmp_path,
        detection_table("Metrics", {"baseline": NO_DETECTION_OUTCOMES}, resample_count=20),
        build_comparison_table("Comparison", PERFECT_OUTCOMES, {"baseline": NO_DETECTION_OUTCOMES}, resample_count=20),
    )
    (row,) = metrics_table["rows"]
    assert (row["Patients"], row["Lesions"], row["Normal cases"]) == (4, 2, 2)
    assert row["Patient AUROC"]["value"] == 0.5
    assert [row["Difference"]["value"] for row in comparison_table["rows"]] == [0.5, 1, 1, 1, 9.9]


@pytest.mark.parametrize(("columns", "row"), [(["a", "b"], [1]), (["a", "a"], [1, 2])])
def test_table_rejects_short_row_and_duplicate_columns(columns, row):
    with pytest.raises(ValueError, match="Metrics"):
        Table("Metrics", columns, [row])
