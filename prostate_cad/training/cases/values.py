"""Parsing of label table cells. An ambiguous value raises UserError."""

import re
import unicodedata

from prostate_cad.results.findings import Point
from prostate_cad.training.cases.case import SIGNIFICANT_ISUP
from prostate_cad.training.cases.spreadsheets import AXIS_COLUMNS, Column, Row

# Larger coordinates are implausible, so the comma in "-38,511" is parsed as a decimal separator.
_MAX_COORDINATE_MM = 1000
_MISSING_VALUES = frozenset({"", "-", "\N{EN DASH}", "?", "na", "n/a", "#n/a", "nan", "null", "unknown"})
_TRUE_VALUES = frozenset({"1", "yes", "y", "true", "positive", "significant", "ja", "wahr", "waar", "vrai"})
_FALSE_VALUES = frozenset({"0", "no", "n", "false", "negative", "benign", "nein", "nee", "falsch", "onwaar", "faux"})
_NO_CANCER_VALUES = frozenset({"0", "0+0", "benign", "negative", "no cancer"})
_ISUP_BY_GLEASON = {
    **dict.fromkeys(("2+2", "2+3", "3+2", "3+3", "6"), 1),
    **dict.fromkeys(("3+4", "7a"), 2),
    **dict.fromkeys(("4+3", "7b"), 3),
    **dict.fromkeys(("4+4", "3+5", "5+3", "8"), 4),
    **dict.fromkeys(("4+5", "5+4", "5+5", "9", "10"), 5),
}
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")


def get_cell_text(row: Row, column: Column) -> str:
    """Return the cell in lower case without a trailing `.0`, or an empty string for a missing value such as `N/A`."""
    text = unicodedata.normalize("NFKC", row.cells.get(column, ""))
    text = text.casefold().replace("\N{MINUS SIGN}", "-")
    return "" if text in _MISSING_VALUES else re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", text)


def read_isup(row: Row) -> int | None:
    """Return the grade from the ISUP column, else from the Gleason score. 0 means no cancer."""
    if isup := get_cell_text(row, Column.ISUP):
        return 0 if isup in _NO_CANCER_VALUES else _read_max_score(row, Column.ISUP, "012345", "an ISUP grade")
    gleason = get_cell_text(row, Column.GLEASON)
    if not gleason:
        return None
    if gleason in _NO_CANCER_VALUES:
        return 0
    scores = re.findall(r"\d\+\d", gleason.replace(" ", "")) or [gleason]
    if not _ISUP_BY_GLEASON.keys() >= set(scores):
        raise row.create_error(gleason, "is not a valid, unambiguous Gleason score. Write both patterns, such as 3+4.")
    return max(_ISUP_BY_GLEASON[score] for score in scores)


def read_significance(row: Row) -> bool | None:
    isup, cell_text = read_isup(row), get_cell_text(row, Column.SIGNIFICANT)
    is_significant_by_grade = None if isup is None else isup >= SIGNIFICANT_ISUP
    if not cell_text:
        return is_significant_by_grade
    if cell_text not in _TRUE_VALUES | _FALSE_VALUES:
        raise row.create_error(cell_text, "is not a valid significance value. Write yes or no.")
    if is_significant_by_grade not in (None, cell_text in _TRUE_VALUES):
        raise row.create_error(
            cell_text, f"contradicts ISUP {isup}: significant means ISUP >= 2. Correct the grade or the significance."
        )
    return cell_text in _TRUE_VALUES


def read_pirads(row: Row) -> int | None:
    return _read_max_score(row, Column.PIRADS, "12345", "a PI-RADS score")


def read_position(row: Row) -> Point | None:
    if position_text := get_cell_text(row, Column.POSITION).strip("()[] "):
        parts = re.split(r",?[\s;]+" if re.search(r"[\s;]", position_text) else ",", position_text)
    else:
        parts = [get_cell_text(row, axis).removesuffix("mm").strip() for axis in AXIS_COLUMNS]
    if not any(parts):
        return None
    match [_parse_number(part) for part in parts]:
        case [float(x), float(y), float(z)] if max(abs(x), abs(y), abs(z)) < _MAX_COORDINATE_MM:
            return x, y, z
    raise row.create_error(
        " ".join(parts), f"is not a position. Write x, y and z in mm, each within {_MAX_COORDINATE_MM} of the origin."
    )


def _parse_number(text: str) -> float | None:
    return float(text.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(text) else None


def _read_max_score(row: Row, column: Column, allowed_digits: str, description: str) -> int | None:
    """Return the maximum of a per-lesion list of scores such as `4, 2, N/A`."""
    text = get_cell_text(row, column)
    parts = re.sub(r"n/a|isup|gg|pi-?rads|[,;/]", " ", text).split()
    if not set(parts) <= set(allowed_digits):
        raise row.create_error(
            text, f"is not {description}. Write a number from {allowed_digits[0]} to {allowed_digits[-1]}."
        )
    return max(map(int, parts), default=None)
