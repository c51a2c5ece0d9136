"""Parsed DICOM attributes, stored as JSON by field name. Absent text is empty; an absent or invalid number is None."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

RESULT_MANUFACTURER = "prostate-cad"

Vector = tuple[float, ...]


@dataclass(frozen=True, slots=True)
class MrProtocol:
    """Acquisition and derivation parameters, in the terms of the classic MR Image module."""

    image_type: tuple[str, ...] = ()
    scanning_sequence: tuple[str, ...] = ()
    is_3d: bool = False
    is_fat_suppressed: bool = False
    tr_ms: float | None = None
    te_ms: float | None = None
    flip_deg: float | None = None
    inversion_ms: float | None = None

    @property
    def is_derived(self) -> bool:
        return self.image_type[:1] == ("DERIVED",)


@dataclass(frozen=True, slots=True)
class FrameTimes:
    """The attributes in which scanners record an image's acquisition time."""

    acquisition_s: float | None = None
    """Seconds since midnight, like `content_s` and `series_s`."""
    content_s: float | None = None
    series_s: float | None = None
    offset_s: float | None = None
    """Seconds since the start of a DCE acquisition."""
    temporal_position: int | None = None
    temporal_resolution_s: float | None = None
    acquisition_number: int | None = None


@dataclass(frozen=True, slots=True)
class Scaling:
    """The mappings from stored values to real-world values."""

    slope: float = 1.0
    intercept: float = 0.0
    mapping_slope: float | None = None
    """The slope of the real-world value mapping, which replaces the rescale slope."""
    mapping_intercept: float = 0.0
    philips_scale_slope: float | None = None


@dataclass(frozen=True, slots=True)
class Frame:
    """One MR image. A classic file contains one, an enhanced file many."""

    position_lps: Vector | None
    orientation: Vector | None
    """ImageOrientationPatient: the row direction cosines, then the column direction cosines."""
    spacing_mm: Vector | None
    """PixelSpacing: between rows, then between columns."""
    protocol: MrProtocol
    clocks: FrameTimes = FrameTimes()  # The name is a stored JSON key.
    scaling: Scaling = Scaling()
    sequence_name: str = ""
    b_value: float | None = None
    gradient: Vector | None = None
    """The diffusion gradient direction; None for a trace image, or if absent."""


@dataclass(frozen=True, slots=True)
class PixelLayout:
    rows: int
    columns: int
    frame_count: int
    samples: int
    bits_allocated: int
    bits_stored: int
    is_signed: bool
    photometric: str
    offset: int
    """The byte offset of the pixel data in the file, or in the inflated data set."""
    length: int
    """The stored length of the pixel data in bytes."""


@dataclass(frozen=True, slots=True)
class Header:
    sop_class_uid: str
    sop_instance_uid: str
    study_instance_uid: str
    series_instance_uid: str
    transfer_syntax_uid: str
    checksum: int
    """The CRC-32 of the file."""
    frame_of_reference_uid: str = ""
    patient_id: str = ""
    issuer_of_patient_id: str = ""
    patient_name: str = ""
    patient_birth_date: str = ""
    patient_sex: str = ""
    accession_number: str = ""
    study_id: str = ""
    referring_physician_name: str = ""
    study_date: str = ""
    """The DICOM value, YYYYMMDD, not validated."""
    study_time: str = ""
    study_description: str = ""
    modality: str = ""
    manufacturer: str = ""
    series_number: int | None = None
    series_description: str = ""
    instance_number: int | None = None
    field_strength_t: float | None = None
    is_lossy: bool = False
    pixels: PixelLayout | None = None
    frames: tuple[Frame, ...] = ()
    """Empty unless the instance is an MR image."""

    @property
    def is_cad_result(self) -> bool:
        return self.manufacturer == RESULT_MANUFACTURER

    def to_json(self) -> str:
        return _HEADER_ADAPTER.dump_json(self, exclude_defaults=True).decode()

    @staticmethod
    def from_json(text: str | bytes) -> "Header":
        return _HEADER_ADAPTER.validate_json(text)


@dataclass(frozen=True, slots=True)
class Instance:
    path: Path
    header: Header
    """The header parsed from exactly the bytes at `path`."""


_HEADER_ADAPTER = TypeAdapter(Header)
