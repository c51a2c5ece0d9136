import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from prostate_cad.errors import UnreadableFileError
from prostate_cad.imaging.volume import Grid, Volume, get_bounding_box, read_volume


@st.composite
def generate_volumes(draw):
    """Generate oblique, anisotropic volumes with any axis order and direction."""
    rotation = Rotation.from_rotvec(draw(st.tuples(*[st.floats(-0.35, 0.35)] * 3))).as_matrix()
    order = draw(st.permutations(range(3)))
    signs = np.array(draw(st.tuples(*[st.sampled_from([-1, 1])] * 3)))
    steps = rotation[order] * signs[:, None] * [[3.0], [0.7], [0.5]]
    grid = Grid((4, 5, 6), np.array([10.0, -20.0, 30.0]), steps)
    return Volume(np.arange(1, 121, dtype=np.float32).reshape(grid.shape), grid)


def get_voxel_positions(volume):
    return volume.grid.to_position_lps(np.argwhere(volume.voxels))


@given(generate_volumes())
def test_to_position_lps_matches_itk(volume):
    expected_position_lps = volume.to_itk().TransformIndexToPhysicalPoint((5, 3, 1))
    assert volume.grid.to_position_lps((1, 3, 5)) == pytest.approx(expected_position_lps)


@given(generate_volumes())
def test_to_canonical_preserves_voxel_positions(volume):
    canonical_volume = volume.to_canonical()
    assert (canonical_volume.sample_nearest(get_voxel_positions(volume)) == volume.voxels.ravel()).all()
    assert (np.abs(canonical_volume.grid.axes_lps).argmax(axis=1) == [2, 1, 0]).all()
    assert (canonical_volume.grid.axes_lps[:, ::-1].diagonal() > 0).all()


@given(generate_volumes())
def test_pad_to_grid_restores_position_of_canonical_crop(volume):
    cropped_volume = volume.to_canonical().crop((slice(1, 3), slice(0, 2), slice(2, 4)))
    padded_voxels = cropped_volume.pad_to_grid(volume.grid).voxels
    assert np.count_nonzero(padded_voxels) == 8
    assert (padded_voxels[padded_voxels > 0] == volume.voxels[padded_voxels > 0]).all()


@given(volume=generate_volumes())
def test_write_and_read_volume_preserve_geometry(volume, tmp_path_factory):
    path = tmp_path_factory.mktemp("volume") / "image.nii.gz"
    volume.write(path)
    assert get_voxel_positions(read_volume(path)) == pytest.approx(get_voxel_positions(volume), abs=1e-3)


def test_get_bounding_box_clips_margin_to_grid():
    mask = np.zeros((5, 9, 9), bool)
    mask[2, 1, 4:6] = True
    box = get_bounding_box(Volume(mask, Grid.create_axial(mask.shape, (3, 1, 0.5))), margin_mm=2)
    assert box == (slice(1, 4), slice(0, 4), slice(0, 9))


def test_read_volume_names_file_in_error_for_non_volume(tmp_path):
    (tmp_path / "text.nii.gz").write_text("not an image")
    sitk.WriteImage(sitk.Image(4, 4, sitk.sitkUInt8), tmp_path / "flat.mha")
    for name in ("text.nii.gz", "flat.mha"):
        with pytest.raises(UnreadableFileError, match=name):
            read_volume(tmp_path / name)
