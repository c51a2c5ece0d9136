"""Streaming of a multipart request to disk, part by part, in constant memory."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Protocol

from anyio import to_thread
from fastapi import HTTPException, Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from app.api.middleware import disable_body_limit
from prostate_cad.service.ingestion.service import IngestionService

# Writes run in a worker thread; buffering avoids a thread switch for each packet.
_WRITE_BUFFER_BYTES = 2**20

Headers = dict[bytes, bytes]


class Sink(Protocol):
    def write(self, data: memoryview, /) -> None: ...

    def close(self) -> None: ...


async def receive_parts(
    request: Request, media_type: str, ingestion: IngestionService, open_part: Callable[[Headers], Sink]
) -> None:
    """Write each part to the sink returned by `open_part(headers)`. Header names are lower-case."""
    request_media_type, options = parse_options_header(request.headers.get("content-type"))
    if request_media_type.strip() != media_type.encode() or not options.get(b"boundary"):
        detail = f"Content-Type must be {media_type} with a boundary; got {request.headers.get('content-type')!r}."
        raise HTTPException(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, detail)
    content_length = int(request.headers.get("content-length", 0))
    ingestion.limits.check_upload_bytes(content_length)
    ingestion.check_free_space(content_length)
    disable_body_limit(request)
    part_writer = _PartWriter(open_part)
    try:
        parser = part_writer.create_parser(options[b"boundary"])
        write_buffer, received_bytes = bytearray(), 0
        async for chunk in request.stream():
            received_bytes += len(chunk)
            ingestion.limits.check_upload_bytes(received_bytes)
            write_buffer += chunk
            if len(write_buffer) >= _WRITE_BUFFER_BYTES or not chunk:  # The final chunk is empty.
                await to_thread.run_sync(parser.write, bytes(write_buffer))
                write_buffer.clear()
    except FormParserError as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, "The multipart body is malformed.") from error
    finally:
        part_writer.close_part()
    if not part_writer.is_complete:
        raise HTTPException(HTTPStatus.BAD_REQUEST, "The multipart body ends before its last part.")


class _PartWriter:
    def __init__(self, open_part: Callable[[Headers], Sink]) -> None:
        self.is_complete = False
        self._open_part = open_part
        self._headers: Headers = {}
        self._header_name, self._header_value = bytearray(), bytearray()
        self._sink: Sink | None = None

    def create_parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_content,
                "on_part_data": self._write_data,
                "on_part_end": self.close_part,
                "on_end": self._end_body,
            },
        )

    def close_part(self) -> None:
        sink, self._sink = self._sink, None
        if sink:
            sink.close()

    def _end_header(self) -> None:
        self._headers[bytes(self._header_name).lower()] = bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _begin_content(self) -> None:
        self._sink = self._open_part(self._headers)
        self._headers = {}

    def _write_data(self, data: bytes, start: int, end: int) -> None:
        if self._sink:
            self._sink.write(memoryview(data)[start:end])

    def _end_body(self) -> None:
        self.is_complete = True
