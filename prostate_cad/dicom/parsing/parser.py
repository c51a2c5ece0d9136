"""Parsing of a file into a `Header`, which runs for every received instance before it is acknowledged."""

import re
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

from pydicom import uid

from prostate_cad.dicom.parsing.attributes import Attributes
from prostate_cad.dicom.parsing.elements import CORRUPT_FILE_MESSAGE, ParsedElements, parse_elements
from prostate_cad.dicom.parsing.encoding import TRUNCATED_FILE_MESSAGE, open_data_set, open_source
from prostate_cad.dicom.parsing.frames import parse_frame
from prostate_cad.dicom.parsing.header import Frame, Header, PixelLayout
from prostate_cad.errors import UnreadableFileError
from prostate_cad.limits import DEFAULT_LIMITS, MIB, Limits

MR_IMAGE_CLASSES = frozenset(
    {uid.MRImageStorage, uid.EnhancedMRImageStorage, uid.LegacyConvertedEnhancedMRImageStorage}
)

_LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
# More permissive than PS3.5, because de-identifiers write hashes as UIDs, but still URL-safe.
_UID_PATTERN = re.compile(r"[0-9A-Za-z][0-9A-Za-z._-]{0,63}")


def read_header(source: Path | bytes, limits: Limits = DEFAULT_LIMITS) -> Header:
    """Parse `source` without decoding pixels. Raise `UnreadableFileError` or `LimitExceededError` if invalid."""
    with open_source(source) as file:
        try:
            with open_data_set(file, limits) as data_set:
                elements = parse_elements(data_set, limits)
            return _build_header(elements, data_set.transfer_syntax_uid, _compute_checksum(file), limits)
        except struct.error as error:
            raise UnreadableFileError(TRUNCATED_FILE_MESSAGE) from error
        except (ValueError, LookupError, zlib.error) as error:
            raise UnreadableFileError(CORRUPT_FILE_MESSAGE) from error


def _compute_checksum(file: BinaryIO) -> int:
    file.seek(0)
    checksum = 0
    while chunk := file.read(MIB):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def _build_header(elements: ParsedElements, syntax: str, checksum: int, limits: Limits) -> Header:
    # Multi-frame conversion moves series-level attributes into the shared functional groups.
    attributes = Attributes(elements.shared_groups | elements.top_level)
    sop_class_uid = attributes.get_code("SOPClassUID")
    is_mr_image = sop_class_uid in MR_IMAGE_CLASSES
    layout = _parse_pixel_layout(attributes, elements.pixel_span)
    if is_mr_image and elements.pixel_span is None:
        raise UnreadableFileError("The DICOM file is truncated: it ends before its pixel data.")
    # Only MR images are decoded, and rejecting an ultrasound clip would block its sender's queue.
    if is_mr_image and layout:
        _check_pixel_limits(layout, limits)
    return Header(
        sop_instance_uid=_require_uid(attributes, "SOPInstanceUID"),
        sop_class_uid=_require_uid(attributes, "SOPClassUID"),
        study_instance_uid=_require_uid(attributes, "StudyInstanceUID"),
        series_instance_uid=_require_uid(attributes, "SeriesInstanceUID"),
        transfer_syntax_uid=syntax,
        checksum=checksum,
        frame_of_reference_uid=attributes.get_code("FrameOfReferenceUID"),
        patient_id=attributes.get_text("PatientID"),
        issuer_of_patient_id=attributes.get_text("IssuerOfPatientID"),
        patient_name=attributes.get_text("PatientName"),
        patient_birth_date=attributes.get_code("PatientBirthDate"),
        patient_sex=attributes.get_code("PatientSex"),
        accession_number=attributes.get_text("AccessionNumber"),
        study_id=attributes.get_text("StudyID"),
        referring_physician_name=attributes.get_text("ReferringPhysicianName"),
        study_date=attributes.get_code("StudyDate"),
        study_time=attributes.get_code("StudyTime"),
        study_description=attributes.get_text("StudyDescription"),
        modality=attributes.get_code("Modality"),
        manufacturer=attributes.get_text("Manufacturer"),
        series_number=attributes.get_int("SeriesNumber"),
        series_description=attributes.get_text("SeriesDescription"),
        instance_number=attributes.get_int("InstanceNumber"),
        field_strength_t=_parse_field_strength_t(attributes),
        is_lossy=_is_lossy(attributes.get_code("LossyImageCompression"), syntax),
        pixels=layout,
        frames=_parse_frames(elements, layout.frame_count) if is_mr_image and layout else (),
    )


def _require_uid(attributes: Attributes, keyword: str) -> str:
    value = attributes.get_code(keyword)
    if not value:
        raise UnreadableFileError(
            f"The DICOM file has no {keyword}: it is an index such as a DICOMDIR, or is truncated."
        )
    if not _UID_PATTERN.fullmatch(value):
        raise UnreadableFileError(f"The DICOM file's {keyword} is not a valid UID.")
    return value


def _is_lossy(lossy_flag: str, syntax: str) -> bool:
    is_possibly_lossy = syntax in (uid.JPEG2000, uid.HTJ2K) and lossy_flag != "00"
    return lossy_flag == "01" or syntax in _LOSSY_SYNTAXES or is_possibly_lossy


def _parse_field_strength_t(attributes: Attributes) -> float | None:
    field_strength = attributes.get_float("MagneticFieldStrength")
    if not field_strength or field_strength < 0:
        return None
    # Old GE scanners record the field strength in gauss.
    return field_strength / 10_000 if field_strength > 100 else field_strength


def _check_pixel_limits(layout: PixelLayout, limits: Limits) -> None:
    voxel_count = layout.rows * layout.columns * layout.frame_count
    limits.check_series_voxels(voxel_count)
    limits.check_study_instances(layout.frame_count)
    limits.check_instance_bytes(voxel_count * layout.samples * layout.bits_allocated // 8)


def _parse_pixel_layout(attributes: Attributes, pixel_span: tuple[int, int] | None) -> PixelLayout | None:
    def get_count(keyword: str, default: int) -> int:
        return max(attributes.get_int(keyword) or default, default)

    row_count, column_count, frame_count = get_count("Rows", 0), get_count("Columns", 0), get_count("NumberOfFrames", 1)
    samples_per_pixel, bits_allocated = get_count("SamplesPerPixel", 1), get_count("BitsAllocated", 0)
    if pixel_span is None or not (row_count and column_count):
        return None
    return PixelLayout(
        rows=row_count,
        columns=column_count,
        frame_count=frame_count,
        samples=samples_per_pixel,
        bits_allocated=bits_allocated,
        bits_stored=min(get_count("BitsStored", 0) or bits_allocated, bits_allocated),
        is_signed=attributes.get_int("PixelRepresentation") == 1,
        photometric=attributes.get_code("PhotometricInterpretation"),
        offset=pixel_span[0],
        length=pixel_span[1],
    )


def _parse_frames(elements: ParsedElements, frame_count: int) -> tuple[Frame, ...]:
    """Return the frames, or () unless there is one functional group item per frame."""
    common_elements = elements.top_level | elements.shared_groups
    per_frame_groups = elements.per_frame_groups or [{}]
    if len(per_frame_groups) != frame_count:
        return ()
    return tuple(parse_frame(Attributes(common_elements | frame_elements)) for frame_elements in per_frame_groups)
