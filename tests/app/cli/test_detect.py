import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

from prostate_cad.dicom.synthetic.study import SyntheticOptions, lesion_position_lps, write_study
from prostate_cad.training.cases import find_cases
from tests.support.command import run_cli
from tests.support.programs import CLI_EXECUTABLE
from tests.support.servers import wait_until

SYNTHETIC_OPTIONS = SyntheticOptions(lesion_side="right")


@pytest.fixture
def study_directory(tmp_path):
    write_study(tmp_path / "study", SYNTHETIC_OPTIONS)
    return tmp_path / "study"


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


def test_detect_writes_json_maps_and_dicom_for_zip(study_directory, tmp_path):
    (study_directory / "notes.txt").write_text("not an image")
    archive = shutil.make_archive(tmp_path / "study", "zip", study_directory)
    cli_result = run_cli("detect", archive, "--out", tmp_path / "out", "--psa", "8")
    assert cli_result.exit_code == 0
    assert "notes.txt" in cli_result.stderr
    assert "research use only" in cli_result.stdout
    result = read_result(tmp_path / "out")
    top_candidate = result["candidates"][0]
    assert top_candidate["side"] == "right"
    assert np.linalg.norm(top_candidate["position_mm"] - lesion_position_lps(SYNTHETIC_OPTIONS)) < 2
    assert result["psa_density"] == pytest.approx(8 / result["gland"]["volume_ml"], abs=1e-3)
    rank_map = sitk.ReadImage(tmp_path / "out/candidates.nii.gz")
    assert rank_map[rank_map.TransformPhysicalPointToIndex(top_candidate["position_mm"])] == 1
    assert (tmp_path / "out/dicom/sr.dcm").is_file()


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_detect_reports_missing_series_and_deletes_previous_result(study_directory, tmp_path, is_interrupted):
    output_directory = tmp_path / "out"
    assert run_cli("detect", study_directory, "--out", output_directory).exit_code == 0
    if is_interrupted:
        (output_directory / "result.json").unlink()
    for path in study_directory.glob("0[23]-*.dcm"):
        path.unlink()
    cli_result = run_cli("detect", study_directory, "--out", output_directory)
    assert cli_result.exit_code == 2
    assert "diffusion" in cli_result.stderr
    assert not [path for path in output_directory.rglob("*") if path.is_file()]


def test_detect_deletes_extracted_images_on_sigterm(study_directory, tmp_path):
    archive = shutil.make_archive(tmp_path / "study", "zip", study_directory, min(study_directory.iterdir()).name)
    (temp_directory := tmp_path / "temp").mkdir()
    rules_path = tmp_path / "rules.toml"
    os.mkfifo(rules_path)  # The command blocks on this file after it has extracted the archive.
    command = [CLI_EXECUTABLE, "detect", archive, "--out", tmp_path / "out"]
    command += ["--site-rules", rules_path]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(temp_directory)}) as process, rules_path.open("w"):
        wait_until(lambda: list(temp_directory.glob("prostate-cad-*/*")))
        process.terminate()
    assert process.returncode == 130
    assert not list(temp_directory.glob("prostate-cad-*"))


def test_detect_preserves_input_files_in_output_directory(study_directory, tmp_path):
    image_directory = tmp_path / "dicom"
    image_directory.mkdir()
    for path in study_directory.iterdir():
        path.rename(image_directory / f"scan{path.name}")
    (tmp_path / "result.json").write_text("{}")
    assert run_cli("detect", image_directory, "--out", tmp_path).exit_code == 0
    assert len(list(image_directory.glob("scan*"))) == 80


def test_detect_finds_lesion_despite_nan_voxel_and_corrupt_dce(real_data_directory, tmp_path):
    case_directory = real_data_directory / "cases/ProstateX-0000"
    for name in ("adc.nii.gz", "dwi.nii.gz", "acquisition.json"):
        (tmp_path / name).symlink_to(case_directory / name)
    (tmp_path / "dce.nii.gz").write_text("corrupt")
    t2 = sitk.ReadImage(case_directory / "t2.nii.gz", sitk.sitkFloat32)
    mark_lps = find_cases(real_data_directory)[0].marks[0].position_lps
    t2[t2.TransformPhysicalPointToIndex(mark_lps)] = np.nan
    sitk.WriteImage(t2, tmp_path / "t2.mha")
    assert run_cli("detect", tmp_path, "--out", tmp_path / "out").exit_code == 0
    result = read_result(tmp_path / "out")
    assert np.linalg.norm(np.subtract(result["candidates"][0]["position_mm"], mark_lps)) < 6
    assert any("dce.nii.gz cannot be read" in warning for warning in result["warnings"])


def test_detect_writes_maps_on_t2_grid_for_case_directory(real_data_directory, tmp_path):
    case_directory = real_data_directory / "cases/ProstateX-0012"
    assert run_cli("detect", case_directory, "--out", tmp_path).exit_code == 0
    t2 = sitk.ReadImage(case_directory / "t2.nii.gz")
    for name in ("zones", "candidates", "likelihood"):
        image = sitk.ReadImage(tmp_path / f"{name}.nii.gz")
        assert image.IsSameImageGeometryAs(t2, 1e-3, 1e-4)
        assert sitk.GetArrayViewFromImage(image).any()
    assert not (tmp_path / "dicom").exists()


@pytest.mark.parametrize(
    ("acquisition_json", "expected_message"),
    [
        (None, "dwi.b_values"),
        ('{"dwi": {"b_values": [50, 800]}}', "contains 3 volumes"),
        ('{"dwi": {"b_values": [800, 400, 50]}}', "signal rises with b"),
        ('{"dwi": {"b_values": [50, "high", 800]}}', "dwi.b_values.1"),
        ("{", "syntax"),
    ],
)
def test_detect_rejects_missing_or_invalid_b_values(real_data_directory, tmp_path, acquisition_json, expected_message):
    for name in ("t2.nii.gz", "dwi.nii.gz"):
        (tmp_path / name).symlink_to(real_data_directory / "cases/ProstateX-0012" / name)
    if acquisition_json:
        (tmp_path / "acquisition.json").write_text(acquisition_json)
    cli_result = run_cli("detect", tmp_path, "--out", tmp_path / "out")
    assert cli_result.exit_code == 2
    assert expected_message in cli_result.stderr


def test_cli_import_loads_no_large_library():
    script = "import sys, app.cli.main; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "pydicom", "sqlalchemy", "fastapi", "pydantic"} & set(module_names)
