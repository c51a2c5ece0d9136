import csv
import pickle

import pytest
import SimpleITK as sitk

from prostate_cad.errors import NotAnalysableError, UserError
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.training.cases import find_cases
from prostate_cad.training.metrics import reference_of
from tests.support.labelled_cases import write_cases, write_image

MARKSHEET = """\
patient_id,study_id,psa,psad,lesion_PIRADS,lesion_GS,lesion_ISUP,case_ISUP,case_csPCa,center
10000,1000000,7.7,,2,,,0,NO,A
10000,1000001,9,0.2,"4,N/A","3+4,N/A",2,2,YES,A
10001,1000002,,,5,4+3,3,3,YES,B
10002,1000003,4,,2,,,0,NO,B
"""


def test_find_cases_matches_case_table_of_real_data(real_data_directory):
    cases = {case.name: case for case in find_cases(real_data_directory)}
    assert list(cases.values()) == find_cases(real_data_directory / "cases")
    rows = list(csv.DictReader((real_data_directory / "cases.csv").read_text("utf-8").splitlines()))
    assert cases.keys() == {row["case"] for row in rows}
    for row in rows:
        case = cases[row["case"]]
        assert case.significant == (int(row["isup"]) >= 2 if row["isup"] else None), case.name
        assert (case.ktrans_file is not None) == ("ktrans" in row["images"].split()), case.name
        assert case.zones_source == row["zones_by"], case.name
    case = cases["ProstateX-0005"]
    assert (case.isup, case.pirads, len(case.marks)) == (3, 5, 3)


def test_reference_of_preserves_lesion_volume_of_real_dicom_case(real_data_directory):
    (case,) = (case for case in find_cases(real_data_directory) if case.name == "ProstateX-0015")
    mask = sitk.ReadImage(real_data_directory / "cases" / case.name / "lesions.nii.gz")
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.Execute(mask)
    (lesion,) = reference_of(case).lesions
    volume_ml = len(lesion.voxels_lps) * case.lesions.grid.voxel_ml
    assert volume_ml == pytest.approx(statistics.GetPhysicalSize(1) / 1000, abs=0.01)


def test_find_cases_reads_picai_layout(tmp_path):
    for case_index, name in enumerate(["10000_1000000", "10000_1000001", "10001_1000002"]):
        patient_directory = tmp_path / f"picai_public_images_fold{case_index // 2}" / name[:5]
        for value, image_type in enumerate(["t2w", "adc", "hbv", "cor"], 1):
            write_image(patient_directory / f"{name}_{image_type}.mha", value)
    with pytest.raises(UserError, match="Add the picai_labels repository"):
        find_cases(tmp_path)
    labels_directory = tmp_path / "picai_labels-main"
    lesions_directory = labels_directory / "csPCa_lesion_delineations"
    write_image(lesions_directory / "human_expert/resampled/10000_1000001.nii.gz", 2)
    write_image(lesions_directory / "human_expert/Pooch25/10001_1000002.nii.gz")
    write_image(lesions_directory / "AI/Bosma22a/10000_1000000.nii.gz")
    write_image(labels_directory / "anatomical_delineations/zonal_pz_tz/AI/Yuan23/10000_1000001.nii.gz", 2)
    (labels_directory / "clinical_information").mkdir()
    (labels_directory / "clinical_information/marksheet.csv").write_text(MARKSHEET)

    cases = find_cases(tmp_path)
    assert [(case.patient, case.isup, case.pirads) for case in cases] == [
        ("10000", 0, 2),
        ("10000", 2, 4),
        ("10001", 3, 5),
    ]
    assert [len(reference_of(case).lesions) for case in cases] == [0, 1, 1]
    assert (cases[1].zones_source, cases[1].zones.voxels.max()) == ("model", 2)
    scan = cases[1].read_scan()
    assert [image.voxels.max() for image in (scan.t2, scan.adc, scan.high_b)] == [1, 2, 3]
    assert scan.sequences == {MrSequence.T2, MrSequence.DIFFUSION}


def test_find_cases_distinguishes_missing_mask_from_empty_mask(tmp_path):
    write_cases(tmp_path, "a", "b", "c")
    write_image(tmp_path / "a" / "lesions.mha", 255)
    write_image(tmp_path / "b" / "lesions.nrrd", 0)
    assert [case.significant for case in find_cases(tmp_path)] == [True, False, None]


def test_fingerprint_changes_with_images_and_labels_but_not_pickling(tmp_path):
    write_cases(tmp_path, "a")
    (case,) = find_cases(tmp_path)
    fingerprints = [case.fingerprint]
    assert case.significant is None
    assert pickle.loads(pickle.dumps(case)).fingerprint == fingerprints[0]
    for modify_case in (
        lambda: (tmp_path / "a" / "t2.nii.gz").write_bytes(b"other"),
        lambda: write_image(tmp_path / "a" / "adc.nii.gz"),
        lambda: write_image(tmp_path / "a" / "lesions.nii.gz"),
        lambda: (tmp_path / "cases.csv").write_text("case,isup\na,2"),
    ):
        modify_case()
        fingerprints.append(find_cases(tmp_path)[0].fingerprint)
    assert len(set(fingerprints)) == 5


def test_labelled_case_rejects_invalid_labels_on_read(tmp_path):
    write_cases(tmp_path, "a", "b")
    write_image(tmp_path / "a" / "lesions.nii.gz")
    write_image(tmp_path / "a" / "zones.nii.gz", 3)
    (tmp_path / "cases.csv").write_text("case,isup\na,0")
    (tmp_path / "marks.csv").write_text("case,pos,isup\nb,-30 -30 3,2")
    segmented_case, marked_case = find_cases(tmp_path)
    with pytest.raises(UserError, match="graded as free"):
        _ = segmented_case.lesions
    with pytest.raises(UserError, match="only 0, 1"):
        _ = segmented_case.zones
    with pytest.raises(NotAnalysableError, match="outside the T2"):
        marked_case.read_scan()


@pytest.mark.parametrize(
    ("name", "message"), [("a", "single case"), ("empty", "no cases"), ("absent", "not a directory")]
)
def test_find_cases_rejects_invalid_directory(tmp_path, name, message):
    write_cases(tmp_path, "a")
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        find_cases(tmp_path / name)
