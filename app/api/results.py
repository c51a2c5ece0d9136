"""Routes for a study's result in each format, and for the feed of all results."""

import asyncio
import hashlib
import time
import zipfile
from dataclasses import dataclass
from http import HTTPStatus
from io import BytesIO
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import PlainTextResponse, Response

from app.api.auth import Principal, Reader
from app.api.parameters import Cursor, Limit
from app.context import AppContext
from prostate_cad.destinations import ObjectKind
from prostate_cad.results.document import Result
from prostate_cad.results.text_report import format_report
from prostate_cad.service.db.pagination import PAGE_SIZE, ResponseModel
from prostate_cad.service.db.tables import ResultVersion
from prostate_cad.service.errors import NotFoundError
from prostate_cad.service.queries import results
from prostate_cad.service.queries.results import Feed
from prostate_cad.service.storage.result_files import ResultFiles

router = APIRouter(tags=["Results"])

MAX_WAIT_S = 3600
_MIN_POLL_INTERVAL_S, _MAX_POLL_INTERVAL_S = 0.03, 0.5
_RESULT_PATH = "/studies/{study_instance_uid}/result"


@dataclass(frozen=True)
class ResolvedResult:
    row: ResultVersion
    files: ResultFiles
    headers: dict[str, str]


class DicomObject(ResponseModel):
    kind: ObjectKind
    path: str
    """The URL path of this version of the object."""
    size_bytes: int


async def resolve_result(
    request: Request,
    principal: Reader,
    study_instance_uid: str,
    version: Annotated[int | None, Query(ge=1, description="Defaults to the current version.")] = None,
    wait: Annotated[float, Query(ge=0, allow_inf_nan=False, description="Seconds to wait for a pending analysis.")] = 0,
) -> ResolvedResult:
    context = principal.context
    start_time = time.monotonic()
    # Poll the database, because the job may finish in another process or on another host.
    while (
        (elapsed_s := time.monotonic() - start_time) < min(wait, MAX_WAIT_S)
        and not context.stop_event.is_set()
        and await to_thread.run_sync(_is_result_pending, context, study_instance_uid, version)
        and not await request.is_disconnected()
    ):
        await asyncio.sleep(min(_MIN_POLL_INTERVAL_S + elapsed_s / 100, _MAX_POLL_INTERVAL_S))
    row = await to_thread.run_sync(_read_result, principal, study_instance_uid, version)
    # The version alone is not unique: a study that is deleted and resent restarts at version 1.
    etag = f'"{row.version}-{hashlib.sha256(row.document.encode()).hexdigest()[:16]}"'
    headers = {"ETag": etag, "Cache-Control": "private, no-cache"}
    if_none_match = request.headers.get("if-none-match", "")
    if etag in if_none_match or if_none_match == "*":
        raise HTTPException(HTTPStatus.NOT_MODIFIED, headers=headers)
    return ResolvedResult(row, ResultFiles(context.database.data_dir / row.directory), headers)


ResultDep = Annotated[ResolvedResult, Depends(resolve_result)]


def _is_result_pending(context: AppContext, study_instance_uid: str, version: int | None) -> bool:
    with context.database.read() as session:
        return results.is_result_pending(session, study_instance_uid, version)


def _read_result(principal: Principal, study_instance_uid: str, version: int | None) -> ResultVersion:
    with principal.audit_read("read_result", study_instance_uid) as session:
        return results.find_result(session, study_instance_uid, version)


def _build_openapi_responses(media_type: str | None = None) -> dict[int | str, dict[str, Any]]:
    return {
        HTTPStatus.OK.value: {"content": {media_type: {}}} if media_type else {},
        HTTPStatus.NOT_MODIFIED.value: {"description": "`If-None-Match` matches the result's `ETag`."},
    }


@router.get(_RESULT_PATH, response_model=Result, responses=_build_openapi_responses())
async def get_result(result: ResultDep) -> Response:
    """Return the result. Without `version`, a study that is not `done` yields 409 with `study_status` and `reason`."""
    return Response(result.row.document, headers=result.headers, media_type="application/json")


@router.get(f"{_RESULT_PATH}/text", response_class=PlainTextResponse, responses=_build_openapi_responses())
async def get_report_text(result: ResultDep) -> Response:
    """Return the result as plain text for a radiology report."""
    text = format_report(Result.model_validate_json(result.row.document))
    return PlainTextResponse(text, headers=result.headers)


@router.get(f"{_RESULT_PATH}/objects", responses=_build_openapi_responses())
def list_objects(request: Request, response: Response, result: ResultDep, study_instance_uid: str) -> list[DicomObject]:
    """List the DICOM objects of the result."""
    response.headers.update(result.headers)
    return [
        DicomObject(
            kind=kind,
            path=request.url_for("get_object", study_instance_uid=study_instance_uid, kind=kind).path
            + f"?version={result.row.version}&number={number}",
            size_bytes=path.stat().st_size,
        )
        for kind in ObjectKind
        for number, path in enumerate(result.files.get_paths(kind), start=1)
    ]


@router.get(f"{_RESULT_PATH}/zip", response_class=Response, responses=_build_openapi_responses("application/zip"))
def get_zip(result: ResultDep) -> Response:
    """Return a zip archive of the result's JSON and all its DICOM objects."""
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("result.json"), result.row.document)
        for kind in ObjectKind:
            for path in result.files.get_paths(kind):
                archive.writestr(zipfile.ZipInfo(f"dicom/{path.name}"), path.read_bytes())
    return _build_download_response(result, buffer.getvalue(), "result.zip", "application/zip")


@router.get(
    f"{_RESULT_PATH}/{{kind}}", response_class=Response, responses=_build_openapi_responses("application/dicom")
)
def get_object(
    result: ResultDep,
    kind: ObjectKind,
    number: Annotated[int, Query(ge=1, description="The object's number. For `sc`, 1 is the summary page.")] = 1,
) -> Response:
    """Return the structured report, segmentation, likelihood map, secondary capture or RT structure set."""
    paths = result.files.get_paths(kind)
    if number > len(paths):
        raise NotFoundError(f"The result has no {kind} object with number {number}; it has {len(paths)}.")
    path = paths[number - 1]
    return _build_download_response(result, path.read_bytes(), path.name, "application/dicom")


@router.get("/results")
def get_feed(principal: Reader, cursor: Cursor = None, limit: Limit = PAGE_SIZE) -> Feed:
    """List every version of every result, oldest first. Following `next_cursor` skips no version."""
    with principal.audit_read("list_results") as session:
        return results.get_results_feed(session, cursor, limit)


def _build_download_response(result: ResolvedResult, content: bytes, file_name: str, media_type: str) -> Response:
    disposition = {"Content-Disposition": f'attachment; filename="v{result.row.version}-{file_name}"'}
    return Response(content, headers=result.headers | disposition, media_type=media_type)
