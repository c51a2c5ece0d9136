import highdicom
import pytest
from pydicom import dcmread

from prostate_cad import NOTICE
from prostate_cad.dicom.export.concepts import get_sector_code
from prostate_cad.dicom.export.context import ExportContext
from prostate_cad.dicom.export.objects import write_objects, write_structured_report
from prostate_cad.rendering.sectors import build_sector_polygons
from tests.support.results import CANDIDATES, FRAME_OF_REFERENCE_UID, create_fake_result, create_t2_series
from tests.support.validators import get_sr_validator_errors

LIKELIHOOD_CODE, VOLUME_CODE, LONG_AXIS_CODE, ADC_CODE = "111047", "118565006", "103339001", "113041"


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    fake_result = create_fake_result(directory / "source", create_t2_series())
    write_objects(fake_result.result, fake_result.maps, fake_result.selection, directory)
    return directory


def read_measurement_groups(path):
    content = highdicom.sr.srread(path).content
    groups = content.get_volumetric_roi_measurement_groups()
    return {group.tracking_identifier: group for group in groups}


def get_measurement_values(group):
    return {
        measurement.name.value: (measurement.value, measurement.unit.value) for measurement in group.get_measurements()
    }


def get_text_values(dataset):
    return [element.value for element in dataset.iterall() if element.keyword == "TextValue"]


def test_report_conforms_to_tid_1500(output_directory):
    assert get_sr_validator_errors(output_directory / "sr.dcm") == []


def test_report_contains_gland_and_zone_measurements(output_directory):
    groups = read_measurement_groups(output_directory / "sr.dcm")
    gland_values = get_measurement_values(groups["Prostate"])
    assert (gland_values[LIKELIHOOD_CODE], gland_values[VOLUME_CODE]) == ((0.9, "1"), (35.3, "mL"))
    assert (gland_values["2857-1"], gland_values["15325-4"]) == ((7.5, "ng/mL"), (0.212, "ng/mL/mL"))
    assert get_measurement_values(groups["Peripheral zone"]) == {VOLUME_CODE: (20.1, "mL")}
    assert get_measurement_values(groups["Transition zone"]) == {VOLUME_CODE: (15.2, "mL")}


def test_report_contains_candidate_measurements_and_locations(output_directory):
    groups = read_measurement_groups(output_directory / "sr.dcm")
    assert get_measurement_values(groups["Candidate 1"]) == {
        LIKELIHOOD_CODE: (0.9, "1"),
        VOLUME_CODE: (0.524, "mL"),
        LONG_AXIS_CODE: (10.2, "mm"),
        ADC_CODE: (701, "um2/s"),
        "126312": (0.31, "/min"),
    }
    assert ADC_CODE not in get_measurement_values(groups["Candidate 3"])
    expected_locations = [
        ("279706003", "Left", "Left posterolateral middle peripheral zone of prostate"),
        ("399384005", "Right", "Right anterior basal transition zone of prostate"),
        ("399384005", "Midline", "Left apical anterior fibromuscular stroma of prostate"),
    ]
    for candidate, expected_location in zip(CANDIDATES, expected_locations, strict=True):
        group = groups[f"Candidate {candidate.rank}"]
        zone, sector = group.finding_sites
        side = zone.laterality or zone.topographical_modifier
        assert (zone.value.value, side.meaning, sector.value.meaning) == expected_location
        (centre,) = (item for item in group[0].ContentSequence if item.ValueType == "SCOORD3D")
        assert centre.GraphicData == pytest.approx(candidate.position_mm, abs=1e-4)
        assert centre.ReferencedFrameOfReferenceUID == FRAME_OF_REFERENCE_UID


def test_measurement_groups_reference_matching_segments(output_directory):
    segmentation = dcmread(output_directory / "seg.dcm")
    groups = read_measurement_groups(output_directory / "sr.dcm")
    assert len(groups) == len(segmentation.SegmentSequence) == 6
    for segment in segmentation.SegmentSequence:
        group = groups[segment.SegmentLabel]
        reference = group.referenced_segment
        assert reference.referenced_sop_instance_uid == segmentation.SOPInstanceUID
        assert reference.referenced_segment_numbers == [segment.SegmentNumber]
        assert group.tracking_uid == segment.TrackingUID


def test_evidence_lists_source_images_and_segmentation(output_directory):
    images = [*create_t2_series(), dcmread(output_directory / "seg.dcm")]
    assert set(highdicom.sr.srread(output_directory / "sr.dcm").get_evidence()) == {
        (image.StudyInstanceUID, image.SeriesInstanceUID, image.SOPInstanceUID, image.SOPClassUID) for image in images
    }


def test_report_contains_algorithm_warnings_and_notice(output_directory):
    expected_texts = {"prostate-cad fake", "7", "Warning: Series «T2» is blurred.", NOTICE}
    assert expected_texts <= set(get_text_values(dcmread(output_directory / "sr.dcm")))


def test_report_states_negative_conclusion_without_candidates(tmp_path):
    fake_result = create_fake_result(tmp_path / "source", create_t2_series(), (), psa_ng_ml=None)
    write_structured_report(ExportContext.from_result(fake_result.result, fake_result.selection), tmp_path)
    groups = read_measurement_groups(tmp_path / "sr.dcm")
    assert list(groups) == ["Prostate", "Peripheral zone", "Transition zone"]
    assert "15325-4" not in get_measurement_values(groups["Prostate"])
    assert any("No candidate was found" in text for text in get_text_values(dcmread(tmp_path / "sr.dcm")))


def test_get_sector_code_returns_36_distinct_codes_with_correct_side():
    codes = {sector: get_sector_code(sector) for sector in build_sector_polygons()}
    assert len({code.value for code in codes.values()}) == 36
    assert all(sector.split()[0] in code.meaning.lower() for sector, code in codes.items())
