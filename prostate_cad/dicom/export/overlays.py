"""The segmentation and the likelihood map, on the pixel grid and plane positions of the T2."""

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from prostate_cad.dicom.export import concepts
from prostate_cad.dicom.export.context import ExportContext, ResultSeries
from prostate_cad.dicom.export.references import build_instance_item, build_item, build_plane_item
from prostate_cad.dicom.export.source import SourcePlane, to_long_string
from prostate_cad.imaging.volume import Array, Grid
from prostate_cad.results import text_report
from prostate_cad.results.findings import ResultMaps

_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_LIKELIHOOD_SCALE = 10_000  # Pixels are integers, since some viewers cannot display floating-point values.


def build_segmentation(context: ExportContext, maps: ResultMaps) -> Dataset:
    algorithm = hd.AlgorithmIdentificationSequence(
        to_long_string(text_report.format_model_name(context.result)),
        _ARTIFICIAL_INTELLIGENCE,
        to_long_string(context.result.model.version),
    )
    segments = concepts.build_segments(context.result)
    descriptions = []
    for segment in segments:
        description = hd.seg.SegmentDescription(
            segment.number,
            segment.name,
            segment.category,
            segment.type_code,
            hd.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
            algorithm,
            tracking_uid=context.get_uid("segment", segment.number),
            tracking_id=segment.name,
            anatomic_regions=[concepts.PROSTATE],
            display_color=hd.color.CIELabColor.from_rgb(*segment.colour),
        )
        description.SegmentDescription = segment.description
        descriptions.append(description)
    label_voxels = maps.zones.voxels | maps.candidates.voxels
    planes = {z: plane for z, plane in _get_acquired_planes(context).items() if label_voxels[z].any()}
    masks = np.stack([segment.get_mask(maps)[list(planes)] for segment in segments])
    dataset = hd.seg.Segmentation(
        _build_placeholders(context, planes, maps.zones.grid),
        np.moveaxis(masks, 0, -1),
        hd.seg.SegmentationTypeValues.BINARY,
        descriptions,
        content_label="PROSTATE_CAD",
        content_description="Gland, zones and candidates. For research, not a diagnosis.",
        **context.get_constructor_kwargs(ResultSeries.SEG),
    )
    return _finalize_dataset(dataset, context, ResultSeries.SEG, planes)


def build_likelihood_map(context: ExportContext, maps: ResultMaps) -> Dataset:
    planes = _get_acquired_planes(context)
    scaled_frames = [
        np.rint(np.clip(maps.likelihood.voxels[z], 0, 1) * _LIKELIHOOD_SCALE).astype(np.uint16) for z in planes
    ]
    value_mapping = hd.pm.RealWorldValueMapping(
        "LIKELIHOOD",
        "Likelihood of cancer in each voxel, from 0 to 1",
        concepts.NO_UNITS,
        (0, _LIKELIHOOD_SCALE),
        slope=1 / _LIKELIHOOD_SCALE,
        intercept=0,
        quantity_definition=concepts.PROBABILITY_OF_CANCER,
    )
    dataset = hd.pm.ParametricMap(
        _build_placeholders(context, planes, maps.likelihood.grid),
        np.stack(scaled_frames),
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[value_mapping],
        voi_lut_transformations=[hd.VOILUTTransformation(_LIKELIHOOD_SCALE / 2, _LIKELIHOOD_SCALE)],
        content_label="PROSTATE_CAD",
        content_description="Likelihood of cancer. For research, not a diagnosis.",
        **context.get_constructor_kwargs(ResultSeries.MAP),
    )
    dataset.BodyPartExamined = "PROSTATE"
    return _finalize_dataset(dataset, context, ResultSeries.MAP, planes)


def to_decimal_strings(values: Array | tuple[float, ...]) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def _get_acquired_planes(context: ExportContext) -> dict[int, SourcePlane]:
    """Return the planes by slice index. Interpolated slices have no source image and are omitted."""
    return {z: plane for z, plane in enumerate(context.source.planes) if plane}


def _build_placeholders(context: ExportContext, planes: dict[int, SourcePlane], grid: Grid) -> list[Dataset]:
    """Return one single-frame placeholder per plane. `_finalize_dataset` replaces the references to them."""
    source = context.source
    images = []
    for z, plane in planes.items():
        image = context.build_placeholder(plane.image)
        image.SOPInstanceUID = _get_placeholder_uid(z)
        image.FrameOfReferenceUID = source.frame_of_reference_uid
        image.ImagePositionPatient = to_decimal_strings(plane.position_lps)
        image.ImageOrientationPatient = to_decimal_strings(source.orientation)
        image.PixelSpacing = to_decimal_strings(source.spacing_mm)
        image.SliceThickness = image.SpacingBetweenSlices = f"{grid.spacing_mm[0]:.6f}"
        image.Rows, image.Columns = grid.shape[1:]
        image.LossyImageCompression = "01" if source.is_lossy else "00"
        images.append(image)
    return images


def _get_placeholder_uid(z: int) -> str:
    return f"2.25.{z}"


def _finalize_dataset(
    dataset: Dataset, context: ExportContext, series: ResultSeries, planes: dict[int, SourcePlane]
) -> Dataset:
    """Replace placeholder references with source image references, and set the common attributes."""
    plane_by_uid = {_get_placeholder_uid(z): plane for z, plane in planes.items()}
    for frame in dataset.PerFrameFunctionalGroupsSequence:
        reference = frame.DerivationImageSequence[0].SourceImageSequence[0]
        # Frames of the same plane share this item, so it may already have been updated.
        if plane := plane_by_uid.pop(reference.ReferencedSOPInstanceUID, None):
            reference.update(build_plane_item(plane))
    image_items = dataset.SourceImageSequence = list(map(build_instance_item, context.source.t2_images))
    dataset.ReferencedSeriesSequence = [
        build_item(SeriesInstanceUID=context.source.t2_series_uid, ReferencedInstanceSequence=image_items)
    ]
    for dimension in (*dataset.DimensionOrganizationSequence, *dataset.DimensionIndexSequence):
        dimension.DimensionOrganizationUID = context.get_uid(series.name, "dimensions")
    return context.set_common_attributes(dataset, series)
