from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from skimage.color import rgb2lab
from skimage.draw import polygon2mask

from prostate_cad.imaging.scan import Role
from prostate_cad.imaging.volume import Volume
from prostate_cad.rendering import style
from prostate_cad.rendering.contours import find_contours_yx
from prostate_cad.rendering.pages import render_summary_page
from prostate_cad.rendering.sectors import WIDTH_PX, render_sector_diagram
from prostate_cad.rendering.slices import SliceRenderer, _crop_to_grid, _interpolate_volume
from tests.support.results import (
    CANDIDATES,
    ORIENTATIONS,
    create_blank_t2,
    create_candidate,
    create_maps,
    create_result,
)


def compute_centroid_xy(mask):
    return np.argwhere(mask).mean(axis=0)[::-1]


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_slice_renderer_uses_radiological_convention_for_any_orientation(orientation):
    candidate = create_candidate(1, (14, 9, 8.75), "left", "peripheral", "left base PZpl")
    renderer = SliceRenderer(create_maps(create_blank_t2(ORIENTATIONS[orientation], (0, 0, 0)), [candidate]))
    # 20 slices of 2.5 mm are centred on the gland, and 80 mm are rendered as 320 pixels.
    assert [slice_number for slice_number in range(1, 21) if renderer.get_ranks(slice_number)] == [13, 14, 15]
    expected_centroid_xy = pytest.approx((160 + 4 * 14, 160 + 4 * 9), abs=4)
    heatmap_image = np.asarray(renderer.render_slice(14, 320, show_heatmap=True)).astype(int)
    assert compute_centroid_xy(heatmap_image[..., 0] - heatmap_image[..., 2] > 30) == expected_centroid_xy
    adc = np.asarray(renderer.render_slice(14, 320, Role.ADC))[..., 0]
    low_adc_mask = np.zeros(adc.shape, bool)
    low_adc_mask[40:-40, 40:-40] = adc[40:-40, 40:-40] < 100
    assert compute_centroid_xy(low_adc_mask) == expected_centroid_xy


def test_render_slice_draws_r_on_left_and_l_on_right(monkeypatch):
    x_by_text = {}
    monkeypatch.setattr(
        style, "draw_text", lambda _, position, text, *args, **kwargs: x_by_text.update({text: position[0]})
    )
    SliceRenderer(create_maps(create_blank_t2())).render_slice(10, 320)
    assert x_by_text["R"] < 20 < 300 < x_by_text["L"]


@pytest.mark.parametrize(
    ("sector", "expected_column", "is_right_half", "is_anterior"),
    [("left base TZa", 0, True, True), ("right apex PZpm", 2, False, False)],
)
def test_render_sector_diagram_marks_sector_in_radiological_convention(
    sector, expected_column, is_right_half, is_anterior
):
    diagram = np.asarray(render_sector_diagram([replace(CANDIDATES[0], sector=sector)]))
    x, y = compute_centroid_xy((diagram == style.CANDIDATE_COLOUR).all(axis=-1))
    column, column_fraction = divmod(3 * x / WIDTH_PX, 1)
    assert (column, column_fraction > 0.5, y < len(diagram) / 2) == (expected_column, is_right_half, is_anterior)


@pytest.mark.parametrize(
    "vision_matrix",
    [
        np.eye(3),
        # Approximate protanopia and deuteranopia: red and green merge into one channel.
        [[0.11, 0.89, 0], [0.11, 0.89, 0], [0, 0, 1]],
        [[0.29, 0.71, 0], [0.29, 0.71, 0], [0, 0, 1]],
    ],
)
def test_apply_colourmap_increases_lightness_for_any_colour_vision(vision_matrix):
    linear_rgb = (style.apply_colourmap(np.linspace(0.1, 1, 10))[:, :3] / 255) ** 2.2
    lightness = rgb2lab((linear_rgb @ np.transpose(vision_matrix)) ** (1 / 2.2))[:, 0]
    assert (np.diff(lightness) > 3).all()


def test_render_summary_page_increases_height_with_warnings_and_candidates():
    renderer = SliceRenderer(create_maps(create_blank_t2()))
    baseline_page = render_summary_page(create_result(), renderer)
    long_warning_result = create_result(warnings=("A long warning. " * 40,))
    five_candidate_result = create_result((*CANDIDATES, *(replace(CANDIDATES[0], rank=rank) for rank in (4, 5))))
    assert render_summary_page(long_warning_result, renderer).height > baseline_page.height + 60
    assert render_summary_page(five_candidate_result, renderer).height > baseline_page.height + 250


@given(arrays(bool, (6, 7)))
def test_find_contours_yx_encloses_mask_exactly_with_holes_and_at_edges(mask):
    enclosed_mask = np.zeros_like(mask)
    for contour in find_contours_yx(mask):
        enclosed_mask ^= polygon2mask(mask.shape, contour)
    assert np.array_equal(enclosed_mask, mask)


def test_interpolate_volume_matches_itk_with_partial_coverage():
    view_grid = create_blank_t2().grid
    grid = create_blank_t2(ORIENTATIONS["transposed"], (3, 9, -20)).grid.with_spacing((4.1, 2.3, 1.9), (6, 20, 25))
    image = Volume(np.random.default_rng(0).uniform(1, 2, grid.shape).astype(np.float32), grid)

    expected_voxels = image.resample(view_grid).voxels

    assert 0.1 < (expected_voxels > 0).mean() < 0.9
    positions_lps = view_grid.to_position_lps(np.indices(view_grid.shape).reshape(3, -1).T)
    np.testing.assert_allclose(_interpolate_volume(image, positions_lps), expected_voxels.ravel(), atol=1e-5)


@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_crop_to_grid_matches_itk_when_grid_exceeds_volume(orientation):
    grid = create_blank_t2(ORIENTATIONS[orientation]).grid
    image = Volume(np.random.default_rng(0).uniform(1, 2, grid.shape), grid)
    canonical_grid = image.to_canonical().grid
    view_grid = replace(canonical_grid, origin_lps=canonical_grid.to_position_lps([0, -7, 11]))

    assert np.array_equal(_crop_to_grid(image, view_grid).voxels, image.resample(view_grid, nearest=True).voxels)
