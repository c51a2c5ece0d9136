import numpy as np
import pytest

from prostate_cad.detection.features.candidates import compute_candidate_features
from prostate_cad.imaging.volume import Grid, Volume

GRID = Grid.create_axial((5, 30, 50), (3.0, 1.0, 1.0))


def create_box_mask(box):
    voxels = np.zeros(GRID.shape, bool)
    voxels[box] = True
    return voxels


GLAND = Volume(create_box_mask(np.s_[:, :, 4:40]), GRID)  # Not centred in the grid.
LESION_MASK = create_box_mask(np.s_[2, 10:14, 10:16])


def compute_feature_row(lesion_mask=LESION_MASK, **maps):
    table = compute_candidate_features({"t2": np.ones(GRID.shape), **maps}, GLAND, [lesion_mask])
    return {name: float(values[0]) for name, values in table.items()}


def test_statistics_use_low_percentile_for_adc_and_high_for_ktrans():
    values = np.zeros(GRID.shape)
    values[2, 10:14] = np.array([100, 200, 300, 400])[:, None]
    row = compute_feature_row(adc=values, ktrans=values)
    assert row["adc_mean"] == 250
    assert row["adc_std"] == pytest.approx(12_500**0.5)
    assert (row["adc_p25"], row["ktrans_p75"]) == (175, 325)
    assert {name for name in row if name.startswith("t2")} == {"t2_mean", "t2_std"}


def test_contrast_uses_3_mm_in_plane_rim():
    adc = np.full(GRID.shape, 9000.0)
    adc[2, 7:17, 7:19], adc[LESION_MASK] = 1590, 790
    assert compute_feature_row(adc=adc)["adc_contrast"] == pytest.approx(0.5)


def test_symmetry_mirrors_about_gland_midline():
    adc = np.full(GRID.shape, 9000.0)
    adc[2, 10:14, 28:34], adc[LESION_MASK] = 1990, 490
    assert compute_feature_row(adc=adc)["adc_symmetry"] == pytest.approx(0.25)


def test_shape_features_match_analytic_values_for_cuboid():
    row = compute_feature_row()
    assert row["volume_ml"] == pytest.approx(0.072)
    assert row["compactness"] == pytest.approx(1)
    assert row["sphericity"] == pytest.approx(4 / 3 * np.pi * 3**3 / 72)


def test_compactness_is_three_quarters_for_l_shape():
    assert compute_feature_row(LESION_MASK & ~create_box_mask(np.s_[2, 12:, 13:]))["compactness"] == pytest.approx(0.75)


def test_candidate_features_are_finite_for_zero_maps_and_empty_rim():
    row = compute_feature_row(create_box_mask(np.s_[:]), ktrans=np.zeros(GRID.shape), likelihood=np.zeros(GRID.shape))
    assert np.isfinite(list(row.values())).all()
