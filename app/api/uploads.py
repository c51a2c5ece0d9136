"""The route for form uploads of DICOM files and zip archives."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from http import HTTPStatus

from anyio import to_thread
from fastapi import APIRouter, Request
from python_multipart.multipart import parse_options_header

from app.api.auth import Principal, Uploader
from app.api.multipart import Headers, Sink, receive_parts
from prostate_cad.dicom.parsing.archives import Skipped
from prostate_cad.errors import UserError
from prostate_cad.results.document import MAX_PSA_NG_ML, validate_psa
from prostate_cad.service.db.pagination import ResponseModel
from prostate_cad.service.db.tables import Status
from prostate_cad.service.ingestion.service import Transfer
from prostate_cad.service.ingestion.uploads import Upload, UploadResult
from prostate_cad.service.queries import study_queries

router = APIRouter(tags=["Sending studies"])

_MAX_FILE_NAME_LENGTH = 255
_MAX_PSA_FIELD_BYTES = 400  # Sufficient for any float in fixed-point notation.
_FORM_SCHEMA = {
    "type": "object",
    "required": ["files"],
    "additionalProperties": False,
    "properties": {
        "files": {
            "type": "array",
            "minItems": 1,
            "items": {"type": "string", "format": "binary"},
            "description": "DICOM files or zip archives of DICOM files.",
        },
        "psa_ng_ml": {"type": "number", "minimum": 0, "maximum": MAX_PSA_NG_ML},
    },
}


class UploadedStudy(ResponseModel):
    study_instance_uid: str
    status: Status
    instance_count: int
    """The number of instances in the study, including those received earlier."""


class UploadAnswer(ResponseModel):  # Public OpenAPI schema name.
    studies: list[UploadedStudy]
    skipped: list[Skipped]
    warnings: list[str]


@router.post(
    "/studies",
    status_code=HTTPStatus.ACCEPTED,
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}},
)
async def upload_studies(request: Request, principal: Uploader) -> UploadAnswer:
    """Store the uploaded files and queue their studies. Every file not listed in `skipped` is on disk."""
    context, psa_field = principal.context, _PsaField()
    async with open_upload(principal, Transfer(principal.actor)) as upload:
        open_part = partial(_open_form_part, upload, psa_field)
        await receive_parts(request, "multipart/form-data", context.ingestion, open_part)
        result = await to_thread.run_sync(upload.store, psa_field.psa_ng_ml, limiter=context.upload_limiter)
    return await to_thread.run_sync(_build_response, principal, result)


@asynccontextmanager
async def open_upload(principal: Principal, transfer: Transfer) -> AsyncIterator[Upload]:
    upload = Upload(principal.context.ingestion, transfer)
    try:
        yield upload
    finally:
        await to_thread.run_sync(upload.clean_up)


class _PsaField:
    def __init__(self) -> None:
        self._text = b""

    def write(self, data: memoryview) -> None:
        self._text = (self._text + data)[: _MAX_PSA_FIELD_BYTES + 1]

    def close(self) -> None:
        self._text += b" "  # Makes a repeated field invalid instead of concatenating its digits.

    @property
    def psa_ng_ml(self) -> float | None:
        if not self._text.strip():
            return None
        try:
            psa_ng_ml = float(self._text if len(self._text) <= _MAX_PSA_FIELD_BYTES else b"")
        except ValueError:
            raise UserError(f"psa_ng_ml must be one number; got {self._text.decode('latin-1').strip()!r}.") from None
        validate_psa(psa_ng_ml)
        return psa_ng_ml


def _open_form_part(upload: Upload, psa_field: _PsaField, headers: Headers) -> Sink:
    _, options = parse_options_header(headers.get(b"content-disposition"))
    if (field_name := options.get(b"name", b"")) == b"psa_ng_ml":
        return psa_field
    if field_name != b"files":
        raise UserError(f"Form fields must be named files or psa_ng_ml; got {field_name[:60].decode('latin-1')!r}.")
    return upload.create_spool_file(options.get(b"filename", b"").decode(errors="replace")[:_MAX_FILE_NAME_LENGTH])


def _build_response(principal: Principal, result: UploadResult) -> UploadAnswer:
    with principal.context.database.read() as session:
        studies = [
            UploadedStudy.model_validate(study_queries.find_study(session, uid)) for uid in result.study_instance_uids
        ]
    return UploadAnswer(studies=studies, skipped=result.skipped_files, warnings=result.warnings)
