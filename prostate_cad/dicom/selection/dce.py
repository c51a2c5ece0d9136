"""Selection of the DCE (one series, or one series per phase) and its proton-density reference."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from prostate_cad.dicom.parsing.header import FrameTimes
from prostate_cad.dicom.selection.classification import PROTON_DENSITY_PATTERN, ImageCategory
from prostate_cad.dicom.selection.geometry import SliceGeometry, SliceSet, SourceImage, group_by_plane
from prostate_cad.dicom.selection.selector import (
    MissingSeriesError,
    SelectedVolume,
    SeriesSelector,
    check_frame_of_reference,
)
from prostate_cad.dicom.selection.stacks import Stack, compute_elapsed_s
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import Role

TimeGetter = Callable[[FrameTimes], float | None]

# A series with fewer phases is a pre- and post-contrast scan, to which no curve can be fitted.
_MIN_PHASES = 5
_PHASE_INTERVAL_RANGE_S = (0.5, 180.0)
_MAX_PHASE_GAP_S = 120.0
_MAX_MISSING_FRACTION = 0.25
_PHASE_NUMBER_PATTERN = re.compile(r"^ph\d+/|[\d.]+", re.IGNORECASE)


def _compute_nominal_time_s(frame_times: FrameTimes) -> float | None:
    if frame_times.temporal_position is None or frame_times.temporal_resolution_s is None:
        return None
    return frame_times.temporal_position * frame_times.temporal_resolution_s


_TIME_GETTERS: dict[str, TimeGetter] = {
    "acquisition time": lambda frame_times: frame_times.acquisition_s,
    "trigger time or time offset": lambda frame_times: frame_times.offset_s,
    "temporal position and resolution": _compute_nominal_time_s,
    "content time": lambda frame_times: frame_times.content_s,
    "series time": lambda frame_times: frame_times.series_s,
}
"""Time sources in order of preference. The last two are reconstruction times, which lag the acquisition."""
_PHASE_KEY_GETTERS: tuple[TimeGetter, ...] = (
    lambda frame_times: frame_times.temporal_position,
    lambda frame_times: frame_times.acquisition_number,
    *_TIME_GETTERS.values(),
)


@dataclass(frozen=True)
class DcePlan:
    stack: Stack
    phases: Sequence[SliceSet]
    times_s: Sequence[float]
    time_source: str
    dropped_phase_count: int


def select_dce(selector: SeriesSelector, t2: Stack | None) -> DcePlan:
    candidates = selector.get_candidates(Role.DCE, ImageCategory.GRADIENT_ECHO)
    # An override specifies one series, which may be only one phase of the acquisition.
    other_stacks = (
        selector.filter_by_category(Role.DCE, ImageCategory.GRADIENT_ECHO) if Role.DCE in selector.overrides else []
    )
    groups = [
        group
        for group in _group_by_acquisition(list(dict.fromkeys([*candidates, *other_stacks])))
        if not set(group).isdisjoint(candidates) and _count_volumes(group) >= _MIN_PHASES
    ]
    plans = selector.build_plans(Role.DCE, groups, lambda group: _build_plan(selector, group))
    if not plans:
        raise MissingSeriesError(
            f"The DCE series is missing: the study has no T1-weighted gradient echo with {_MIN_PHASES} or more phases."
        )
    best_plan = max(
        plans,
        key=lambda plan: (
            t2 is None or plan.stack.has_same_frame_of_reference(t2),
            not plan.stack.reconstruction_types,
            len(plan.phases),
            not plan.stack.protocol.is_derived,
            -(plan.stack.header.series_number or 0),
        ),
    )
    check_frame_of_reference(Role.DCE, best_plan.stack, t2)
    for group in groups:
        selector.reject_stacks(group, "It repeats the DCE, or is not a complete phase of it.")
    rule = "the acquired series with the most phases"
    selector.record_selection(Role.DCE, best_plan.stack, [plan.stack for plan in plans], rule)
    selector.notes["dce_timing"] = f"{len(best_plan.phases)} phases, by {best_plan.time_source}"
    if best_plan.dropped_phase_count:
        selector.warnings.append(f"Incomplete phases of the DCE were left out: {best_plan.dropped_phase_count}.")
    return best_plan


def select_proton_density(selector: SeriesSelector, t2: Stack | None, dce: Stack | None) -> SelectedVolume:
    role = Role.PROTON_DENSITY
    plans = selector.build_plans(
        role,
        ([stack] for stack in selector.get_candidates(role, ImageCategory.PROTON_DENSITY)),
        lambda group: selector.select_volume(group[0], group[0].plane.canonical_plane),
    )
    if not plans:
        raise NotAnalysableError(
            "The proton-density series is missing: the study has no gradient echo with a long "
            "repetition time and a small flip angle."
        )

    def rank_plan(plan: SelectedVolume) -> tuple[object, ...]:
        stack = plan.stack
        return (
            t2 is None or stack.has_same_frame_of_reference(t2),
            dce is None or stack.plane.canonical_plane.is_close(dce.plane.canonical_plane),
            dce is None or stack.protocol.flip_deg == dce.protocol.flip_deg,
            bool(PROTON_DENSITY_PATTERN.search(stack.header.series_description)),
            not plan.slice_set.missing_indices,
            selector.get_recency_key(stack),
        )

    best_plan = max(plans, key=rank_plan)
    check_frame_of_reference(role, best_plan.stack, t2)
    rule = f"the DCE's geometry and flip angle come first, then the {selector.rules.repeated}"
    selector.record_selection(role, best_plan.stack, [plan.stack for plan in plans], rule)
    return best_plan


def _group_by_acquisition(stacks: Sequence[Stack]) -> list[list[Stack]]:
    """Group `stacks` by protocol and geometry, ordered by series number."""
    stacks_by_protocol: dict[Hashable, list[Stack]] = defaultdict(list)
    for stack in sorted(stacks, key=lambda stack: stack.header.series_number or 0):
        protocol = stack.protocol
        timing_key = (f"{protocol.tr_ms or 0:.2g}", f"{protocol.te_ms or 0:.2g}", protocol.flip_deg)
        reconstruction_key = (protocol.is_derived, protocol.is_fat_suppressed, stack.reconstruction_types)
        stacks_by_protocol[stack.header.frame_of_reference_uid, timing_key, reconstruction_key].append(stack)
    return [
        _drop_description_outliers(group)
        for protocol_stacks in stacks_by_protocol.values()
        for group in group_by_plane(protocol_stacks, lambda stack: stack.plane.canonical_plane)
    ]


def _drop_description_outliers(group: list[Stack]) -> list[Stack]:
    """Drop stacks with an atypical description, such as a flip-angle scan with the DCE's protocol."""

    def get_base_description(stack: Stack) -> str:
        return _PHASE_NUMBER_PATTERN.sub("", stack.header.series_description)

    image_counts: Counter[str] = Counter()
    for stack in group:
        image_counts[get_base_description(stack)] += len(stack.sources)
    dominant_description, image_count = image_counts.most_common(1)[0]
    return (
        [stack for stack in group if get_base_description(stack) == dominant_description]
        if image_count >= 0.8 * image_counts.total()
        else group
    )


def _count_volumes(group: Sequence[Stack]) -> int:
    return sum(round(len(stack.sources) / stack.slice_count) for stack in group)


def _build_plan(selector: SeriesSelector, group: Sequence[Stack]) -> DcePlan:
    geometry = selector.build_geometry(group, group[0].plane.canonical_plane)
    phases = [phase for stack in group for phase in _split_phases(stack, geometry)]
    complete_phases = [
        phase for phase in phases if len(phase.missing_indices) <= _MAX_MISSING_FRACTION * geometry.slice_count
    ]
    if len(complete_phases) < _MIN_PHASES <= len(phases):
        raise NotAnalysableError(f"{group[0].name} has only {len(complete_phases)} complete phases")
    runs = {
        time_source: _find_longest_run(_sort_by_time(complete_phases, get_time))
        for time_source, get_time in _TIME_GETTERS.items()
    }
    # A less reliable time source may differ between duplicates, and so double the phase count.
    min_run_length = max(_MIN_PHASES, max(map(len, runs.values())) / 3)
    for time_source, run in runs.items():
        if len(run) >= min_run_length:
            times_s = [time_s - run[0][0] for time_s, _ in run]
            first_source = run[0][1].sources[0]
            stack = next(stack for stack in group if first_source in stack.sources)
            return DcePlan(stack, [phase for _, phase in run], times_s, time_source, len(phases) - len(complete_phases))
    raise NotAnalysableError(f"the times of the phases of {group[0].name} are not recorded")


def _split_phases(stack: Stack, geometry: SliceGeometry) -> list[SliceSet]:
    # A PACS may send duplicates under new UIDs; they have the same position and `FrameTimes`.
    slices = [
        list({source.frame.clocks: source for source in images}.values())
        for images in geometry.group_by_slice(stack.sources)
    ]
    phase_count = max(map(len, slices))
    if phase_count == 1:
        return [SliceSet(geometry, slices)]
    for get_phase_key in _PHASE_KEY_GETTERS:
        phases_by_key: dict[float | None, list[list[SourceImage]]] = defaultdict(lambda: [[] for _ in slices])
        if len({get_phase_key(image.frame.clocks) for images in slices for image in images}) != phase_count:
            continue
        for index, images in enumerate(slices):
            for image in images:
                phases_by_key[get_phase_key(image.frame.clocks)][index].append(image)
        if all(len(images) < 2 for phase in phases_by_key.values() for images in phase):
            return [SliceSet(geometry, phase) for phase in phases_by_key.values()]
    # Each slice has a distinct time, so phases can only be assigned by order.
    if any(0 < len(images) < phase_count for images in slices):
        raise NotAnalysableError(f"images are missing from {stack.name}, and its phases are not numbered")
    return [SliceSet(geometry, [images[i : i + 1] for images in slices]) for i in range(phase_count)]


def _sort_by_time(phases: Sequence[SliceSet], get_time: TimeGetter) -> list[tuple[float, SliceSet]]:
    """Return the first phase of each distinct time, sorted by time, or [] if a phase has no time."""
    phases_by_time: dict[float, SliceSet] = {}
    reference_time_s = None
    for phase in phases:
        recorded_times_s = [get_time(source.frame.clocks) for source in phase.sources]
        times_s = [time_s for time_s in recorded_times_s if time_s is not None]
        if not times_s:
            return []
        reference_time_s = times_s[0] if reference_time_s is None else reference_time_s
        time_s = min(compute_elapsed_s(reference_time_s, time_s) for time_s in times_s)
        phases_by_time.setdefault(round(time_s, 4), phase)
    return sorted(phases_by_time.items(), key=lambda timed_phase: timed_phase[0])


def _find_longest_run(timed_phases: list[tuple[float, SliceSet]]) -> list[tuple[float, SliceSet]]:
    """Return the longest run without a time gap, which excludes test scans and delayed scans."""
    if len(timed_phases) < 2:
        return []
    intervals_s = [later_s - earlier_s for (earlier_s, _), (later_s, _) in pairwise(timed_phases)]
    median_interval_s = median(intervals_s)
    if not _PHASE_INTERVAL_RANGE_S[0] <= median_interval_s <= _PHASE_INTERVAL_RANGE_S[1]:
        return []
    runs = [timed_phases[:1]]
    for interval_s, timed_phase in zip(intervals_s, timed_phases[1:], strict=True):
        if interval_s > max(_MAX_PHASE_GAP_S, 4 * median_interval_s):
            runs.append([])
        runs[-1].append(timed_phase)
    return max(runs, key=len)
