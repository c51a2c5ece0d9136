"""Image geometry, derived only from position, orientation and pixel spacing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np

from prostate_cad.dicom.parsing.header import Frame, Header, Instance, Vector
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.volume import Array, Grid

T = TypeVar("T")

DEPTH_TOLERANCE_MM = 0.25
_CORNER_TOLERANCE_MM = 0.5
_MAX_JITTER_FRACTION = 0.2
_MAX_SHEAR_MM = 1.0
_MAX_LOOKBACK_GROUPS = 16


@dataclass(frozen=True, eq=False)
class Plane:
    """The pixel lattice of an image, without its position."""

    shape: tuple[int, int]
    steps_lps: Array
    """Two rows: the displacement to the next row, and to the next column."""

    @cached_property
    def spacing_mm(self) -> Array:
        return np.asarray(np.linalg.norm(self.steps_lps, axis=1))

    @cached_property
    def normal_lps(self) -> Array:
        normal = np.cross(self.steps_lps[1], self.steps_lps[0])
        return np.asarray(normal / np.linalg.norm(normal))

    @cached_property
    def centre_offset_lps(self) -> Array:
        """The displacement from the first pixel to the image centre."""
        return np.asarray((np.array(self.shape) - 1) / 2 @ self.steps_lps)

    @cached_property
    def canonical_plane(self) -> "Plane":
        """The same lattice, independent of any flip or transposition in storage."""
        main_axes = np.abs(self.steps_lps).argmax(axis=1)
        steps = self.steps_lps * np.sign(self.steps_lps[[0, 1], main_axes])[:, None]
        if main_axes[0] < main_axes[1]:
            return Plane(self.shape[::-1], steps[::-1])
        return Plane(self.shape, steps)

    @property
    def fov_mm(self) -> float:
        return float((self.spacing_mm * self.shape).max())

    @property
    def orientation(self) -> str:
        return ("sagittal", "coronal", "axial")[int(np.abs(self.normal_lps).argmax())]

    def is_close(self, plane: "Plane") -> bool:
        if self is plane or self.shape != plane.shape:
            return self is plane
        corner_shifts_mm = np.abs(self.steps_lps - plane.steps_lps) * max(self.shape) / 2
        return bool(corner_shifts_mm.max() < _CORNER_TOLERANCE_MM)

    def reorient_pixels(self, pixels: Array, target: "Plane") -> Array:
        """Flip and transpose `pixels` from this plane's storage order to that of `target`."""
        if self is target:
            return pixels
        cosines = (target.steps_lps / target.spacing_mm[:, None]) @ (self.steps_lps.T / self.spacing_mm)
        if abs(cosines[0, 1]) > abs(cosines[0, 0]):
            pixels, cosines = pixels.T, cosines[:, ::-1]
        return pixels[:: 1 if cosines[0, 0] > 0 else -1, :: 1 if cosines[1, 1] > 0 else -1]


@dataclass(frozen=True, eq=False)
class SourceImage:
    """One frame of an instance, with its position in patient coordinates."""

    instance: Instance
    frame_index: int
    """The zero-based index into `header.frames`."""
    plane: Plane
    centre_lps: Array

    @classmethod
    def from_frame(cls, instance: Instance, frame_index: int) -> "SourceImage | None":
        """Return None if the frame has no valid geometry."""
        frame, layout = instance.header.frames[frame_index], instance.header.pixels
        if not (layout and frame.position_lps and frame.orientation and frame.spacing_mm):
            return None
        plane = _build_plane((layout.rows, layout.columns), frame.orientation, frame.spacing_mm)
        return cls(instance, frame_index, plane, plane.centre_offset_lps + frame.position_lps)

    @property
    def header(self) -> Header:
        return self.instance.header

    @property
    def frame(self) -> Frame:
        return self.instance.header.frames[self.frame_index]


@lru_cache(maxsize=256)
def _build_plane(shape: tuple[int, int], orientation: Vector, spacing_mm: Vector) -> Plane:
    directions = np.array([orientation[3:], orientation[:3]], float)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return Plane(shape, directions * np.array(spacing_mm)[:, None])


@dataclass(frozen=True, eq=False)
class SliceGeometry:
    """Evenly spaced parallel slices, in ascending order along the plane's normal."""

    plane: Plane
    first_centre_lps: Array
    step_mm: float
    slice_count: int

    @classmethod
    def from_sources(cls, sources: Sequence[SourceImage], plane: Plane, series_name: str) -> "SliceGeometry":
        """Fit a regular slice grid to `sources`, including the positions of missing slices."""
        centres = np.array([source.centre_lps for source in sources])
        depths_mm = centres @ plane.normal_lps
        distinct_depths = get_distinct_depths(depths_mm)
        if len(distinct_depths) < 2:
            raise NotAnalysableError(f"{series_name} has only one slice")
        indices = _compute_slice_indices(distinct_depths, series_name)
        step_mm = float((distinct_depths[-1] - distinct_depths[0]) / indices[-1])
        slice_offsets = np.rint((depths_mm - distinct_depths[0]) / step_mm)[:, None] * step_mm * plane.normal_lps
        first_centre = np.median(centres - slice_offsets, axis=0)
        residuals = centres - slice_offsets - first_centre
        normal_residuals = residuals @ plane.normal_lps
        if np.abs(normal_residuals).max() > _MAX_JITTER_FRACTION * step_mm:
            x, y, z = centres[np.abs(normal_residuals).argmax()]
            raise NotAnalysableError(
                f"{series_name} has unevenly spaced slices, near ({x:.1f}, {y:.1f}, {z:.1f}) mm LPS"
            )
        if np.abs(residuals - normal_residuals[:, None] * plane.normal_lps).max() > _MAX_SHEAR_MM:
            raise NotAnalysableError(f"{series_name} has slices that are shifted against each other")
        return cls(plane, first_centre, step_mm, int(indices[-1]) + 1)

    @property
    def grid(self) -> Grid:
        steps = np.vstack([self.plane.normal_lps * self.step_mm, self.plane.steps_lps])
        origin = self.first_centre_lps - self.plane.centre_offset_lps
        return Grid((self.slice_count, *self.plane.shape), origin, steps)

    def get_centre_lps(self, index: int) -> Array:
        return np.asarray(self.first_centre_lps + index * self.step_mm * self.plane.normal_lps)

    def find_truncated_indices(self, reference: "SliceGeometry") -> list[int]:
        """Return the out-of-range indices covered by `reference`, a longer scan on the same lattice."""
        is_same_lattice = self.plane.is_close(reference.plane) and abs(self.step_mm - reference.step_mm) < 0.1
        if not is_same_lattice or self.slice_count >= reference.slice_count:
            return []
        offset_mm = (reference.first_centre_lps - self.first_centre_lps) @ self.plane.normal_lps
        first_index = round(float(offset_mm) / self.step_mm)
        reference_indices = range(first_index, first_index + reference.slice_count)
        return [index for index in reference_indices if not 0 <= index < self.slice_count]

    def group_by_slice(self, sources: Sequence[SourceImage]) -> list[list[SourceImage]]:
        """Return the images on each slice, in the order of `sources`."""
        offsets = np.array([source.centre_lps for source in sources]) - self.first_centre_lps
        indices = np.rint(offsets @ self.plane.normal_lps / self.step_mm).astype(int)
        slices: list[list[SourceImage]] = [[] for _ in range(self.slice_count)]
        for source, index in zip(sources, indices.tolist(), strict=True):
            slices[index].append(source)
        return slices


@dataclass(frozen=True, eq=False)
class SliceSet:
    """The images of one volume by slice. Multiple images are averaged; an empty slice is a gap."""

    geometry: SliceGeometry
    slices: Sequence[Sequence[SourceImage]]

    @property
    def sources(self) -> list[SourceImage]:
        return [source for images in self.slices for source in images]

    @property
    def missing_indices(self) -> list[int]:
        return [index for index, images in enumerate(self.slices) if not images]


def get_distinct_depths(depths_mm: Array) -> Array:
    sorted_depths = np.sort(depths_mm)
    return np.asarray(sorted_depths[np.diff(sorted_depths, prepend=-np.inf) > DEPTH_TOLERANCE_MM])


def _compute_slice_indices(depths_mm: Array, series_name: str) -> Array:
    steps_mm = np.diff(depths_mm)
    # A missing slice can only lengthen a step, so the lower quartile gives the true spacing.
    short_step_mm = np.quantile(steps_mm, 0.25, method="lower")
    mean_step_mm = steps_mm[(steps_mm > 0.6 * short_step_mm) & (steps_mm < 1.5 * short_step_mm)].mean()
    indices = np.concatenate([[0], np.cumsum(np.rint(steps_mm / mean_step_mm))])
    if indices[-1] >= 2 * len(depths_mm):
        raise NotAnalysableError(f"{series_name} has more slices missing than present")
    return indices


def group_by_plane(items: Iterable[T], get_plane: Callable[[T], Plane]) -> list[list[T]]:
    groups: list[list[T]] = []
    for item in items:
        plane = get_plane(item)
        # The bounded lookback keeps the running time linear for a series with many orientations.
        recent_groups = groups[-_MAX_LOOKBACK_GROUPS:]
        group = next((group for group in recent_groups if get_plane(group[0]).is_close(plane)), None)
        if group is None:
            groups.append([item])
        else:
            group.append(item)
    return groups
