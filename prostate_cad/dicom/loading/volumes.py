"""Reading of slice sets into arrays of rescaled values. Each file is opened once."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from prostate_cad.dicom.loading.pixels import read_pixels_batch
from prostate_cad.dicom.parsing.header import Scaling
from prostate_cad.dicom.selection.geometry import SliceSet, SourceImage
from prostate_cad.dicom.selection.selector import ROLE_NAMES
from prostate_cad.dicom.selection.stacks import format_series_name
from prostate_cad.errors import NotAnalysableError, UnreadableFileError
from prostate_cad.imaging.scan import Role
from prostate_cad.imaging.volume import Array

RescaleGetter = Callable[[Scaling], tuple[float, float]]
"""A function that returns the slope and intercept from stored values to real-world values."""
_UINT16_PIXEL_FORMAT = (16, False, "MONOCHROME2")


def get_rescale(scaling: Scaling) -> tuple[float, float]:
    return scaling.slope, scaling.intercept


def get_value_mapping(scaling: Scaling) -> tuple[float, float]:
    """Return the real-world value mapping if present, else the rescale slope and intercept."""
    if scaling.mapping_slope is None:
        return get_rescale(scaling)
    return scaling.mapping_slope, scaling.mapping_intercept


def read_signal(role: Role, slice_sets: Sequence[SliceSet]) -> Array:
    """Read signal intensities on a scale that is common to all `slice_sets`."""
    sources = [source for slice_set in slice_sets for source in slice_set.sources]
    # Philips scales each series for display; only its private scale slope reverses that.
    is_philips = all(source.frame.scaling.philips_scale_slope for source in sources)
    return read_voxels(role, slice_sets, _get_philips_rescale if is_philips else get_rescale)


def read_voxels(role: Role, slice_sets: Sequence[SliceSet], get_slope_intercept: RescaleGetter) -> Array:
    """Read `slice_sets`, which share a geometry, into a (slice set, z, y, x) array. Interpolate missing slices."""
    geometry = slice_sets[0].geometry
    # The DCE is most of a study's data, and uint16 halves its memory.
    dtype = np.uint16 if role is Role.DCE and _is_unscaled_uint16(slice_sets, get_slope_intercept) else np.float32
    values = np.ones((len(slice_sets), geometry.slice_count, *geometry.plane.shape), dtype)
    targets_by_instance: dict[str, dict[int, tuple[SourceImage, Array, int]]] = defaultdict(dict)
    for volume, slice_set in zip(values, slice_sets, strict=True):
        for output_slice, images in zip(volume, slice_set.slices, strict=True):
            for source in images:
                targets_by_frame = targets_by_instance[source.header.sop_instance_uid]
                targets_by_frame[source.frame_index] = (source, output_slice, len(images))
    instances = [next(iter(targets_by_frame.values()))[0].instance for targets_by_frame in targets_by_instance.values()]
    frames_by_file = read_pixels_batch(instances)
    for instance, targets_by_frame in zip(instances, targets_by_instance.values(), strict=True):
        try:
            for index, stored_values in enumerate(next(frames_by_file)):
                if index in targets_by_frame:
                    source, output_slice, image_count = targets_by_frame[index]
                    reoriented_values = source.plane.reorient_pixels(stored_values, geometry.plane)
                    _accumulate_slice(
                        reoriented_values, get_slope_intercept(source.frame.scaling), output_slice, image_count
                    )
        except UnreadableFileError as error:
            raise NotAnalysableError(
                f"The pixel data of an image of the {ROLE_NAMES[role]} "
                f"({format_series_name(instance.header)}, instance {instance.header.sop_instance_uid}) "
                f"cannot be decoded: {error}. Send the instance again."
            ) from error
    for volume, slice_set in zip(values, slice_sets, strict=True):
        _interpolate_missing_slices(volume, slice_set.missing_indices)
    layout = slice_sets[0].sources[0].header.pixels
    if layout and layout.photometric == "MONOCHROME1":
        _correct_monochrome1(values)
    return values


def _is_unscaled_uint16(slice_sets: Sequence[SliceSet], get_slope_intercept: RescaleGetter) -> bool:
    """Return whether each slice is a single unsigned 16-bit image with an identity rescale."""
    return all(
        len(images) == 1
        and get_slope_intercept(images[0].frame.scaling) == (1, 0)
        and (layout := images[0].header.pixels)
        and (layout.bits_allocated, layout.is_signed, layout.photometric) == _UINT16_PIXEL_FORMAT
        for slice_set in slice_sets
        for images in slice_set.slices
    )


def _get_philips_rescale(scaling: Scaling) -> tuple[float, float]:
    scale = scaling.philips_scale_slope or 1.0
    return 1 / scale, scaling.intercept / (scaling.slope * scale)


def _accumulate_slice(
    stored_values: Array, rescale: tuple[float, float], output_slice: Array, image_count: int
) -> None:
    """Accumulate the geometric mean of `image_count` images in `output_slice`, which must start at 1."""
    slope, intercept = rescale
    real_values = stored_values if rescale == (1, 0) else stored_values * float(slope) + float(intercept)
    if image_count == 1:
        output_slice[:] = real_values
    else:
        output_slice *= np.maximum(real_values, 0) ** (1 / image_count)


def _interpolate_missing_slices(volume: Array, missing_indices: Sequence[int]) -> None:
    present_indices = np.setdiff1d(np.arange(len(volume)), missing_indices)
    for index in missing_indices:
        insertion_index = int(np.searchsorted(present_indices, index))
        lower_index, upper_index = (
            present_indices[max(insertion_index - 1, 0)],
            present_indices[min(insertion_index, len(present_indices) - 1)],
        )
        fraction = (index - lower_index) / (upper_index - lower_index) if upper_index > lower_index else 0
        volume[index] = (1 - fraction) * volume[lower_index] + fraction * volume[upper_index]


def _correct_monochrome1(values: Array) -> None:
    """Invert `values` if mostly bright, unlike an MR image: MONOCHROME1 may denote only an inverted display."""
    min_value, median_value, max_value = np.quantile(values, [0, 0.5, 1])
    if max_value - median_value < median_value - min_value:
        np.subtract(max_value, values, out=values)
