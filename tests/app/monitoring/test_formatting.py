import pytest

from app.monitoring.formatting import format_duration, format_size


@pytest.mark.parametrize(
    ("duration_s", "expected_text"),
    [(-0.2, "0.0 s"), (1.44, "1.4 s"), (90, "90 s"), (179, "2 min"), (7200, "2 h"), (3e5, "3 days")],
)
def test_format_duration_selects_unit_by_magnitude(duration_s, expected_text):
    assert format_duration(duration_s) == expected_text


@pytest.mark.parametrize(("byte_count", "expected_text"), [(0, "0 MiB"), (3 * 2**29, "1.5 GiB"), (2**41, "2.0 TiB")])
def test_format_size_selects_unit_by_magnitude(byte_count, expected_text):
    assert format_size(byte_count) == expected_text
