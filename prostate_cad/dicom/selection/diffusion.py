"""Selection of the diffusion-weighted images and their ADC map."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

from prostate_cad.dicom.selection.classification import NON_ADC_MAP_PATTERN, ImageCategory
from prostate_cad.dicom.selection.geometry import SliceGeometry, SliceSet, SourceImage, group_by_plane
from prostate_cad.dicom.selection.selector import (
    LARGE_FOV_MM,
    MissingSeriesError,
    SelectedVolume,
    SeriesSelector,
    check_frame_of_reference,
    is_complete,
)
from prostate_cad.dicom.selection.stacks import Stack, compute_elapsed_s
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import Role

# PI-RADS v2.1 specifies ADC from a low b-value and one of 800 to 1000 s/mm2; sites use 500 and above.
_INTERMEDIATE_B_RANGE = (500, 1000)
_MIN_B_SPAN = 300
# Scanners report the effective b-value of each direction: 995 and 1005 are both nominally 1000.
_B_TOLERANCE_RATIO = 1.03
_MAX_TRACE_DIRECTIONS = 6


@dataclass(frozen=True)
class DwiPlan:
    """Slice sets by b-value, with a common geometry."""

    stack: Stack
    slice_sets: Mapping[float, SliceSet]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def can_compute_adc(self) -> bool:
        return max(self.slice_sets) - min(self.slice_sets) >= _MIN_B_SPAN


@dataclass(frozen=True)
class DiffusionPlan:
    acquired_dwi: DwiPlan | None
    calculated_dwi: DwiPlan | None
    adc: SelectedVolume | None
    is_adc_unverified: bool
    """Whether the map is not labelled as ADC, so that its values must be checked against the DWI."""


def select_diffusion(selector: SeriesSelector, t2: Stack | None) -> DiffusionPlan:
    """Select the DWI and ADC. The scanner's calculated high-b image is a fallback for acquired DWI."""
    acquired_dwi, first_error = None, None
    try:
        acquired_dwi = _select_dwi(selector, Role.DWI, ImageCategory.DIFFUSION, t2)
    except NotAnalysableError as error:
        first_error = error
    calculated_dwi = None
    if (
        acquired_dwi is None
        or max(acquired_dwi.slice_sets) < _INTERMEDIATE_B_RANGE[0]
        or selector.get_assigned_stacks(Role.HIGH_B)
    ):
        try:
            calculated_dwi = _select_dwi(selector, Role.HIGH_B, ImageCategory.CALCULATED_B, t2)
        except NotAnalysableError as error:
            first_error = first_error or error
    primary_dwi = acquired_dwi or calculated_dwi
    if primary_dwi is None or (first_error and selector.overrides.keys() & {Role.DWI, Role.HIGH_B}):
        raise first_error or MissingSeriesError(
            "The diffusion series is missing: the study has no diffusion-weighted images"
            + (", only an ADC map." if selector.filter_by_category(Role.ADC, ImageCategory.ADC) else " or ADC map.")
        )
    check_frame_of_reference(Role.DWI, primary_dwi.stack, t2)
    if first_error and acquired_dwi is None:
        selector.warnings.append(f"The calculated high-b image had to be used. {first_error}")
    if (highest_b := max((calculated_dwi or primary_dwi).slice_sets)) < _INTERMEDIATE_B_RANGE[0]:
        selector.warnings.append(f"The highest b-value is only {highest_b:g}, so high b rests on the ADC map alone.")
    can_compute_adc = acquired_dwi is not None and acquired_dwi.can_compute_adc
    adc = _select_adc(selector, primary_dwi.stack, can_compute_adc, t2)
    if adc is None and not can_compute_adc:
        b_values = " and ".join(f"{b_value:g}" for b_value in primary_dwi.slice_sets)
        raise MissingSeriesError(
            f"The ADC map is missing, and cannot be computed from diffusion at b {b_values} alone."
        )
    if adc is None:
        selector.add_note(Role.ADC, f"none belongs to {primary_dwi.stack.name}, so ADC is computed from it")
    is_adc_unverified = (
        adc is not None and not selector.get_assigned_stacks(Role.ADC) and not _is_labelled_adc(adc.stack)
    )
    return DiffusionPlan(acquired_dwi, calculated_dwi, adc, is_adc_unverified)


def _select_dwi(selector: SeriesSelector, role: Role, category: ImageCategory, t2: Stack | None) -> DwiPlan | None:
    stacks = selector.get_candidates(role, category)
    groups = _group_by_acquisition(selector, stacks) if role is Role.DWI else [[stack] for stack in stacks]
    plans = selector.build_plans(role, groups, lambda group: _build_plan(selector, group))
    if not plans:
        return None
    best_plan = max(plans, key=lambda plan: (_rank_plan(plan, plans, t2), selector.get_recency_key(plan.stack)))
    selector.record_selection(
        role,
        best_plan.stack,
        [plan.stack for plan in plans],
        "axial, several b-values with one from 500 to 1000, complete and small-field come first, "
        f"then the {selector.rules.repeated}",
    )
    for note in best_plan.notes:
        selector.add_note(role, note)
    selector.warnings.extend(best_plan.warnings)
    return best_plan


def _group_by_acquisition(selector: SeriesSelector, stacks: Sequence[Stack]) -> list[list[Stack]]:
    """Return one group per stack that is usable alone, and one per acquisition that is split by b-value."""

    def is_partial(stack: Stack) -> bool:
        b_values = _get_b_values(selector, stack)
        known_b_values = {b_value for b_value in b_values if b_value is not None}
        is_sufficient = len(known_b_values) > 1 and max(known_b_values) >= _INTERMEDIATE_B_RANGE[0]
        return None not in b_values and not is_sufficient

    assigned_uids = {stack.series_uid for stack in selector.get_assigned_stacks(Role.DWI)}
    # An override specifies one series, which may be only one b-value of the acquisition.
    other_stacks = (
        selector.filter_by_category(Role.DWI, ImageCategory.DIFFUSION) if Role.DWI in selector.overrides else []
    )
    partial_stacks: dict[object, list[Stack]] = defaultdict(list)
    for stack in filter(is_partial, dict.fromkeys([*stacks, *other_stacks])):
        partial_stacks[stack.header.frame_of_reference_uid, round(stack.protocol.te_ms or 0)].append(stack)

    def get_precedence(stack: Stack) -> tuple[object, ...]:
        return stack.series_uid in assigned_uids, not stack.protocol.is_derived, selector.get_recency_key(stack)

    split_groups = [
        sorted(group, key=get_precedence, reverse=True)
        for matching_stacks in partial_stacks.values()
        for group in group_by_plane(matching_stacks, lambda stack: stack.plane.canonical_plane)
        if any(stack in stacks for stack in group)
    ]
    return [[stack] for stack in stacks if not is_partial(stack)] + split_groups


def _get_b_values(selector: SeriesSelector, stack: Stack) -> list[float | None]:
    b_values = [source.frame.b_value for source in stack.sources]
    if len(b_values) == stack.slice_count and all(b_value is None for b_value in b_values):
        return [selector.rules.find_b_value(stack.header.series_description)] * len(b_values)
    return b_values


def _build_plan(selector: SeriesSelector, group: Sequence[Stack]) -> DwiPlan:
    """Combine the stacks of `group`. If several have the same b-value, use the first."""
    sources_by_b: dict[float, list[SourceImage]] = {}
    used_stacks, notes, warnings = [], [], []
    for stack in group:
        b_values = _get_b_values(selector, stack)
        if _has_implicit_ge_b0(stack, b_values):
            b_values = [b_value or 0.0 for b_value in b_values]
            warnings.append(
                f"The images of {stack.name} that state no b-value were taken as b 0, where GE leaves the tag out."
            )
        new_sources_by_b = {
            b: images for b, images in _group_by_b_value(stack, b_values).items() if b not in sources_by_b
        }
        if new_sources_by_b:
            used_stacks.append(stack)
        else:
            notes.append(f"{stack.name} repeats a b-value and is left out")
            selector.reject_stacks([stack], "It repeats a b-value of the diffusion that is used.")
        sources_by_b |= new_sources_by_b
    first_stack = min(used_stacks, key=lambda stack: (stack.header.series_number or 0, stack.series_uid))
    geometry = selector.build_geometry(used_stacks, first_stack.plane.canonical_plane)
    if list(sources_by_b) == [0] and len(first_stack.sources) > first_stack.slice_count:
        raise NotAnalysableError(f"the b-values of {first_stack.name} are unknown, since all are stated as 0")
    slice_sets = {b_value: _build_trace(geometry, sources_by_b[b_value]) for b_value in sorted(sources_by_b)}
    if any(len(images) > 1 for slice_set in slice_sets.values() for images in slice_set.slices):
        notes.append("directions and repeats of one b-value are combined by geometric mean")
    return DwiPlan(first_stack, slice_sets, tuple(notes), tuple(warnings))


def _has_implicit_ge_b0(stack: Stack, b_values: Sequence[float | None]) -> bool:
    """Detect GE's b 0 images: the public tag is omitted, and de-identification removes the private one."""
    is_ge = stack.header.manufacturer.upper().split(" ")[0] in ("GE", "GEMS")
    return is_ge and 0 < b_values.count(None) <= stack.slice_count and 0 not in b_values and any(b_values)


def _group_by_b_value(stack: Stack, b_values: Sequence[float | None]) -> dict[float, list[SourceImage]]:
    known_b_values = [b_value for b_value in b_values if b_value is not None]
    if len(known_b_values) < len(b_values):
        raise NotAnalysableError(
            f"the b-values of {stack.name} are unknown, since neither the standard tag nor a "
            "vendor's states them. Send it with its private tags"
        )
    shells: list[list[tuple[float, SourceImage]]] = []
    for b_value, source in sorted(zip(known_b_values, stack.sources, strict=True), key=lambda pair: pair[0]):
        if not shells or b_value > shells[-1][0][0] * _B_TOLERANCE_RATIO + 1:
            shells.append([])
        shells[-1].append((b_value, source))
    return {float(round(median_low(b for b, _ in shell))): [source for _, source in shell] for shell in shells}


def _build_trace(geometry: SliceGeometry, sources: Sequence[SourceImage]) -> SliceSet:
    """Prefer the scanner's trace images. Treat a slice that lacks a direction as missing."""
    trace_sources = [source for source in sources if source.frame.gradient is None]
    slices = [
        # A derived image among acquired ones may be a map that kept its source's b-value.
        [source for source in images if not source.frame.protocol.is_derived] or images
        for images in geometry.group_by_slice(trace_sources or sources)
    ]
    direction_counts = [len({source.frame.gradient for source in images}) for images in slices]
    expected_count = median_low(direction_count for direction_count in direction_counts if direction_count)
    complete_slices = [
        images if direction_count >= expected_count else []
        for images, direction_count in zip(slices, direction_counts, strict=True)
    ]
    return SliceSet(geometry, complete_slices)


def _rank_plan(plan: DwiPlan, plans: Sequence[DwiPlan], t2: Stack | None) -> tuple[bool, ...]:
    min_b, max_b = _INTERMEDIATE_B_RANGE
    slice_sets = plan.slice_sets.values()
    max_images_per_slice = max(len(images) for slice_set in slice_sets for images in slice_set.slices)
    return (
        t2 is None or plan.stack.has_same_frame_of_reference(t2),
        plan.stack.plane.orientation == "axial",
        max(plan.slice_sets) >= min_b,
        plan.can_compute_adc,
        any(min_b <= b_value <= max_b for b_value in plan.slice_sets),
        is_complete(
            list(slice_sets), [slice_set for alternative in plans for slice_set in alternative.slice_sets.values()]
        ),
        plan.stack.plane.fov_mm <= LARGE_FOV_MM,
        max_images_per_slice <= _MAX_TRACE_DIRECTIONS,
    )


def _select_adc(selector: SeriesSelector, dwi: Stack, can_compute_adc: bool, t2: Stack | None) -> SelectedVolume | None:
    stacks = selector.get_candidates(Role.ADC, ImageCategory.ADC, ImageCategory.UNLABELLED_MAP)
    if not selector.get_assigned_stacks(Role.ADC):
        stacks = [
            stack for stack in stacks if _is_labelled_adc(stack) or (can_compute_adc and _can_verify_map(stack, dwi))
        ]
        dwi_stacks = selector.filter_by_category(Role.DWI, ImageCategory.DIFFUSION)
        unrelated_stacks = [stack for stack in stacks if can_compute_adc and _is_from_other_dwi(stack, dwi, dwi_stacks)]
        selector.reject_stacks(unrelated_stacks, "It is the ADC of a diffusion series that is not used.")
        stacks = [stack for stack in stacks if stack not in unrelated_stacks]
    plans = selector.build_plans(
        Role.ADC,
        ([stack] for stack in stacks),
        lambda group: selector.select_volume(group[0], group[0].plane.canonical_plane),
    )
    if not plans:
        return None
    best_plan = min(
        plans,
        key=lambda plan: (
            not _is_labelled_adc(plan.stack),
            _compute_mismatch_key(plan.stack, dwi)[:2],
            bool(plan.slice_set.missing_indices) or plan.stack.slice_count < dwi.slice_count,
            _compute_mismatch_key(plan.stack, dwi),
            plan.stack.series_uid,
        ),
    )
    check_frame_of_reference(Role.ADC, best_plan.stack, t2)
    rule = f"it is the nearest to {dwi.name} in geometry, time and series number"
    selector.record_selection(Role.ADC, best_plan.stack, [plan.stack for plan in plans], rule)
    return best_plan


def _is_labelled_adc(stack: Stack) -> bool:
    return stack.category is ImageCategory.ADC and not NON_ADC_MAP_PATTERN.search(stack.header.series_description)


def _can_verify_map(map_stack: Stack, dwi: Stack) -> bool:
    return (
        map_stack.has_same_frame_of_reference(dwi)
        and map_stack.plane.canonical_plane.is_close(dwi.plane.canonical_plane)
        and map_stack.slice_count >= dwi.slice_count
    )


def _compute_mismatch_key(adc: Stack, dwi: Stack) -> tuple[float, ...]:
    """Return a sort key that is lowest for the `dwi` from which `adc` was most likely derived."""
    has_times = adc.time_s is not None and dwi.time_s is not None
    time_difference_s = abs(compute_elapsed_s(dwi.time_s or 0, adc.time_s or 0)) if has_times else 0
    series_number_offset = (adc.header.series_number or 0) - (dwi.header.series_number or 0)
    return (
        not adc.has_same_frame_of_reference(dwi),
        not adc.plane.canonical_plane.is_close(dwi.plane.canonical_plane),
        time_difference_s // 60,
        series_number_offset if series_number_offset >= 0 else math.inf,  # A map is numbered after its source.
    )


def _is_from_other_dwi(adc: Stack, dwi: Stack, alternatives: Sequence[Stack]) -> bool:
    """Return whether `adc` was derived from a scan other than `dwi`. Single-volume `alternatives` are ignored."""
    return adc.plane.orientation != dwi.plane.orientation or any(
        _compute_mismatch_key(adc, alternative)[:3] < _compute_mismatch_key(adc, dwi)[:3]
        for alternative in alternatives
        if len(alternative.sources) > alternative.slice_count
    )
