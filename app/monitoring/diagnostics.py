"""The checks of `prostate-cad doctor`. They are read-only and need no running service."""

import os
import ssl
from collections.abc import Iterator
from contextlib import closing
from difflib import get_close_matches
from functools import partial
from importlib.resources import files
from pathlib import Path

from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from app.delivery import sender
from app.delivery.transport import create_tls_context
from app.listener.allowlist import build_allowlist, is_loopback
from app.monitoring import checks
from app.monitoring.checks import CheckResult, run_check
from prostate_cad.destinations import Destination, DicomDestination
from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.dicom.selection.rules import load_rules
from prostate_cad.errors import UserError
from prostate_cad.service.db.database import Database
from prostate_cad.settings import ENV_PREFIX, Settings, get_env_name


def run_diagnostics(settings: Settings) -> Iterator[CheckResult]:
    yield run_check("settings", lambda: _probe_settings(settings))
    yield run_check("database", lambda: _probe_database(settings))
    yield run_check("broker", lambda: checks.probe_broker(settings))
    yield run_check("disk", lambda: checks.probe_disk(settings, _find_existing_ancestor(settings.data_dir)))
    yield run_check("model", lambda: _probe_model(settings))
    for destination in settings.destinations:
        yield run_check(destination.address, partial(_probe_destination, settings, destination))


def _probe_settings(settings: Settings) -> str:
    build_allowlist(settings)
    if settings.site_rules:
        load_rules(settings.site_rules)
    _validate_certificate("tls_cert", settings.tls_cert, settings.tls_key)
    _validate_certificate("dicom_tls_cert", settings.dicom_tls_cert, settings.dicom_tls_key, settings.dicom_tls_ca)
    create_tls_context(settings)
    _reject_misspelled_variables()
    if not is_loopback(settings.host) and settings.tls_cert is None:
        return f"Valid. Without {get_env_name('tls_cert')}, tokens are transmitted unencrypted."
    return "Valid."


def _validate_certificate(
    setting_name: str, cert_file: Path | None, key_file: Path | None, ca_file: Path | None = None
) -> None:
    if cert_file:
        try:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=ca_file)
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError as error:
            raise UserError(f"{get_env_name(setting_name)} or its key or CA file is invalid: {error}") from error


def _reject_misspelled_variables() -> None:
    """Raise UserError for a misspelled PROSTATE_CAD_* variable, which the service would ignore."""
    configured_names = {name.removeprefix(ENV_PREFIX).lower() for name in os.environ if name.startswith(ENV_PREFIX)}
    for name in sorted(configured_names - Settings.model_fields.keys()):
        # Report only close matches, because Kubernetes also sets variables with this prefix.
        if close_matches := get_close_matches(name, Settings.model_fields, cutoff=0.8):
            raise UserError(f"{get_env_name(name)} is not a setting. Did you mean {get_env_name(close_matches[0])}?")


def _probe_database(settings: Settings) -> str:
    with closing(Database(settings)) as database:
        backend_name = checks.get_backend_name(database)
        if checks.is_sqlite_file_missing(database):
            return f"The {backend_name} database will be created at the first startup in {database.data_dir}."
        with checks.translate_database_error(), database.read() as session:
            current_revision = MigrationContext.configure(session.connection()).get_current_revision()
    revisions = [script.revision for script in ScriptDirectory(str(files("migrations"))).walk_revisions()]
    if current_revision == revisions[0]:  # The newest revision is first.
        return f"{backend_name} is reachable and its schema is up to date."
    if current_revision is None or current_revision in revisions:
        return f"{backend_name} is reachable. Its schema will be migrated at the next startup."
    raise UserError(f"The database schema (revision {current_revision}) is from a later release.")


def _find_existing_ancestor(directory: Path) -> Path:
    """Return `directory` or its nearest existing ancestor. Startup creates the missing levels."""
    directory = directory.absolute()
    return next(path for path in (directory, *directory.parents) if os.access(path, os.F_OK))


def _probe_model(settings: Settings) -> str:
    bundle = Bundle.load(settings.model_dir)
    return f"{bundle.name}, version {bundle.version}, loads and passes its known-answer test."


def _probe_destination(settings: Settings, destination: Destination) -> str:
    sender.check_destination(destination, settings)
    return f"Responds to {'C-ECHO' if isinstance(destination, DicomDestination) else 'DICOMweb'}."
