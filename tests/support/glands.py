"""Real and synthetic glands for the segmentation tests."""

from types import SimpleNamespace

import numpy as np

from prostate_cad.detection.model.bundle import get_default_bundle_directory
from prostate_cad.detection.segmentation.network import GlandNetwork
from prostate_cad.imaging.volume import Grid, Volume, read_volume


def load_default_network():
    return GlandNetwork.load(get_default_bundle_directory() / GlandNetwork.FILE_NAME)


def load_real_example(real_data_directory, patient):
    """Load the T2 of `patient` in canonical orientation, and the zones on its grid."""
    t2 = read_volume(real_data_directory / "cases" / patient / "t2.nii.gz").to_canonical()
    zones = read_volume(real_data_directory / "cases" / patient / "zones.nii.gz")
    return SimpleNamespace(patient=patient, t2=t2, zones=zones.resample(t2.grid, nearest=True))


def create_synthetic_example(seed):
    """Create an ellipsoid with a bright posterior zone. `seed` determines its size and position."""
    rng = np.random.default_rng(seed)
    grid = Grid.create_axial((14, 48, 48), (3, 1.5, 1.5))
    positions_lps = grid.to_position_lps(np.moveaxis(np.indices(grid.shape), 0, -1)) - grid.centre_lps
    offsets = (positions_lps - rng.uniform(-3, 3, 3)) / rng.uniform(13, 18, 3)
    gland_mask = np.linalg.norm(offsets, axis=-1) < 1
    transition_mask = np.linalg.norm(offsets + np.array([0, 0.25, 0]), axis=-1) < 0.7
    zones = (gland_mask * (1 + transition_mask)).astype(np.uint8)
    voxels = np.array([100, 400, 230])[zones] + rng.normal(0, 15, grid.shape)
    t2 = Volume(np.abs(voxels).astype(np.float32), grid)
    return SimpleNamespace(patient=f"synthetic-{seed}", t2=t2, zones=Volume(zones, grid))
