"""Token roles, separate from `tokens` so that `--help` does not import SQLAlchemy."""

from enum import StrEnum


class TokenRole(StrEnum):
    UPLOAD = "upload"
    READ = "read"
    ADMIN = "admin"
