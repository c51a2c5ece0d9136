import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from prostate_cad.detection.motion_correction import T2Edges, average_late_frames, estimate_motion
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.case_directory import read_case_directory
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.imaging.volume import Grid, Volume
from tests.support.glands import load_real_example

MOTION_FREE_PATIENT_ID = "ProstateX-0013"


@pytest.fixture(scope="module")
def t2_edges(real_data_directory):
    example = load_real_example(real_data_directory, MOTION_FREE_PATIENT_ID)
    return T2Edges(example.t2, example.zones)


@pytest.fixture(scope="module")
def images_by_sequence(real_data_directory):
    requested_sequences = frozenset({MrSequence.DIFFUSION, MrSequence.DCE})
    scan = read_case_directory(real_data_directory / "cases" / MOTION_FREE_PATIENT_ID, requested_sequences)
    return {"adc": scan.adc, "dce": average_late_frames(scan.dce)}


@pytest.fixture(params=["adc", "dce"])
def moving_image(request, images_by_sequence):
    return images_by_sequence[request.param]


def test_estimate_motion_returns_zero_for_aligned_image(t2_edges, moving_image):
    assert not estimate_motion(t2_edges, moving_image).any()


@pytest.mark.parametrize("shift_lps", [(4, 0, 0), (0, -5, 0), (0, 0, 6), (-7, 6, -4)])
def test_estimate_motion_inverts_applied_shift(t2_edges, moving_image, shift_lps):
    correction_lps = estimate_motion(t2_edges, moving_image.translate(np.array(shift_lps)))
    assert np.linalg.norm(correction_lps + shift_lps) < 1.5


@pytest.mark.parametrize("shift_lps", [(18, 0, 0), (0, 25, 0), (0, 0, -21), (-50, 30, 0)])
def test_estimate_motion_rejects_shift_above_limit(t2_edges, moving_image, shift_lps):
    with pytest.raises(NotAnalysableError, match=r"It is offset by \d\d mm from the T2"):
        estimate_motion(t2_edges, moving_image.translate(np.array(shift_lps)))


def test_estimate_motion_returns_mirrored_shift_for_mirrored_images(t2_edges, moving_image):
    axis_signs = np.array([-1, 1, 1])

    def mirror_volume(volume):
        grid = volume.grid
        return Volume(volume.voxels, Grid(grid.shape, grid.origin_lps * axis_signs, grid.steps_lps * axis_signs))

    shifted_image = moving_image.translate(np.array([4, 2, -3]))
    mirrored_edges = T2Edges(mirror_volume(t2_edges.t2).to_canonical(), mirror_volume(t2_edges.zones).to_canonical())
    mirrored_correction_lps = estimate_motion(mirrored_edges, mirror_volume(shifted_image).to_canonical())
    assert mirrored_correction_lps == pytest.approx(estimate_motion(t2_edges, shifted_image) * axis_signs, abs=0.05)


@pytest.mark.parametrize("signal_scale", [0, 1], ids=["blank", "noise"])
def test_estimate_motion_rejects_image_without_anatomy(t2_edges, moving_image, signal_scale):
    noise_field = gaussian_filter(np.random.default_rng(0).normal(0, 60, moving_image.grid.shape), (0, 1, 1))
    with pytest.raises(NotAnalysableError, match="none of the anatomy"):
        estimate_motion(t2_edges, moving_image.with_voxels(np.abs(signal_scale * (100 + noise_field))))
