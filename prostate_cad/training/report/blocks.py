"""The content types of a report. All text is plain: HTML markup is escaped."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from prostate_cad.training.metrics import Estimate

Cell = str | int | float | Estimate | None


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    decimals: int = 2
    """The number of decimal places in the HTML. The JSON has full precision."""

    def __post_init__(self) -> None:
        if len(set(self.columns)) < len(self.columns):
            raise ValueError(f"Table {self.title!r} has duplicate column names: {list(self.columns)}.")
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"Each row of table {self.title!r} must have {len(self.columns)} cells, one per column.")

    @cached_property
    def text_column_indices(self) -> frozenset[int]:
        """The indices of the columns without numbers, which are left-aligned."""
        columns = range(len(self.columns))
        return frozenset(column for column in columns if all(isinstance(row[column], str | None) for row in self.rows))


@dataclass(frozen=True)
class Plot:
    title: str
    svg: bytes
    note: str = ""


Block = str | Table | Plot
"""A string is a paragraph. Consecutive plots are laid out in two columns."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
