"""Lenient, typed access to raw elements. A malformed value is treated as absent."""

import math
import re
import struct
from functools import lru_cache

from pydicom.charset import convert_encodings, decode_bytes
from pydicom.valuerep import PN_DELIMS, TEXT_VR_DELIMS

from prostate_cad.dicom.parsing.elements import Element, Elements
from prostate_cad.dicom.parsing.tags import PUBLIC_TAGS, PUBLIC_VRS, PrivateTag

AttributeKey = str | PrivateTag

_BINARY_FORMATS = {b"US": "H", b"SS": "h", b"UL": "L", b"SL": "l", b"FL": "f", b"FD": "d"}
_UNTYPED_VRS = (None, b"UN", b"OB")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_TIME_PATTERN = re.compile(r"([01]\d|2[0-3]):?([0-5]\d)(?::?([0-6]\d(?:\.\d+)?))?")
_MAX_TEXT_LENGTH = 255
_MAX_MAGNITUDE = 2**31 - 1
# Nearly every value repeats throughout a series.
_memoize = lru_cache(maxsize=1024)


class Attributes:
    """Typed getters. Given several keys, a getter returns the first value that is present."""

    def __init__(self, elements: Elements) -> None:
        self._elements = elements

    def get_code(self, *keys: AttributeKey) -> str:
        """Return a value in the default character set, such as a code string or UID."""
        for key in keys:
            if (element := self._find_element(key)) and (value := _decode_code(element[0])):
                return value
        return ""

    def get_codes(self, *keys: AttributeKey) -> tuple[str, ...]:
        return _split_codes(self.get_code(*keys))

    def get_text(self, keyword: str) -> str:
        """Return a value decoded with the data set's SpecificCharacterSet."""
        if not (element := self._find_element(keyword)):
            return ""
        return _decode_text(element[0], self.get_code("SpecificCharacterSet"), PUBLIC_VRS[keyword] == b"PN")

    def get_floats(self, *keys: AttributeKey) -> tuple[float, ...]:
        for key in keys:
            if element := self._find_element(key):
                vr = PUBLIC_VRS[key] if isinstance(key, str) else key.vr
                if values := _decode_floats(element, vr):
                    return values
        return ()

    def get_float(self, *keys: AttributeKey) -> float | None:
        values = self.get_floats(*keys)
        return values[0] if values else None

    def get_int(self, *keys: AttributeKey) -> int | None:
        values = self.get_floats(*keys)
        return int(values[0]) if values else None

    def get_vector(self, size: int, *keys: AttributeKey) -> tuple[float, ...] | None:
        values = self.get_floats(*keys)
        return values if len(values) == size else None

    def get_time_of_day_s(self, *keywords: str) -> float | None:
        for keyword in keywords:
            date_length = 8 if PUBLIC_VRS[keyword] == b"DT" else 0
            if (element := self._find_element(keyword)) and (
                match := _TIME_PATTERN.match(_decode_code(element[0]), date_length)
            ):
                return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3] or 0)
        return None

    def _find_element(self, key: AttributeKey) -> Element | None:
        if isinstance(key, str):
            return self._elements.get(PUBLIC_TAGS[key])
        for creator_tag, tag in key.tag_pairs:
            if element := self._elements.get(tag):
                creator = self._elements.get(creator_tag)
                if creator and _decode_code(creator[0]).upper() == key.creator:
                    return element
                # De-identification removes private creators; scanners use the first block.
                if creator is None and tag == key.tag_pairs[0][1]:
                    return element
        return None


@_memoize
def _decode_code(value: bytes) -> str:
    return _sanitize_text(value.decode("latin-1"))


@_memoize
def _split_codes(multi_value: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in multi_value.upper().split("\\")) if multi_value else ()


@_memoize
def _decode_text(value: bytes, character_set: str, is_person_name: bool) -> str:
    encodings = convert_encodings(list(_split_codes(character_set)))
    if character_set in ("", "ISO_IR 6") and _is_utf8(value):
        encodings = ["utf-8"]  # Many programs write UTF-8 without declaring it.
    return _sanitize_text(decode_bytes(value, encodings, PN_DELIMS if is_person_name else TEXT_VR_DELIMS))


def _is_utf8(value: bytes) -> bool:
    return value.decode("utf-8", "ignore").encode() == value


def _sanitize_text(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text).strip()[:_MAX_TEXT_LENGTH]


@_memoize
def _decode_floats(element: Element, dictionary_vr: bytes) -> tuple[float, ...]:
    value, vr, byte_order = element
    if vr in _UNTYPED_VRS:
        vr, byte_order = dictionary_vr, "<"
    try:
        if binary_format := _BINARY_FORMATS.get(vr or b""):
            value_count = len(value) // struct.calcsize(byte_order + binary_format)
            float_values = struct.unpack(f"{byte_order}{value_count}{binary_format}", value)
        else:
            # Some converters write decimal commas.
            float_values = tuple(map(float, value.strip(b"\0 \\").replace(b",", b".").split(b"\\")))
    except (ValueError, struct.error):
        return ()
    # NaN fails the comparison too.
    return float_values if math.hypot(*float_values) <= _MAX_MAGNITUDE else ()
