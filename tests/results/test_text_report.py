import pytest

from prostate_cad.results.text_report import format_percent, format_report
from tests.support.results import CANDIDATES, create_result


def test_format_report_returns_expected_lines():
    assert format_report(create_result(CANDIDATES[:1], version=2)).splitlines() == [
        "PROSTATE MRI, COMPUTER-AIDED DETECTION (version 2, replaces any earlier)",
        "",
        "Gland: 35.3 mL, 52 x 38 x 34 mm (width, depth, length).",
        "Peripheral zone: 20.1 mL. Transition zone: 15.2 mL.",
        "PSA: 7.5 ng/mL. PSA density: 0.212 ng/mL/mL.",
        "",
        "Likelihood for the study: 90%. 1 candidate.",
        "1. Left posterolateral peripheral zone, mid-gland (sector left mid PZpl), T2 slice 10 "
        "from the feet: likelihood 90%, long axis 10 mm, volume 0.52 mL, "
        "mean ADC 701 x 10^-6 mm2/s, Ktrans 0.31/min.",
        "",
        "Warning: Series «T2» is blurred.",
        "",
        "Likelihoods are of clinically significant cancer. They are not PI-RADS scores.",
        "Model: prostate-cad fake, version 7.",
        "For research use only. This is not a diagnosis, and not a medical device.",
    ]


def test_format_report_labels_midline_candidate_as_midline():
    assert "3. Midline anterior fibromuscular stroma, apex" in format_report(create_result())


def test_format_report_does_not_rule_out_cancer_without_candidates():
    text = format_report(create_result((), psa_ng_ml=None))
    assert "No candidate was found. This does not rule out cancer." in text
    assert "PSA" not in text


@pytest.mark.parametrize(("likelihood", "expected_text"), [(0, "<1%"), (0.126, "13%"), (0.998, ">99%")])
def test_format_percent_never_returns_0_or_100(likelihood, expected_text):
    assert format_percent(likelihood) == expected_text
