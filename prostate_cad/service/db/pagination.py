"""Cursor pagination, whose cost is independent of the page's offset."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute, Session

from prostate_cad.errors import UserError

PAGE_SIZE = 50
MAX_ID = 2**63 - 1

ItemT = TypeVar("ItemT")


class ResponseModel(BaseModel):
    """The base class of query results that the API serializes directly."""

    model_config = ConfigDict(frozen=True, from_attributes=True, use_attribute_docstrings=True)


class Page(ResponseModel, Generic[ItemT]):
    # Docstring extraction tokenizes the source at each `Page[...]`, and can raise TokenError there.
    model_config = ConfigDict(use_attribute_docstrings=False)

    items: list[ItemT]
    next_cursor: str | None = Field(description="The `cursor` of the next page. Null on the last page.")


def parse_cursor(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < len(str(MAX_ID))):
        raise UserError(f"The cursor {cursor[:60]!r} is invalid. Use the next_cursor of a previous response.")
    return int(cursor)


def fetch_page(
    session: Session,
    query: Select[*tuple[Any, ...]],
    key_column: InstrumentedAttribute[int],
    to_item: Callable[..., ItemT],
    cursor: str | None,
    limit: int,
) -> Page[ItemT]:
    """Return a page of `query` by descending `key_column`. `to_item` receives a row's columns."""
    if cursor:
        query = query.where(key_column < parse_cursor(cursor))
    rows = session.execute(query.add_columns(key_column).order_by(key_column.desc()).limit(limit + 1)).all()
    next_cursor = str(rows[limit - 1][-1]) if len(rows) > limit else None
    return Page(items=[to_item(*row[:-1]) for row in rows[:limit]], next_cursor=next_cursor)
