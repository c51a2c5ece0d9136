import numpy as np
import pytest

from prostate_cad.imaging.registration.correlation import compute_ncc


def test_compute_ncc_equals_weighted_cosine_similarity_at_each_offset():
    rng = np.random.default_rng(0)
    moving_image, weight = rng.normal(size=(2, 7, 9, 11)), rng.random((4, 5, 6))
    fixed_image = 3 * moving_image[:, 1:5, 4:9, 2:8]
    scores = compute_ncc(fixed_image, weight, moving_image)
    patch = moving_image[:, 3:7, :5, 5:]
    norms = np.sqrt((weight * fixed_image**2).sum() * (weight * patch**2).sum())
    assert scores.shape == (4, 5, 6)
    assert scores[1, 4, 2] == pytest.approx(1)
    assert scores[3, 0, 5] == pytest.approx((weight * fixed_image * patch).sum() / norms)
