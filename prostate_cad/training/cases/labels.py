"""Assignment of labels from label tables to cases."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prostate_cad.errors import UserError
from prostate_cad.results.findings import Point
from prostate_cad.training.cases import values
from prostate_cad.training.cases.case import SIGNIFICANT_ISUP, LabelledCase, Mark
from prostate_cad.training.cases.names import CaseNameMatcher, get_case_name, normalize_name
from prostate_cad.training.cases.spreadsheets import Column, Row, read_tables

log = logging.getLogger(__name__)

_SIGNIFICANCE_COLUMNS = frozenset({Column.ISUP, Column.GLEASON, Column.SIGNIFICANT})
_POSITION_COLUMNS = frozenset({Column.X, Column.POSITION})


@dataclass(frozen=True)
class _LabelRecord:
    """A parsed row: a finding if its table has position columns, otherwise a case-level label."""

    row: Row
    is_finding: bool
    position_lps: Point | None
    is_significant: bool | None
    isup: int | None
    pirads: int | None


def apply_label_tables(cases: Sequence[LabelledCase], table_paths: Iterable[Path]) -> list[LabelledCase]:
    matcher = CaseNameMatcher(case.name for case in cases)
    records_by_name: dict[str, list[_LabelRecord]] = defaultdict(list)
    for path in table_paths:
        for table in read_tables(path):
            for name, row in _match_rows_to_cases(path, table, matcher):
                records_by_name[name].append(_parse_record(row))
    return _normalize_patient_ids([_apply_labels(case, records_by_name[case.name]) for case in cases])


def _match_rows_to_cases(path: Path, table: Sequence[Row], matcher: CaseNameMatcher) -> list[tuple[str, Row]]:
    named_rows = [(matcher.match_row(row), row) for row in table]
    unmatched_rows = [row for name, row in named_rows if name is None]
    if unmatched_rows and len(unmatched_rows) == len(table):
        raise unmatched_rows[0].create_error(
            get_case_name(unmatched_rows[0]), "matches no case, nor does any other row. Use each case's directory name."
        )
    if unmatched_rows:
        log.warning(
            "Rows of %s that match no case and are ignored: %d of %d, first at %s. Check their case names for typos.",
            path.name,
            len(unmatched_rows),
            len(table),
            unmatched_rows[0].location,
        )
    return [(name, row) for name, row in named_rows if name is not None]


def _parse_record(row: Row) -> _LabelRecord:
    is_finding = not _POSITION_COLUMNS.isdisjoint(row.cells)
    if is_finding and _SIGNIFICANCE_COLUMNS.isdisjoint(row.cells):
        raise UserError(
            f"{row.location}: the table has marks but no significance column. "
            "Add a column 'significant', 'isup' or 'gleason'."
        )
    return _LabelRecord(
        row,
        is_finding,
        values.read_position(row),
        values.read_significance(row),
        values.read_isup(row),
        values.read_pirads(row),
    )


def _apply_labels(case: LabelledCase, records: Sequence[_LabelRecord]) -> LabelledCase:
    finding_records = [record for record in records if record.is_finding]
    case_records = [record for record in records if not record.is_finding]
    is_significant_by_grade = _aggregate_significance(case_records)
    is_significant_by_marks = _aggregate_significance(finding_records)
    is_significant = is_significant_by_marks if is_significant_by_grade is None else is_significant_by_grade
    # If the case-level grade overrides a finding's significance, drop the finding's grade too.
    grades = [
        record.isup
        for record in records
        if record.isup is not None and (record.isup >= SIGNIFICANT_ISUP) == is_significant
    ]
    marks = [
        Mark(record.position_lps, record.is_significant and is_significant_by_grade is not False, record.isup)
        for record in finding_records
        if record.position_lps is not None and record.is_significant is not None
    ]
    return replace(
        case,
        patient=_get_consistent_value(records, Column.PATIENT) or case.patient,
        zones_source=_get_consistent_value(records, Column.ZONES_SOURCE).casefold() or case.zones_source,
        isup=max(grades, default=None),
        pirads=max((record.pirads for record in records if record.pirads), default=None),
        marks=tuple(dict.fromkeys(marks)),
        is_significant_by_grade=is_significant_by_grade,
        is_significant_by_marks=is_significant_by_marks,
    )


def _aggregate_significance(records: Sequence[_LabelRecord]) -> bool | None:
    """Return True if any record is significant, False if all are explicitly not significant, and None otherwise."""
    significance_values = {
        record.is_significant for record in records if not _SIGNIFICANCE_COLUMNS.isdisjoint(record.row.cells)
    }
    if True in significance_values:
        return True
    return False if significance_values == {False} else None


def _get_consistent_value(records: Sequence[_LabelRecord], column: Column) -> str:
    rows = [record.row for record in records if values.get_cell_text(record.row, column)]
    for row in rows:
        if normalize_name(row.cells[column]) != normalize_name(rows[0].cells[column]):
            raise row.create_error(row.cells[column], f"differs from the same case's {column} at {rows[0].location}.")
    return rows[0].cells[column] if rows else ""


def _normalize_patient_ids(cases: Sequence[LabelledCase]) -> list[LabelledCase]:
    """Use one spelling per patient ID, so that `P-01` and `p1` cannot be assigned to different folds."""
    id_by_key = {normalize_name(case.patient): case.patient for case in reversed(cases)}
    return [replace(case, patient=id_by_key[normalize_name(case.patient)]) for case in cases]
