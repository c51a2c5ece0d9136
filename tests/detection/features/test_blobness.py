import numpy as np
import pytest

from prostate_cad.detection.features.blobness import compute_blobness
from prostate_cad.imaging.volume import Grid, Volume

GRID = Grid.create_axial((33, 65, 65), (2.0, 1.0, 1.0))
CENTRE_BOX = np.s_[16:17, 32:33, 32:33]
OFFSETS_MM = GRID.to_position_lps(np.moveaxis(np.indices(GRID.shape), 0, -1)) - GRID.centre_lps


def create_gaussian_blob(widths_mm, rotation_deg=0):
    cos, sin = np.cos(np.radians(rotation_deg)), np.sin(np.radians(rotation_deg))
    rotated_offsets_mm = OFFSETS_MM @ np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])
    return Volume(np.exp(-0.5 * ((rotated_offsets_mm / widths_mm) ** 2).sum(axis=-1)), GRID)


def compute_analytic_response(widths_mm):
    """Return the expected blobness: smoothing adds variances, and the peak curvature is height / variance."""
    responses = []
    for sigma in (2, 8**0.5, 4, 32**0.5, 8):
        variances = np.square(widths_mm) + sigma**2
        curvatures = np.prod(widths_mm / np.sqrt(variances)) / variances
        responses.append(sigma**2 * curvatures.min() ** 2 / curvatures.max())
    return max(responses)


@pytest.mark.parametrize("rotation_deg", [0, 40])
@pytest.mark.parametrize("widths_mm", [(4, 4, 4), (8, 8, 8), (4, 6, 9)])
def test_blobness_matches_analytic_response_for_rotated_gaussian(widths_mm, rotation_deg):
    response = compute_blobness(create_gaussian_blob(widths_mm, rotation_deg), CENTRE_BOX).item()
    assert response == pytest.approx(compute_analytic_response(widths_mm), rel=0.08)  # Slices are 2 mm apart.


@pytest.mark.parametrize("widths_mm", [(4, 4, np.inf), (4, np.inf, np.inf)])
def test_blobness_is_zero_for_lines_and_planes(widths_mm):
    assert compute_blobness(create_gaussian_blob(widths_mm)).max() < 1e-6


def test_blobness_responds_only_to_requested_polarity():
    bright_blob = create_gaussian_blob((5, 5, 5))
    dark_blob = bright_blob.with_voxels(1000 - bright_blob.voxels)
    assert compute_blobness(dark_blob, CENTRE_BOX, is_dark=True).item() == pytest.approx(
        compute_analytic_response((5, 5, 5)), rel=0.05
    )
    assert (
        compute_blobness(dark_blob, CENTRE_BOX).item()
        == compute_blobness(bright_blob, CENTRE_BOX, is_dark=True).item()
        == 0
    )
