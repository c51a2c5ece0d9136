import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from prostate_cad.imaging.registration.affine import align_to_t2
from prostate_cad.imaging.volume import Grid, Volume, get_bounding_box
from tests.support.glands import load_real_example


def test_align_to_t2_recovers_known_affine_motion_across_contrasts(real_data_directory):
    example = load_real_example(real_data_directory, "ProstateX-0012")
    t2 = example.t2.crop(get_bounding_box(example.zones, 12))
    header_grid = t2.grid.with_spacing((3.5, 1.5, 1.5))
    matrix, centre = 1.02 * Rotation.from_rotvec([0, 0, 0.05]).as_matrix(), header_grid.centre_lps
    origin = centre + (header_grid.origin_lps - centre) @ matrix + (1.5, -1.0, 1.0)
    true_grid = Grid(header_grid.shape, origin, header_grid.steps_lps @ matrix)
    smoothed_t2 = t2.with_voxels(ndimage.gaussian_filter(t2.voxels.astype(float), (0, 1, 1)))
    frame = Volume(np.exp(-smoothed_t2.resample(true_grid).voxels / 300), header_grid)

    registered_grid = align_to_t2(frame, t2, example.zones)

    gland_indices = np.argwhere(example.zones.resample(true_grid, nearest=True).voxels)
    initial_error_mm, final_error_mm = (
        np.linalg.norm(grid.to_position_lps(gland_indices) - true_grid.to_position_lps(gland_indices), axis=1).mean()
        for grid in (header_grid, registered_grid)
    )
    assert initial_error_mm > 2
    assert final_error_mm < 0.5
