"""Zip extraction within size limits. Entry names are used only as labels, never as paths."""

import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from os import SEEK_END
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from prostate_cad.dicom.parsing.header import Instance
from prostate_cad.dicom.parsing.parser import read_header
from prostate_cad.errors import LimitExceededError, UnreadableFileError, UserError
from prostate_cad.limits import DEFAULT_LIMITS, MIB, Limits

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08")
_OTHER_ARCHIVE_SIGNATURES = (b"\x1f\x8b", b"BZh", b"7z\xbc\xaf", b"Rar!", b"\xfd7zXZ")
_ENCRYPTED_FLAG = 1
# zipfile decompresses the other methods without a memory bound.
_SUPPORTED_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError)
_MAX_CENTRAL_DIRECTORY_BYTES = 16 * MIB  # About 100,000 entries with long names.
_MAX_TRAILER_BYTES = 56 + 20 + 22 + 2**16  # ZIP64 record, its locator, end record and comment.


@dataclass(frozen=True)
class Skipped:  # The name is public: it is an OpenAPI schema.
    name: str
    reason: str


class UploadSizeCounter:
    """The cumulative uncompressed size of all files in one upload."""

    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self.limits = limits
        self._total_bytes = 0

    def add_bytes(self, byte_count: int) -> None:
        self._total_bytes += byte_count
        self.limits.check_upload_bytes(self._total_bytes)


def _read_central_directory_size(file: BinaryIO) -> int:
    """Return the central directory size in the end records (APPNOTE.TXT 4.3.14 to 4.3.16)."""
    file_size = file.seek(0, SEEK_END)
    file.seek(max(file_size - _MAX_TRAILER_BYTES, 0))
    trailer = file.read()
    if (end_record_offset := trailer.rfind(b"PK\5\6", 0, -18)) < 0:
        return 0
    size_fields = [trailer[end_record_offset + 12 : end_record_offset + 16]]
    if (locator := trailer[:end_record_offset][-20:]).startswith(b"PK\6\7"):
        # Depending on its version, zipfile reads the ZIP64 record before the locator or at its offset. Check both.
        if (record := trailer[:end_record_offset][-76:-20]).startswith(b"PK\6\6"):
            size_fields = [record[40:48]]
        file.seek(min(int.from_bytes(locator[8:16], "little"), file_size))
        if (record := file.read(56)).startswith(b"PK\6\6"):
            size_fields.append(record[40:48])
    return max(int.from_bytes(field, "little") for field in size_fields)


def is_zip(prefix: bytes) -> bool:
    """Return whether `prefix`, a file's first 132 bytes, starts a zip and not a DICOM preamble."""
    return prefix.startswith(_ZIP_SIGNATURES) and prefix[128:132] != b"DICM"


def unpack_zip(
    archive_path: Path, archive_name: str, output_directory: Path, size_counter: UploadSizeCounter
) -> Iterator[tuple[str, Instance] | Skipped]:
    """Extract each DICOM entry to `output_directory` under a random name; yield it with its label.

    Raise `LimitExceededError` before writing anything if the zip as a whole exceeds a limit.
    """
    with archive_path.open("rb") as file:  # ZipFile loads the whole central directory into memory.
        if (size_bytes := _read_central_directory_size(file)) > _MAX_CENTRAL_DIRECTORY_BYTES:
            raise LimitExceededError(f"The zip's central directory ({size_bytes:,} bytes) exceeds the limit of 16 MiB.")
    try:
        zip_file = zipfile.ZipFile(archive_path)
    except _CORRUPTION_ERRORS:
        yield Skipped(archive_name, "The zip is damaged or truncated.")
        return
    with zip_file:
        entries = [entry for entry in zip_file.infolist() if not entry.filename.endswith("/")]
        if not entries:
            yield Skipped(archive_name, "The zip is empty.")
        # zipfile never reads more than an entry's declared size, so the sum is an upper bound.
        size_counter.add_bytes(sum(entry.file_size for entry in entries))
        for entry in entries:
            label = f"{archive_name}/{entry.filename}"
            output_path = output_directory / uuid4().hex
            try:
                instance = _unpack_entry(zip_file, entry, output_path, size_counter.limits)
            except UserError as error:
                output_path.unlink(missing_ok=True)
                yield Skipped(label, str(error))
            else:
                yield label, instance


def _unpack_entry(zip_file: zipfile.ZipFile, entry: zipfile.ZipInfo, output_path: Path, limits: Limits) -> Instance:
    limits.check_instance_bytes(entry.file_size)
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise UnreadableFileError("The entry is encrypted. Zip the study again without a password.")
    if entry.compress_type not in _SUPPORTED_COMPRESSIONS:
        raise UnreadableFileError(
            f"The entry's compression method ({entry.compress_type}) is not supported. Use deflate."
        )
    if entry.header_offset < 0:
        raise UnreadableFileError("The entry is damaged in the zip.")
    try:
        with zip_file.open(entry) as entry_stream, output_path.open("xb") as output_file:
            first_chunk = entry_stream.read(MIB)
            if first_chunk.startswith(_ZIP_SIGNATURES + _OTHER_ARCHIVE_SIGNATURES) and first_chunk[128:132] != b"DICM":
                raise LimitExceededError("An archive inside an archive exceeds the nesting limit.")
            output_file.write(first_chunk)
            while chunk := entry_stream.read(MIB):
                output_file.write(chunk)
    except _CORRUPTION_ERRORS as error:
        raise UnreadableFileError("The entry is damaged in the zip.") from error
    return Instance(output_path, read_header(first_chunk if len(first_chunk) < MIB else output_path, limits))
