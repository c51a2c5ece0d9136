"""Splitting of series into stacks: parallel images with one category and one protocol."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from prostate_cad.dicom.parsing.header import Header, Instance, MrProtocol
from prostate_cad.dicom.selection.classification import ImageCategory, SeriesProperties, classify_image
from prostate_cad.dicom.selection.geometry import Plane, SourceImage, get_distinct_depths, group_by_plane

_HALF_DAY_S = 12 * 3600
# Below this pixel spacing, an image is a map that a workstation resampled onto the T2, with the T2's header.
_MIN_DIFFUSION_PIXEL_MM = 0.8
_DIFFUSION_CATEGORIES = (
    ImageCategory.DIFFUSION,
    ImageCategory.CALCULATED_B,
    ImageCategory.ADC,
    ImageCategory.UNLABELLED_MAP,
)
_RECONSTRUCTION_TYPES = frozenset({"IP", "IN_PHASE", "MOCO", "SECONDARY"})


@dataclass(frozen=True, eq=False)
class Stack:
    category: ImageCategory
    sources: Sequence[SourceImage]
    """The images in acquisition order, as far as it is recorded."""

    @property
    def header(self) -> Header:
        return self.sources[0].header

    @property
    def series_uid(self) -> str:
        return self.header.series_instance_uid

    @property
    def name(self) -> str:
        return format_series_name(self.header)

    @property
    def protocol(self) -> MrProtocol:
        return self.sources[0].frame.protocol

    @property
    def plane(self) -> Plane:
        return self.sources[0].plane

    @property
    def time_s(self) -> float | None:
        frame_times = self.sources[0].frame.clocks
        return frame_times.series_s if frame_times.acquisition_s is None else frame_times.acquisition_s

    @cached_property
    def slice_count(self) -> int:
        centres = np.array([source.centre_lps for source in self.sources])
        return len(get_distinct_depths(centres @ self.plane.normal_lps))

    @property
    def reconstruction_types(self) -> frozenset[str]:
        """The ImageType terms that denote an additional reconstruction, such as Dixon in-phase."""
        return _RECONSTRUCTION_TYPES.intersection(self.protocol.image_type)

    def format_parameters(self) -> str:
        """Return the attributes that determine `category`, omitting absent ones."""
        protocol = self.protocol
        values = {
            "ImageType": "\\".join(protocol.image_type),
            "ScanningSequence": "\\".join(protocol.scanning_sequence),
            "ScanOptions": "fat suppression" if protocol.is_fat_suppressed else None,
            "RepetitionTime": protocol.tr_ms,
            "EchoTime": protocol.te_ms,
            "InversionTime": protocol.inversion_ms,
            "DiffusionBValue": max(source.frame.b_value or 0 for source in self.sources),
        }
        return ", ".join(
            f"{keyword}={value if isinstance(value, str) else format(value, 'g')}"
            for keyword, value in values.items()
            if value
        )

    def has_same_frame_of_reference(self, stack: "Stack") -> bool:
        """Compare FrameOfReferenceUID. An absent UID, as after de-identification, matches any."""
        uids = {self.header.frame_of_reference_uid, stack.header.frame_of_reference_uid}
        return len(uids - {""}) < 2


def format_series_name(header: Header) -> str:
    number = header.series_number
    return f"series {header.series_instance_uid if number is None else number}"


def compute_elapsed_s(start_s: float, end_s: float) -> float:
    """Subtract two times of day. A study may span midnight, but lasts less than 12 hours."""
    return (end_s - start_s + _HALF_DAY_S) % (2 * _HALF_DAY_S) - _HALF_DAY_S


def split_series(instances: Sequence[Instance]) -> list[Stack]:
    """Return the stacks of one series, omitting frames without a valid geometry."""
    frame_sources = (
        SourceImage.from_frame(instance, i) for instance in instances for i in range(len(instance.header.frames))
    )
    sources = _sort_by_acquisition([source for source in frame_sources if source])
    if not sources:
        return []
    properties = SeriesProperties(
        description=sources[0].header.series_description,
        has_diffusion_weighting=any(source.frame.b_value for source in sources),
        is_single_volume=_is_single_volume(sources),
    )
    groups: dict[tuple[ImageCategory, Hashable], list[SourceImage]] = defaultdict(list)
    for source in sources:
        category = _classify_source(source, properties)
        groups[category, _get_contrast_key(category, source)].append(source)
    return [
        Stack(category, parallel_sources)
        for (category, _), group in groups.items()
        for parallel_sources in group_by_plane(group, lambda source: source.plane)
    ]


def reclassify_diffusion(stacks: Sequence[Stack]) -> list[Stack]:
    """Reclassify stacks that have the TE, TR and plane of a diffusion or ADC stack as diffusion.

    Philips labels diffusion as plain spin echo, so a stack without b > 0 is first classified as T2.
    """
    diffusion_stacks = [stack for stack in stacks if stack.category in (ImageCategory.DIFFUSION, ImageCategory.ADC)]

    def is_diffusion(stack: Stack) -> bool:
        te_ms, tr_ms = stack.protocol.te_ms, stack.protocol.tr_ms
        return stack.category in (
            ImageCategory.T2,
            ImageCategory.FAT_SUPPRESSED,
            ImageCategory.OTHER_WEIGHTING,
        ) and any(
            te_ms is not None
            and (te_ms, tr_ms) == (diffusion_stack.protocol.te_ms, diffusion_stack.protocol.tr_ms)
            and stack.plane.is_close(diffusion_stack.plane)
            and stack.plane.spacing_mm.min() > _MIN_DIFFUSION_PIXEL_MM
            for diffusion_stack in diffusion_stacks
        )

    return [replace(stack, category=ImageCategory.DIFFUSION) if is_diffusion(stack) else stack for stack in stacks]


def _is_single_volume(sources: Sequence[SourceImage]) -> bool:
    """Return whether each position has one image, counting duplicates once."""
    images = {(source.frame.position_lps, source.frame.b_value, source.frame.clocks) for source in sources}
    return len(images) == len({position for position, _, _ in images})


def _classify_source(source: SourceImage, properties: SeriesProperties) -> ImageCategory:
    layout, frame = source.header.pixels, source.frame
    if layout and (layout.samples > 1 or layout.photometric == "PALETTE COLOR"):
        return ImageCategory.DISPLAY_IMAGE
    return classify_image(frame.protocol, frame.sequence_name, frame.b_value, properties)


def _get_contrast_key(category: ImageCategory, source: SourceImage) -> Hashable:
    """Return the parameters that must be equal throughout a stack."""
    protocol, frame_of_reference_uid = source.frame.protocol, source.header.frame_of_reference_uid
    if category in _DIFFUSION_CATEGORIES:
        return frame_of_reference_uid
    # Scanners reduce the flip angle of a spin echo between slices to limit SAR.
    flip_deg = protocol.flip_deg if category is ImageCategory.GRADIENT_ECHO else None
    reconstruction_types = _RECONSTRUCTION_TYPES.intersection(protocol.image_type) - {"SECONDARY"}
    return frame_of_reference_uid, round(protocol.te_ms or 0, 1 if flip_deg else 0), flip_deg, reconstruction_types


def _sort_by_acquisition(sources: list[SourceImage]) -> list[SourceImage]:
    """Sort by acquisition order. The UID breaks ties, so the result is independent of arrival order."""
    sources.sort(key=lambda source: (source.header.sop_instance_uid, source.frame_index))
    times_s = (source.frame.clocks.acquisition_s for source in sources)
    reference_time_s = next((time_s for time_s in times_s if time_s is not None), 0.0)

    def get_sort_key(source: SourceImage) -> tuple[float, ...]:
        frame_times = source.frame.clocks
        time_s = reference_time_s if frame_times.acquisition_s is None else frame_times.acquisition_s
        return (
            frame_times.temporal_position or 0,
            compute_elapsed_s(reference_time_s, time_s),
            frame_times.offset_s or 0,
            frame_times.acquisition_number or 0,
            frame_times.content_s or 0,
            source.header.instance_number or 0,
        )

    return sorted(sources, key=get_sort_key)
