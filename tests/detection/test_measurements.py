import numpy as np
import pytest

from prostate_cad.detection.measurements import measure_candidate, measure_gland
from prostate_cad.imaging.volume import Grid, Volume

GRID = Grid.create_axial((21, 101, 141), (3, 0.5, 0.5), (-5, -25, -30))
CENTRE_LPS = np.array([30.0, 0.0, 0.0])  # 30 mm left of the scanner's centre line.
OFFSETS_MM = GRID.to_position_lps(np.moveaxis(np.indices(GRID.shape), 0, -1)) - CENTRE_LPS


def create_ellipsoid_mask(radii_mm, offset_mm=(0, 0, 0)):
    return (((OFFSETS_MM - offset_mm) / radii_mm) ** 2).sum(axis=-1) <= 1


GLAND_MASK = create_ellipsoid_mask((25, 20, 23))
ZONES = Volume((GLAND_MASK * (1 + create_ellipsoid_mask((16, 16, 23), (0, -6, 0)))).astype(np.uint8), GRID)


def measure_candidate_at(offset_mm, radii_mm=(3, 3, 3), value_maps=None):
    mask = Volume(create_ellipsoid_mask(radii_mm, offset_mm), GRID)
    gland = measure_gland(ZONES)
    return measure_candidate(1, 0.5, CENTRE_LPS + offset_mm, mask, ZONES, gland, GRID, value_maps or {})


def test_measure_gland_returns_volume_and_diameters_of_ellipsoid():
    gland = measure_gland(ZONES)
    assert gland.volume_ml == pytest.approx(4 / 3 * np.pi * 2.5 * 2.0 * 2.3, rel=0.02)
    assert (gland.width_mm, gland.depth_mm, gland.length_mm) == pytest.approx((50, 40, 46), abs=1.1)


@pytest.mark.parametrize(
    ("left_offset_mm", "side"), [(-12, "right"), (-2.1, "right"), (-1.9, "midline"), (1.9, "midline"), (2.1, "left")]
)
def test_measure_candidate_classifies_side_relative_to_gland_midline(left_offset_mm, side):
    assert measure_candidate_at((left_offset_mm, 14, 0)).side == side


@pytest.mark.parametrize(
    ("offset_mm", "zone", "sector"),
    [
        ((17, 10, 0), "peripheral", "left mid PZpl"),
        ((-5, 16, 0), "peripheral", "right mid PZpm"),
        ((-21, -5, 0), "peripheral", "right mid PZa"),
        ((8, -7, -12), "transition", "left apex TZa"),
        ((-6, 3, 9), "transition", "right base TZp"),
        ((3, 14, 12), "peripheral", "left base CZ"),
        ((3, -17, 0), "transition", "left mid AS"),
        ((23, 18, 0), "peripheral", "left mid PZpl"),  # Entirely outside the capsule.
    ],
)
def test_measure_candidate_classifies_zone_and_sector(offset_mm, zone, sector):
    candidate = measure_candidate_at(offset_mm)
    assert (candidate.zone, candidate.sector) == (zone, sector)


def test_measure_candidate_returns_size_slice_and_mean_adc_excluding_masked_voxels():
    adc = Volume(np.where(OFFSETS_MM[..., 0] > 0, 800.0, 0.0), GRID)
    candidate = measure_candidate_at((0, 0, 3), (8, 4, 5), {"adc_mean": adc})
    assert candidate.long_axis_mm == pytest.approx(16, abs=0.6)
    assert candidate.volume_ml == pytest.approx(4 / 3 * np.pi * 0.8 * 0.4 * 0.5, rel=0.05)
    assert (candidate.slice, candidate.adc_mean) == (12, 800)
