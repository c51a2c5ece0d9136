"""Analysis time of one real study when compressed, multi-frame, or ten times as large."""

import math
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import uid

from benchmarks.harness import BenchmarkContext, Measurement
from benchmarks.warm import profile_analysis
from prostate_cad.dicom.loading.directory import open_study
from prostate_cad.dicom.selection.series import select_series
from prostate_cad.imaging.scan import Role
from tests.support.rewriting import storage
from tests.support.rewriting.study import (
    MutableStudy,
    StudyTemplate,
    derive_uid,
    encode_image,
    format_time,
    move_to_series,
    parse_time_s,
    to_decimal_strings,
    transform_pixels,
)

_BASELINE_LABEL = "Unmodified study"
_ROLE_BY_FIELD_NAME = {"t2": Role.T2, "dwi": Role.DWI, "adc": Role.ADC, "distractors": Role.HIGH_B}
_ROLE_BY_FIELD_NAME |= {"pd": Role.PROTON_DENSITY, "dce": Role.DCE}


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    template, directory = _read_selected_images(context.study_directories[1]), context.temp_directory / "inputs"
    baseline = profile_analysis(context, context.study_directories[1], context.repeat_count)
    for name, write_study in (_ENCODING_WRITERS | _SCALING_WRITERS).items():
        write_study(template.create_study(with_dce=True), directory)
        profile = profile_analysis(context, directory)
        shutil.rmtree(directory)
        yield Measurement(f"{name}: to JSON and SR, warm", profile.report_s, "s", _BASELINE_LABEL, baseline.report_s)
        if name in _SCALING_WRITERS:
            assert profile.dce_voxel_count > 9.9 * baseline.dce_voxel_count
            yield Measurement("- Header parsing", profile.headers_s, "s", _BASELINE_LABEL, baseline.headers_s)
            yield Measurement(
                "- The remaining object types", profile.objects_s, "s", _BASELINE_LABEL, baseline.objects_s
            )
            yield Measurement("- Peak memory", profile.peak_mib, "MiB", _BASELINE_LABEL, baseline.peak_mib)
        else:
            assert profile.result.candidates == baseline.result.candidates


def _read_selected_images(study_directory: Path) -> StudyTemplate:
    with open_study(study_directory) as study:
        get_sources = select_series(study.instances).get_sources
    return StudyTemplate(
        **{
            name: [source.instance.path.read_bytes() for source in get_sources(role)]
            for name, role in _ROLE_BY_FIELD_NAME.items()
        }
    )


def _compress_with_dcmtk(syntax: uid.UID, study: MutableStudy, directory: Path) -> None:
    """Compress with one DCMTK process per file. Slow, but pydicom cannot encode JPEG Lossless."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda file: storage.transcode_files([file], syntax), study.write(directory).iterdir()))


def _compress_with_pydicom(syntax: uid.UID, study: MutableStudy, directory: Path) -> None:
    for image in study.images:
        image.compress(syntax, generate_instance_uid=False)
    study.write(directory)


def _write_multi_frame(study: MutableStudy, directory: Path) -> None:
    move_to_series(study.dce, 100)
    storage.use_enhanced_per_series(study)
    study.write(directory)


def _write_10x_phases(study: MutableStudy, directory: Path) -> None:
    """Write ten copies of each DCE phase, in a series of twice the duration."""
    start_s, interval_s = parse_time_s(study.dce[0].AcquisitionTime), list(study.dce_by_time)[1]
    replace(study, dce=[]).write(directory)
    for image in study.dce:
        time_s = 2 * parse_time_s(image.AcquisitionTime) - start_s
        image.AcquisitionTime = format_time(time_s)
        image.SOPInstanceUID = f"{derive_uid(image.SOPInstanceUID)[:60]}.0"
        content = encode_image(image)  # Byte replacement is several times faster than re-encoding.
        for copy_index in range(10):
            copy_uid = f"{image.SOPInstanceUID[:-1]}{copy_index}"
            copy_time = format_time(time_s + copy_index * interval_s / 5)
            modified_content = content.replace(image.SOPInstanceUID.encode(), copy_uid.encode())
            modified_content = modified_content.replace(image.AcquisitionTime.encode(), copy_time.encode())
            (directory / copy_uid).write_bytes(modified_content)


def _write_10x_pixels(study: MutableStudy, directory: Path) -> None:
    """Write each image with ten times as many pixels, over the same field of view."""
    for image in study.images:
        shape = np.array([image.Rows, image.Columns])
        scaled_shape = np.rint(shape * math.sqrt(10)).astype(int)
        spacing_mm = np.array(image.PixelSpacing, float)
        scaled_spacing_mm = spacing_mm * shape / scaled_shape
        axes_lps = np.array(image.ImageOrientationPatient, float).reshape(2, 3)[::-1]
        corner_lps = image.ImagePositionPatient + (scaled_spacing_mm - spacing_mm) / 2 @ axes_lps
        image.PixelSpacing, image.ImagePositionPatient = (
            to_decimal_strings(scaled_spacing_mm),
            to_decimal_strings(corner_lps),
        )
        transform_pixels([image], partial(_resize_image, size=tuple(scaled_shape[::-1])))
    study.write(directory)


def _resize_image(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.rint(Image.fromarray(np.float32(pixels)).resize(size, Image.Resampling.BILINEAR))


_ENCODING_WRITERS = {
    "JPEG Lossless": partial(_compress_with_dcmtk, uid.JPEGLosslessSV1),
    "JPEG-LS": partial(_compress_with_pydicom, uid.JPEGLSLossless),
    "JPEG 2000": partial(_compress_with_pydicom, uid.JPEG2000Lossless),
    "RLE": partial(_compress_with_pydicom, uid.RLELossless),
    "Multi-frame, one file per series": _write_multi_frame,
}
_SCALING_WRITERS = {
    "Ten times as many DCE phases and files": _write_10x_phases,
    "Ten times as many pixels per image": _write_10x_pixels,
}
