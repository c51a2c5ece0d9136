"""The file of a result's maps, whose array keys are a stored format. Cropping avoids the cost of compression."""

from dataclasses import fields
from pathlib import Path

import numpy as np

from prostate_cad.imaging.volume import Array, Box, Grid, Volume, get_bounding_box
from prostate_cad.rendering.slices import compute_field_of_view
from prostate_cad.results.findings import ResultMaps

# Interpolation at the edge of a rendered image reads one voxel beyond the field of view.
_MARGIN_VOXELS = 1
_IMAGE_NAMES = ("t2", "adc", "high_b")


def save_maps(maps: ResultMaps, path: Path) -> None:
    """Save labels and likelihood losslessly, and the images cropped to the rendered field of view."""
    view_grid = compute_field_of_view(maps.zones)
    arrays: dict[str, Array] = {}
    for name in (field.name for field in fields(ResultMaps)):
        if (volume := getattr(maps, name)) is not None:
            box = (
                _compute_enclosing_box(view_grid, volume.grid) if name in _IMAGE_NAMES else _compute_nonzero_box(volume)
            )
            arrays[name] = volume.voxels[box]
            arrays[f"{name}_place"] = np.array([volume.grid.shape, [axis_slice.start for axis_slice in box]])
            arrays[f"{name}_grid"] = np.array([volume.grid.origin_lps, *volume.grid.steps_lps])
    np.savez(path, allow_pickle=False, **arrays)


def load_maps(path: Path) -> ResultMaps:
    with np.load(path) as arrays:

        def load_volume(name: str) -> Volume:
            cropped_voxels, geometry = arrays[name], arrays[f"{name}_grid"]
            shape, start_index = arrays[f"{name}_place"].tolist()
            voxels = np.zeros(shape, cropped_voxels.dtype)
            voxels[tuple(map(slice, start_index, np.add(start_index, cropped_voxels.shape)))] = cropped_voxels
            return Volume(voxels, Grid(tuple(shape), geometry[0], geometry[1:]))

        return ResultMaps(
            t2=load_volume("t2"),
            zones=load_volume("zones"),
            candidates=load_volume("candidates"),
            likelihood=load_volume("likelihood"),
            adc=load_volume("adc") if "adc" in arrays else None,
            high_b=load_volume("high_b") if "high_b" in arrays else None,
        )


def _compute_nonzero_box(volume: Volume) -> Box:
    return get_bounding_box(volume) if volume.voxels.any() else (slice(0, 0),) * 3


def _compute_enclosing_box(view_grid: Grid, grid: Grid) -> Box:
    corners = np.array(list(np.ndindex(2, 2, 2))) * (np.array(view_grid.shape) - 1)
    indices = grid.to_index_zyx(view_grid.to_position_lps(corners))
    starts = np.clip(np.floor(indices.min(axis=0)) - _MARGIN_VOXELS, 0, grid.shape)
    stops = np.clip(np.ceil(indices.max(axis=0)) + _MARGIN_VOXELS + 1, 0, grid.shape)
    return tuple(map(slice, starts.astype(int).tolist(), stops.astype(int).tolist()))
