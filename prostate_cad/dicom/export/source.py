"""Source study metadata, stored so that objects can be built without the source files."""

import re
from datetime import date
from operator import attrgetter
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict
from pydicom import dcmread
from pydicom.uid import generate_uid

from prostate_cad.dicom.parsing.header import Header, Vector
from prostate_cad.dicom.selection.series import Selection

_TIME_PATTERN = re.compile(r"([01]\d|2[0-3])([0-5]\d(([0-5]\d|60)(\.\d{1,6})?)?)?", re.ASCII)
_FORBIDDEN_CHARACTERS = re.compile(r"[\\\x00-\x1f\x7f-\x9f]")
_MAX_SHORT_STRING_BYTES = 16
_MAX_LONG_STRING_BYTES = 64


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class InstanceReference(FrozenModel):
    series_instance_uid: str
    sop_class_uid: str
    sop_instance_uid: str

    @classmethod
    def from_header(cls, header: Header) -> Self:
        return cls.model_validate(header, from_attributes=True)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        dataset = dcmread(path, specific_tags=["SeriesInstanceUID"])
        return cls(
            series_instance_uid=dataset.SeriesInstanceUID,
            sop_class_uid=dataset.file_meta.MediaStorageSOPClassUID,
            sop_instance_uid=dataset.file_meta.MediaStorageSOPInstanceUID,
        )


class SourcePlane(FrozenModel):
    """One acquired slice of the T2."""

    image: InstanceReference
    frame_number: int | None
    """1-based; None unless the image is multi-frame."""
    position_lps: Vector


class SourceStudy(FrozenModel):
    identity: dict[str, str]
    """The patient and study attributes, by keyword."""
    frame_of_reference_uid: str
    orientation: Vector
    spacing_mm: Vector
    """Row spacing, then column spacing."""
    is_lossy: bool
    planes: tuple[SourcePlane | None, ...]
    """One per slice of the T2 volume; None for an interpolated slice."""
    evidence: tuple[InstanceReference, ...]
    predecessor: InstanceReference | None
    """The SR of the version that this one supersedes."""

    @classmethod
    def from_selection(cls, selection: Selection, predecessor: InstanceReference | None = None) -> Self:
        first_source = next(source for source in selection.t2_sources if source)
        header = first_source.instance.header
        used_headers = sorted((instance.header for instance in selection.instances), key=attrgetter("sop_instance_uid"))
        return cls(
            identity=_get_identity_attributes(header),
            frame_of_reference_uid=header.frame_of_reference_uid
            or generate_uid(entropy_srcs=[header.series_instance_uid]),
            orientation=first_source.frame.orientation,
            spacing_mm=first_source.frame.spacing_mm,
            is_lossy=any(used_header.is_lossy for used_header in used_headers),
            planes=tuple(
                source
                and SourcePlane(
                    image=InstanceReference.from_header(source.instance.header),
                    frame_number=source.frame_index + 1 if len(source.instance.header.frames) > 1 else None,
                    position_lps=source.frame.position_lps,
                )
                for source in selection.t2_sources
            ),
            evidence=tuple(map(InstanceReference.from_header, used_headers)),
            predecessor=predecessor,
        )

    @property
    def t2_series_uid(self) -> str:
        return self.t2_images[0].series_instance_uid

    @property
    def t2_images(self) -> list[InstanceReference]:
        return list(dict.fromkeys(plane.image for plane in self.planes if plane))


def _get_identity_attributes(header: Header) -> dict[str, str]:
    """Return the patient and study attributes, with invalid descriptive values corrected or empty.

    Identifiers that a PACS matches on are never truncated: a truncated patient ID could match another patient.
    """
    study_time = header.study_time.replace(":", "")
    sex = header.patient_sex.upper()
    identity = {
        "StudyInstanceUID": header.study_instance_uid,
        "PatientID": header.patient_id,
        "PatientName": header.patient_name,
        "AccessionNumber": header.accession_number,
        "StudyID": header.study_id if len(header.study_id.encode()) <= _MAX_SHORT_STRING_BYTES else "",
        "PatientBirthDate": _normalize_date(header.patient_birth_date),
        "PatientSex": sex if sex in ("M", "F", "O") else "",
        "StudyDate": _normalize_date(header.study_date),
        "StudyTime": study_time if _TIME_PATTERN.fullmatch(study_time) else "",
        "ReferringPhysicianName": to_long_string(header.referring_physician_name),
    }
    optional_attributes = {
        "IssuerOfPatientID": header.issuer_of_patient_id,
        "StudyDescription": to_long_string(header.study_description),
    }
    return identity | {keyword: value for keyword, value in optional_attributes.items() if value}


def to_long_string(text: str) -> str:
    """Sanitize and truncate `text` to a valid value of VR LO."""
    return _FORBIDDEN_CHARACTERS.sub(" ", text).encode()[:_MAX_LONG_STRING_BYTES].decode(errors="ignore")


def _normalize_date(text: str) -> str:
    try:
        return date.fromisoformat(text.replace(".", "-")).isoformat().replace("-", "")
    except ValueError:
        return ""
