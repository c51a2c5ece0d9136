"""Access to a DICOM file's data set in any transfer syntax, with or without file meta information."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import SEEK_END, BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.filereader import data_element_generator, read_dataset

from prostate_cad.errors import UnreadableFileError
from prostate_cad.limits import DEFAULT_LIMITS, MIB, Limits

DECODABLE_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.JPEGLosslessSV1,
    uid.JPEGLossless,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.RLELossless,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
    uid.JPEGLSNearLossless,
    uid.JPEG2000,
    uid.HTJ2K,
    uid.JPEGExtended12Bit,
    uid.JPEGBaseline8Bit,
)
"""Transfer syntaxes in order of preference. Lossy ones are last, so that negotiation prefers lossless ones."""

TRUNCATED_FILE_MESSAGE = "The DICOM file is truncated: it ends in the middle of its data."
PIXEL_DATA_TAG = 0x7FE00010

_PREAMBLE_BYTES = 128
_TRANSFER_SYNTAX_TAG = 0x00020010
_MAX_IN_MEMORY_BYTES = 16 * MIB


@dataclass(frozen=True)
class EncodedDataSet:
    """A stream positioned at the first element of a data set."""

    stream: BinaryIO
    size_bytes: int
    transfer_syntax_uid: str
    is_implicit_vr: bool
    is_little_endian: bool


def open_source(source: Path | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return BytesIO(source)
    is_small = source.stat().st_size <= _MAX_IN_MEMORY_BYTES
    return BytesIO(source.read_bytes()) if is_small else source.open("rb")


@contextmanager
def open_data_set(file: BinaryIO, limits: Limits = DEFAULT_LIMITS) -> Iterator[EncodedDataSet]:
    size_bytes = file.seek(0, SEEK_END)
    limits.check_instance_bytes(size_bytes)
    syntax = _skip_file_meta(file, size_bytes)
    if syntax != uid.DeflatedExplicitVRLittleEndian:
        yield _detect_encoding(file, size_bytes, syntax)
        return
    start_offset = file.tell()
    size_bytes = 0
    for chunk in _inflate_chunks(file):  # Check the size first: never store a decompression bomb.
        size_bytes += len(chunk)
        limits.check_instance_bytes(size_bytes)
    file.seek(start_offset)
    with BytesIO() if size_bytes <= _MAX_IN_MEMORY_BYTES else TemporaryFile() as inflated_file:
        for chunk in _inflate_chunks(file):
            inflated_file.write(chunk)
        inflated_file.seek(0)
        yield _detect_encoding(inflated_file, size_bytes, syntax)


def read_attributes(path: Path) -> Dataset:
    """Read every attribute before the pixel data. `read_header` must have accepted the file."""
    with open_source(path) as file, open_data_set(file) as data_set:
        return read_dataset(
            data_set.stream,
            data_set.is_implicit_vr,
            data_set.is_little_endian,
            stop_when=lambda tag, vr, length: tag >= PIXEL_DATA_TAG,
        )


def _skip_file_meta(file: BinaryIO, size_bytes: int) -> str:
    """Return the declared transfer syntax. Legacy archives omit the preamble and file meta."""
    file.seek(0)
    prefix = file.read(_PREAMBLE_BYTES + 4)
    if prefix[_PREAMBLE_BYTES:] != b"DICM":
        if not size_bytes:
            raise UnreadableFileError("The file is empty, so it is not a DICOM file.")
        if prefix[:2] not in (b"\x02\x00", b"\x08\x00") or prefix[3:4] != b"\x00":
            raise UnreadableFileError("The file is not a DICOM file.")
        file.seek(0)
    elements = data_element_generator(
        file,
        is_implicit_VR=False,
        is_little_endian=True,
        stop_when=lambda tag, vr, length: tag >> 16 != 2 or length > MIB,
        specific_tags=[_TRANSFER_SYNTAX_TAG],
    )
    syntax_bytes = b"".join(element.value or b"" for element in elements)
    if file.tell() >= size_bytes:
        raise UnreadableFileError(TRUNCATED_FILE_MESSAGE)
    return syntax_bytes[:64].strip(b"\0 ").decode("ascii").replace("\0", "")


def _detect_encoding(stream: BinaryIO, size_bytes: int, declared_syntax: str) -> EncodedDataSet:
    # Some writers declare one VR encoding and use the other, so detect it from the first element.
    start_offset = stream.tell()
    vr = stream.read(6)[4:]
    stream.seek(start_offset)
    is_implicit = not (vr.isalpha() and vr.isupper())
    syntax = declared_syntax or str(uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian)
    return EncodedDataSet(stream, size_bytes, syntax, is_implicit, syntax != uid.ExplicitVRBigEndian)


def _inflate_chunks(file: BinaryIO) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof:
        deflated_chunk = inflater.unconsumed_tail or file.read(MIB)
        chunk = inflater.decompress(deflated_chunk, MIB)
        if not (deflated_chunk or chunk):
            raise UnreadableFileError(TRUNCATED_FILE_MESSAGE)
        yield chunk
