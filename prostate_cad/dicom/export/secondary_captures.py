"""Secondary captures, the only object type that every PACS displays."""

from collections.abc import Iterator

import highdicom as hd
import numpy as np
from PIL import Image
from pydicom import Dataset

from prostate_cad.dicom.export.context import ExportContext, ResultSeries
from prostate_cad.dicom.export.overlays import to_decimal_strings
from prostate_cad.rendering.pages import SLICE_SIZE_PX, render_slice_page, render_summary_page
from prostate_cad.rendering.slices import SliceRenderer


def build_summary_capture(context: ExportContext, renderer: SliceRenderer) -> Dataset:
    capture = _build_capture(context, ResultSeries.SUMMARY, 1, render_summary_page(context.result, renderer))
    capture.PatientOrientation = None
    return capture


def build_slice_captures(context: ExportContext, renderer: SliceRenderer) -> Iterator[Dataset]:
    """Yield captures of the gland's slices and one beyond each end, numbered by slice.

    Each has image plane attributes, so that viewers can synchronize it with the source images.
    """
    gland_slice_numbers = renderer.gland_slice_numbers
    for slice_number in range(
        max(gland_slice_numbers[0] - 1, 1), min(gland_slice_numbers[-1] + 1, renderer.slice_count) + 1
    ):
        capture = _build_capture(
            context, ResultSeries.SLICES, slice_number, render_slice_page(context.result, renderer, slice_number)
        )
        grid = renderer.get_slice_grid(slice_number, SLICE_SIZE_PX)
        capture.FrameOfReferenceUID = context.source.frame_of_reference_uid
        capture.PositionReferenceIndicator = None
        capture.ImagePositionPatient = to_decimal_strings(grid.origin_lps)
        capture.ImageOrientationPatient = to_decimal_strings(grid.axes_lps[[2, 1]].ravel())
        capture.PixelSpacing = to_decimal_strings(grid.spacing_mm[1:])
        capture.SliceThickness = f"{grid.spacing_mm[0]:.6f}"
        yield capture


def _build_capture(context: ExportContext, series: ResultSeries, instance_number: int, page: Image.Image) -> Dataset:
    capture = hd.sc.SCImage(
        np.asarray(page),
        hd.PhotometricInterpretationValues.RGB,
        bits_allocated=8,
        coordinate_system=hd.CoordinateSystemNames.PATIENT,
        patient_orientation=("L", "P"),
        study_instance_uid=context.source.identity["StudyInstanceUID"],
        **context.get_constructor_kwargs(series, instance_number),
    )
    capture.ConversionType = "WSD"
    capture.BodyPartExamined = "PROSTATE"
    capture.BurnedInAnnotation = "NO"  # The pages contain no patient identifiers.
    capture.ImageComments = context.result.notice
    del capture.DateOfSecondaryCapture, capture.TimeOfSecondaryCapture
    return context.set_common_attributes(capture, series)
