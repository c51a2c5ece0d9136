"""Column types that behave identically on SQLite and Postgres, and UTC timestamps."""

from datetime import UTC, datetime, timedelta

from sqlalchemy import BigInteger, DateTime, Dialect, Integer, Text, TypeDecorator

# SQLite auto-increments only columns declared INTEGER, which is 64 bits wide there.
BIG_INTEGER = BigInteger().with_variant(Integer(), "sqlite")


def get_utc_now() -> datetime:
    return datetime.now(UTC)


def compute_due_time(delay_s: float) -> datetime:
    return get_utc_now() + timedelta(seconds=delay_s)


class UtcDateTime(TypeDecorator[datetime]):
    """A UTC timestamp. SQLite stores no time zone, so `tzinfo` is restored on reading."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class SanitizedText(TypeDecorator[str]):
    """Untrusted text. Postgres rejects NUL, and both drivers reject lone surrogates."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()
