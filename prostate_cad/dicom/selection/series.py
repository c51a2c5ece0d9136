"""Assignment of a study's series to roles. Rejection reasons are hashed, and unused reasons are public text."""

import hashlib
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from types import MappingProxyType
from typing import TypeVar

from prostate_cad.dicom.parsing.header import Header, Instance
from prostate_cad.dicom.parsing.parser import MR_IMAGE_CLASSES
from prostate_cad.dicom.selection.classification import ImageCategory
from prostate_cad.dicom.selection.dce import DcePlan, select_dce, select_proton_density
from prostate_cad.dicom.selection.diffusion import DiffusionPlan, select_diffusion
from prostate_cad.dicom.selection.geometry import SliceSet, SourceImage
from prostate_cad.dicom.selection.rules import DEFAULT_RULES, SiteRules
from prostate_cad.dicom.selection.selector import MissingSeriesError, SelectedVolume, SeriesSelector
from prostate_cad.dicom.selection.stacks import Stack, format_series_name, reclassify_diffusion, split_series
from prostate_cad.dicom.selection.t2 import select_t2
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import MrSequence, Role
from prostate_cad.limits import DEFAULT_LIMITS, Limits

T = TypeVar("T")

ALL_SEQUENCES = frozenset(MrSequence)
_MAX_SERIES_LIST_LENGTH = 4000


@dataclass(frozen=True)
class SeriesUsage:
    roles: tuple[Role, ...]
    """The assigned roles; more than one if a diffusion series also contains its ADC map."""
    unused_reason: str | None


@dataclass(frozen=True, eq=False)
class Selection:
    study_instance_uid: str
    t2: SelectedVolume | None
    diffusion: DiffusionPlan | None
    proton_density: SelectedVolume | None
    dce: DcePlan | None
    rejection_reason: str | None
    """The error in the T2 or the whole study that prevents analysis, if any."""
    unusable_reasons: Mapping[MrSequence, str]
    notes: Mapping[str, str]
    warnings: tuple[str, ...]
    unused_reasons: Mapping[str, str]
    """The text to report for a series that has no role, by series UID."""

    @cached_property
    def slice_sets(self) -> dict[Role, list[SliceSet]]:
        """The volumes to load for each role."""
        diffusion = self.diffusion or DiffusionPlan(None, None, None, is_adc_unverified=False)
        volumes = {Role.T2: self.t2, Role.ADC: diffusion.adc, Role.PROTON_DENSITY: self.proton_density}
        dwi_plans = {Role.DWI: diffusion.acquired_dwi, Role.HIGH_B: diffusion.calculated_dwi}
        return (
            {role: [volume.slice_set] for role, volume in volumes.items() if volume}
            | {role: list(plan.slice_sets.values()) for role, plan in dwi_plans.items() if plan}
            | ({Role.DCE: list(self.dce.phases)} if self.dce else {})
        )

    def get_sources(self, role: Role) -> list[SourceImage]:
        return [source for slice_set in self.slice_sets.get(role, []) for source in slice_set.sources]

    @property
    def series_uids(self) -> dict[Role, str]:
        """The series UID of each role; the first one if a role spans several series."""
        return {
            role: slice_sets[0].sources[0].header.series_instance_uid for role, slice_sets in self.slice_sets.items()
        }

    @cached_property
    def usage_by_series(self) -> dict[str, SeriesUsage]:
        """The usage of every series in the study, by series UID."""
        uids_by_role = {
            role: {source.header.series_instance_uid for source in self.get_sources(role)} for role in self.slice_sets
        }
        usage_by_series = {}
        for series_uid, reason in self.unused_reasons.items():
            roles = tuple(role for role in Role if series_uid in uids_by_role.get(role, ()))
            usage_by_series[series_uid] = SeriesUsage(roles, None if roles else reason)
        return usage_by_series

    @property
    def instances(self) -> tuple[Instance, ...]:
        """The selected instances, starting with those of the T2."""
        sources = (source for role in self.slice_sets for source in self.get_sources(role))
        return tuple({source.header.sop_instance_uid: source.instance for source in sources}.values())

    @property
    def t2_sources(self) -> tuple[SourceImage | None, ...]:
        """The source image of each slice of `Scan.t2`; None for an interpolated slice."""
        slices = self.t2.slice_set.slices if self.t2 else ()
        return tuple(images[0] if images else None for images in slices)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes if and only if the input to the analysis changes."""
        get_source_key = attrgetter("header.sop_instance_uid", "header.checksum", "frame_index")
        images = [(role.value, list(map(get_source_key, self.get_sources(role)))) for role in self.slice_sets]
        diffusion = self.diffusion
        dwi_plans = [diffusion.acquired_dwi, diffusion.calculated_dwi] if diffusion else []
        b_values = [list(plan.slice_sets) for plan in dwi_plans if plan]
        errors = (self.rejection_reason, self.unusable_reasons.get(MrSequence.DIFFUSION))
        return hashlib.sha256(repr((images, b_values, errors)).encode()).hexdigest()


def select_series(
    instances: Iterable[Instance],
    sequences: frozenset[MrSequence] = ALL_SEQUENCES,
    overrides: Mapping[Role, str] = MappingProxyType({}),
    rules: SiteRules = DEFAULT_RULES,
    limits: Limits = DEFAULT_LIMITS,
) -> Selection:
    """Select a series for each role from one study's `instances`. Record errors instead of raising."""
    instances_by_series: dict[str, list[Instance]] = defaultdict(list)
    instances_by_uid = {instance.header.sop_instance_uid: instance for instance in instances}
    for _, instance in sorted(instances_by_uid.items()):
        instances_by_series[instance.header.series_instance_uid].append(instance)
    headers = [instance.header for series in instances_by_series.values() for instance in series]
    stacks = [stack for _, series in sorted(instances_by_series.items()) for stack in split_series(series)]
    selector = SeriesSelector(reclassify_diffusion(stacks), overrides, rules, limits)
    unusable_reasons: dict[MrSequence, str] = {}
    # A model requires the T2 and either diffusion or the DCE. Errors in other sequences become warnings.
    required_sequences = (MrSequence.T2, MrSequence.DIFFUSION if MrSequence.DIFFUSION in sequences else MrSequence.DCE)
    missing_sequences: list[MrSequence] = []

    def try_select_sequence(sequence: MrSequence, select_sequence: Callable[[], T]) -> T | None:
        try:
            return select_sequence() if sequence in sequences | {MrSequence.T2} else None
        except NotAnalysableError as error:
            unusable_reasons[sequence] = str(error)
            if isinstance(error, MissingSeriesError) and sequence in required_sequences:
                missing_sequences.append(sequence)
            return None

    t2 = try_select_sequence(MrSequence.T2, lambda: select_t2(selector))
    t2_stack = t2.stack if t2 else None
    diffusion = try_select_sequence(MrSequence.DIFFUSION, lambda: select_diffusion(selector, t2_stack))
    dce = try_select_sequence(MrSequence.DCE, lambda: select_dce(selector, t2_stack))
    proton_density = try_select_sequence(
        MrSequence.PROTON_DENSITY, lambda: select_proton_density(selector, t2_stack, dce.stack if dce else None)
    )
    stacks_by_series: dict[str, list[Stack]] = defaultdict(list)
    for stack in selector.stacks:
        stacks_by_series[stack.series_uid].append(stack)
    unused_reasons = {
        uid: _get_unused_reason(series[0].header, stacks_by_series[uid], selector, sequences, unusable_reasons)
        for uid, series in instances_by_series.items()
    }
    if missing_sequences:  # Appended last, so that each unused reason does not repeat the list.
        last_reported_sequence = (
            MrSequence.DIFFUSION if MrSequence.DIFFUSION in missing_sequences else missing_sequences[0]
        )
        unusable_reasons[last_reported_sequence] += _format_considered_series(
            headers, stacks_by_series, selector, missing_sequences
        )
    return Selection(
        study_instance_uid=headers[0].study_instance_uid if headers else "",
        t2=t2,
        diffusion=diffusion,
        proton_density=proton_density,
        dce=dce,
        rejection_reason=_get_identity_error(headers) or _get_t2_error(unusable_reasons),
        unusable_reasons=unusable_reasons,
        notes=selector.notes,
        warnings=tuple(selector.warnings),
        unused_reasons=unused_reasons,
    )


def _get_identity_error(headers: Sequence[Header]) -> str | None:
    # A result object may be sent back with a patient ID that has since been corrected.
    input_headers = [header for header in headers if not header.is_cad_result]
    if len({header.study_instance_uid for header in input_headers}) > 1:
        return "The instances belong to more than one study."
    patient_count = len({header.patient_id for header in input_headers} - {""})
    if patient_count > 1:
        return (
            f"The study's instances carry {patient_count} different patient IDs. Correct the study in the PACS "
            "and send it again. If that gives its instances new UIDs, delete it here first."
        )
    return None


def _get_t2_error(unusable_reasons: Mapping[MrSequence, str]) -> str | None:
    """Return the T2 error, followed by any diffusion error, so that one resend can fix both."""
    if MrSequence.T2 not in unusable_reasons:
        return None
    return f"{unusable_reasons[MrSequence.T2]} {unusable_reasons.get(MrSequence.DIFFUSION, '')}".strip()


_SEQUENCE_BY_CATEGORY = {
    ImageCategory.T2: MrSequence.T2,
    ImageCategory.DIFFUSION: MrSequence.DIFFUSION,
    ImageCategory.ADC: MrSequence.DIFFUSION,
    ImageCategory.GRADIENT_ECHO: MrSequence.DCE,
    ImageCategory.PROTON_DENSITY: MrSequence.PROTON_DENSITY,
}


def _get_unused_reason(
    header: Header,
    stacks: Sequence[Stack],
    selector: SeriesSelector,
    sequences: frozenset[MrSequence],
    unusable_reasons: Mapping[MrSequence, str],
) -> str:
    if not stacks:
        return _get_no_stacks_reason(header)
    if selector.rules.is_ignored(header.series_description):
        return "The site's rules ignore it."
    category = max(stacks, key=lambda stack: len(stack.sources)).category
    sequence = _SEQUENCE_BY_CATEGORY.get(category)
    if sequence is None:
        return selector.rejection_reasons.get(header.series_instance_uid, f"It is {category.value}.")
    if sequence not in sequences | {MrSequence.T2}:
        return f"It is {category.value}, which the model does not use."
    fallback_reason = unusable_reasons.get(sequence, "Other series were chosen.")
    return selector.rejection_reasons.get(header.series_instance_uid, f"It is {category.value}. {fallback_reason}")


def _format_considered_series(
    headers: Sequence[Header],
    stacks_by_series: Mapping[str, Sequence[Stack]],
    selector: SeriesSelector,
    missing_sequences: Sequence[MrSequence],
) -> str:
    """Return a message suffix with each series' exclusion reason. Series with equal reasons are grouped."""
    numbers_by_reason: dict[str, list[str]] = defaultdict(list)
    series_headers = {header.series_instance_uid: header for header in headers}.values()
    for header in sorted(series_headers, key=lambda header: (header.series_number or 0, header.series_instance_uid)):
        reason = _get_exclusion_reason(
            header, stacks_by_series[header.series_instance_uid], selector, missing_sequences
        )
        numbers_by_reason[reason].append(format_series_name(header).removeprefix("series "))
    entries = " ".join(f"[{', '.join(numbers)}] {reason}" for reason, numbers in numbers_by_reason.items())
    return f" Series considered: {textwrap.shorten(entries, _MAX_SERIES_LIST_LENGTH) or 'none.'}"


def _get_exclusion_reason(
    header: Header, stacks: Sequence[Stack], selector: SeriesSelector, missing_sequences: Sequence[MrSequence]
) -> str:
    """Return why a series cannot supply `missing_sequences`. Omit its description, which may name a patient."""
    if not stacks:
        return _get_no_stacks_reason(header)
    if selector.rules.is_ignored(header.series_description):
        return "Its SeriesDescription matches `ignore` in the site rules."
    stack = max(stacks, key=lambda stack: len(stack.sources))
    reason = f"It is {stack.category.value} ({stack.format_parameters()})."
    sequence = _SEQUENCE_BY_CATEGORY.get(stack.category)
    if sequence in (None, *missing_sequences) and stack.series_uid in selector.rejection_reasons:
        return f"{reason} {selector.rejection_reasons[stack.series_uid]}"
    if sequence in missing_sequences and (selector.overrides or selector.rules.series):
        return f"{reason} An override or `series` in the site rules may exclude it."
    return reason


def _get_no_stacks_reason(header: Header) -> str:
    if header.is_cad_result:
        return "It is a result of this service."
    if header.sop_class_uid not in MR_IMAGE_CLASSES:
        return f"It holds no MR images (modality {header.modality or 'not stated'})."
    return "Its images lack a valid position, orientation or pixel spacing."
