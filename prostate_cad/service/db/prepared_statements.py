"""Statements that are compiled once, and then run directly on the DBAPI cursor.

SQLAlchemy's execution overhead is several times SQLite's query time. Bypassing it for the per-instance statements saves
0.2 to 0.5 s of CPU time per study, which the C-STORE targets in docs/performance.md require. Values and errors are
converted as they are for any other statement.
"""

from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import Connection, Dialect, Insert, Select, Update
from sqlalchemy.exc import DBAPIError

Converter = Callable[[Any], Any]


class _CompiledStatement(NamedTuple):
    sql: str
    bind_processors: list[tuple[str, Converter]]
    result_processors: list[Converter]


class PreparedStatement:
    """A statement with one parameter per `bindparam` and per inserted or updated column in `column_names`."""

    def __init__(self, statement: Select[*tuple[Any, ...]] | Insert | Update, *column_names: str) -> None:
        self._statement = statement
        self._column_names = list(column_names)
        self._result_columns = statement.exported_columns
        self._row_type = namedtuple("Row", map(str, self._result_columns.keys()))  # type: ignore[misc]
        self._get_compiled_statement = cache(self._compile_statement)

    def execute(self, connection: Connection, **values: Any) -> int:
        """Execute the statement and return the number of affected rows."""
        return self._execute_on_cursor(connection, values)[0]

    def fetch_first_row(self, connection: Connection, **values: Any) -> Any:
        """Return the first row as a named tuple, or None."""
        _, rows = self._execute_on_cursor(connection, values)
        if not rows:
            return None
        result_processors = self._get_compiled_statement(connection.dialect).result_processors
        return self._row_type(*[convert(value) for convert, value in zip(result_processors, rows[0], strict=True)])

    def _execute_on_cursor(self, connection: Connection, values: dict[str, Any]) -> tuple[int, Sequence[Any]]:
        dialect = connection.dialect
        sql, bind_processors, result_processors = self._get_compiled_statement(dialect)
        bound_values = [(name, convert(values[name])) for name, convert in bind_processors]
        parameters = [value for _, value in bound_values] if dialect.positional else dict(bound_values)
        try:
            cursor = connection.connection.cursor()
            cursor.execute(sql, parameters)
            return cursor.rowcount, cursor.fetchall() if result_processors else ()
        except dialect.loaded_dbapi.Error as error:
            raise DBAPIError.instance(sql, None, error, dialect.loaded_dbapi.Error) from error

    def _compile_statement(self, dialect: Dialect) -> _CompiledStatement:
        compiled_statement = self._statement.compile(dialect=dialect, column_keys=self._column_names)
        bind_processors: list[tuple[str, Converter]] = [
            (name, compiled_statement.binds[name].type.dialect_impl(dialect).bind_processor(dialect) or _keep_value)
            for name in compiled_statement.positiontup or compiled_statement.bind_names.values()
        ]
        result_processors: list[Converter] = [
            column.type.dialect_impl(dialect).result_processor(dialect, None) or _keep_value
            for column in self._result_columns
        ]
        return _CompiledStatement(compiled_statement.string, bind_processors, result_processors)


def _keep_value(value: Any) -> Any:
    return value
