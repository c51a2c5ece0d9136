"""Rewrites that emulate the attributes written by other scanners and de-identifiers."""

import struct

import numpy as np
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset

from tests.support.rewriting.study import format_time, move_to_series, set_attributes, transform_pixels

_TIME_KEYWORDS = """AcquisitionTime ContentTime SeriesTime AcquisitionNumber TriggerTime
    TemporalPositionIdentifier"""
_TYPE_2_KEYWORDS = """PatientName PatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID
    AccessionNumber ReferringPhysicianName SeriesNumber InstanceNumber Manufacturer SliceThickness
    PatientPosition PositionReferenceIndicator ScanOptions MRAcquisitionType EchoTrainLength
    RepetitionTime EchoTime"""


def add_private_element(image, creator, group, element, vr, value):
    image.private_block(group, creator, create=True).add_new(element, vr, value)


def remove_private_tags(study):
    for image in study.images:
        image.remove_private_tags()


def remove_b_values(study):
    remove_private_tags(study)
    set_attributes(study.images, DiffusionBValue=None, SequenceName=None)


def remove_descriptions(study):
    set_attributes(study.images, SeriesDescription=None, ProtocolName=None, StudyDescription=None)


def set_arbitrary_descriptions(study):
    for image in study.images:
        image.SeriesDescription = f"Series {'QZKW'[image.SeriesNumber % 4]}"


def set_misleading_descriptions(study):
    set_attributes(study.t2, SeriesDescription="T1 sag ADC")
    set_attributes(study.dwi, SeriesDescription="ADC t2 tra calc")
    set_attributes(study.adc, SeriesDescription="DWI b800")


def set_japanese_descriptions(study):
    set_attributes(study.images, SpecificCharacterSet=["", "ISO 2022 IR 87"], PatientName="山田^太郎")
    set_attributes(study.t2, SeriesDescription="横断像")
    set_attributes(study.dwi + study.adc, SeriesDescription="拡散強調")


def set_russian_descriptions(study):
    set_attributes(study.images, SpecificCharacterSet="ISO_IR 144", SeriesDescription="Простата")


def remove_type_2_attributes(study):
    set_attributes(study.images, **dict.fromkeys(_TYPE_2_KEYWORDS.split()))


def clear_type_2_attributes(study):
    set_attributes(study.images, **dict.fromkeys(_TYPE_2_KEYWORDS.split(), ""))


def remove_frame_of_reference(study):
    set_attributes(study.images, FrameOfReferenceUID=None)


def store_b_in_standard_tag(study):
    remove_b_values(study)
    for image in study.dwi:
        image.DiffusionBValue = image.true_b_value


def store_b_in_siemens_tag_without_creator(study):
    remove_b_values(study)
    for image in study.dwi:
        image.add(DataElement(0x0019100C, "UN", f"{image.true_b_value:<4.0f}".encode()))


def store_b_in_second_private_block(study):
    remove_b_values(study)
    for image in study.dwi:
        add_private_element(image, "OTHER VENDOR", 0x0019, 0x0C, "IS", 7)
        add_private_element(image, "SIEMENS MR HEADER", 0x0019, 0x0C, "IS", int(image.true_b_value))


def store_b_in_sequence_name(study):
    remove_b_values(study)
    for image in study.dwi:
        image.SequenceName = f"*re_b{image.true_b_value:.0f}t"
    set_attributes(study.adc + study.distractors, SequenceName="*re_b50_800")


def emulate_ge(study):
    """Label the ADC only as PROCESSED, with a b-value and a wrong unit in its description."""
    remove_b_values(study)
    study.distractors.clear()
    set_attributes(study.images, Manufacturer="GE MEDICAL SYSTEMS", InversionTime=0)
    set_attributes(study.t2, ScanningSequence="RM")
    set_attributes(study.t2 + study.dwi, ImageType=["ORIGINAL", "PRIMARY", "OTHER"])
    set_attributes(study.dwi + study.adc, ScanningSequence=["EP", "SE"])
    set_attributes(
        study.adc,
        ImageType=["DERIVED", "SECONDARY", "PROCESSED"],
        SeriesDescription="Apparent Diffusion Coefficient (mm2/s)",
    )
    for image in study.t2 + study.dwi + study.adc:
        b_value = int(getattr(image, "true_b_value", 0 if image.ScanningSequence == "RM" else 800))
        encoded_b_value = b_value + 1_000_000_000 * (b_value > 100)
        add_private_element(image, "GEMS_PARM_01", 0x0043, 0x39, "IS", [encoded_b_value, 8, 0, 0])


def emulate_ge_without_descriptions(study):
    emulate_ge(study)
    remove_descriptions(study)


def emulate_philips(study):
    """Label diffusion as plain spin echo, and store b in every image as a float with VR UN."""
    remove_b_values(study)
    study.distractors.clear()
    set_attributes(study.images, Manufacturer="Philips")
    set_attributes(study.t2 + study.dwi, ImageType=["ORIGINAL", "PRIMARY", "M_SE", "M", "SE"])
    set_attributes(study.adc, ImageType=["ORIGINAL", "PRIMARY", "ADC_UNSPECIFIED", "ADC", "UNSPECIFIED"])
    set_attributes(study.dwi + study.adc, ScanningSequence="SE")
    set_attributes(study.adc, RescaleSlope="0.001", RescaleIntercept=0)
    for image in study.images:
        b_value_bytes = struct.pack("<f", getattr(image, "true_b_value", 0))
        image.add(DataElement(0x20011003, "UN", b_value_bytes))


def emulate_legacy_canon(study):
    remove_b_values(study)
    study.distractors.clear()
    set_attributes(study.images, Manufacturer="TOSHIBA_MEC")
    set_attributes(study.dwi, ImageType=["ORIGINAL", "PRIMARY", "OTHER"], ScanningSequence=["SE", "EP"])
    set_attributes(study.adc, ImageType=["DERIVED", "PRIMARY", "OTHER"], SeriesDescription="AX_DWI_ADCmap")
    for image in study.dwi:
        image.ImageComments = f"b={image.true_b_value:.0f}(iso)"


def split_dwi_by_b_value(study):
    for series_number, images in enumerate(study.dwi_by_b_value.values(), start=70):
        move_to_series(images, series_number)


def merge_adc_into_dwi_series(study):
    dwi_image = study.dwi[0]
    set_attributes(
        study.adc,
        SeriesInstanceUID=dwi_image.SeriesInstanceUID,
        SeriesNumber=dwi_image.SeriesNumber,
        SeriesDescription=dwi_image.get("SeriesDescription"),
    )
    study.dwi, study.adc = study.dwi + study.adc, []
    for image in study.dwi:
        image.true_b_value = getattr(image, "true_b_value", None) or 0


def rescale_adc_to_thousandths(study):
    set_attributes(study.adc, RescaleSlope="0.001", RescaleIntercept=0, RescaleType="10-3mm2/s")


def rescale_adc_to_mm2_per_s(study):
    set_attributes(study.adc, RescaleSlope="1e-06", RescaleIntercept=0, RescaleType="mm2/s")


def triple_stored_adc(study):
    transform_pixels(study.adc, lambda pixels: pixels * np.uint16(3))
    set_attributes(study.adc, BitsStored=16, HighBit=15, RescaleSlope="0.33333333", RescaleIntercept=0)


def add_adc_value_mapping(study):
    triple_stored_adc(study)
    mapping = set_attributes([Dataset()], RealWorldValueSlope=1e-6 / 3, RealWorldValueIntercept=0.0)
    set_attributes(study.adc, RescaleSlope=None, RealWorldValueMappingSequence=mapping)


def add_adc_value_mapping_and_rescale(study):
    add_adc_value_mapping(study)
    set_attributes(study.adc, RescaleSlope="0.33333333")


def _set_dce_times(study, get_time_attributes, *, is_single_series):
    for index, (time_s, images) in enumerate(study.dce_by_time.items()):
        set_attributes(images, **dict.fromkeys(_TIME_KEYWORDS.split()) | get_time_attributes(index, time_s))
        move_to_series(images, 100 if is_single_series else 200 - index)


def merge_dce_series(study):
    _set_dce_times(study, lambda _, time_s: {"AcquisitionTime": format_time(40000 + time_s)}, is_single_series=True)


def reverse_dce_series_numbers(study):
    _set_dce_times(study, lambda _, time_s: {"AcquisitionTime": format_time(40000 + time_s)}, is_single_series=False)


def shift_dce_across_midnight(study):
    _set_dce_times(study, lambda _, time_s: {"AcquisitionTime": format_time(86392 + time_s)}, is_single_series=True)


def use_dce_acquisition_date_time(study):
    _set_dce_times(
        study, lambda _, time_s: {"AcquisitionDateTime": f"20250101{format_time(time_s)}"}, is_single_series=False
    )


def use_dce_trigger_time(study):
    def get_time_attributes(_, time_s):
        return {"AcquisitionTime": "120000", "TriggerTime": round(time_s * 1000)}

    _set_dce_times(study, get_time_attributes, is_single_series=True)


def use_dce_content_time(study):
    _set_dce_times(study, lambda _, time_s: {"ContentTime": format_time(40000 + time_s)}, is_single_series=True)


def use_dce_temporal_position(study):
    interval_ms = round(list(study.dce_by_time)[1] * 1000)

    def get_time_attributes(index, _):
        return {"TemporalPositionIdentifier": index + 1, "TemporalResolution": interval_ms}

    _set_dce_times(study, get_time_attributes, is_single_series=True)


def use_dce_per_slice_times(study):
    phases = study.dce_by_time
    merge_dce_series(study)
    for time_s, images in phases.items():
        for index, image in enumerate(images):
            image.AcquisitionTime = format_time(40000 + time_s + 0.1 * index)
