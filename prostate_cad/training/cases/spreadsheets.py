"""Parsing of CSV files and Excel workbooks into rows of text cells, keyed by column."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import charset_normalizer

from prostate_cad.errors import UserError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
_DELIMITERS = ",;\t|"
_MAX_HEADER_LINES = 20  # A quoted header cell can contain line breaks.
_UNIT_TOKENS = frozenset({"mm", "lps", "ng", "ml"})
_POSITION_TOKENS = frozenset({"x", "y", "z", "xyz", "ras", "ijk", "pos", "coordinates"})
_NumberedLines = Iterable[tuple[int, Sequence[str]]]


class Column(StrEnum):
    CASE = "case"
    PATIENT = "patient"
    STUDY = "study"
    ID = "id"
    ISUP = "isup"
    GLEASON = "gleason"
    SIGNIFICANT = "significant"
    PIRADS = "pirads"
    PSA = "psa"  # The values are ignored, but `case,psa` is a valid header.
    ZONES_SOURCE = "zonesby"
    X = "x"
    Y = "y"
    Z = "z"
    POSITION = "position"


_SYNONYMS = {
    Column.CASE: "caseid casename casenumber caseno folder proxid",
    Column.PATIENT: "patientid patientnumber patientno subject subjectid",
    Column.STUDY: "studyid",
    Column.ISUP: "isupgrade isupgroup isupgradegroup caseisup grade gradegroup gg ggg gleasongradegroup",
    Column.GLEASON: "gleasonscore gs",
    Column.SIGNIFICANT: "clinsig clinicallysignificant significantcancer cspca casecspca",
    Column.PIRADS: "piradsscore lesionpirads",
    Column.X: "posx positionx",
    Column.Y: "posy positiony",
    Column.Z: "posz positionz",
    Column.POSITION: "pos coordinates xyz",
}
_COLUMN_BY_HEADING = {
    spelling: column for column in Column for spelling in (column.value, *_SYNONYMS.get(column, "").split())
}
_IDENTIFIER_COLUMNS = frozenset({Column.CASE, Column.PATIENT, Column.STUDY, Column.ID})
AXIS_COLUMNS = (Column.X, Column.Y, Column.Z)


@dataclass(frozen=True)
class Row:
    location: str
    """The file name and line number, such as `findings.csv, line 4`."""
    cells: Mapping[Column, str]
    """One cell, possibly empty, for each recognised column of the table."""

    def create_error(self, value: str, message: str) -> UserError:
        return UserError(f"{self.location}: {value[:60]!r} {message}")


def read_tables(path: Path) -> list[list[Row]]:
    """Return the rows of each table in the file at `path`, skipping blank rows and titles above the header."""
    sheets = _read_workbook(path) if path.suffix.casefold() == ".xlsx" else _read_delimited_file(path)
    tables = [rows for name, lines in sheets if (rows := _read_rows(name, lines)) is not None]
    if not tables:
        raise UserError(
            f"{path.name} has no header row. It requires a column 'case', and others such as 'isup', "
            "'gleason' or 'significant'."
        )
    return tables


def _read_workbook(path: Path) -> Iterator[tuple[str, _NumberedLines]]:
    import openpyxl  # Imported lazily: the import is slow and rarely needed.

    try:
        workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise UserError(f"{path.name} cannot be read as a workbook. Save it as CSV.") from error
    for sheet in workbook.worksheets:
        rows = (["" if cell is None else str(cell) for cell in row] for row in sheet.values)
        yield f"{path.name}, sheet {sheet.title}", enumerate(rows, 1)


def _read_delimited_file(path: Path) -> Iterator[tuple[str, _NumberedLines]]:
    """Yield the lines from the header onwards, split by the first delimiter that produces a valid header."""
    text = str(charset_normalizer.from_path(path).best() or "")
    lines = list(io.StringIO(text, newline=None))
    for offset in range(len(lines)):
        for delimiter in _DELIMITERS:
            header_candidate = _parse_csv_lines(path, lines[offset : offset + _MAX_HEADER_LINES], delimiter, offset)
            if _is_header(next(header_candidate)[1]):
                yield path.name, _parse_csv_lines(path, lines[offset:], delimiter, offset, strict=True)
                return


def _parse_csv_lines(
    path: Path, lines: list[str], delimiter: str, line_offset: int, *, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_number = line_offset + 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path.name}, line {line_number}: {error}. Check its quotes.") from error


def _tokenize_heading(heading: str) -> list[str]:
    return re.findall(r"[^\W_]+", heading.casefold())


def _identify_column(heading: str) -> Column | None:
    return _COLUMN_BY_HEADING.get("".join(token for token in _tokenize_heading(heading) if token not in _UNIT_TOKENS))


def _is_header(cells: Sequence[str]) -> bool:
    recognised_columns = set(filter(None, map(_identify_column, cells)))
    return len(recognised_columns) >= 2 and bool(recognised_columns & _IDENTIFIER_COLUMNS)


def _read_rows(table_name: str, lines: _NumberedLines) -> list[Row] | None:
    line_iterator = iter(lines)
    line_number, header = next((line for line in line_iterator if _is_header(line[1])), (0, ()))
    if not header:
        return None
    index_by_column = _get_column_indices(Row(f"{table_name}, line {line_number}", {}), header)
    rows = []
    for line_number, cells in line_iterator:
        padded_cells = [cell.strip() for cell in cells] + [""] * len(header)
        row = Row(
            f"{table_name}, line {line_number}",
            {column: padded_cells[index] for column, index in index_by_column.items()},
        )
        if extra_text := "".join(padded_cells[len(header) :]):
            raise row.create_error(extra_text, "is beyond the last column. Quote any value that contains a comma.")
        if any(row.cells.values()) and cells != header:
            rows.append(row)
    return rows


def _get_column_indices(header_row: Row, header: Sequence[str]) -> dict[Column, int]:
    index_by_column: dict[Column, int] = {}
    for index, heading in enumerate(header):
        column = _identify_column(heading)
        if column in index_by_column:
            raise header_row.create_error(heading, f"is a duplicate column for '{column}'. Remove the duplicate.")
        if column:
            index_by_column[column] = index
    if Column.POSITION not in index_by_column and not index_by_column.keys() >= set(AXIS_COLUMNS):
        for heading in header:
            if _identify_column(heading) in AXIS_COLUMNS or _POSITION_TOKENS.intersection(_tokenize_heading(heading)):
                raise header_row.create_error(
                    heading,
                    "is not part of a complete position. Use the columns x, y and z, or one column "
                    "pos, in DICOM patient coordinates (LPS, mm).",
                )
    return index_by_column
