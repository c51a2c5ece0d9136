import numpy as np
import pytest
from scipy import ndimage

from prostate_cad.imaging.registration.deformable import (
    RegistrationStage,
    build_local_mi_gradient,
    invert_mapping,
    refine_mapping,
    warp_channels,
)

SHAPE = (16, 48, 48)
SPACING_MM = np.array([3.0, 1.5, 1.5])
INTERIOR_BOX = np.s_[:, 4:-4, 8:-8, 8:-8]
IDENTITY_MAPPING = np.indices(SHAPE, np.float32)


def create_warp():
    _, y, x = IDENTITY_MAPPING
    return IDENTITY_MAPPING + np.stack([0 * y + 0.3, 1.5 * np.sin(x / 12), 0.05 * (y - 24) + 1])


def test_warp_channels_matches_scipy_inside_and_outside_bounds():
    rng = np.random.default_rng(0)
    image, points = rng.random((4, 5, 6)), rng.uniform(-2, 7, (3, 2, 10, 10))
    expected_values = ndimage.map_coordinates(image, points, order=1, mode="nearest")
    assert warp_channels(image[None], points)[0] == pytest.approx(expected_values, abs=3e-3)


def test_invert_mapping_composes_to_identity():
    assert (
        np.abs(warp_channels(create_warp(), invert_mapping(create_warp(), IDENTITY_MAPPING)) - IDENTITY_MAPPING)[
            INTERIOR_BOX
        ].max()
        < 0.01
    )


def test_refine_mapping_recovers_known_warp_with_locally_inverted_contrast():
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), (1.2, 2.5, 2.5))
    moving_image = 0.5 + texture / texture.std() / 6
    fixed_image = ndimage.map_coordinates(moving_image, create_warp(), order=1, mode="nearest")
    fixed_image[..., 24:] = 1 - fixed_image[..., 24:]
    compute_similarity_gradient = build_local_mi_gradient(fixed_image, np.ones(SHAPE), SPACING_MM)
    mapping = IDENTITY_MAPPING
    for stage in (RegistrationStage(None, 15, 1.0), RegistrationStage(24.0, 20, 1.5)):
        mapping = refine_mapping(
            compute_similarity_gradient, np.stack([moving_image, np.ones(SHAPE)]), mapping, SPACING_MM, stage
        )
    initial_errors, final_errors = (
        np.linalg.norm((estimate - create_warp())[INTERIOR_BOX], axis=0) for estimate in (IDENTITY_MAPPING, mapping)
    )
    assert final_errors.mean() < initial_errors.mean() / 3
