"""The measurement report (TID 1500): one measurement group per segment, followed by comments."""

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import SegmentationStorage

from prostate_cad import __version__
from prostate_cad.dicom.export import concepts
from prostate_cad.dicom.export.concepts import NO_UNITS, PROBABILITY_OF_CANCER, Segment
from prostate_cad.dicom.export.context import ExportContext, ResultSeries, derive_uid
from prostate_cad.dicom.export.references import build_study_item, set_original_encoding
from prostate_cad.dicom.export.source import InstanceReference
from prostate_cad.dicom.parsing.header import RESULT_MANUFACTURER
from prostate_cad.results import text_report
from prostate_cad.results.document import Result
from prostate_cad.results.findings import Candidate

# DicomSRValidator (2022) reports the newer, equivalent SNOMED code as an error.
_PROCEDURE = Code("126021", "DCM", "Multiparametric MRI of prostate")
_DEVICE = sr.CodedConcept("121007", "DCM", "Device")
_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
_COMMENT = Code("121106", "DCM", "Comment")
_CENTRE = Code("111010", "DCM", "Center")
_MEAN = Code("373098007", "SCT", "Mean")
_MIDLINE = Code("261129000", "SCT", "Midline")
_LATERALITIES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}

_MILLIMETRE = Code("mm", "UCUM", "millimeter")
_PER_MINUTE = Code("/min", "UCUM", "/min")
# A concept and its unit, which is the same as in the JSON result.
_Quantity = tuple[Code, Code]
_LIKELIHOOD = (PROBABILITY_OF_CANCER, NO_UNITS)
_VOLUME = (Code("118565006", "SCT", "Volume"), Code("mL", "UCUM", "mL"))
_LONG_AXIS = (Code("103339001", "SCT", "Long axis"), _MILLIMETRE)
_WIDTH = (Code("103355008", "SCT", "Width"), _MILLIMETRE)
_DEPTH = (Code("131197000", "SCT", "Depth"), _MILLIMETRE)
_LENGTH = (Code("410668003", "SCT", "Length"), _MILLIMETRE)
_ADC = (Code("113041", "DCM", "Apparent Diffusion Coefficient"), Code("um2/s", "UCUM", "um2/s"))
_KTRANS = (Code("126312", "DCM", "Ktrans"), _PER_MINUTE)
_KEP = (Code("126313", "DCM", "kep"), _PER_MINUTE)
_VE = (Code("126314", "DCM", "ve"), NO_UNITS)
_PSA = (Code("2857-1", "LN", "Prostate specific antigen"), Code("ng/mL", "UCUM", "ng/mL"))
_PSA_DENSITY = (Code("15325-4", "LN", "Prostate specific Antigen Density"), Code("ng/mL/mL", "UCUM", "ng/mL/mL"))


def build_structured_report(context: ExportContext) -> Dataset:
    result, source = context.result, context.source
    gland_group, *region_groups = (
        _build_measurement_group(context, segment) for segment in concepts.build_segments(result)
    )
    segmentation = InstanceReference(
        series_instance_uid=context.get_series_uid(ResultSeries.SEG),
        sop_class_uid=SegmentationStorage,
        sop_instance_uid=context.get_instance_uid(ResultSeries.SEG),
    )
    content = sr.MeasurementReport(_build_observation_context(), _PROCEDURE, [gland_group])
    document = sr.Comprehensive3DSR(
        evidence=[context.build_placeholder(segmentation)],
        content=content[0],
        is_complete=True,
        **context.get_constructor_kwargs(ResultSeries.SR),
    )
    # Added after construction, because the constructor copies and re-parses all of its content.
    measurements_container = document.ContentSequence[-1]
    algorithm = sr.AlgorithmIdentification(text_report.format_model_name(result), result.model.version)
    measurements_container.ContentSequence = [*algorithm, *gland_group, *(group[0] for group in region_groups)]
    document.ContentSequence.append(_build_comments(result))
    study_uid = source.identity["StudyInstanceUID"]
    evidence = [*source.evidence, segmentation]
    document.CurrentRequestedProcedureEvidenceSequence = [build_study_item(study_uid, evidence)]
    if source.predecessor:
        document.PredecessorDocumentsSequence = [build_study_item(study_uid, [source.predecessor])]
    return set_original_encoding(context.set_common_attributes(document, ResultSeries.SR))


def _build_observation_context() -> sr.ObservationContext:
    device = sr.DeviceObserverIdentifyingAttributes(derive_uid(__version__), RESULT_MANUFACTURER)
    return sr.ObservationContext(observer_device_context=sr.ObserverContext(_DEVICE, device))


def _build_measurement_group(
    context: ExportContext, segment: Segment
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    result, candidate = context.result, segment.candidate
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(context.get_uid("segment", segment.number), segment.name),
        referenced_segment=sr.ReferencedSegment(
            SegmentationStorage,
            context.get_instance_uid(ResultSeries.SEG),
            segment.number,
            source_series=sr.SourceSeriesForSegmentation(context.source.t2_series_uid),
        ),
        finding_type=segment.type_code,
        finding_sites=_build_finding_sites(candidate) if candidate else [sr.FindingSite(segment.type_code)],
        measurements=[
            sr.Measurement(name, float(value), unit, derivation=_MEAN if name == _ADC[0] else None)
            for (name, unit), value in _get_measurements(result, segment)
            if value is not None
        ],
    )
    if candidate:
        # TID 1411 allows either a segment or coordinates, so this item extends the template.
        centre_item = sr.Scoord3DContentItem(
            _CENTRE,
            sr.GraphicTypeValues3D.POINT,
            np.array([candidate.position_mm]),
            context.source.frame_of_reference_uid,
            relationship_type=sr.RelationshipTypeValues.CONTAINS,
        )
        group[0].ContentSequence.append(centre_item)
    return group


def _build_finding_sites(candidate: Candidate) -> list[sr.FindingSite]:
    # CID 244 (laterality) has no code for the midline.
    laterality = _LATERALITIES.get(candidate.side)
    return [
        sr.FindingSite(concepts.ZONES[candidate.zone], laterality, None if laterality else _MIDLINE),
        sr.FindingSite(concepts.get_sector_code(candidate.sector)),
    ]


def _get_measurements(result: Result, segment: Segment) -> list[tuple[_Quantity, float | None]]:
    if candidate := segment.candidate:
        return [
            (_LIKELIHOOD, candidate.likelihood),
            (_VOLUME, candidate.volume_ml),
            (_LONG_AXIS, candidate.long_axis_mm),
            (_ADC, candidate.adc_mean),
            (_KTRANS, candidate.ktrans_per_min),
            (_KEP, candidate.kep_per_min),
            (_VE, candidate.ve),
        ]
    if segment.type_code != concepts.PROSTATE:
        return [(_VOLUME, segment.volume_ml)]
    return [
        (_LIKELIHOOD, result.likelihood),
        (_VOLUME, segment.volume_ml),
        (_WIDTH, result.gland.width_mm),
        (_DEPTH, result.gland.depth_mm),
        (_LENGTH, result.gland.length_mm),
        (_PSA, result.psa_ng_ml),
        (_PSA_DENSITY, result.psa_density),
    ]


def _build_comments(result: Result) -> sr.ContainerContentItem:
    relationship_type = sr.RelationshipTypeValues.CONTAINS
    texts = [
        text_report.format_conclusion(result),
        *text_report.format_warning_lines(result),
        text_report.LIKELIHOOD_NOTE,
        result.notice,
    ]
    container = sr.ContainerContentItem(_EVALUATIONS, False, relationship_type=relationship_type)
    container.ContentSequence = sr.ContentSequence(
        [sr.TextContentItem(_COMMENT, text, relationship_type) for text in texts]
    )
    return container
