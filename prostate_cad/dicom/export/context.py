"""Attributes shared by all objects of a result version: UIDs, patient, study and equipment."""

import hashlib
from enum import Enum
from typing import Any, Self
from uuid import NAMESPACE_OID, uuid5

from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage

from prostate_cad import __version__
from prostate_cad.dicom.export.references import build_item
from prostate_cad.dicom.export.source import FrozenModel, InstanceReference, SourceStudy, to_long_string
from prostate_cad.dicom.parsing.header import RESULT_MANUFACTURER
from prostate_cad.dicom.selection.series import Selection
from prostate_cad.results.document import Result

# Far above scanner series numbers, so that result series sort last, in version order.
_BASE_SERIES_NUMBER = 9000
_SERIES_NUMBERS_PER_VERSION = 10


class ResultSeries(Enum):
    """The series of a result, in series number order. UIDs depend on the names; descriptions use the values."""

    SUMMARY = "summary"
    SLICES = "slices"
    SR = "report"
    SEG = "segmentation"
    MAP = "likelihood"
    RTSTRUCT = "contours"


def derive_uid(*parts: object) -> str:
    """Return a deterministic UID for `parts`, under the UUID root 2.25."""
    return f"2.25.{uuid5(NAMESPACE_OID, ' '.join(map(str, (RESULT_MANUFACTURER, *parts)))).int}"


class ExportContext(FrozenModel):
    result: Result
    source: SourceStudy
    digest: str
    """SHA-256 of the export's inputs. Stored, so that objects built later match the SR's UIDs."""

    @classmethod
    def from_result(cls, result: Result, selection: Selection, predecessor: InstanceReference | None = None) -> Self:
        source = SourceStudy.from_selection(selection, predecessor)
        parts = (__version__, result.model_dump_json(exclude={"created_at"}), source.model_dump_json())
        return cls(result=result, source=source, digest=hashlib.sha256("".join(parts).encode()).hexdigest())

    def get_uid(self, *parts: object) -> str:
        return derive_uid(self.digest, *parts)

    def get_series_uid(self, series: ResultSeries) -> str:
        return self.get_uid(series.name)

    def get_instance_uid(self, series: ResultSeries, instance_number: int = 1) -> str:
        return self.get_uid(series.name, instance_number)

    def get_constructor_kwargs(self, series: ResultSeries, instance_number: int = 1) -> dict[str, Any]:
        """Return the keyword arguments common to highdicom's constructors."""
        first_series_number = _BASE_SERIES_NUMBER + _SERIES_NUMBERS_PER_VERSION * self.result.version
        return {
            "series_instance_uid": self.get_series_uid(series),
            "series_number": first_series_number + list(ResultSeries).index(series),
            "sop_instance_uid": self.get_instance_uid(series, instance_number),
            "instance_number": instance_number,
            "manufacturer": RESULT_MANUFACTURER,
            "manufacturer_model_name": to_long_string(self.result.model.name),
            "software_versions": [__version__, to_long_string(self.result.model.version)],
            "device_serial_number": "0",  # Required, but not applicable to software.
        }

    def build_placeholder(self, image: InstanceReference) -> Dataset:
        """Return a single-frame dataset without patient data, to pass to highdicom for `image`.

        highdicom rejects many real headers, and includes patient names in its warnings.
        """
        dataset = build_item(
            **dict.fromkeys(("PatientID", "PatientName", "PatientBirthDate", "PatientSex"), ""),
            **dict.fromkeys(("AccessionNumber", "StudyID", "StudyDate", "StudyTime"), ""),
            StudyInstanceUID=self.source.identity["StudyInstanceUID"],
            SeriesInstanceUID=image.series_instance_uid,
            SOPInstanceUID=image.sop_instance_uid,
            SOPClassUID=MRImageStorage,
            Modality="MR",
        )
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        return dataset

    def set_common_attributes(self, dataset: Dataset, series: ResultSeries) -> Dataset:
        """Set the source study's identifiers, the series description and the result's timestamp."""
        dataset.SpecificCharacterSet = "ISO_IR 192"
        dataset.update(build_item(**self.source.identity))
        version = self.result.version
        version_suffix = "" if version == 1 else f" v{version}, replaces any earlier"
        dataset.SeriesDescription = f"Prostate CAD {series.value}{version_suffix} (research)"
        local_time = self.result.created_at.astimezone()
        for prefix in ("InstanceCreation", "Series", "Content", "StructureSet"):
            if prefix == "Series" or f"{prefix}Date" in dataset:
                setattr(dataset, f"{prefix}Date", f"{local_time:%Y%m%d}")
                setattr(dataset, f"{prefix}Time", f"{local_time:%H%M%S}")
        # highdicom's item contains the current time, which would make the output nondeterministic.
        dataset.pop("ContributingEquipmentSequence", None)
        return dataset
