"""The tags that are parsed into a `Header`."""

from dataclasses import dataclass
from functools import cached_property

from pydicom.datadict import dictionary_VR, keyword_dict

_ATTRIBUTE_KEYWORDS = """
    SpecificCharacterSet SOPClassUID SOPInstanceUID StudyInstanceUID SeriesInstanceUID
    FrameOfReferenceUID PatientID PatientName PatientBirthDate PatientSex AccessionNumber
    StudyDate StudyTime StudyDescription Modality Manufacturer SeriesNumber SeriesDescription
    IssuerOfPatientID StudyID ReferringPhysicianName
    InstanceNumber MagneticFieldStrength LossyImageCompression

    Rows Columns NumberOfFrames SamplesPerPixel BitsAllocated BitsStored PixelRepresentation
    PhotometricInterpretation ImagePositionPatient ImageOrientationPatient PixelSpacing

    ImageType FrameType ComplexImageComponent ScanningSequence EchoPulseSequence
    EchoPlanarPulseSequence InversionRecovery MRAcquisitionType ScanOptions
    SpectrallySelectedSuppression SequenceName PulseSequenceName
    RepetitionTime EchoTime EffectiveEchoTime FlipAngle InversionTime InversionTimes

    DiffusionBValue DiffusionDirectionality DiffusionGradientOrientation ImageComments

    FrameAcquisitionDateTime FrameReferenceDateTime
    AcquisitionDateTime AcquisitionTime ContentTime SeriesTime
    TemporalPositionTimeOffset TriggerTime NominalCardiacTriggerDelayTime TemporalPositionIndex
    TemporalPositionIdentifier TemporalResolution AcquisitionNumber FrameAcquisitionNumber

    RescaleSlope RescaleIntercept RealWorldValueSlope RealWorldValueIntercept
"""

_SEQUENCE_KEYWORDS = """
    PlanePositionSequence PlaneOrientationSequence PixelMeasuresSequence FrameContentSequence
    MRImageFrameTypeSequence MRTimingAndRelatedParametersSequence MREchoSequence
    MRModifierSequence MRDiffusionSequence DiffusionGradientDirectionSequence
    TemporalPositionSequence CardiacSynchronizationSequence PixelValueTransformationSequence
    RealWorldValueMappingSequence
    UnassignedSharedConvertedAttributesSequence UnassignedPerFrameConvertedAttributesSequence
"""


@dataclass(frozen=True)
class PrivateTag:
    """A private attribute, located in the block of `group` that `creator` reserved."""

    creator: str
    group: int
    element: int
    vr: bytes

    @cached_property
    def tag_pairs(self) -> list[tuple[int, int]]:
        """The (creator tag, value tag) pairs of the first three private blocks."""
        group_prefix = self.group << 16
        return [(group_prefix | block, group_prefix | block << 8 | self.element) for block in (0x10, 0x11, 0x12)]


SIEMENS_B_VALUE = PrivateTag("SIEMENS MR HEADER", 0x0019, 0x0C, b"IS")
SIEMENS_DIRECTIONALITY = PrivateTag("SIEMENS MR HEADER", 0x0019, 0x0D, b"CS")
SIEMENS_GRADIENT = PrivateTag("SIEMENS MR HEADER", 0x0019, 0x0E, b"FD")
GE_B_VALUE = PrivateTag("GEMS_PARM_01", 0x0043, 0x39, b"IS")
GE_COMPONENT = PrivateTag("GEMS_PARM_01", 0x0043, 0x2F, b"SS")
PHILIPS_B_VALUE = PrivateTag("PHILIPS IMAGING DD 001", 0x2001, 0x03, b"FL")
PHILIPS_DIRECTION = PrivateTag("PHILIPS IMAGING DD 001", 0x2001, 0x04, b"CS")
PHILIPS_SCALE_SLOPE = PrivateTag("PHILIPS MR IMAGING DD 001", 0x2005, 0x0E, b"FL")
PHILIPS_DYNAMIC_TIME = PrivateTag("PHILIPS MR IMAGING DD 001", 0x2005, 0xA0, b"FL")

_PRIVATE_TAGS = [value for value in list(globals().values()) if isinstance(value, PrivateTag)]

PUBLIC_TAGS = {keyword: keyword_dict[keyword] for keyword in _ATTRIBUTE_KEYWORDS.split()}
PUBLIC_VRS = {keyword: dictionary_VR(tag).encode() for keyword, tag in PUBLIC_TAGS.items()}
PARSED_TAGS = frozenset(PUBLIC_TAGS.values()).union(
    tag for private_tag in _PRIVATE_TAGS for tag_pair in private_tag.tag_pairs for tag in tag_pair
)
MERGED_SEQUENCE_TAGS = frozenset(keyword_dict[keyword] for keyword in _SEQUENCE_KEYWORDS.split())
SHARED_GROUPS_TAG = keyword_dict["SharedFunctionalGroupsSequence"]
PER_FRAME_GROUPS_TAG = keyword_dict["PerFrameFunctionalGroupsSequence"]
