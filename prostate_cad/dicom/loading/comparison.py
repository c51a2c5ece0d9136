"""Content comparison of a re-sent instance with the stored one."""

import filecmp
import hashlib
from dataclasses import replace

import numpy as np
from pydicom.datadict import keyword_dict
from pydicom.dataset import Dataset

from prostate_cad.dicom.loading.pixels import read_pixels
from prostate_cad.dicom.parsing.encoding import open_data_set, read_attributes
from prostate_cad.dicom.parsing.header import Header, Instance
from prostate_cad.limits import MIB

# Transcoders add or change these attributes without changing the content.
_ENCODING_TAGS = {
    keyword_dict[keyword]
    for keyword in (
        "SpecificCharacterSet",
        "DerivationDescription",
        "DerivationCodeSequence",
        "LossyImageCompression",
        "PlanarConfiguration",
        "BitsStored",
        "HighBit",
        "SmallestImagePixelValue",
        "LargestImagePixelValue",
        "ExtendedOffsetTable",
        "ExtendedOffsetTableLengths",
    )
}


def has_same_content(stored_instance: Instance, new_instance: Instance, has_same_digest: bool = False) -> bool:
    """Return whether the public attributes, header and pixels are equal, ignoring the encoding."""
    if _clear_encoding_fields(stored_instance.header) != _clear_encoding_fields(new_instance.header):
        return False
    try:
        # Digests can collide, so confirm a match by comparing the bytes.
        if has_same_digest and filecmp.cmp(stored_instance.path, new_instance.path, shallow=False):
            return True
        if _hash_data_set(stored_instance) == _hash_data_set(new_instance):
            return True
        return _get_public_values(read_attributes(stored_instance.path)) == _get_public_values(
            read_attributes(new_instance.path)
        ) and _has_same_pixels(stored_instance, new_instance)
    except Exception:  # pydicom raises many exception types. Treat a failed comparison as a change.
        return False


def _clear_encoding_fields(header: Header) -> Header:
    return replace(header, transfer_syntax_uid="", checksum=0, is_lossy=False, pixels=None)


def _hash_data_set(instance: Instance) -> bytes:
    """Hash the data set without the file meta information, which varies by route and sender."""
    with instance.path.open("rb") as file, open_data_set(file) as data_set:
        digest = hashlib.sha256(data_set.transfer_syntax_uid.encode())
        while chunk := data_set.stream.read(MIB):
            digest.update(chunk)
    return digest.digest()


def _get_public_values(dataset: Dataset) -> dict[int, object]:
    values: dict[int, object] = {}
    for tag in dataset.keys():  # noqa: SIM118 (iterating the data set would decode private values)
        if tag.is_private or tag.element == 0 or tag in _ENCODING_TAGS:
            continue
        element = dataset[tag]
        is_sequence = element.VR == "SQ"
        values[tag] = list(map(_get_public_values, element.value)) if is_sequence else element.value
    return values


def _has_same_pixels(stored_instance: Instance, new_instance: Instance) -> bool:
    if stored_instance.header.pixels is None and new_instance.header.pixels is None:
        return True
    if not stored_instance.header.frames:
        return False  # Non-MR pixel data has no size limit, so it is never decoded.
    frame_pairs = zip(read_pixels(stored_instance), read_pixels(new_instance), strict=True)
    return all(np.array_equal(*frame_pair) for frame_pair in frame_pairs)
