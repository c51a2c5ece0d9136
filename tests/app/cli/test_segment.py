import numpy as np
import pytest

from prostate_cad.detection.segmentation.segmenter import compute_dice
from prostate_cad.dicom.synthetic.pelvis import GLAND_CENTRE_LPS
from prostate_cad.dicom.synthetic.study import write_study
from prostate_cad.imaging.volume import Grid, Volume, read_volume
from tests.support.command import run_cli


@pytest.mark.parametrize("method", ["network", "atlas", "mantra"])
def test_segment_writes_mask_on_grid_of_flipped_t2(real_data_directory, tmp_path, method):
    case_directory, mask_path = real_data_directory / "cases/decathlon-37", tmp_path / "new/zones.nii.gz"
    cli_result = run_cli("segment", case_directory / "t2.nii.gz", "--out", mask_path, "--method", method)
    mask, ground_truth = read_volume(mask_path), read_volume(case_directory / "zones.nii.gz")
    assert cli_result.exit_code == 0
    assert "Gland volume:" in cli_result.stdout
    assert mask.grid.origin_lps == pytest.approx(ground_truth.grid.origin_lps, abs=1e-3)
    assert mask.grid.steps_lps == pytest.approx(ground_truth.grid.steps_lps, abs=1e-3)
    assert compute_dice(mask.voxels > 0, ground_truth.voxels > 0) > 0.8


def test_segment_accepts_dicom_directory(tmp_path):
    write_study(tmp_path / "study")
    assert run_cli("segment", tmp_path / "study", "--out", tmp_path / "zones.nrrd").exit_code == 0
    mask = read_volume(tmp_path / "zones.nrrd")
    centre_lps = mask.grid.to_position_lps(np.argwhere(mask.voxels).mean(axis=0))
    assert centre_lps == pytest.approx(GLAND_CENTRE_LPS, abs=2)


@pytest.mark.parametrize("method", ["network", "atlas"])
def test_segment_rejects_noise_and_writes_no_mask(tmp_path, method):
    voxels = np.random.default_rng(0).random((20, 96, 96))
    Volume(voxels, Grid.create_axial(voxels.shape, (3, 1, 1))).write(tmp_path / "t2.nii")
    mask_path = tmp_path / "zones.nii"
    cli_result = run_cli("segment", tmp_path / "t2.nii", "--out", mask_path, "--method", method)
    assert (cli_result.exit_code, mask_path.exists()) == (2, False)
    assert "No prostate was found" in cli_result.stderr


@pytest.mark.parametrize(
    ("output_name", "expected_message"),
    [("zones.png", "must end in"), ("t2.nii", "must not be the T2"), ("z.nii", "cannot be read")],
)
def test_segment_exits_2_for_invalid_input_or_output_file(tmp_path, output_name, expected_message):
    (tmp_path / "t2.nii").write_text("not an image")
    cli_result = run_cli("segment", tmp_path / "t2.nii", "--out", tmp_path / output_name)
    assert cli_result.exit_code == 2
    assert expected_message in cli_result.stderr
