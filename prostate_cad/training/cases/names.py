"""Matching of label table rows to case names."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from prostate_cad.training.cases.spreadsheets import Column, Row


def get_case_name(row: Row) -> str:
    """Return the case cell; else the patient and study cells, joined as in PI-CAI; else the ID cell."""
    columns = next(
        present_columns
        for candidate_columns in ((Column.CASE,), (Column.PATIENT, Column.STUDY), (Column.ID,))
        if (present_columns := [column for column in candidate_columns if column in row.cells])
    )
    parts = [row.cells[column] for column in columns]
    if not all(parts):
        raise row.create_error(" ".join(row.cells.values()).strip(), "has no case name. Every row requires one.")
    return "_".join(parts)


def normalize_name(name: str) -> str:
    """Normalize capitalisation, punctuation and leading zeros, which manual entry and spreadsheets may alter."""
    folded_name = re.sub(r"^(\d+)[.,]0$", r"\1", unicodedata.normalize("NFKC", name).casefold())
    return "-".join(part.lstrip("0") or "0" for part in re.findall(r"\d+|[^\W\d_]+", folded_name))


class CaseNameMatcher:
    def __init__(self, names: Iterable[str]) -> None:
        self._names_by_key: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._names_by_key[normalize_name(name)].append(name)
        self._example_by_pattern = {
            _get_name_pattern(matching_names[0]): matching_names[0] for matching_names in self._names_by_key.values()
        }

    def match_row(self, row: Row) -> str | None:
        """Return the matching case name, or None if the case is absent: a table may cover a larger cohort."""
        name = get_case_name(row)
        matching_names = self._names_by_key.get(normalize_name(name), [])
        if name in matching_names:
            return name
        if len(matching_names) > 1:
            raise row.create_error(name, f"could be {' or '.join(matching_names)}. Use the exact case name.")
        if matching_names:
            return matching_names[0]
        pattern = _get_name_pattern(name)
        if pattern not in self._example_by_pattern:
            for similar_pattern in difflib.get_close_matches(pattern, self._example_by_pattern, n=1, cutoff=0.75):
                raise row.create_error(
                    name,
                    f"matches no case and is probably a typo. An example of a valid case name is "
                    f"{self._example_by_pattern[similar_pattern]}. Correct the case name, or remove the row.",
                )
        return None


def _get_name_pattern(name: str) -> str:
    return re.sub(r"\d+", "#", normalize_name(name))
