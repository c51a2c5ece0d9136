import numpy as np
import pytest

from prostate_cad.errors import NotAnalysableError
from prostate_cad.histology.section_registration import register_section, segment_tissue
from prostate_cad.training.experiments.simulated_sections import find_largest_slice, simulate_section
from tests.support.glands import load_real_example


def test_register_section_recovers_6_mm_warp_with_mean_error_under_1_mm(real_data_directory):
    errors_mm = []
    for patient_id in ("ProstateX-0004", "ProstateX-0101", "decathlon-29"):
        example = load_real_example(real_data_directory, patient_id)
        slice_index = find_largest_slice(example.zones)
        section = simulate_section(example.t2, example.zones, slice_index, np.random.default_rng(1))
        assert section.compute_affine_error_mm(example.zones) > 1
        registration = register_section(section.image, example.t2, example.zones, slice_index)
        errors_mm.append(section.compute_errors_mm(registration).mean())
    assert np.mean(errors_mm) < 1


def create_slide(background=1.0):
    image = np.full((200, 200, 3), background)
    image[40:160, 40:160] = (0.8, 0.4, 0.6)
    return image


@pytest.mark.parametrize("background", [1.0, 0.0])
def test_segment_tissue_includes_lumens_and_cuts_and_excludes_dust(background):
    image = create_slide(background)
    image[60:80, 60:80] = image[:, 99:101] = background
    image[10:15, 10:15] = 0.5
    expected_mask = np.zeros((200, 200), bool)
    expected_mask[40:160, 40:160] = True
    assert np.count_nonzero(segment_tissue(image) != expected_mask) < 20


def test_segment_tissue_rejects_slide_with_zero_or_two_sections():
    with pytest.raises(NotAnalysableError, match="No tissue"):
        segment_tissue(np.ones((100, 100, 3)))
    with pytest.raises(NotAnalysableError, match="several pieces"):
        segment_tissue(np.hstack([create_slide(), create_slide()]))
