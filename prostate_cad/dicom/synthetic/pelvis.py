"""A male pelvis modelled with ellipsoids, in LPS millimetres from the centre of the gland."""

from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from prostate_cad.imaging.volume import Array, Grid, Volume

Side = Literal["left", "right"]

GLAND_CENTRE_LPS = (6.0, 12.0, -20.0)
"""Offset from the isocentre, as in real studies."""
LESION_RADII_MM = (7.0, 5.5, 6.0)


@dataclass(frozen=True)
class Tissue:
    t2_signal: float
    texture_strength: float
    """Relative amplitude of the texture."""
    water_signal: float
    """Fat-suppressed signal without diffusion weighting."""
    adc: float
    """Apparent diffusion coefficient, in 1e-6 mm2/s."""
    t1_s: float
    ktrans_per_min: float
    ve: float = 0.3


FAT = Tissue(520, 0.07, 25, 300, 0.38, 0.005)
MUSCLE = Tissue(70, 0.25, 70, 1300, 1.4, 0.05, 0.12)
MARROW = Tissue(330, 0.18, 30, 400, 0.55, 0.02)
FIBROUS_TISSUE = Tissue(45, 0.2, 30, 900, 1.0, 0.02)
ORGAN_WALL = Tissue(140, 0.22, 130, 1350, 1.3, 0.1)
URINE = Tissue(620, 0.02, 600, 2900, 3.0, 0.0)
SEMINAL_VESICLE = Tissue(400, 0.4, 330, 1900, 1.7, 0.08)
PZ_TISSUE = Tissue(460, 0.17, 330, 1750, 1.6, 0.12)
TZ_TISSUE = Tissue(260, 0.3, 270, 1380, 1.45, 0.22)
LESION = Tissue(150, 0.08, 300, 680, 1.4, 0.7)
TISSUES = (FAT, MUSCLE, MARROW, FIBROUS_TISSUE, ORGAN_WALL, URINE, SEMINAL_VESICLE, PZ_TISSUE, TZ_TISSUE, LESION)


def get_lesion_centre_lps(side: Side) -> Array:
    """Return the lesion centre, in the peripheral zone at mid-gland."""
    return np.asarray(np.add(GLAND_CENTRE_LPS, (13.0 if side == "left" else -13.0, 10.0, 0.0)))


def generate_smooth_noise(grid: Grid, scale_mm: float, seed: int) -> Array:
    """Return a random field that is fixed in patient coordinates, with a standard deviation near 1."""
    shape = tuple(int(extent_mm / scale_mm) + 2 for extent_mm in (130, 200, 200))
    coarse_grid = Grid.create_axial(shape, [scale_mm] * 3).with_spacing([scale_mm] * 3, shape, GLAND_CENTRE_LPS)
    values = np.random.default_rng([seed, round(scale_mm * 10)]).normal(0, 1.8, shape)
    return Volume(values.astype(np.float32), coarse_grid).resample(grid).voxels


def generate_tissue_labels(grid: Grid, lesion_side: Side | None, seed: int) -> Array:
    """Return each voxel's index in `TISSUES`."""
    indices = np.moveaxis(np.indices(grid.shape, np.float32), 0, -1)
    signed_x, y, z = np.moveaxis(grid.to_position_lps(indices) - GLAND_CENTRE_LPS, -1, 0).astype("f4")
    x = np.abs(signed_x)
    roughness_mm = 0.6 * generate_smooth_noise(grid, 9.0, seed)
    tissue_labels = np.zeros(grid.shape, np.uint8)

    def compute_depth_mm(*offsets_and_radii: tuple[Array, Array | float]) -> Array:
        """Return each voxel's approximate signed depth inside an ellipsoid."""
        normalized_distance = np.sqrt(sum((offset / radius) ** 2 for offset, radius in offsets_and_radii))
        min_radius_mm = reduce(np.minimum, (radius for _, radius in offsets_and_radii))
        return np.asarray((1 - normalized_distance) * min_radius_mm + roughness_mm)

    def fill_region(depth_mm: Array, inner_tissue: Tissue, rim_tissue: Tissue = FAT, rim_mm: float = 0.0) -> None:
        tissue_labels[depth_mm > -rim_mm] = TISSUES.index(rim_tissue)
        tissue_labels[depth_mm > 0] = TISSUES.index(inner_tissue)

    fill_region(compute_depth_mm((x - 58, 46), (y - 70, 15)), MUSCLE)  # Gluteus.
    fill_region(compute_depth_mm((x, 40), (y + 66, 5), (z - 25, 35)), MUSCLE)  # Rectus.
    fill_region(compute_depth_mm((x - 62, 34), (y + 8, 38), (z + 30, 30)), MUSCLE)  # Adductors.
    fill_region(compute_depth_mm((x - 40 - 0.25 * y, 10), (y - 8, 38)), MUSCLE)  # Obturator internus.
    fill_region(compute_depth_mm((x - 62, 12), (y - 36, 16)), MARROW, FIBROUS_TISSUE, 2)  # Ischium.
    fill_region(compute_depth_mm((x - 80, 23), (y + 2, 23), (z - 16, 23)), MARROW, FIBROUS_TISSUE, 3)  # Femoral head.
    # Pubis.
    fill_region(compute_depth_mm((x - 22, 20), (y + 50 - 0.4 * x, 9), (z + 10, 20)), MARROW, FIBROUS_TISSUE, 2)
    fill_region(compute_depth_mm((x - 70, 5), (y + 50, 5)), FIBROUS_TISSUE, ORGAN_WALL, 1.5)  # Femoral vessels.

    # The levator ani is conical: thin beside the base, and solid below the apex.
    levator_radius_mm = np.clip(30 + 0.55 * z, 14, 32) * np.clip(1 - (y - 5) / 70, 0.3, 1)
    levator_depth_mm = compute_depth_mm((x, levator_radius_mm), (y - 10, 40))
    fill_region(np.where((z < 14) & (y > -20), levator_depth_mm, -9), MUSCLE)
    fill_region(levator_depth_mm - np.clip(2 - 0.35 * (z + 2), 2, 20), FAT)
    plexus_depth_mm = compute_depth_mm((x, 29), (y + 3, 26), (z, 24))
    vein_noise = generate_smooth_noise(grid, 3.0, seed) - 0.3
    fill_region(np.minimum(np.where(tissue_labels == TISSUES.index(FAT), plexus_depth_mm, -9), vein_noise), ORGAN_WALL)
    fill_region(compute_depth_mm((x, 7), (y - 30, 6)) + 0.08 * z, FIBROUS_TISSUE, ORGAN_WALL, 4.5)  # Rectum.
    fill_region(compute_depth_mm((x, 3), (y + 2, 3), (z + 25, 14)), TZ_TISSUE, MUSCLE, 2.5)  # Sphincter.
    fill_region(compute_depth_mm((x - 12, 14), (y - 14, 6), (z - 23, 8)), SEMINAL_VESICLE, ORGAN_WALL, 1)
    fill_region(compute_depth_mm((x, 34), (y + 32, 30), (z - 32, 21)), URINE, ORGAN_WALL, 3.5)  # Bladder.

    gland_depth_mm = compute_depth_mm((x, np.clip(24 + 0.2 * z, 18, 26)), (y, 19), (z, 19))
    fill_region(gland_depth_mm, PZ_TISSUE, ORGAN_WALL, 1.2)
    transition_depth_mm = compute_depth_mm((x, 16), (y + 6, 13), (z - 4, 17))
    fill_region(np.minimum(gland_depth_mm, transition_depth_mm), TZ_TISSUE, ORGAN_WALL, 0.8)
    # Fibromuscular stroma.
    fill_region(np.minimum(gland_depth_mm, compute_depth_mm((x, 9), (y + 18, 4.5))), ORGAN_WALL)
    # Urethra.
    fill_region(np.minimum(gland_depth_mm, compute_depth_mm((x, 1.4), (y + 1, 2)) - roughness_mm), PZ_TISSUE)
    if lesion_side:
        centre_offset_mm = get_lesion_centre_lps(lesion_side) - GLAND_CENTRE_LPS
        offsets = (signed_x - centre_offset_mm[0], y - centre_offset_mm[1], z - centre_offset_mm[2])
        lesion_depth_mm = compute_depth_mm(*zip(offsets, LESION_RADII_MM, strict=True)) - roughness_mm
        fill_region(np.minimum(gland_depth_mm, lesion_depth_mm), LESION)
    return tissue_labels
