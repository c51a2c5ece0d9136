"""Equivalent encodings of the same images: geometry, pixel format, frames and transfer syntax."""

import random
import subprocess
from copy import deepcopy

import imagecodecs
import numpy as np
from highdicom.legacy import LegacyConvertedEnhancedMRImage
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import encapsulate

from tests.support.programs import find_program
from tests.support.rewriting.study import copy_images, derive_uid, set_attributes, to_decimal_strings, transform_pixels

DCMTK_CONVERTERS = {
    uid.ImplicitVRLittleEndian: ("dcmconv", "+ti"),
    uid.ExplicitVRBigEndian: ("dcmconv", "+tb"),
    uid.DeflatedExplicitVRLittleEndian: ("dcmconv", "+td"),
    uid.RLELossless: ("dcmcrle",),
    uid.JPEGLosslessSV1: ("dcmcjpeg", "+e1"),
    uid.JPEGLossless: ("dcmcjpeg", "+el", "+fs", "4"),
    uid.JPEGLSLossless: ("dcmcjpls",),
    uid.JPEGLSNearLossless: ("dcmcjpls", "+en"),
    uid.JPEGExtended12Bit: ("dcmcjpeg", "+ee", "+q", "98"),
    uid.JPEGBaseline8Bit: ("dcmcjpeg", "+eb"),
}


def transcode_files(paths, syntax):
    program, *options = DCMTK_CONVERTERS[syntax]
    command = [find_program(program), *options]
    for path in paths:
        subprocess.run([*command, path, path], check=True, capture_output=True)


def compress_jpeg2000(images, syntax):
    """Compress with imagecodecs, because DCMTK has no converter for JPEG 2000 or HTJ2K."""
    for image in images:
        frames = image.pixel_array.reshape(-1, image.Rows, image.Columns)
        if syntax in (uid.JPEG2000Lossless, uid.JPEG2000):
            options = {"codecformat": "j2k", "bitspersample": image.BitsStored}
            streams = [imagecodecs.jpeg2k_encode(frame, reversible=True, **options) for frame in frames]
        else:
            streams = [imagecodecs.htj2k_encode(frame, reversible=True) for frame in frames]
        image.PixelData = encapsulate(streams)
        image["PixelData"].VR = "OB"
        image["PixelData"].is_undefined_length = True
        image.LossyImageCompression = "00"
        image.file_meta.TransferSyntaxUID = syntax


def reorient_images(images, *, flip_rows=False, flip_columns=False, transpose=False):
    for image in images:
        row_direction, column_direction = np.reshape(image.ImageOrientationPatient, (2, 3)).astype(float)
        row_spacing_mm, column_spacing_mm = map(float, image.PixelSpacing)
        position_lps = np.array(image.ImagePositionPatient, float)
        if flip_rows:
            position_lps = position_lps + column_direction * row_spacing_mm * (image.Rows - 1)
            column_direction = -column_direction
            transform_pixels([image], np.flipud)
        if flip_columns:
            position_lps = position_lps + row_direction * column_spacing_mm * (image.Columns - 1)
            row_direction = -row_direction
            transform_pixels([image], np.fliplr)
        if transpose:
            row_direction, column_direction = column_direction, row_direction
            row_spacing_mm, column_spacing_mm = column_spacing_mm, row_spacing_mm
            transform_pixels([image], np.transpose)
        image.ImagePositionPatient = to_decimal_strings(position_lps)
        image.ImageOrientationPatient = to_decimal_strings([*row_direction, *column_direction])
        image.PixelSpacing = to_decimal_strings([row_spacing_mm, column_spacing_mm])


def flip_all_rows(study):
    reorient_images(study.images, flip_rows=True)


def flip_all_columns(study):
    reorient_images(study.images, flip_columns=True)


def transpose_images(study):
    reorient_images(study.images, transpose=True)


def reorient_each_series(study):
    for image in study.images:
        flag_bits = image.SeriesNumber + 2
        reorient_images([image], flip_rows=flag_bits & 1, flip_columns=flag_bits & 2, transpose=flag_bits & 4)


def use_signed_pixels(study):
    transform_pixels(study.images, lambda pixels: pixels.astype(np.int16) - 2048)
    set_attributes(study.images, PixelRepresentation=1, RescaleSlope=1, RescaleIntercept=2048)


def set_unused_bits(study):
    transform_pixels(study.images, lambda pixels: pixels | np.uint16(0x8000))


def invert_t2_to_monochrome1(study):
    transform_pixels(study.t2, lambda pixels: 4095 - pixels)
    set_attributes(study.t2, PhotometricInterpretation="MONOCHROME1")


def reverse_instance_numbers(study):
    for image in study.images:
        image.InstanceNumber = 1000 - image.InstanceNumber


def corrupt_instance_numbers(study):
    select_random_value = random.Random(0).choice
    for image in study.images:
        set_attributes([image], InstanceNumber=select_random_value([None, "", 1, 7]))


def set_wrong_slice_spacing(study):
    set_attributes(study.images, SliceThickness=9, SpacingBetweenSlices=-4.5, SliceLocation=0)


def add_duplicates_with_new_uids(study):
    study.t2 += copy_images(study.t2[3:9], "duplicate")
    study.dwi += copy_images(study.dwi[::3], "duplicate")
    study.adc += copy_images(study.adc, "duplicate")
    study.dce += copy_images(study.dce[::7], "duplicate")


def _build_sequence(**attributes):
    return set_attributes([Dataset()], **attributes)


def to_enhanced(images):
    """Return one Enhanced MR instance with shuffled frames and no classic top-level attributes."""
    images = random.Random(0).sample(images, len(images))
    first_image = images[0]
    enhanced_image = deepcopy(first_image)
    enhanced_image.remove_private_tags()
    scanning_sequence = first_image.ScanningSequence
    set_attributes(
        [enhanced_image],
        SOPClassUID=uid.EnhancedMRImageStorage,
        ImageType=list(_get_frame_type(first_image)),
        NumberOfFrames=len(images),
        EchoPulseSequence="GRADIENT" if "GR" in scanning_sequence else "SPIN",
        EchoPlanarPulseSequence="YES" if "EP" in scanning_sequence else "NO",
        SharedFunctionalGroupsSequence=_build_sequence(
            PlaneOrientationSequence=_build_sequence(ImageOrientationPatient=first_image.ImageOrientationPatient),
            PixelMeasuresSequence=_build_sequence(PixelSpacing=first_image.PixelSpacing),
            MRTimingAndRelatedParametersSequence=_build_sequence(
                RepetitionTime=first_image.RepetitionTime, FlipAngle=first_image.FlipAngle
            ),
        ),
        PerFrameFunctionalGroupsSequence=[_build_frame_groups(image) for image in images],
        PixelData=b"".join(image.PixelData for image in images),
    )
    if len({_get_frame_type(image) for image in images}) > 1:
        enhanced_image.ImageType = ["MIXED", "PRIMARY", "DIFFUSION", "MIXED"]
    classic_keywords = """ImagePositionPatient ImageOrientationPatient PixelSpacing ScanningSequence
        SequenceName RepetitionTime EchoTime FlipAngle DiffusionBValue AcquisitionTime
        AcquisitionNumber RescaleSlope RescaleIntercept"""
    return set_attributes([enhanced_image], **dict.fromkeys(classic_keywords.split()))[0]


def _get_frame_type(image):
    pixel_characteristics, _, image_flavour, *remaining_terms = image.ImageType
    if image_flavour != "DIFFUSION":
        return pixel_characteristics, "PRIMARY", "T2" if "SE" in image.ScanningSequence else "T1", "NONE"
    return pixel_characteristics, "PRIMARY", image_flavour, remaining_terms[0]


def _build_frame_groups(image):
    b_value = getattr(image, "true_b_value", None)
    return _build_sequence(
        PlanePositionSequence=_build_sequence(ImagePositionPatient=image.ImagePositionPatient),
        MRImageFrameTypeSequence=_build_sequence(FrameType=list(_get_frame_type(image))),
        MREchoSequence=_build_sequence(EffectiveEchoTime=float(image.EchoTime)),
        MRDiffusionSequence=_build_sequence(DiffusionBValue=b_value) if b_value else None,
        FrameContentSequence=_build_sequence(FrameAcquisitionDateTime=f"20250101{image.AcquisitionTime}"),
        PixelValueTransformationSequence=_build_sequence(
            RescaleSlope=image.get("RescaleSlope", 1), RescaleIntercept=image.get("RescaleIntercept", 0)
        ),
    )[0]


def to_legacy_converted(images):
    first_image = images[0]
    return LegacyConvertedEnhancedMRImage(
        images,
        series_instance_uid=first_image.SeriesInstanceUID,
        series_number=first_image.SeriesNumber,
        sop_instance_uid=derive_uid(first_image.SOPInstanceUID, "converted"),
        instance_number=1,
        include_dimension_index=False,
    )


def _merge_images(study, merge_group, is_per_volume):
    volumes_by_field = {"dwi": study.dwi_by_b_value, "dce": study.dce_by_time if study.dce else {}}
    for field_name in ("t2", "dwi", "adc", "pd", "dce", "distractors"):
        images = getattr(study, field_name)
        images_by_series = {image.SeriesInstanceUID: [] for image in images}
        for image in images:
            images_by_series[image.SeriesInstanceUID].append(image)
        groups = volumes_by_field.get(field_name, images_by_series) if is_per_volume else images_by_series
        setattr(study, field_name, [merge_group(group) for group in groups.values()])


def use_enhanced_per_series(study):
    _merge_images(study, to_enhanced, is_per_volume=False)


def use_enhanced_per_volume(study):
    _merge_images(study, to_enhanced, is_per_volume=True)


def use_legacy_converted_per_series(study):
    _merge_images(study, to_legacy_converted, is_per_volume=False)


def use_legacy_converted_per_volume(study):
    _merge_images(study, to_legacy_converted, is_per_volume=True)
