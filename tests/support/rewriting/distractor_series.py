"""Additional series that selection must ignore. Most are acquired later than the series that they copy."""

import numpy as np
from pydicom import uid

from tests.support.rewriting.study import copy_images, create_distractor, set_attributes, sort_by_z, to_decimal_strings

_SAGITTAL_COSINES, _CORONAL_COSINES = [0, 1, 0, 0, 0, -1], [1, 0, 0, 0, 0, -1]


def set_orientation(images, orientation, step_mm=3.0):
    normal = np.cross(orientation[:3], orientation[3:])
    for index, image in enumerate(images):
        image.ImageOrientationPatient = orientation
        image.ImagePositionPatient = to_decimal_strings(normal * step_mm * index)
    return images


def add_localizers(study):
    localizer_images = create_distractor(study.t2[:9], 81, SeriesDescription="3-plane", PixelSpacing=[1.6, 1.6])
    set_orientation(localizer_images[:3], _SAGITTAL_COSINES, 10)
    set_orientation(localizer_images[3:6], _CORONAL_COSINES, 10)
    study.distractors += localizer_images
    study.distractors += create_distractor(study.t2, 82, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])


def add_sagittal_image_to_each_series(study):
    for images in (study.t2, study.dwi, study.adc):
        study.distractors += set_orientation(copy_images(images[:1], "sagittal"), _SAGITTAL_COSINES)


def add_sagittal_and_coronal_t2(study):
    study.distractors += set_orientation(create_distractor(study.t2, 83), _SAGITTAL_COSINES) + set_orientation(
        create_distractor(study.t2, 84), _CORONAL_COSINES
    )


def add_large_fov_t2(study):
    pixel_spacing_mm = to_decimal_strings([380 / study.t2[0].Columns] * 2)
    study.distractors += create_distractor(study.t2, 85, PixelSpacing=pixel_spacing_mm)


def add_fat_suppressed_t2(study):
    study.distractors += create_distractor(study.t2, 86, ScanOptions=["SAT1", "FS"])
    study.distractors += create_distractor(study.t2, 87, ScanningSequence=["SE", "IR"], InversionTime=220)
    study.distractors += create_distractor(study.t2, 88, SeriesDescription="T2 SPAIR tra")


def add_t1(study):
    study.distractors += create_distractor(study.t2, 89, RepetitionTime=600, EchoTime=11)
    study.distractors += create_distractor(study.t2, 90, ScanningSequence="GR", RepetitionTime=4, EchoTime=1.4)


def add_second_echo_to_t2(study):
    second_echo = create_distractor(study.t2, 91, EchoTime=12)
    study.distractors += set_attributes(second_echo, SeriesInstanceUID=study.t2[0].SeriesInstanceUID)


def add_phase_images_to_t2(study):
    phase_images = create_distractor(study.t2, 92, ImageType=["ORIGINAL", "PRIMARY", "P"])
    study.distractors += set_attributes(phase_images, SeriesInstanceUID=study.t2[0].SeriesInstanceUID)


def add_exponential_adc_and_fa(study):
    for series_number, image_type in ((93, "EXP"), (94, "FA"), (95, "EADC")):
        study.distractors += create_distractor(
            study.adc, series_number, ImageType=["DERIVED", "PRIMARY", "DIFFUSION", image_type]
        )
    study.distractors += create_distractor(
        study.adc,
        96,
        ImageType=["DERIVED", "SECONDARY", "PROCESSED"],
        SeriesDescription="Exponential Apparent Diffusion Coefficient",
    )


def add_mosaic_tensor_scan(study):
    mosaic_type = ["ORIGINAL", "PRIMARY", "DIFFUSION", "NONE", "MOSAIC"]
    study.distractors += create_distractor(study.dwi, 97, ImageType=mosaic_type)


def add_non_mr_objects(study):
    capture_class, report_class = uid.SecondaryCaptureImageStorage, uid.BasicTextSRStorage
    study.distractors += create_distractor(study.t2[:2], 98, SOPClassUID=capture_class, Modality="OT")
    study.distractors += create_distractor(study.t2, 99, ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])
    study.distractors += set_attributes(
        create_distractor(study.t2[:1], 300, SOPClassUID=report_class, Modality="SR"), PixelData=None
    )
    result_attributes = {"Manufacturer": "prostate-cad", "PatientID": "since corrected"}
    study.distractors += create_distractor(study.t2[:1], 301, SOPClassUID=capture_class, **result_attributes)
    study.distractors += create_distractor(study.t2, 302, SOPClassUID=uid.CTImageStorage, Modality="CT")


def corrupt_unused_series(study):
    sagittal_images = set_orientation(create_distractor(study.t2, 303), _SAGITTAL_COSINES)
    set_attributes(sagittal_images[:3], PixelData=b"\0\0")
    set_attributes(sagittal_images[3:5], ImageOrientationPatient=[0] * 6, FrameOfReferenceUID="1.2.3")
    del sagittal_images[8]
    study.distractors = set_attributes(study.distractors, PixelData=b"\0\0") + sagittal_images


def add_aborted_repeats(study):
    study.distractors += create_distractor(sort_by_z(study.t2)[:7], 304)
    study.distractors += create_distractor(next(iter(study.dwi_by_b_value.values())), 305)


def add_subtractions(study):
    subtraction_type = ["DERIVED", "PRIMARY", "M", "SUB"]
    study.distractors += create_distractor(study.dce, 310, delay_s=0, ImageType=subtraction_type)
    study.distractors += create_distractor(study.dce, 311, delay_s=0, ImageType=["DERIVED", "SECONDARY", "OTHER"])


def add_flip_angle_scans(study):
    """Add a variable flip angle set that precedes the DCE. One of its scans has the DCE's flip angle."""
    first_phase = study.dce_by_time[0]
    for series_number, flip_deg in enumerate((2, 5, 14, 20), start=320):
        attributes = {"FlipAngle": flip_deg, "SeriesDescription": f"vfa {flip_deg}"}
        study.distractors += create_distractor(
            first_phase, series_number, delay_s=10 * (series_number - 324), **attributes
        )


def add_delayed_post_contrast_scan(study):
    study.distractors += create_distractor(study.dce_by_time[0], 330)
