"""Fast extraction of selected elements from a data set (PS3.5 section 7), in bounded memory.

pydicom builds a record for every element and a `Dataset` for every sequence item, with no memory
bound, in 0.81 s per study. This parser skips unneeded elements and takes 0.12 s.
"""

from dataclasses import dataclass, field
from io import BytesIO
from itertools import repeat
from mmap import ACCESS_READ, mmap
from struct import Struct

from pydicom.valuerep import EXPLICIT_VR_LENGTH_16, EXPLICIT_VR_LENGTH_32

from prostate_cad.dicom.parsing.encoding import PIXEL_DATA_TAG, TRUNCATED_FILE_MESSAGE, EncodedDataSet
from prostate_cad.dicom.parsing.tags import MERGED_SEQUENCE_TAGS, PARSED_TAGS, PER_FRAME_GROUPS_TAG, SHARED_GROUPS_TAG
from prostate_cad.errors import LimitExceededError, UnreadableFileError
from prostate_cad.limits import Limits

Element = tuple[bytes, bytes | None, str]
"""The value, its VR if explicit, and its byte order as a `struct` prefix."""
Elements = dict[int, Element]

CORRUPT_FILE_MESSAGE = "The DICOM file is damaged: its elements cannot be parsed."

_UNDEFINED_LENGTH = 0xFFFFFFFF
_ITEM_TAG = 0xFFFEE000
_ITEM_DELIMITER_TAG = 0xFFFEE00D
_SEQUENCE_DELIMITER_TAG = 0xFFFEE0DD
_PARSED_SEQUENCE_TAGS = MERGED_SEQUENCE_TAGS | {SHARED_GROUPS_TAG, PER_FRAME_GROUPS_TAG}
_STRUCTURAL_TAGS = _PARSED_SEQUENCE_TAGS | {0, _ITEM_DELIMITER_TAG, PIXEL_DATA_TAG}
_SHORT_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_16)
_LONG_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_32)
_IMPLICIT_VR_UNPACKERS = {byte_order: Struct(f"{byte_order}HHL").unpack_from for byte_order in "<>"}
_EXPLICIT_VR_UNPACKERS = {byte_order: Struct(f"{byte_order}HH2sH").unpack_from for byte_order in "<>"}
_LENGTH_UNPACKERS = {byte_order: Struct(f"{byte_order}L").unpack_from for byte_order in "<>"}
_MAX_VALUE_BYTES = 1024
_MAX_ELEMENTS = 3_000_000  # An enhanced file has up to about 300 per frame.
_ELEMENT_LIMIT_MESSAGE = f"The header exceeds the limit of {_MAX_ELEMENTS:,} elements."
_MAX_NESTING_DEPTH = 40


@dataclass
class ParsedElements:
    """The `PARSED_TAGS` elements. Items of `MERGED_SEQUENCE_TAGS` sequences are merged into their parent level."""

    top_level: Elements = field(default_factory=dict)
    shared_groups: Elements = field(default_factory=dict)
    per_frame_groups: list[Elements] = field(default_factory=list)
    pixel_span: tuple[int, int] | None = None
    """The offset and length of the pixel data."""


def parse_elements(data_set: EncodedDataSet, limits: Limits) -> ParsedElements:
    """Parse `data_set`. Raise `struct.error` if it ends inside an element's tag or length."""
    stream = data_set.stream
    if isinstance(stream, BytesIO):
        return _ElementParser(stream.getvalue(), limits).parse(data_set)
    with mmap(stream.fileno(), 0, access=ACCESS_READ) as mapped_file:
        return _ElementParser(mapped_file, limits).parse(data_set)


class _ElementParser:
    """A recursive parser. Each `_parse_*` method takes a start offset and returns the end offset."""

    def __init__(self, data: bytes | mmap, limits: Limits) -> None:
        self._data = data
        self._limits = limits
        self._result = ParsedElements()
        self._iteration_limiter = repeat(None, _MAX_ELEMENTS)

    def parse(self, data_set: EncodedDataSet) -> ParsedElements:
        start, byte_order = data_set.stream.tell(), "<" if data_set.is_little_endian else ">"
        end = self._parse_data_set(
            start, data_set.size_bytes, data_set.is_implicit_vr, byte_order, self._result.top_level, 0
        )
        if end > data_set.size_bytes:
            raise UnreadableFileError(TRUNCATED_FILE_MESSAGE)
        return self._result

    def _parse_data_set(
        self, offset: int, end: int, is_implicit: bool, byte_order: str, target: Elements | None, depth: int
    ) -> int:
        """Parse up to the end of an item or of the pixel data. Store nothing if `target` is None."""
        data, unpack_explicit = self._data, _EXPLICIT_VR_UNPACKERS[byte_order]
        for _ in self._iteration_limiter:
            if offset >= end:
                return offset
            group, element, vr, length = unpack_explicit(data, offset)
            offset += 8
            if is_implicit or vr not in _SHORT_VRS:
                # An invalid VR is a delimiter's length, or an implicit VR element in an explicit VR file.
                vr, offset = (vr, offset + 4) if not is_implicit and vr in _LONG_VRS else (None, offset)
                (length,) = _LENGTH_UNPACKERS[byte_order](data, offset - 4)
            tag = group << 16 | element
            if length != _UNDEFINED_LENGTH and tag not in _STRUCTURAL_TAGS:
                if tag in PARSED_TAGS and target is not None and 0 < length <= _MAX_VALUE_BYTES:
                    target[tag] = (data[offset : offset + length], vr, byte_order)
                offset += length
                continue
            if tag == _ITEM_DELIMITER_TAG:
                return offset
            if not (tag or length) or depth > _MAX_NESTING_DEPTH:
                raise UnreadableFileError(CORRUPT_FILE_MESSAGE)
            # The items of a sequence with VR UN are implicit VR little endian (PS3.5 6.2.2).
            item_encoding = (True, "<") if vr == b"UN" else (is_implicit, byte_order)
            parent = target if tag in _PARSED_SEQUENCE_TAGS else None
            start, offset = offset, self._parse_items(offset, length, *item_encoding, tag, parent, depth)
            if tag == PIXEL_DATA_TAG and depth == 0:
                self._result.pixel_span = (start, offset - start)
                return offset
        raise LimitExceededError(_ELEMENT_LIMIT_MESSAGE)

    def _parse_items(
        self,
        offset: int,
        length: int,
        is_implicit: bool,
        byte_order: str,
        tag: int,
        parent: Elements | None,
        depth: int,
    ) -> int:
        """Parse the items of a sequence or of pixel data. Store nothing if `parent` is None."""
        start, end = offset, offset + length
        if parent is None and length != _UNDEFINED_LENGTH:
            return end
        for _ in self._iteration_limiter:
            if offset >= end:
                return end
            group, element, item_length = _IMPLICIT_VR_UNPACKERS[byte_order](self._data, offset)
            item_tag, is_first_item, offset = group << 16 | element, offset == start, offset + 8
            if item_tag == _SEQUENCE_DELIMITER_TAG:
                return offset
            if item_tag != _ITEM_TAG:
                raise UnreadableFileError(CORRUPT_FILE_MESSAGE)
            item_target = None if parent is None else self._get_item_target(tag, parent, is_first_item)
            item_end = offset + item_length
            if item_length == _UNDEFINED_LENGTH or item_target is not None:
                offset = self._parse_data_set(offset, item_end, is_implicit, byte_order, item_target, depth + 1)
            if item_length != _UNDEFINED_LENGTH:
                offset = item_end
        raise LimitExceededError(_ELEMENT_LIMIT_MESSAGE)

    def _get_item_target(self, tag: int, parent: Elements, is_first_item: bool) -> Elements | None:
        if tag == PER_FRAME_GROUPS_TAG:
            self._result.per_frame_groups.append({})
            self._limits.check_study_instances(len(self._result.per_frame_groups))
            return self._result.per_frame_groups[-1]
        if not is_first_item:
            return None
        return self._result.shared_groups if tag == SHARED_GROUPS_TAG else parent
