"""Sequence items that reference other DICOM objects."""

import struct
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any

from pydicom import Dataset
from pydicom.charset import convert_encodings, default_encoding
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from prostate_cad.dicom.export.source import InstanceReference, SourcePlane


def build_item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def build_plane_item(plane: SourcePlane) -> Dataset:
    dataset = build_instance_item(plane.image)
    if plane.frame_number:
        dataset.ReferencedFrameNumber = plane.frame_number
    return dataset


def build_instance_item(instance: InstanceReference) -> Dataset:
    return build_item(ReferencedSOPClassUID=instance.sop_class_uid, ReferencedSOPInstanceUID=instance.sop_instance_uid)


def build_study_item(study_instance_uid: str, instances: Iterable[InstanceReference]) -> Dataset:
    """Return a study reference item that lists `instances` by series.

    The sequences are pre-encoded: with DCE, pydicom takes longer to encode them than the rest of the report.
    """
    get_series_uid = attrgetter("series_instance_uid")
    series_items = []
    for series_uid, series_instances in groupby(sorted(instances, key=get_series_uid), get_series_uid):
        encoded_items = b"".join(map(_encode_instance_item, series_instances))
        series_item = build_item(SeriesInstanceUID=series_uid)
        tag = Tag("ReferencedSOPSequence")
        series_item[tag] = RawDataElement(tag, "SQ", len(encoded_items), encoded_items, 0, False, True)
        series_items.append(set_original_encoding(series_item))
    return set_original_encoding(build_item(StudyInstanceUID=study_instance_uid, ReferencedSeriesSequence=series_items))


def set_original_encoding(dataset: Dataset) -> Dataset:
    """Mark `dataset` so that pydicom writes its pre-encoded elements without parsing them."""
    character_set = dataset.get("SpecificCharacterSet")
    encoding = convert_encodings(character_set) if character_set else default_encoding
    dataset.set_original_encoding(False, True, encoding)
    return dataset


def _encode_instance_item(instance: InstanceReference) -> bytes:
    """Encode the item of `build_instance_item` in explicit VR little endian (PS3.5, 7.1.2 and 7.5)."""
    content = b""
    for element_number, uid in ((0x1150, instance.sop_class_uid), (0x1155, instance.sop_instance_uid)):
        value = uid.encode() + bytes(len(uid) % 2)
        content += struct.pack("<HH2sH", 0x0008, element_number, b"UI", len(value)) + value
    return struct.pack("<HHI", 0xFFFE, 0xE000, len(content)) + content
