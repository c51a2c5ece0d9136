"""Voxel arrays with geometry. ITK's (x, y, z) order is confined to this module; others use z, y, x."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from prostate_cad.errors import UnreadableFileError

if TYPE_CHECKING:  # Imported lazily: SimpleITK would add 95 MiB to the gateway.
    import SimpleITK as sitk

Array = NDArray[Any]
Box = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Grid:
    """Voxel centre positions in the patient coordinate system (LPS, mm)."""

    shape: tuple[int, ...]
    origin_lps: Array
    steps_lps: Array
    """Three rows: the displacement from one voxel to the next along z, y and x."""

    @classmethod
    def create_axial(cls, shape: tuple[int, ...], spacing_mm: ArrayLike, origin_lps: ArrayLike = (0, 0, 0)) -> Self:
        """Create a grid whose z, y and x axes point superior, posterior and left."""
        steps = np.diag(np.asarray(spacing_mm, float))[:, ::-1]
        return cls(shape, np.asarray(origin_lps, float), steps)

    @classmethod
    def from_itk(cls, image: sitk.Image) -> Self:
        """Return the grid of the first three axes of `image`."""
        dimension = image.GetDimension()
        direction = np.reshape(image.GetDirection(), (dimension, dimension))[:3, :3]
        steps = (direction * image.GetSpacing()[:3]).T[::-1]
        return cls(image.GetSize()[2::-1], np.array(image.GetOrigin()[:3]), steps)

    @property
    def spacing_mm(self) -> Array:
        return np.asarray(np.linalg.norm(self.steps_lps, axis=1))

    @property
    def axes_lps(self) -> Array:
        """Three rows: the unit directions of z, y and x."""
        return np.asarray(self.steps_lps / self.spacing_mm[:, None])

    @property
    def voxel_ml(self) -> float:
        return abs(float(np.linalg.det(self.steps_lps))) / 1000

    @property
    def centre_lps(self) -> Array:
        return self.to_position_lps((np.array(self.shape) - 1) / 2)

    def to_position_lps(self, index_zyx: ArrayLike) -> Array:
        """Convert integer or fractional indices, with (z, y, x) on the last axis, to positions."""
        return np.asarray(self.origin_lps + np.asarray(index_zyx) @ self.steps_lps)

    def to_index_zyx(self, position_lps: ArrayLike) -> Array:
        """Convert positions, with (L, P, S) on the last axis, to fractional indices."""
        offset = np.asarray(position_lps) - self.origin_lps
        return np.asarray(offset @ np.linalg.inv(self.steps_lps))

    def contains(self, position_lps: ArrayLike) -> Array:
        index = self.to_index_zyx(position_lps)
        return np.asarray(((index >= -0.5) & (index < np.array(self.shape) - 0.5)).all(axis=-1))

    def crop(self, box: Box) -> Grid:
        ranges = [range(size)[axis_slice] for size, axis_slice in zip(self.shape, box, strict=True)]
        return Grid(
            tuple(len(indices) for indices in ranges),
            self.to_position_lps([indices.start for indices in ranges]),
            self.steps_lps * np.array([[indices.step] for indices in ranges]),
        )

    def with_spacing(
        self, spacing_mm: ArrayLike, shape: tuple[int, ...] | None = None, centre_lps: ArrayLike | None = None
    ) -> Grid:
        """Return a grid with the same axes and, by default, the same centre and extent."""
        spacing = np.asarray(spacing_mm, float)
        if shape is None:
            sizes = np.rint(self.spacing_mm * self.shape / spacing)
            shape = tuple(max(int(size), 1) for size in sizes)
        steps = self.axes_lps * spacing[:, None]
        centre = self.centre_lps if centre_lps is None else np.asarray(centre_lps, float)
        return Grid(shape, centre - (np.array(shape) - 1) / 2 @ steps, steps)

    def to_itk_geometry(self) -> tuple[list[float], list[float], list[float]]:
        """Return the origin, spacing and direction in ITK's order."""
        direction = self.axes_lps[::-1].T.ravel()
        return self.origin_lps.tolist(), self.spacing_mm[::-1].tolist(), direction.tolist()


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: Array
    grid: Grid

    @classmethod
    def from_itk(cls, image: sitk.Image) -> Self:
        import SimpleITK as sitk

        return cls(sitk.GetArrayFromImage(image), Grid.from_itk(image))

    def to_itk(self) -> sitk.Image:
        import SimpleITK as sitk

        voxels = self.voxels.astype(np.uint8) if self.voxels.dtype == bool else self.voxels
        image = sitk.GetImageFromArray(voxels)
        origin, spacing, direction = self.grid.to_itk_geometry()
        image.SetOrigin(origin)
        image.SetSpacing(spacing)
        image.SetDirection(direction)
        return image

    def with_voxels(self, voxels: Array) -> Volume:
        return Volume(voxels, self.grid)

    def crop(self, box: Box) -> Volume:
        return Volume(self.voxels[box], self.grid.crop(box))

    def translate(self, shift_lps: Array) -> Volume:
        return Volume(self.voxels, replace(self.grid, origin_lps=self.grid.origin_lps + shift_lps))

    def sample_nearest(self, positions_lps: Array) -> Array:
        """Return the value of the voxel nearest to each row of `positions_lps`; 0 outside the grid."""
        indices = np.rint(self.grid.to_index_zyx(positions_lps)).astype(int)
        clipped_indices = np.clip(indices, 0, np.array(self.grid.shape) - 1)
        return np.where((indices == clipped_indices).all(axis=1), self.voxels[tuple(clipped_indices.T)], 0)

    def pad_to_grid(self, grid: Grid) -> Volume:
        """Zero-pad to `grid`. This volume must be a crop of `grid` in canonical orientation."""
        voxels = np.zeros(grid.shape, self.voxels.dtype)
        canonical_view = Volume(voxels, grid).to_canonical()  # A view: writes modify `voxels`.
        start_index = np.rint(canonical_view.grid.to_index_zyx(self.grid.origin_lps)).astype(int)
        canonical_view.voxels[tuple(map(slice, start_index, start_index + self.grid.shape))] = self.voxels
        return Volume(voxels, grid)

    def to_canonical(self) -> Volume:
        """Flip and transpose the voxels so that z, y and x are nearest to S, P and L."""
        axes_spl = self.grid.axes_lps[:, ::-1]
        axis_orders = ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))
        order = list(max(axis_orders, key=lambda order: np.abs(axes_spl[list(order)]).trace()))
        voxels = self.voxels.transpose(order)
        transposed_volume = Volume(voxels, Grid(voxels.shape, self.grid.origin_lps, self.grid.steps_lps[order]))
        signs = axes_spl[order].diagonal()
        return transposed_volume.crop(tuple(slice(None, None, 1 if sign > 0 else -1) for sign in signs))

    def resample(
        self, grid: Grid, *, nearest: bool = False, fill_value: float = 0.0, transform: sitk.Transform | None = None
    ) -> Volume:
        """Resample on `grid`: linearly to float32 or, if `nearest`, by nearest neighbour in the same dtype.

        `transform` maps positions on `grid` to positions in this volume.
        """
        import SimpleITK as sitk

        image = self.to_itk()
        resampled_image = sitk.Resample(
            image,
            [int(size) for size in grid.shape[::-1]],
            sitk.Transform() if transform is None else transform,
            sitk.sitkNearestNeighbor if nearest else sitk.sitkLinear,
            *grid.to_itk_geometry(),
            fill_value,
            image.GetPixelID() if nearest else sitk.sitkFloat32,
        )
        voxels = sitk.GetArrayFromImage(resampled_image)
        return Volume(voxels.astype(self.voxels.dtype, copy=False) if nearest else voxels, grid)

    def write(self, path: Path) -> None:
        import SimpleITK as sitk

        sitk.WriteImage(self.to_itk(), path, useCompression=True)


def read_frames(path: Path) -> list[Volume]:
    """Read the volumes of a 3-D or 4-D image file, such as NIfTI, MetaImage or NRRD."""
    import SimpleITK as sitk

    try:
        image = sitk.ReadImage(path)
    except RuntimeError as error:
        raise UnreadableFileError(f"{path.name} cannot be read as an image file.") from error
    dimension, channel_count = image.GetDimension(), image.GetNumberOfComponentsPerPixel()
    if dimension not in (3, 4) or channel_count != 1:
        raise UnreadableFileError(f"{path.name} is not a scalar 3-D or 4-D image ({dimension}-D, {channel_count=}).")
    grid = Grid.from_itk(image)
    # Some tools write NaN for a masked voxel; scanners and this package use 0.
    voxels = np.nan_to_num(sitk.GetArrayFromImage(image), copy=False, posinf=0, neginf=0)
    return [Volume(frame, grid) for frame in voxels.reshape(-1, *grid.shape)]


def read_volume(path: Path) -> Volume:
    frames = read_frames(path)
    if len(frames) != 1:
        raise UnreadableFileError(f"{path.name} contains {len(frames)} volumes where one is expected.")
    return frames[0]


def get_bounding_box(mask: Volume, margin_mm: ArrayLike = 0.0) -> Box:
    """Return the bounding box of the non-zero voxels plus `margin_mm`, clipped to the grid."""
    margins = np.ceil(np.asarray(margin_mm) / mask.grid.spacing_mm - 1e-3).astype(int)
    box = []
    for axis, margin in enumerate(margins.tolist()):
        other_axes = tuple(other_axis for other_axis in range(3) if other_axis != axis)
        first_index, last_index = np.flatnonzero(mask.voxels.any(axis=other_axes))[[0, -1]].tolist()
        box.append(slice(max(first_index - margin, 0), min(last_index + margin + 1, mask.grid.shape[axis])))
    return tuple(box)
