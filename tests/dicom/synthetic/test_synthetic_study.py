import subprocess

import numpy as np
import pytest

from prostate_cad.analysis import analyse_study
from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.dicom.loading.directory import open_study
from prostate_cad.dicom.selection.series import select_series
from prostate_cad.dicom.synthetic.study import SyntheticOptions, generate_study, lesion_position_lps, write_study
from tests.support.programs import find_program


def analyse_synthetic_study(options, directory):
    write_study(directory, options)
    with open_study(directory) as study_index:
        return analyse_study(select_series(study_index.instances), Bundle.load()).result


@pytest.mark.parametrize("options", [SyntheticOptions(), SyntheticOptions("right", tilt_deg=10, pixel_ratio=1.2)])
def test_analysis_detects_lesion_at_generated_position(options, tmp_path):
    top_candidate = analyse_synthetic_study(options, tmp_path).candidates[0]

    assert top_candidate.side == options.lesion_side
    assert np.linalg.norm(top_candidate.position_mm - lesion_position_lps(options)) < 3


def test_analysis_returns_low_likelihood_without_lesion(tmp_path):
    assert analyse_synthetic_study(SyntheticOptions(lesion_side=None), tmp_path).likelihood < 0.3


def test_generate_study_returns_labelled_deterministic_datasets_with_uids_unique_per_patient():
    datasets, repeated_datasets = generate_study(), generate_study()
    other_patient_datasets = generate_study(SyntheticOptions(patient_id="other"))

    assert datasets == repeated_datasets
    assert all("SYNTHETIC" in image.SeriesDescription for image in datasets)
    assert len({image.SOPInstanceUID for image in datasets + other_patient_datasets}) == 2 * len(datasets)


def test_write_study_writes_valid_mr_images(tmp_path):
    for path in write_study(tmp_path)[::20]:
        process = subprocess.run([find_program("dciodvfy"), path], capture_output=True, text=True)

        assert "MRImage" in process.stderr
        assert "Error" not in process.stderr
