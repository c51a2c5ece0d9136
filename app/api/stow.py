"""The DICOMweb store transaction, STOW-RS (PS3.18 section 10.5)."""

from http import HTTPStatus
from typing import Any

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import JSONResponse
from pydicom.datadict import dictionary_VR, keyword_dict
from python_multipart.multipart import parse_options_header

from app.api.auth import Principal, Uploader
from app.api.multipart import receive_parts
from app.api.uploads import open_upload
from prostate_cad.service.ingestion.service import Transfer
from prostate_cad.service.ingestion.uploads import SopReference, UploadResult

router = APIRouter(prefix="/dicomweb", tags=["Sending studies"])

# Failure reasons, PS3.18 section I.2.2.
_PROCESSING_FAILURE, _CANNOT_UNDERSTAND = 0x0110, 0xC000
# Retrieve URL is required but may be empty. The gateway does not serve source images.
_EMPTY_RETRIEVE_URL: dict[str, Any] = {"00081190": {"vr": "UR"}}


class DicomJsonResponse(JSONResponse):
    media_type = "application/dicom+json"


_RESPONSE_CONTENT = {"content": {DicomJsonResponse.media_type: {"schema": {"type": "object"}}}}
_ROUTE_OPTIONS: dict[str, Any] = {
    "response_class": DicomJsonResponse,
    "response_description": "All instances were stored.",
    "responses": {
        HTTPStatus.ACCEPTED.value: {"description": "Some instances were stored.", **_RESPONSE_CONTENT},
        HTTPStatus.CONFLICT.value: {"description": "No instance was stored.", **_RESPONSE_CONTENT},
    },
}


@router.post("/studies", **_ROUTE_OPTIONS)
async def store_instances(request: Request, principal: Uploader) -> DicomJsonResponse:
    """Store the instances in a `multipart/related; type="application/dicom"` body.

    An archive may send a study in several requests, so the quiet period applies as for C-STORE.
    """
    return await _handle_store_request(request, principal, None)


@router.post("/studies/{study_instance_uid}", **_ROUTE_OPTIONS)
async def store_instances_of_study(request: Request, principal: Uploader, study_instance_uid: str) -> DicomJsonResponse:
    """Store the instances of one study. Instances of any other study are rejected."""
    return await _handle_store_request(request, principal, study_instance_uid)


async def _handle_store_request(
    request: Request, principal: Principal, expected_study_uid: str | None
) -> DicomJsonResponse:
    _, options = parse_options_header(request.headers.get("content-type"))
    if options.get(b"type", b"application/dicom").lower() != b"application/dicom":
        detail = f"The Content-Type parameter type must be application/dicom; got {options[b'type'].decode('latin-1')}."
        raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, detail)
    async with open_upload(principal, Transfer(principal.actor, is_incremental=True)) as upload:
        await receive_parts(
            request, "multipart/related", principal.context.ingestion, lambda _: upload.create_spool_file()
        )
        result = await to_thread.run_sync(
            upload.store, None, expected_study_uid, limiter=principal.context.upload_limiter
        )
    return await to_thread.run_sync(_build_response, result)


def _build_response(result: UploadResult) -> DicomJsonResponse:
    # Report a prostate-cad result of an unknown study as stored, or the archive would resend it indefinitely.
    stored_items = [
        _build_sequence_item(reference) | _EMPTY_RETRIEVE_URL
        for reference in (*result.stored_instances, *result.orphaned_results)
    ]
    failed_items = [
        _build_sequence_item(reference, FailureReason=[_PROCESSING_FAILURE]) for reference in result.rejected_instances
    ]
    unreadable_items = [_build_dataset(FailureReason=[_CANNOT_UNDERSTAND])] * result.unreadable_count
    body = _EMPTY_RETRIEVE_URL | _build_dataset(
        FailedSOPSequence=failed_items, ReferencedSOPSequence=stored_items, OtherFailuresSequence=unreadable_items
    )
    if not stored_items:
        return DicomJsonResponse(body, HTTPStatus.CONFLICT)
    return DicomJsonResponse(body, HTTPStatus.ACCEPTED if failed_items or unreadable_items else HTTPStatus.OK)


def _build_sequence_item(reference: SopReference, **extra_values: list[Any]) -> dict[str, Any]:
    return _build_dataset(
        ReferencedSOPClassUID=[reference.sop_class_uid],
        ReferencedSOPInstanceUID=[reference.sop_instance_uid],
        **extra_values,
    )


def _build_dataset(**values_by_keyword: list[Any]) -> dict[str, Any]:
    """Build a DICOM JSON dataset without pydicom, which rejects the non-conformant UIDs that ingestion accepts."""
    return {
        f"{keyword_dict[keyword]:08X}": {"vr": dictionary_VR(keyword), "Value": values}
        for keyword, values in values_by_keyword.items()
        if values
    }
