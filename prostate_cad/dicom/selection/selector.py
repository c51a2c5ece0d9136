"""Selection state and logic common to all roles. Notes, warnings and rejection reasons are public result text."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from prostate_cad.dicom.selection.classification import ImageCategory
from prostate_cad.dicom.selection.geometry import Plane, SliceGeometry, SliceSet
from prostate_cad.dicom.selection.rules import SiteRules
from prostate_cad.dicom.selection.stacks import Stack, compute_elapsed_s
from prostate_cad.errors import LimitExceededError, NotAnalysableError
from prostate_cad.imaging.scan import Role
from prostate_cad.limits import Limits

PlanT = TypeVar("PlanT")

ROLE_NAMES = {
    Role.T2: "T2",
    Role.ADC: "ADC",
    Role.DWI: "diffusion",
    Role.HIGH_B: "calculated high-b",
    Role.PROTON_DENSITY: "proton-density",
    Role.DCE: "DCE",
}
# PI-RADS v2.1 specifies a field of view of 12 to 22 cm; a whole pelvis needs 32 cm or more.
LARGE_FOV_MM = 300


class MissingSeriesError(NotAnalysableError):
    """No series in the study is usable in a role."""


@dataclass(frozen=True)
class SelectedVolume:
    """A volume's slices, and the stack that provides its metadata."""

    stack: Stack
    slice_set: SliceSet


@dataclass
class SeriesSelector:
    stacks: Sequence[Stack]
    overrides: Mapping[Role, str]
    rules: SiteRules
    limits: Limits
    notes: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    rejection_reasons: dict[str, str] = field(default_factory=dict)
    """The reason why each candidate was not used, by series UID."""

    def get_assigned_stacks(self, role: Role) -> list[Stack]:
        """Return the stacks that an override, or else a site rule, assigns to `role`."""
        if role in self.overrides:
            assigned_stacks = [stack for stack in self.stacks if stack.series_uid == self.overrides[role]]
            if not assigned_stacks:
                raise NotAnalysableError(
                    f"The series assigned as the {ROLE_NAMES[role]} is not in the study, or has no MR image positions."
                )
            return assigned_stacks
        pattern = self.rules.series.get(role)
        stacks = self._get_available_stacks(role)
        return [stack for stack in stacks if pattern and pattern.search(stack.header.series_description)]

    def get_candidates(self, role: Role, *categories: ImageCategory) -> list[Stack]:
        """Return the stacks in `categories`, limited to any assigned to `role`; if none match, all assigned stacks."""
        assigned_stacks = self.get_assigned_stacks(role)
        candidate_stacks = assigned_stacks or self.filter_by_category(role, *categories)
        matching_stacks = [stack for stack in candidate_stacks if stack.category in categories]
        return matching_stacks or assigned_stacks

    def filter_by_category(self, role: Role, *categories: ImageCategory) -> list[Stack]:
        return [stack for stack in self._get_available_stacks(role) if stack.category in categories]

    def _get_available_stacks(self, role: Role) -> list[Stack]:
        reserved_uids = {
            uid for assigned_role, uid in self.overrides.items() if assigned_role.sequence != role.sequence
        }
        return [
            stack
            for stack in self.stacks
            if stack.series_uid not in reserved_uids and not self.rules.is_ignored(stack.header.series_description)
        ]

    def get_recency_key(self, stack: Stack) -> tuple[float, int, str]:
        """Return a sort key that is highest for the repeat that `rules.repeated` prefers."""
        sign = 1 if self.rules.repeated == "latest" else -1
        peer_times_s = [peer_stack.time_s for peer_stack in self.stacks if peer_stack.category is stack.category]
        times_s = [time_s for time_s in peer_times_s if time_s is not None]
        has_times = stack.time_s is not None and len(times_s) == len(peer_times_s) > 0
        time_s = compute_elapsed_s(times_s[0], stack.time_s or 0) if has_times else 0
        return sign * time_s, sign * (stack.header.series_number or 0), stack.series_uid

    def build_plans(
        self, role: Role, groups: Iterable[Sequence[Stack]], build_plan: Callable[[Sequence[Stack]], PlanT]
    ) -> list[PlanT]:
        """Return a plan for each valid group. Raise `MissingSeriesError` if every group is invalid."""
        plans, error_messages = [], []
        for group in groups:
            try:
                plans.append(build_plan(group))
            except NotAnalysableError as error:
                error_messages.append(str(error))
                self.reject_stacks(group, f"It cannot be the {ROLE_NAMES[role]}: {error}.")
        if error_messages and not plans:
            causes = "; ".join(list(dict.fromkeys(error_messages))[:5])
            role_name = "axial T2" if role is Role.T2 else ROLE_NAMES[role]
            raise MissingSeriesError(f"A usable {role_name} series is missing: {causes}.")
        return plans

    def record_selection(self, role: Role, selected_stack: Stack, alternatives: Sequence[Stack], rule: str) -> None:
        """Record the selection note for `role` and the rejection reason of the `alternatives`."""
        alternative_names = list(
            dict.fromkeys(stack.name for stack in alternatives if stack.series_uid != selected_stack.series_uid)
        )
        self.reject_stacks(alternatives, f"{selected_stack.name.capitalize()} was preferred as the {ROLE_NAMES[role]}.")
        if role in self.overrides:
            self.add_note(role, f"{selected_stack.name}, named by an administrator")
        elif self.get_assigned_stacks(role):
            self.add_note(role, f"{selected_stack.name}, named by the site's rules")
        elif alternative_names:
            self.add_note(role, f"{selected_stack.name} rather than {', '.join(alternative_names[:5])}: {rule}")

    def add_note(self, role: Role, text: str) -> None:
        key = f"{role}_series"
        self.notes[key] = f"{self.notes[key]}; {text}" if key in self.notes else text

    def reject_stacks(self, stacks: Iterable[Stack], reason: str) -> None:
        self.rejection_reasons.update(dict.fromkeys((stack.series_uid for stack in stacks), reason))

    def build_geometry(self, group: Sequence[Stack], plane: Plane) -> SliceGeometry:
        sources = [source for stack in group for source in stack.sources]
        geometry = SliceGeometry.from_sources(sources, plane, group[0].name)
        try:
            row_count, column_count = plane.shape
            self.limits.check_series_voxels(max(len(sources), geometry.slice_count) * row_count * column_count)
        except LimitExceededError as error:
            raise NotAnalysableError(f"{group[0].name} is too large. {error}".rstrip(".")) from error
        return geometry

    def select_volume(self, stack: Stack, plane: Plane) -> SelectedVolume:
        """Select one acquisition of `stack`, which may have been acquired or sent several times."""
        geometry = self.build_geometry([stack], plane)
        slices = [
            [source for source in images if not source.header.is_lossy] or images
            for images in geometry.group_by_slice(stack.sources)
        ]
        acquisition_count = min(len(images) for images in slices if images)
        index = acquisition_count - 1 if self.rules.repeated == "latest" else 0
        return SelectedVolume(stack, SliceSet(geometry, [images[index : index + 1] for images in slices]))


def is_complete(slice_sets: Sequence[SliceSet], alternatives: Sequence[SliceSet]) -> bool:
    """Return whether `slice_sets` have no gaps and are not a truncated repeat of one of the `alternatives`."""
    geometry = slice_sets[0].geometry
    max_slice_count = max(
        alternative.geometry.slice_count
        for alternative in alternatives
        if alternative.geometry.plane.shape == geometry.plane.shape
        and abs(alternative.geometry.step_mm - geometry.step_mm) < 0.1
    )
    return (
        not any(slice_set.missing_indices for slice_set in slice_sets)
        and geometry.slice_count >= 0.85 * max_slice_count
    )


def check_frame_of_reference(role: Role, stack: Stack, t2: Stack | None) -> None:
    if t2 is not None and not stack.has_same_frame_of_reference(t2):
        raise NotAnalysableError(
            f"The {ROLE_NAMES[role]} ({stack.name}) and the T2 ({t2.name}) are in different frames "
            "of reference, so their positions cannot be matched."
        )
