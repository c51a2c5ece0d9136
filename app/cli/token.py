from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import DatabaseUrlOption, DataDirOption
from prostate_cad.service.access.roles import TokenRole

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

token_cli = typer.Typer(help="Create, list and revoke access tokens.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(help="Token name, shown in the audit log.")]


@token_cli.command("create")
def create_token(
    name: NameArgument,
    role: Annotated[TokenRole, typer.Option(help="Role that sets the token's permissions.")],
    lifetime_days: Annotated[
        int | None, typer.Option("--days", min=1, max=36_500, help="Days until the token expires.")
    ] = None,
    data_dir: DataDirOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Create and print a token. Only its hash is stored, so it cannot be shown again."""
    from prostate_cad.service.access import tokens

    with _open_transaction(data_dir, database_url) as session:
        secret = tokens.create_token(session, name, role, timedelta(lifetime_days) if lifetime_days else None)
    typer.echo(secret)


@token_cli.command("list")
def list_tokens(data_dir: DataDirOption = None, database_url: DatabaseUrlOption = None) -> None:
    """List all tokens, including expired and revoked tokens."""
    from rich.console import Console
    from rich.table import Table

    from prostate_cad.service.access import tokens

    table = Table("Name", "Role", "Created", "Expires", "Revoked", box=None)
    with _open_transaction(data_dir, database_url) as session:
        for token in tokens.list_tokens(session):
            dates = map(_format_date, (token.created_at, token.expires_at, token.revoked_at))
            table.add_row(token.name, token.role, *dates)
    Console().print(table)


@token_cli.command("revoke")
def revoke_token(name: NameArgument, data_dir: DataDirOption = None, database_url: DatabaseUrlOption = None) -> None:
    """Revoke a token immediately on all gateways."""
    from prostate_cad.service.access import tokens

    with _open_transaction(data_dir, database_url) as session:
        tokens.revoke_token(session, name)
    typer.echo(f"Revoked {name}.")


@contextmanager
def _open_transaction(data_dir: Path | None, database_url: str | None) -> Iterator["Session"]:
    from prostate_cad.service.db.database import Database
    from prostate_cad.settings import load_settings

    settings = load_settings(data_dir=data_dir, database_url=database_url)
    with closing(Database.open(settings)) as database, database.write() as session:
        yield session


def _format_date(timestamp: datetime | None) -> str:
    return f"{timestamp:%Y-%m-%d}" if timestamp else ""
