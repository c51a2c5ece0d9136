"""Loading of the pixel data of a `Selection` into a `Scan`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from prostate_cad.dicom.loading.adc import infer_unit_factor, is_consistent_with_dwi
from prostate_cad.dicom.loading.volumes import get_value_mapping, read_signal, read_voxels
from prostate_cad.dicom.selection.diffusion import DiffusionPlan, DwiPlan
from prostate_cad.dicom.selection.geometry import SliceSet
from prostate_cad.dicom.selection.selector import ROLE_NAMES, SelectedVolume
from prostate_cad.dicom.selection.series import Selection
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import DceSeries, MrSequence, Role, Scan, SequenceTiming, SliceGap
from prostate_cad.imaging.volume import Volume


def read_scan(selection: Selection) -> Scan:
    """Load `selection`. Raise `NotAnalysableError` for a T2 or study error; record others in `unusable_reasons`."""
    if selection.rejection_reason or selection.t2 is None:
        raise NotAnalysableError(selection.rejection_reason)
    scan = Scan(
        t2=_read_volumes(Role.T2, [selection.t2.slice_set])[0],
        field_strength_t=selection.t2.stack.header.field_strength_t,
        timings=_get_timings(selection),
        unusable_reasons=selection.unusable_reasons,
        warnings=selection.warnings,
    )
    loaders: dict[MrSequence, Callable[[Scan, Selection], Scan]] = {
        MrSequence.DIFFUSION: _load_diffusion,
        MrSequence.PROTON_DENSITY: _load_proton_density,
        MrSequence.DCE: _load_dce,
    }
    for sequence, load_sequence in loaders.items():
        try:
            scan = load_sequence(scan, selection)
        except NotAnalysableError as error:
            scan = scan.drop_sequence(sequence, str(error))
    roles = [role for role in selection.slice_sets if role in get_loaded_roles(scan)]
    return replace(
        scan,
        gaps=tuple(gap for role in roles for gap in _find_gaps(role, roles, selection)),
        warnings=scan.warnings + _get_lossy_warnings(selection, roles),
    )


def get_loaded_roles(scan: Scan) -> set[Role]:
    """Return the roles that `scan` has images for. A selected series may have failed to load."""
    images = {
        Role.T2: scan.t2,
        Role.ADC: scan.adc,
        Role.DWI: scan.dwi,
        Role.HIGH_B: scan.high_b,
        Role.PROTON_DENSITY: scan.proton_density,
        Role.DCE: scan.dce,
    }
    return {role for role, image in images.items() if image}


def _read_volumes(role: Role, slice_sets: Sequence[SliceSet]) -> list[Volume]:
    return [Volume(voxels, slice_sets[0].geometry.grid) for voxels in read_signal(role, slice_sets)]


def _read_dwi(role: Role, plan: DwiPlan | None) -> dict[float, Volume]:
    if plan is None:
        return {}
    return dict(zip(plan.slice_sets, _read_volumes(role, list(plan.slice_sets.values())), strict=True))


def _load_diffusion(scan: Scan, selection: Selection) -> Scan:
    plan = selection.diffusion
    if plan is None:
        return scan
    scan = replace(scan, dwi=_read_dwi(Role.DWI, plan.acquired_dwi))
    if calculated_volumes := _read_dwi(Role.HIGH_B, plan.calculated_dwi):
        scan = replace(scan, high_b=calculated_volumes[max(calculated_volumes)], high_b_value=max(calculated_volumes))
    return _load_adc(scan, plan, plan.adc) if plan.adc else scan


def _load_adc(scan: Scan, plan: DiffusionPlan, selected_adc: SelectedVolume) -> Scan:
    values = read_voxels(Role.ADC, [selected_adc.slice_set], get_value_mapping)[0]
    unit_factor = infer_unit_factor(values)
    adc = Volume(np.maximum(values * np.float32(unit_factor or 1), 0), selected_adc.slice_set.geometry.grid)
    if plan.is_adc_unverified:
        low_b = min(scan.dwi)
        high_b = min((b for b in scan.dwi if b > low_b), key=lambda b_value: abs(b_value - 800))
        if unit_factor is None or not is_consistent_with_dwi(adc, scan.dwi[low_b], scan.dwi[high_b], high_b - low_b):
            warning = (
                f"The unlabelled map in {selected_adc.stack.name} is not the ADC, so ADC was computed "
                "from the diffusion images."
            )
            return replace(scan, warnings=(*scan.warnings, warning))
    if unit_factor is None:
        raise NotAnalysableError(
            f"The ADC map ({selected_adc.stack.name}) is blank, or has values that tissue cannot have "
            "in any unit. Check its rescale slope."
        )
    return replace(scan, adc=adc)


def _load_proton_density(scan: Scan, selection: Selection) -> Scan:
    if selection.proton_density is None:
        return scan
    return replace(scan, proton_density=_read_volumes(Role.PROTON_DENSITY, [selection.proton_density.slice_set])[0])


def _load_dce(scan: Scan, selection: Selection) -> Scan:
    plan = selection.dce
    if plan is None:
        return scan
    frames = read_signal(Role.DCE, plan.phases)
    return replace(scan, dce=DceSeries(frames, plan.phases[0].geometry.grid, np.array(plan.times_s)))


def _get_timings(selection: Selection) -> dict[Role, SequenceTiming]:
    protocols = {
        role: selection.slice_sets[role][0].sources[0].frame.protocol
        for role in (Role.T2, Role.PROTON_DENSITY, Role.DCE)
        if role in selection.slice_sets
    }
    return {
        role: SequenceTiming(protocol.tr_ms, protocol.te_ms, protocol.flip_deg)
        for role, protocol in protocols.items()
        if protocol.tr_ms and protocol.te_ms and protocol.flip_deg
    }


def _find_gaps(role: Role, roles: Sequence[Role], selection: Selection) -> list[SliceGap]:
    slice_sets = selection.slice_sets[role]
    geometry = slice_sets[0].geometry
    missing_indices = {index for slice_set in slice_sets for index in slice_set.missing_indices}
    # An ADC map and its DWI cover the same slices, so comparing them detects missing end slices.
    for related_role in roles:
        if related_role.sequence is role.sequence:
            missing_indices.update(geometry.find_truncated_indices(selection.slice_sets[related_role][0].geometry))
    return [
        SliceGap(role, geometry.get_centre_lps(index), geometry.plane.normal_lps, geometry.step_mm)
        for index in sorted(missing_indices)
    ]


def _get_lossy_warnings(selection: Selection, roles: Sequence[Role]) -> tuple[str, ...]:
    lossy_role_names = [
        ROLE_NAMES[role] for role in roles if any(source.header.is_lossy for source in selection.get_sources(role))
    ]
    warning = f"Lossy compression may have altered the images of: {', '.join(lossy_role_names)}."
    return (warning,) if lossy_role_names else ()
