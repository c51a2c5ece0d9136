"""`serve --demo`: send a synthetic study to this gateway and print the result."""

import secrets
import time
from datetime import timedelta

import typer
from pynetdicom import AE

from app.application import API_ROOT
from app.lifecycle import StartupInfo
from app.pynetdicom_adapter import protect_responses
from prostate_cad.dicom.synthetic.study import SyntheticOptions, generate_study
from prostate_cad.errors import UserError
from prostate_cad.results.document import Result
from prostate_cad.results.text_report import format_report
from prostate_cad.service.access import tokens
from prostate_cad.service.access.roles import TokenRole
from prostate_cad.service.commands import study_commands
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import PENDING_STATUSES
from prostate_cad.service.queries import results, study_queries

CALLING_AE_TITLE = "DEMO"
_POLL_INTERVAL_S = 0.2


def run_demo(startup_info: StartupInfo) -> None:
    database = startup_info.context.database
    options = SyntheticOptions()
    try:
        typer.echo("\nSending a synthetic study (no patient data) by C-STORE...")
        _send_study(startup_info, options)
        typer.echo("Analysing the study...")
        result = _run_analysis(database, options.study_instance_uid)
    except UserError as error:
        typer.echo(f"The demo failed. The service is still running. {error}", err=True)
        return
    with database.write() as session:
        token = tokens.create_token(session, f"demo-{secrets.token_hex(4)}", TokenRole.READ, timedelta(1))
        link_token = tokens.create_link_token(session)
    result_url = f"{startup_info.url}{API_ROOT}/studies/{options.study_instance_uid}/result"
    curl_command = f"curl -H 'Authorization: Bearer {token}'"
    typer.echo(
        f"\n{format_report(result).rstrip()}\n\n"
        f"Fetch the result as JSON or DICOM SR (read-only token, valid for one day):\n"
        f"  {curl_command} {result_url}\n"
        f"  {curl_command} -o sr.dcm {result_url}/sr\n"
        f"Open the dashboard (single-use sign-in link):\n"
        f"  {startup_info.url}/sign-in?link={link_token}\n\n"
        "Still serving. Press Ctrl-C to stop."
    )


def _send_study(startup_info: StartupInfo, options: SyntheticOptions) -> None:
    settings = startup_info.context.settings
    images = generate_study(options)
    ae = AE(CALLING_AE_TITLE)
    ae.add_requested_context(images[0].SOPClassUID, images[0].file_meta.TransferSyntaxUID)
    association = ae.associate(settings.host, startup_info.dicom_port, ae_title=settings.ae_title)
    if not association.is_established:
        raise UserError(f"The listener's allowlist or TLS settings reject calling AE {CALLING_AE_TITLE} (no TLS).")
    protect_responses(association)
    try:
        for image in images:
            response = association.send_c_store(image)
            if response.get("Status") != 0:
                raise UserError(response.get("ErrorComment", "A C-STORE request was not acknowledged."))
    finally:
        association.release()


def _run_analysis(database: Database, study_instance_uid: str) -> Result:
    with database.write() as session:
        study_commands.request_analysis(session, study_instance_uid)  # Skip the quiet period.
    while True:
        with database.read() as session:
            study = study_queries.find_study(session, study_instance_uid)
            if study.reason:
                raise UserError(study.reason)
            if study.status not in PENDING_STATUSES:
                return Result.model_validate_json(results.find_result(session, study_instance_uid).document)
        time.sleep(_POLL_INTERVAL_S)
