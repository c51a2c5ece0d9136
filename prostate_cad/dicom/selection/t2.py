"""Selection of the T2 series on which the gland is segmented."""

from collections.abc import Sequence

from prostate_cad.dicom.selection.classification import FAT_SUPPRESSION_PATTERN, LOCALIZER_PATTERN, ImageCategory
from prostate_cad.dicom.selection.selector import (
    LARGE_FOV_MM,
    MissingSeriesError,
    SelectedVolume,
    SeriesSelector,
    is_complete,
)
from prostate_cad.dicom.selection.stacks import Stack
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import Role

# PI-RADS v2.1 specifies 3 mm slices and pixels of at most 0.7 mm. These limits add a margin.
_MAX_SPACING_MM = (5.05, 1.3)
_MAX_LARGE_FOV_SPACING_MM = (4.05, 0.7)
_MAX_REFORMAT_STEP_MM = 1.6
_MIN_SLICE_COUNT = 6
_TYPICAL_TE_MS = 110


def select_t2(selector: SeriesSelector) -> SelectedVolume:
    is_assigned = bool(selector.get_assigned_stacks(Role.T2))

    def build_plan(group: Sequence[Stack]) -> SelectedVolume:
        stack = group[0]
        volume = selector.select_volume(stack, stack.plane)
        if not is_assigned:
            _validate_geometry(volume)
        return volume

    stacks = selector.get_candidates(Role.T2, ImageCategory.T2, ImageCategory.UNKNOWN_SPIN_ECHO)
    # Sort axial series first, so that their errors start the rejection message.
    stacks.sort(key=lambda stack: (stack.plane.orientation != "axial", stack.plane.fov_mm))
    plans = selector.build_plans(Role.T2, ([stack] for stack in stacks), build_plan)
    if not plans:
        raise MissingSeriesError(
            "The axial T2 is missing: the study has no T2-weighted spin echo without fat suppression."
        )
    best_volume = max(plans, key=lambda volume: _rank_volume(volume, plans, selector))
    rule = f"axial, small-field, complete and 2-D come first, then the {selector.rules.repeated}"
    selector.record_selection(Role.T2, best_volume.stack, [volume.stack for volume in plans], rule)
    _record_notes_and_warnings(best_volume, selector)
    return best_volume


def _validate_geometry(volume: SelectedVolume) -> None:
    stack, step_mm = volume.stack, volume.slice_set.geometry.step_mm
    plane = stack.plane
    if plane.orientation != "axial" and step_mm > _MAX_REFORMAT_STEP_MM:
        raise NotAnalysableError(f"{stack.name} is {plane.orientation}")
    if stack.slice_count < _MIN_SLICE_COUNT:
        raise NotAnalysableError(f"{stack.name} has only {stack.slice_count} slices")
    is_large_fov = plane.fov_mm > LARGE_FOV_MM
    max_step_mm, max_pixel_mm = _MAX_LARGE_FOV_SPACING_MM if is_large_fov else _MAX_SPACING_MM
    pixel_mm = plane.spacing_mm.max()
    if step_mm > max_step_mm or pixel_mm > max_pixel_mm:
        raise NotAnalysableError(
            f"{stack.name} is too coarse for the prostate, with a {plane.fov_mm:.0f} mm field, "
            f"pixels of {pixel_mm:.1f} mm and slices {step_mm:.1f} mm apart"
        )


def _rank_volume(
    volume: SelectedVolume, candidates: Sequence[SelectedVolume], selector: SeriesSelector
) -> tuple[object, ...]:
    stack = volume.stack
    description = stack.header.series_description
    diffusion_stacks = selector.filter_by_category(Role.DWI, ImageCategory.DIFFUSION, ImageCategory.ADC)
    series_stacks = [series_stack for series_stack in selector.stacks if series_stack.series_uid == stack.series_uid]
    return (
        stack.category is ImageCategory.T2,
        stack.plane.fov_mm <= LARGE_FOV_MM,
        any(stack.has_same_frame_of_reference(diffusion_stack) for diffusion_stack in diffusion_stacks),
        stack.plane.orientation == "axial",
        not (FAT_SUPPRESSION_PATTERN.search(description) or LOCALIZER_PATTERN.search(description)),
        is_complete([volume.slice_set], [alternative.slice_set for alternative in candidates]),
        len({series_stack.protocol.te_ms for series_stack in series_stacks}) < 3,
        not stack.protocol.is_3d and volume.slice_set.geometry.step_mm > _MAX_REFORMAT_STEP_MM,
        _has_comparable_resolution(volume, candidates),
        not stack.protocol.is_derived,
        selector.get_recency_key(stack),
        -abs((stack.protocol.te_ms or 0) - _TYPICAL_TE_MS),
    )


def _has_comparable_resolution(volume: SelectedVolume, candidates: Sequence[SelectedVolume]) -> bool:
    """Return False for a single-shot overview, whose voxel volume is over twice that of the finest 2-D candidate."""
    geometries = [candidate.slice_set.geometry for candidate in candidates]
    voxel_volumes_ml = [geometry.grid.voxel_ml for geometry in geometries if geometry.step_mm > _MAX_REFORMAT_STEP_MM]
    return volume.slice_set.geometry.grid.voxel_ml <= 2 * min(voxel_volumes_ml, default=1)


def _record_notes_and_warnings(volume: SelectedVolume, selector: SeriesSelector) -> None:
    stack = volume.stack
    if stack.protocol.is_3d or stack.plane.orientation != "axial":
        selector.add_note(Role.T2, f"{stack.name} is a 3-D acquisition, stored {stack.plane.orientation}")
    if len(stack.sources) > stack.slice_count:
        selector.add_note(Role.T2, f"{stack.name} repeats positions, and one pass through them is used")
    if stack.category is ImageCategory.UNKNOWN_SPIN_ECHO:
        selector.warnings.append(f"The T2 ({stack.name}) states no echo time, so its weighting could not be confirmed.")
    if FAT_SUPPRESSION_PATTERN.search(stack.header.series_description):
        selector.warnings.append(
            f"The description of the T2 ({stack.name}) says that fat is suppressed, though its parameters do not."
        )
