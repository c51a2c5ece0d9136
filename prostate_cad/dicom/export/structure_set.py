"""The RT structure set, which fusion-biopsy systems import. highdicom has no class for it."""

import numpy as np
from highdicom.base import SOPClass
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, RTStructureSetStorage

from prostate_cad.dicom.export import concepts
from prostate_cad.dicom.export.concepts import Segment
from prostate_cad.dicom.export.context import ExportContext, ResultSeries
from prostate_cad.dicom.export.references import build_instance_item, build_item, build_plane_item
from prostate_cad.dicom.export.source import SourcePlane, SourceStudy, to_long_string
from prostate_cad.imaging.volume import Array
from prostate_cad.rendering.contours import find_contours_yx
from prostate_cad.results import text_report
from prostate_cad.results.findings import ResultMaps

# Retired, but treatment planning systems expect this SOP class in a study reference.
_DETACHED_STUDY_MANAGEMENT = "1.2.840.10008.3.1.2.3.1"
# Contour Data is limited to 64 KiB in explicit VR, and a point needs up to 30 bytes.
_MAX_CONTOUR_POINTS = 2000


def build_structure_set(context: ExportContext, maps: ResultMaps) -> Dataset:
    """Build the gland and candidate ROIs. Zones are omitted: they could be mistaken for targets."""
    result, source = context.result, context.source
    segments = [
        segment
        for segment in concepts.build_segments(result)
        if segment.candidate or segment.type_code == concepts.PROSTATE
    ]
    dataset = SOPClass(
        study_instance_uid=source.identity["StudyInstanceUID"],
        sop_class_uid=RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=ExplicitVRLittleEndian,
        **context.get_constructor_kwargs(ResultSeries.RTSTRUCT),
    )
    dataset.update(
        build_item(
            OperatorsName=None,
            FrameOfReferenceUID=source.frame_of_reference_uid,
            PositionReferenceIndicator=None,
            StructureSetLabel=f"CAD v{result.version}",
            StructureSetDescription=result.notice,
            StructureSetDate=None,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_build_frame_of_reference(source)],
            StructureSetROISequence=[_build_roi(context, segment) for segment in segments],
            ROIContourSequence=[_build_roi_contour(source, segment, maps) for segment in segments],
            RTROIObservationsSequence=[_build_observation(segment) for segment in segments],
        )
    )
    return context.set_common_attributes(dataset, ResultSeries.RTSTRUCT)


def _build_frame_of_reference(source: SourceStudy) -> Dataset:
    series_item = build_item(
        SeriesInstanceUID=source.t2_series_uid,
        ContourImageSequence=[build_instance_item(image) for image in source.t2_images],
    )
    study_item = build_item(
        ReferencedSOPClassUID=_DETACHED_STUDY_MANAGEMENT,
        ReferencedSOPInstanceUID=source.identity["StudyInstanceUID"],
        RTReferencedSeriesSequence=[series_item],
    )
    return build_item(FrameOfReferenceUID=source.frame_of_reference_uid, RTReferencedStudySequence=[study_item])


def _build_roi(context: ExportContext, segment: Segment) -> Dataset:
    return build_item(
        ROINumber=segment.number,
        ReferencedFrameOfReferenceUID=context.source.frame_of_reference_uid,
        ROIName=segment.name,
        ROIDescription=segment.description,
        ROIVolume=f"{segment.volume_ml:g}",
        ROIGenerationAlgorithm="AUTOMATIC",
        ROIGenerationDescription=to_long_string(text_report.format_model_line(context.result)),
    )


def _build_observation(segment: Segment) -> Dataset:
    return build_item(
        ObservationNumber=segment.number,
        ReferencedROINumber=segment.number,
        RTROIInterpretedType="GTV" if segment.candidate else "ORGAN",
        ROIInterpreter=None,
    )


def _build_roi_contour(source: SourceStudy, segment: Segment, maps: ResultMaps) -> Dataset:
    return build_item(
        ReferencedROINumber=segment.number,
        ROIDisplayColor=list(segment.colour),
        ContourSequence=[
            _build_contour(source, plane, contour_yx)
            for plane, mask in zip(source.planes, segment.get_mask(maps), strict=True)
            if plane
            for contour_yx in find_contours_yx(mask)
        ],
    )


def _build_contour(source: SourceStudy, plane: SourcePlane, contour_yx: Array) -> Dataset:
    row_cosines, column_cosines = np.reshape(source.orientation, (2, 3))
    steps_lps = np.array([column_cosines, row_cosines]) * np.array(source.spacing_mm)[:, None]
    corners_yx = _remove_collinear_points(contour_yx)
    corners_yx = corners_yx[:: -(-len(corners_yx) // _MAX_CONTOUR_POINTS)]
    points_lps = plane.position_lps + corners_yx @ steps_lps
    return build_item(
        ContourImageSequence=[build_plane_item(plane)],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points_lps),
        ContourData=[f"{value:.3f}" for value in points_lps.ravel().tolist()],
    )


def _remove_collinear_points(contour: Array) -> Array:
    edge_vectors = np.roll(contour, -1, axis=0) - contour
    corners: Array = contour[(edge_vectors != np.roll(edge_vectors, 1, axis=0)).any(axis=1)]
    return corners
