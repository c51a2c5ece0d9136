"""The synthetic images as a DICOM study, labelled SYNTHETIC in its descriptive attributes."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from prostate_cad.dicom.synthetic import images
from prostate_cad.dicom.synthetic.pelvis import Side, get_lesion_centre_lps
from prostate_cad.imaging.scan import SequenceTiming
from prostate_cad.imaging.volume import Array, Volume

_STUDY_START_S = 9 * 3600


@dataclass(frozen=True)
class SyntheticOptions:
    """Study parameters. Equal options produce identical files, and any difference changes the UIDs."""

    lesion_side: Side | None = "left"
    with_dce: bool = False
    """Whether to include the DCE and proton-density series."""
    seed: int = 0
    tilt_deg: float = 0.0
    """Slice tilt. The anatomy is fixed in patient coordinates."""
    pixel_ratio: float = 1.0
    """Ratio of row spacing to column spacing."""
    patient_id: str = "SYNTHETIC-001"
    patient_name: str = "SYNTHETIC^NOT A PATIENT"
    accession_number: str = "SYNTHETIC-001"
    study_date: str = "20250101"

    @property
    def study_instance_uid(self) -> str:
        return self.derive_uid("study")

    def derive_uid(self, *parts: object) -> str:
        return str(uid.generate_uid(entropy_srcs=[repr((self, parts))]))


DEFAULT_OPTIONS = SyntheticOptions()


def lesion_position_lps(options: SyntheticOptions = DEFAULT_OPTIONS) -> Array | None:  # Public API name.
    return get_lesion_centre_lps(options.lesion_side) if options.lesion_side else None


def write_study(directory: Path, options: SyntheticOptions = DEFAULT_OPTIONS) -> list[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for dataset in generate_study(options):
        paths.append(directory / f"{dataset.SeriesNumber:02}-{dataset.InstanceNumber:03}.dcm")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def generate_study(options: SyntheticOptions = DEFAULT_OPTIONS) -> list[Dataset]:
    """Return the datasets of series 1 (T2), 2 (DWI), 3 (ADC), 4 (proton density) and 5 (DCE)."""
    phantom = images.Phantom(options.lesion_side, options.seed, options.tilt_deg, options.pixel_ratio)
    dwi_by_b_value, adc = images.simulate_diffusion(phantom)
    t2_protocol = _build_protocol_attributes("SE", images.T2_TIMING, "ORIGINAL", "M") | {"EchoTrainLength": 25}
    dwi_protocol = _build_protocol_attributes("EP", images.DWI_TIMING, "ORIGINAL", "DIFFUSION", "TRACEW")
    adc_protocol = _build_protocol_attributes("EP", images.DWI_TIMING, "DERIVED", "DIFFUSION", "ADC")
    volumes_by_series = {
        "T2 axial": [(images.simulate_t2(phantom), t2_protocol | _build_time_attributes(0))],
        "diffusion": [
            (image, dwi_protocol | _build_time_attributes(300) | {"DiffusionBValue": b_value})
            for b_value, image in dwi_by_b_value.items()
        ],
        "ADC": [(adc, adc_protocol | _build_time_attributes(300))],
    }
    if options.with_dce:
        proton_density, phases = images.simulate_dce(phantom)
        dce_protocol = _build_protocol_attributes("GR", images.DCE_TIMING, "ORIGINAL", "M")
        pd_protocol = _build_protocol_attributes("GR", images.PD_TIMING, "ORIGINAL", "M")
        volumes_by_series["proton density"] = [(proton_density, pd_protocol | _build_time_attributes(600))]
        volumes_by_series["DCE"] = [
            (phase, dce_protocol | _build_time_attributes(800 + time_s))
            for phase, time_s in zip(phases, images.DCE_TIMES_S, strict=True)
        ]
    return [
        dataset
        for series_number, (series_name, volumes) in enumerate(volumes_by_series.items(), start=1)
        for dataset in _generate_series(options, series_number, series_name, volumes)
    ]


def _build_protocol_attributes(
    scanning_sequence: str, timing: SequenceTiming, pixel_data_type: str, *image_type_terms: str
) -> dict[str, object]:
    return {
        "ImageType": [pixel_data_type, "PRIMARY", *image_type_terms],
        "ScanningSequence": scanning_sequence,
        "SequenceVariant": "SK",
        "ScanOptions": "FS" if scanning_sequence == "EP" else "",
        "MRAcquisitionType": "3D" if scanning_sequence == "GR" else "2D",
        "RepetitionTime": timing.tr_ms,
        "EchoTime": timing.te_ms,
        "FlipAngle": timing.flip_deg,
        "EchoTrainLength": 1,
    }


def _build_time_attributes(offset_s: float) -> dict[str, object]:
    minutes, seconds = divmod(round(_STUDY_START_S + offset_s), 60)
    return {"AcquisitionTime": f"{minutes // 60:02}{minutes % 60:02}{seconds:02}"}


def _generate_series(
    options: SyntheticOptions, series_number: int, series_name: str, volumes: list[tuple[Volume, dict[str, object]]]
) -> Iterator[Dataset]:
    series_attributes = _build_study_attributes(options) | {
        "SeriesInstanceUID": options.derive_uid("series", series_number),
        "SeriesNumber": series_number,
        "SeriesDescription": f"SYNTHETIC {series_name}",
    }
    instance_number = 0
    for volume, volume_attributes in volumes:
        for slice_index, pixels in enumerate(volume.voxels):
            instance_number += 1
            instance_attributes = {
                "SOPInstanceUID": options.derive_uid("instance", series_number, instance_number),
                "InstanceNumber": instance_number,
                "ImagePositionPatient": _to_decimal_strings(volume.grid.to_position_lps((slice_index, 0, 0))),
                "ImageOrientationPatient": _to_decimal_strings(volume.grid.axes_lps[:0:-1].ravel()),
                "PixelSpacing": _to_decimal_strings(volume.grid.spacing_mm[1:]),
                "SliceThickness": _to_decimal_strings(volume.grid.spacing_mm[:1]),
            }
            dataset = Dataset()
            for keyword, value in (series_attributes | volume_attributes | instance_attributes).items():
                setattr(dataset, keyword, value)
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            dataset.set_pixel_data(pixels, "MONOCHROME2", 12, generate_instance_uid=False)
            dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
            dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
            yield dataset


def _build_study_attributes(options: SyntheticOptions) -> dict[str, object]:
    return {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": uid.MRImageStorage,
        "PatientID": options.patient_id,
        "PatientName": options.patient_name,
        "PatientBirthDate": "",
        "PatientSex": "M",
        "PatientPosition": "FFS",
        "StudyInstanceUID": options.study_instance_uid,
        "StudyID": "1",
        "StudyDate": options.study_date,
        "AcquisitionDate": options.study_date,
        "StudyTime": _build_time_attributes(0)["AcquisitionTime"],
        "StudyDescription": "SYNTHETIC prostate MRI, drawn by formula",
        "AccessionNumber": options.accession_number,
        "ReferringPhysicianName": "",
        "Modality": "MR",
        "Manufacturer": "SYNTHETIC",
        "BodyPartExamined": "PROSTATE",
        "MagneticFieldStrength": 3,
        "FrameOfReferenceUID": options.derive_uid("frame of reference"),
        "PositionReferenceIndicator": "",
    }


def _to_decimal_strings(values: Array) -> list[str]:
    return [f"{value:.7f}" for value in values]
