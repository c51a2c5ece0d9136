"""Encoding and decoding of DIMSE command sets (PS3.7) and the file meta header (PS3.10).

Building these from pydicom data sets would take longer than storing the image.
"""

import struct
from dataclasses import dataclass
from enum import IntEnum
from io import BytesIO

from pydicom.filereader import data_element_generator
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID


class DimseOperation(IntEnum):
    STORE = 0x0001
    ECHO = 0x0030


class DimseStatus(IntEnum):
    """DIMSE status codes. The lowercase member names are public metric label values."""

    SUCCESS = 0x0000
    UNRECOGNIZED_OPERATION = 0x0211
    OUT_OF_RESOURCES = 0xA700
    PAST_A_LIMIT = 0xA701
    CANNOT_UNDERSTAND = 0xC000


class _CommandElement(IntEnum):
    GROUP_LENGTH = 0x0000
    AFFECTED_SOP_CLASS_UID = 0x0002
    COMMAND_FIELD = 0x0100
    MESSAGE_ID = 0x0110
    MESSAGE_ID_BEING_RESPONDED_TO = 0x0120
    COMMAND_DATA_SET_TYPE = 0x0800
    STATUS = 0x0900
    ERROR_COMMENT = 0x0902
    AFFECTED_SOP_INSTANCE_UID = 0x1000


_RESPONSE_BIT = 0x8000
_NO_DATA_SET = 0x0101
_MAX_VALUE_BYTES = 64  # Maximum length of a UID and of an error comment.


@dataclass(frozen=True)
class CommandSet:
    operation: int
    message_id: int
    sop_class_uid: bytes
    sop_instance_uid: bytes
    has_data_set: bool


def decode_command(data: bytes) -> CommandSet:
    elements = data_element_generator(BytesIO(data), is_implicit_VR=True, is_little_endian=True)
    values = {int(element.tag): bytes(element.value or b"") for element in elements}

    def get_uint16(element: _CommandElement) -> int:
        return int.from_bytes(values.get(element, b"")[:2], "little")

    return CommandSet(
        operation=get_uint16(_CommandElement.COMMAND_FIELD),
        message_id=get_uint16(_CommandElement.MESSAGE_ID),
        sop_class_uid=values.get(_CommandElement.AFFECTED_SOP_CLASS_UID, b""),
        sop_instance_uid=values.get(_CommandElement.AFFECTED_SOP_INSTANCE_UID, b""),
        has_data_set=get_uint16(_CommandElement.COMMAND_DATA_SET_TYPE) != _NO_DATA_SET,
    )


def encode_response(request: CommandSet, status: DimseStatus, comment: str) -> bytes:
    values = {
        _CommandElement.AFFECTED_SOP_CLASS_UID: _pad_to_even_length(request.sop_class_uid),
        _CommandElement.COMMAND_FIELD: struct.pack("<H", request.operation | _RESPONSE_BIT),
        _CommandElement.MESSAGE_ID_BEING_RESPONDED_TO: struct.pack("<H", request.message_id),
        _CommandElement.COMMAND_DATA_SET_TYPE: struct.pack("<H", _NO_DATA_SET),
        _CommandElement.STATUS: struct.pack("<H", status),
        _CommandElement.ERROR_COMMENT: _pad_to_even_length(comment.encode("ascii", "replace"), b" "),
        _CommandElement.AFFECTED_SOP_INSTANCE_UID: _pad_to_even_length(request.sop_instance_uid),
    }
    body = b"".join(_encode_command_element(element, value) for element, value in values.items() if value)
    return _encode_command_element(_CommandElement.GROUP_LENGTH, struct.pack("<L", len(body))) + body


def encode_file_header(request: CommandSet, transfer_syntax_uid: str) -> bytes:
    """Return the preamble and file meta information to prepend to a received data set."""
    uids = {
        0x0002: request.sop_class_uid,
        0x0003: request.sop_instance_uid,
        0x0010: transfer_syntax_uid.encode(),
        0x0012: PYNETDICOM_IMPLEMENTATION_UID.encode(),
    }
    version = struct.pack("<HH2s2xL2s", 2, 0x0001, b"OB", 2, b"\0\1")
    body = version + b"".join(
        _encode_meta_element(element, b"UI", _pad_to_even_length(uid)) for element, uid in uids.items()
    )
    return bytes(128) + b"DICM" + _encode_meta_element(0x0000, b"UL", struct.pack("<L", len(body))) + body


def _encode_command_element(element: int, value: bytes) -> bytes:
    return struct.pack("<HHL", 0, element, len(value)) + value


def _encode_meta_element(element: int, vr: bytes, value: bytes) -> bytes:
    return struct.pack("<HH2sH", 2, element, vr, len(value)) + value


def _pad_to_even_length(value: bytes, padding: bytes = b"\0") -> bytes:
    value = value[:_MAX_VALUE_BYTES]
    return value + padding * (len(value) % 2)
