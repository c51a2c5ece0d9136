import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from prostate_cad.detection.segmentation.segmenter import compute_dice
from prostate_cad.imaging.volume import read_volume
from prostate_cad.training.cases import find_cases
from prostate_cad.training.experiments.simulated_sections import find_largest_slice, simulate_section
from tests.support.command import run_cli
from tests.support.glands import load_real_example

PATIENT_ID = "ProstateX-0012"


@pytest.fixture
def histology_case(real_data_directory, tmp_path):
    """An unlabelled T2, and a simulated section through its ground-truth lesion."""
    example, source_directory = (
        load_real_example(real_data_directory, PATIENT_ID),
        real_data_directory / "cases" / PATIENT_ID,
    )
    lesions = read_volume(source_directory / "lesions.nii.gz").resample(example.t2.grid, nearest=True)
    lesions = lesions.with_voxels(lesions.voxels > 0)
    slice_index = find_largest_slice(lesions)
    simulated_section = simulate_section(example.t2, example.zones, slice_index, np.random.default_rng(0))
    case_directory = tmp_path / "cases" / PATIENT_ID
    case_directory.mkdir(parents=True)
    shutil.copyfile(source_directory / "t2.nii.gz", case_directory / "t2.nii.gz")
    label_path = case_directory / "lesions.nii.gz"

    def run_histology(*options, transform_image=lambda image: image, slice_number=slice_index + 1):
        paths = tmp_path / "section.png", tmp_path / "outline.png"
        for path, image in zip(
            paths, (simulated_section.image, simulated_section.sample_volume(lesions) > 0.5), strict=True
        ):
            Image.fromarray((transform_image(image) * 255).astype(np.uint8)).save(path)
        return run_cli("histology", case_directory, *paths, "--slice", slice_number, "--out", label_path, *options)

    expected_voxels = lesions.voxels & (np.arange(len(lesions.voxels)) == slice_index)[:, None, None]
    return SimpleNamespace(
        run_histology=run_histology,
        label_path=label_path,
        expected_mask=lesions.with_voxels(expected_voxels),
        slice_index=slice_index,
        source_directory=source_directory,
    )


def test_histology_writes_label_readable_by_find_cases(histology_case, tmp_path):
    cli_result = histology_case.run_histology()
    assert cli_result.exit_code == 0, cli_result.stderr
    (labelled_case,) = find_cases(tmp_path)
    assert labelled_case.significant
    assert compute_dice(labelled_case.lesions.voxels, histology_case.expected_mask.voxels) > 0.8
    with Image.open(
        histology_case.label_path.with_name(f"lesions-slice-{histology_case.slice_index + 1}.png")
    ) as qc_figure:
        assert (np.asarray(qc_figure.convert("RGB")) == (0, 255, 0)).all(axis=-1).any()


def test_histology_rejects_mirrored_section_unless_flipped(histology_case):
    def mirror_and_rotate_image(image):
        return np.rot90(image[:, ::-1])

    options = ("--zones", histology_case.source_directory / "zones.nii.gz", "--turn", 1)
    cli_result = histology_case.run_histology(*options, transform_image=mirror_and_rotate_image)
    assert (cli_result.exit_code, histology_case.label_path.exists()) == (2, False)
    assert "other side" in cli_result.stderr
    assert (
        histology_case.run_histology(
            *options, "--flip", "--trust-side", transform_image=mirror_and_rotate_image
        ).exit_code
        == 0
    )
    assert compute_dice(read_volume(histology_case.label_path).voxels > 0, histology_case.expected_mask.voxels) > 0.85


def test_histology_preserves_other_slices_and_overwrites_only_with_replace(histology_case):
    existing_labels = np.zeros(histology_case.expected_mask.grid.shape, np.uint8)
    existing_labels[[0, histology_case.slice_index], 0, 0] = 3
    histology_case.expected_mask.with_voxels(existing_labels).write(histology_case.label_path)
    options = ("--zones", histology_case.source_directory / "zones.nii.gz", "--trust-side")
    assert "--replace" in histology_case.run_histology(*options).stderr
    assert histology_case.run_histology(*options, "--replace").exit_code == 0
    assert read_volume(histology_case.label_path).voxels[[0, histology_case.slice_index], 0, 0].tolist() == [3, 0]


@pytest.mark.parametrize(("slice_number", "expected_message"), [(99, "no slice 99"), (1, "too little")])
def test_histology_rejects_slice_without_gland(histology_case, slice_number, expected_message):
    cli_result = histology_case.run_histology(
        "--zones", histology_case.source_directory / "zones.nii.gz", slice_number=slice_number
    )
    assert cli_result.exit_code == 2
    assert expected_message in cli_result.stderr
