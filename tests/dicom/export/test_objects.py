import base64
import warnings
from datetime import timedelta

import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.tag import Tag
from skimage.draw import polygon2mask

from prostate_cad.dicom.export.objects import write_objects
from prostate_cad.dicom.parsing.parser import read_header
from prostate_cad.rendering import style
from tests.support import results
from tests.support.images import ACCESSION_NUMBER, PATIENT_ID, PATIENT_NAME
from tests.support.results import CANDIDATES, ORIENTATIONS, create_fake_result, create_t2_series, to_multi_frame
from tests.support.validators import get_dciodvfy_errors, read_with_dcmtk

CANDIDATE_VOLUME_ML = 4 / 3 * np.pi * results.CANDIDATE_RADIUS_MM**3 / 1000


def export_objects(directory, fake_result):
    with warnings.catch_warnings(action="error"):  # A warning could contain the patient name.
        write_objects(fake_result.result, fake_result.maps, fake_result.selection, directory)
    return sorted(directory.iterdir())


def remove_second_slice(series):
    return [series[0], *series[2:]]


SERIES_FACTORIES = {
    "classic": create_t2_series,
    "transposed, with a gap": lambda: remove_second_slice(create_t2_series(ORIENTATIONS["transposed"])),
    "multi-frame, mirrored": lambda: to_multi_frame(create_t2_series(ORIENTATIONS["mirrored"])),
}


@pytest.fixture(scope="module", params=SERIES_FACTORIES)
def exported_study(request, tmp_path_factory):
    """The source images and the output directory."""
    directory = tmp_path_factory.mktemp("objects")
    series = SERIES_FACTORIES[request.param]()
    export_objects(directory / "dicom", create_fake_result(directory / "source", series))
    return series, directory / "dicom"


def get_values(dataset, *keywords):
    """Return a DICOM JSON value, descending into the first item of each sequence in `keywords`."""
    *sequence_tags, element_tag = (f"{Tag(keyword):08X}" for keyword in keywords)
    for tag in sequence_tags:
        dataset = dataset[tag]["Value"][0]
    return dataset[element_tag].get("Value") or dataset[element_tag].get("InlineBinary")


def iter_frames(dataset, bits_allocated):
    """Yield the functional groups, pixels and pixel positions of each frame."""
    (shared_groups,) = get_values(dataset, "SharedFunctionalGroupsSequence")
    cosines = get_values(shared_groups, "PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = get_values(shared_groups, "PixelMeasuresSequence", "PixelSpacing")
    groups = get_values(dataset, "PerFrameFunctionalGroupsSequence")
    shape = (len(groups), *get_values(dataset, "Rows"), *get_values(dataset, "Columns"))
    pixel_bytes = base64.b64decode(get_values(dataset, "PixelData"))
    flat_pixels = (
        np.unpackbits(np.frombuffer(pixel_bytes, np.uint8), bitorder="little")
        if bits_allocated == 1
        else np.frombuffer(pixel_bytes, "<u2")
    )
    row_indices, column_indices = np.indices(shape[1:])[..., None]
    offsets = column_indices * spacing[1] * cosines[:3] + row_indices * spacing[0] * cosines[3:]
    for group, pixels in zip(groups, flat_pixels[: np.prod(shape)].reshape(shape), strict=True):
        yield (group, pixels, offsets + get_values(group, "PlanePositionSequence", "ImagePositionPatient"))


def get_source_position(series, reference):
    (sop_uid,) = get_values(reference, "ReferencedSOPInstanceUID")
    (image,) = (dataset for dataset in series if dataset.SOPInstanceUID == sop_uid)
    assert get_values(reference, "ReferencedSOPClassUID") == [image.SOPClassUID]
    if "NumberOfFrames" not in image:
        return list(image.ImagePositionPatient)
    (frame_number,) = get_values(reference, "ReferencedFrameNumber")
    group = image.PerFrameFunctionalGroupsSequence[int(frame_number) - 1]
    return list(group.PlanePositionSequence[0].ImagePositionPatient)


def test_write_objects_writes_valid_objects(exported_study):
    _, directory = exported_study
    assert {path.name: get_dciodvfy_errors(path) for path in directory.iterdir()} == {
        path.name: [] for path in directory.iterdir()
    }


def test_write_objects_writes_five_valid_object_types_without_candidates(tmp_path):
    fake_result = create_fake_result(tmp_path / "source", create_t2_series(), (), psa_ng_ml=None, warnings=())
    paths = export_objects(tmp_path / "dicom", fake_result)
    assert {dcmread(path).SOPClassUID for path in paths} == {
        uid.Comprehensive3DSRStorage,
        uid.SegmentationStorage,
        uid.ParametricMapStorage,
        uid.SecondaryCaptureImageStorage,
        uid.RTStructureSetStorage,
    }
    assert [error for path in paths for error in get_dciodvfy_errors(path)] == []


def test_objects_form_new_cad_series_in_source_study(exported_study):
    series, directory = exported_study
    headers = [read_header(path) for path in directory.iterdir()]
    assert {
        (header.study_instance_uid, header.patient_id, header.patient_name, header.accession_number)
        for header in headers
    } == {(results.STUDY_UID, PATIENT_ID, PATIENT_NAME, ACCESSION_NUMBER)}
    assert len({header.sop_instance_uid for header in headers}) == len(headers)
    series_uids = {header.series_instance_uid for header in headers} - {series[0].SeriesInstanceUID}
    assert len(series_uids) == len({header.series_number for header in headers}) == 6
    assert all(header.is_cad_result and "research" in header.series_description for header in headers)


def test_segments_match_candidate_positions_and_source_slices(exported_study):
    series, directory = exported_study
    dataset = read_with_dcmtk(directory / "seg.dcm")
    labels = [get_values(segment, "SegmentLabel")[0] for segment in get_values(dataset, "SegmentSequence")]
    points_by_label = {label: [] for label in labels}
    for group, pixels, positions in iter_frames(dataset, bits_allocated=1):
        (segment_number,) = get_values(group, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
        points_by_label[labels[segment_number - 1]].extend(positions[pixels > 0])
        (source,) = get_values(group, "DerivationImageSequence", "SourceImageSequence")
        assert positions[0, 0].tolist() == get_source_position(series, source)
    for candidate in CANDIDATES:
        points = points_by_label[f"Candidate {candidate.rank}"]
        assert np.mean(points, axis=0) == pytest.approx(candidate.position_mm, abs=0.3)
        assert len(points) * 2.5 * 1.1 * 0.8 / 1000 == pytest.approx(CANDIDATE_VOLUME_ML, rel=0.1)
    assert np.mean(points_by_label["Prostate"], axis=0) == pytest.approx(results.CENTRE_LPS, abs=0.1)
    assert len(points_by_label["Prostate"]) == len(
        points_by_label["Peripheral zone"] + points_by_label["Transition zone"]
    )
    assert np.mean(points_by_label["Peripheral zone"], axis=0)[1] > results.CENTRE_LPS[1] + 1


def test_likelihood_map_has_candidate_likelihoods_at_candidate_positions(exported_study):
    dataset = read_with_dcmtk(exported_study[1] / "map.dcm")
    mapping_keywords = ("SharedFunctionalGroupsSequence", "RealWorldValueMappingSequence")
    (slope,) = get_values(dataset, *mapping_keywords, "RealWorldValueSlope")
    _, pixels, positions = map(np.array, zip(*iter_frames(dataset, bits_allocated=16), strict=True))
    for candidate in CANDIDATES:
        candidate_mask = np.isclose(slope * pixels, candidate.likelihood, atol=1e-4)
        assert positions[candidate_mask].mean(axis=0) == pytest.approx(candidate.position_mm, abs=0.3)


def test_contours_enclose_exactly_segment_voxels(exported_study):
    series, directory = exported_study
    segmentation = read_with_dcmtk(directory / "seg.dcm")
    masks = {}
    for group, pixels, positions in iter_frames(segmentation, bits_allocated=1):
        (segment_number,) = get_values(group, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
        masks[segment_number, *positions[0, 0]] = pixels
    steps = np.array([positions[1, 0], positions[0, 1]]) - positions[0, 0]
    dataset = read_with_dcmtk(directory / "rtstruct.dcm")
    rois = get_values(dataset, "StructureSetROISequence")
    roi_names = {get_values(roi, "ROINumber")[0]: get_values(roi, "ROIName")[0] for roi in rois}
    assert list(roi_names.values()) == ["Prostate", "Candidate 1", "Candidate 2", "Candidate 3"]
    for roi_contour in get_values(dataset, "ROIContourSequence"):
        (segment_number,) = get_values(roi_contour, "ReferencedROINumber")
        for contour in get_values(roi_contour, "ContourSequence"):
            plane_origin = get_source_position(series, get_values(contour, "ContourImageSequence")[0])
            offsets = np.reshape(get_values(contour, "ContourData"), (-1, 3)) - plane_origin
            assert len(offsets) == get_values(contour, "NumberOfContourPoints")[0]
            indices = offsets @ np.linalg.pinv(steps)
            assert indices @ steps == pytest.approx(offsets, abs=0.002)
            mask = masks.pop((segment_number, *plane_origin))
            assert np.array_equal(polygon2mask(mask.shape, indices), mask)
    assert not [key for key in masks if key[0] in roi_names]


def test_capture_geometry_maps_contour_to_candidate_position(exported_study):
    candidate_position = np.array(CANDIDATES[0].position_mm)
    captures = [dcmread(path) for path in sorted(exported_study[1].glob("sc-*.dcm"))[1:]]
    row_cosines, column_cosines = np.reshape(captures[0].ImageOrientationPatient, (2, 3))
    assert min(row_cosines[0], column_cosines[1]) > 0.9
    normal = np.cross(row_cosines, column_cosines)
    capture = min(captures, key=lambda dataset: abs((candidate_position - dataset.ImagePositionPatient) @ normal))
    row_indices, column_indices = np.nonzero((capture.pixel_array == style.CANDIDATE_COLOUR).all(axis=-1))
    row_spacing_mm, column_spacing_mm = map(float, capture.PixelSpacing)
    offsets = np.outer(row_indices * row_spacing_mm, column_cosines) + np.outer(
        column_indices * column_spacing_mm, row_cosines
    )
    positions = offsets + capture.ImagePositionPatient
    contour_points = positions[
        np.linalg.norm(positions - candidate_position, axis=1) < results.CANDIDATE_RADIUS_MM + 0.8
    ]
    centre = (contour_points.min(axis=0) + contour_points.max(axis=0)) / 2
    assert np.abs((centre - candidate_position) @ np.array([row_cosines, column_cosines]).T).max() < 0.6


def test_write_objects_is_deterministic_and_changes_uids_with_content(tmp_path):
    def export_instance_uids(directory_name, series, **overrides):
        paths = export_objects(tmp_path / directory_name, create_fake_result(tmp_path / "source", series, **overrides))
        return {dcmread(path).SOPInstanceUID for path in paths}

    original_uids = export_instance_uids("first", create_t2_series())
    later_time = results.create_result().created_at + timedelta(days=1)
    assert export_instance_uids("later", create_t2_series(), created_at=later_time) == original_uids
    assert not export_instance_uids("other patient", create_t2_series(PatientID="P2")) & original_uids
    assert not export_instance_uids("other PSA", create_t2_series(), psa_ng_ml=3) & original_uids
    export_instance_uids("again", create_t2_series())
    for path in (tmp_path / "first").iterdir():
        assert path.read_bytes() == (tmp_path / "again" / path.name).read_bytes()


def test_write_objects_labels_later_version_and_removes_stale_captures(tmp_path):
    (tmp_path / "dicom").mkdir()
    (tmp_path / "dicom" / "sc-0099.dcm").write_bytes(b"stale capture")
    paths = export_objects(tmp_path / "dicom", create_fake_result(tmp_path / "source", create_t2_series(), version=2))
    assert all("v2, replaces any earlier" in dcmread(path).SeriesDescription for path in paths)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Raised by the invalid source attributes.
@pytest.mark.parametrize(
    ("character_set", "patient_name"),
    [
        ("ISO_IR 100", "Müller^Jürgen"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
        ("ISO IR 144", "Иванов^Пётр"),
        ("ISO_IR 192", "ONE PART"),
    ],
)
def test_objects_are_valid_and_keep_patient_identity_for_nonconformant_source(tmp_path, character_set, patient_name):
    series = create_t2_series(
        SpecificCharacterSet=character_set,
        PatientName=patient_name,
        IssuerOfPatientID="WARD",
        PatientSex="U",
        StudyID="longer than sixteen",
        PatientBirthDate="1950.02.03",
        StudyDate="20241399",
        StudyTime="10:15:30",
        StudyDescription=["MR", "PELVIS " * 12],
        LossyImageCompression="01",
    )
    for image in series:
        del image.AccessionNumber, image.FrameOfReferenceUID
    directory = tmp_path / "dicom"
    export_objects(directory, create_fake_result(tmp_path / "source", series))
    for file_stem in ("sr", "seg", "map", "rtstruct", "sc-0010"):
        assert get_dciodvfy_errors(directory / f"{file_stem}.dcm") == []
        dataset = dcmread(directory / f"{file_stem}.dcm")
        assert (dataset.PatientName, dataset.IssuerOfPatientID) == (patient_name, "WARD")
        assert (dataset.PatientBirthDate, dataset.StudyTime) == ("19500203", "101530")
        assert dataset.PatientSex == dataset.StudyDate == dataset.AccessionNumber == ""
