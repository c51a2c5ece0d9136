"""File output of a result's DICOM objects. Each file is named after its object type."""

from importlib import import_module
from pathlib import Path

from highdicom.base import SOPClass
from pydicom import Dataset
from pydicom.uid import Comprehensive3DSRStorage

from prostate_cad.destinations import ObjectKind
from prostate_cad.dicom.export.context import ExportContext
from prostate_cad.dicom.export.overlays import build_likelihood_map, build_segmentation
from prostate_cad.dicom.export.secondary_captures import build_slice_captures, build_summary_capture
from prostate_cad.dicom.export.structure_set import build_structure_set
from prostate_cad.dicom.export.structured_report import build_structured_report
from prostate_cad.dicom.selection.series import Selection
from prostate_cad.rendering.slices import SliceRenderer
from prostate_cad.results.document import Result
from prostate_cad.results.findings import ResultMaps


def write_objects(result: Result, maps: ResultMaps, selection: Selection, directory: Path) -> None:
    """Write all five object types to `directory`, replacing the files of an earlier run."""
    directory.mkdir(parents=True, exist_ok=True)
    for stale_path in directory.glob(f"{ObjectKind.SC}-[0-9][0-9][0-9][0-9].dcm"):
        stale_path.unlink()
    context = ExportContext.from_result(result, selection)
    write_structured_report(context, directory)
    write_images(context, maps, directory)


def write_structured_report(context: ExportContext, directory: Path) -> None:
    _write_dataset(build_structured_report(context), directory, ObjectKind.SR)


def write_images(context: ExportContext, maps: ResultMaps, directory: Path) -> None:
    """Write all objects except the SR. Capture 0 is the summary page, and the others are numbered by slice."""
    _write_dataset(build_segmentation(context, maps), directory, ObjectKind.SEG)
    _write_dataset(build_likelihood_map(context, maps), directory, ObjectKind.MAP)
    _write_dataset(build_structure_set(context, maps), directory, ObjectKind.RTSTRUCT)
    renderer = SliceRenderer(maps)
    _write_dataset(build_summary_capture(context, renderer), directory, f"{ObjectKind.SC}-0000")
    for capture in build_slice_captures(context, renderer):
        _write_dataset(capture, directory, f"{ObjectKind.SC}-{capture.InstanceNumber:04d}")


def preload_dependencies() -> None:
    """Load SciPy and highdicom's IOD tables, which would otherwise delay the first export."""
    import_module("scipy.ndimage")
    SOPClass("2.25.1", "2.25.2", 1, "2.25.3", Comprehensive3DSRStorage, 1, "SR")


def _write_dataset(dataset: Dataset, directory: Path, file_stem: str) -> None:
    dataset.save_as(directory / f"{file_stem}.dcm", enforce_file_format=True)
