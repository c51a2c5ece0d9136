"""Query parameters shared by several routes."""

from typing import Annotated, TypeVar

from fastapi import Query
from pydantic import BeforeValidator

ItemT = TypeVar("ItemT")


def _split_comma_separated_values(values: list[str]) -> list[str]:
    return [item for value in values for item in value.split(",") if item]


Cursor = Annotated[str | None, Query(description="The `next_cursor` of the previous page.")]
Limit = Annotated[int, Query(ge=1, le=1000, description="The maximum number of items per page.")]
QueryList = Annotated[
    list[ItemT],
    BeforeValidator(_split_comma_separated_values),
    Query(default_factory=list, description="For several values, repeat the parameter or separate them with commas."),
]
