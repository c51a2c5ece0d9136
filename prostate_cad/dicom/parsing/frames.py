"""Parsing of a `Frame` from its attributes. Only this module interprets private tags."""

import math
import re

from prostate_cad.dicom.parsing import tags
from prostate_cad.dicom.parsing.attributes import Attributes
from prostate_cad.dicom.parsing.header import Frame, FrameTimes, MrProtocol, Scaling, Vector

# Siemens names an acquired image *ep_b800t or *ep_b800#3, and a derived one *ep_b50_800.
_SEQUENCE_NAME_B_PATTERN = re.compile(r"_b(\d{1,5})(?:#\d+|[a-z])?$")
# Older Canon software stores b only in ImageComments, such as b=1500(0,1,0).
_COMMENT_B_PATTERN = re.compile(r"b=(\d{1,5})\b")
_GE_B_OFFSET = 1e9
_MAX_B_VALUE = 20_000
_GE_COMPONENTS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
_FAT_SUPPRESSION_TERMS = {"FS", "SFS", "WE", "FAT", "FAT_AND_WATER"}
_ECHO_SEQUENCE_TERMS = {"SPIN": ["SE"], "GRADIENT": ["GR"], "BOTH": ["SE", "GR"]}
_TRACE_DIRECTIONALITIES = ("ISOTROPIC", "I")


def parse_frame(attributes: Attributes) -> Frame:
    sequence_name = attributes.get_code("SequenceName", "PulseSequenceName")
    return Frame(
        position_lps=attributes.get_vector(3, "ImagePositionPatient"),
        orientation=_parse_orientation(attributes),
        spacing_mm=_parse_spacing_mm(attributes),
        protocol=_parse_protocol(attributes),
        clocks=_parse_frame_times(attributes),
        scaling=_parse_scaling(attributes),
        sequence_name=sequence_name,
        b_value=_parse_b_value(attributes, sequence_name),
        gradient=_parse_gradient(attributes),
    )


def _parse_orientation(attributes: Attributes) -> Vector | None:
    cosines = attributes.get_vector(6, "ImageOrientationPatient")
    if cosines is None:
        return None
    row_axis, column_axis = cosines[:3], cosines[3:]
    # The distance between two orthogonal unit vectors is sqrt(2).
    lengths = (math.hypot(*row_axis), math.hypot(*column_axis), math.dist(row_axis, column_axis) / math.sqrt(2))
    return cosines if all(abs(length - 1) < 0.01 for length in lengths) else None


def _parse_spacing_mm(attributes: Attributes) -> Vector | None:
    spacing = attributes.get_vector(2, "PixelSpacing")
    return spacing if spacing and min(spacing) >= 0.01 and max(spacing) <= 100 else None


def _parse_protocol(attributes: Attributes) -> MrProtocol:
    scan_options = attributes.get_codes("ScanOptions") + attributes.get_codes("SpectrallySelectedSuppression")
    return MrProtocol(
        image_type=_parse_image_type(attributes),
        scanning_sequence=attributes.get_codes("ScanningSequence") or _parse_enhanced_sequence(attributes),
        is_3d=attributes.get_code("MRAcquisitionType") == "3D",
        is_fat_suppressed=not _FAT_SUPPRESSION_TERMS.isdisjoint(scan_options),
        tr_ms=_get_positive_value(attributes.get_float("RepetitionTime")),
        te_ms=_get_positive_value(attributes.get_float("EffectiveEchoTime", "EchoTime")),
        flip_deg=_get_positive_value(attributes.get_float("FlipAngle")),
        inversion_ms=_get_positive_value(attributes.get_float("InversionTimes", "InversionTime")),
    )


def _parse_image_type(attributes: Attributes) -> tuple[str, ...]:
    """Return FrameType, extended with terms from ImageType and the complex image component."""
    image_type = attributes.get_codes("ImageType")
    frame_type = attributes.get_codes("FrameType")
    # Multi-frame conversion writes a generic FrameType, and may keep the original in ImageType.
    is_generic = frame_type[3:4] in ((), ("NONE",)) and "MIXED" not in image_type
    terms = frame_type + (image_type[2:] if is_generic else ()) if frame_type else image_type
    component = attributes.get_code("ComplexImageComponent") or _GE_COMPONENTS.get(
        attributes.get_int(tags.GE_COMPONENT) or 0
    )
    if component and component in _GE_COMPONENTS.values():
        terms += (component,)
    return tuple(dict.fromkeys(terms))


def _parse_enhanced_sequence(attributes: Attributes) -> tuple[str, ...]:
    terms = list(_ECHO_SEQUENCE_TERMS.get(attributes.get_code("EchoPulseSequence"), []))
    if attributes.get_code("EchoPlanarPulseSequence") == "YES":
        terms.append("EP")
    if attributes.get_code("InversionRecovery") == "YES":
        terms.append("IR")
    return tuple(terms)


def _parse_frame_times(attributes: Attributes) -> FrameTimes:
    offset_s = attributes.get_float("TemporalPositionTimeOffset", tags.PHILIPS_DYNAMIC_TIME)
    trigger_ms = attributes.get_float("TriggerTime", "NominalCardiacTriggerDelayTime")
    resolution_ms = _get_positive_value(attributes.get_float("TemporalResolution"))
    return FrameTimes(
        acquisition_s=attributes.get_time_of_day_s(
            "FrameAcquisitionDateTime", "FrameReferenceDateTime", "AcquisitionTime", "AcquisitionDateTime"
        ),
        content_s=attributes.get_time_of_day_s("ContentTime"),
        series_s=attributes.get_time_of_day_s("SeriesTime"),
        offset_s=offset_s if offset_s or trigger_ms is None else trigger_ms / 1000,
        temporal_position=attributes.get_int("TemporalPositionIndex", "TemporalPositionIdentifier"),
        temporal_resolution_s=resolution_ms and resolution_ms / 1000,
        acquisition_number=attributes.get_int("FrameAcquisitionNumber", "AcquisitionNumber"),
    )


def _parse_scaling(attributes: Attributes) -> Scaling:
    return Scaling(
        slope=attributes.get_float("RescaleSlope") or 1.0,
        intercept=attributes.get_float("RescaleIntercept") or 0.0,
        mapping_slope=attributes.get_float("RealWorldValueSlope") or None,
        mapping_intercept=attributes.get_float("RealWorldValueIntercept") or 0.0,
        philips_scale_slope=_get_positive_value(attributes.get_float(tags.PHILIPS_SCALE_SLOPE)),
    )


def _parse_b_value(attributes: Attributes, sequence_name: str) -> float | None:
    b_value = attributes.get_float("DiffusionBValue", tags.SIEMENS_B_VALUE, tags.PHILIPS_B_VALUE)
    # GE's tag is a general-purpose integer that is a b-value only in echo-planar sequences.
    if b_value is None and "EP" in (attributes.get_codes("ScanningSequence") or ("EP",)):
        b_value = attributes.get_float(tags.GE_B_VALUE)
    if b_value is not None and b_value >= 0 and b_value % _GE_B_OFFSET <= _MAX_B_VALUE:
        return float(b_value % _GE_B_OFFSET)
    b_match = _SEQUENCE_NAME_B_PATTERN.search(sequence_name) or _COMMENT_B_PATTERN.match(
        attributes.get_code("ImageComments")
    )
    return float(b_match[1]) if b_match else None


def _parse_gradient(attributes: Attributes) -> Vector | None:
    directionality = attributes.get_code("DiffusionDirectionality", tags.SIEMENS_DIRECTIONALITY, tags.PHILIPS_DIRECTION)
    gradient = attributes.get_vector(3, "DiffusionGradientOrientation", tags.SIEMENS_GRADIENT)
    return gradient if gradient and any(gradient) and directionality not in _TRACE_DIRECTIONALITIES else None


def _get_positive_value(value: float | None) -> float | None:
    return value if value and value > 0 else None
