"""The stages between segmentation and feature extraction: quality control, motion correction and kinetics."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from prostate_cad.detection.diffusion import Diffusion, standardize_diffusion
from prostate_cad.detection.kinetics.maps import KineticMaps, fit_kinetics
from prostate_cad.detection.motion_correction import T2Edges, average_late_frames, estimate_motion, is_aligned
from prostate_cad.detection.quality_control import GlandSample, check_diffusion
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import MrSequence, Scan
from prostate_cad.imaging.volume import Array, Volume
from prostate_cad.timing import StageTimer

_MISSING_SEQUENCE_MESSAGES = {
    MrSequence.DIFFUSION: (
        "The diffusion series is missing: two b-values are needed, or an ADC map with a diffusion-weighted image."
    ),
    MrSequence.DCE: "The dynamic contrast-enhanced (DCE) series is missing.",
    MrSequence.PROTON_DENSITY: "The proton-density series is missing.",
}


@dataclass(frozen=True, eq=False)
class PreprocessedScan:
    scan: Scan
    """Motion-corrected scan, with a canonical T2 and without the unusable sequences."""
    zones: Volume
    """Zone labels on the grid of `scan.t2`."""
    diffusion: Diffusion | None = None
    kinetics: KineticMaps | None = None
    methods: tuple[tuple[str, str], ...] = ()


def preprocess_scan(
    scan: Scan,
    zones: Volume,
    sequences: frozenset[MrSequence],
    should_correct_motion: bool,
    timer: StageTimer | None = None,
) -> PreprocessedScan:
    """Validate and preprocess each sequence of `scan`.

    An unusable T2 raises `NotAnalysableError`; any other unusable sequence is dropped with its reason.
    """
    timer = timer or StageTimer()
    gland_sample = GlandSample.from_zones(zones)
    gland_sample.check_gaps(scan.gaps, MrSequence.T2)
    preprocessed = PreprocessedScan(scan, zones)
    t2_edges = T2Edges(scan.t2, zones)
    steps: dict[MrSequence, tuple[str, Callable[[PreprocessedScan, GlandSample], PreprocessedScan]]] = {
        MrSequence.DIFFUSION: ("Diffusion", partial(_preprocess_diffusion, t2_edges, should_correct_motion)),
        MrSequence.PROTON_DENSITY: ("Kinetics", _preprocess_proton_density),
        MrSequence.KTRANS: ("Kinetics", _preprocess_ktrans),
        MrSequence.DCE: ("Kinetics", partial(_preprocess_dce, t2_edges, should_correct_motion)),
    }
    for sequence, (stage_name, preprocess_sequence) in steps.items():
        if sequence in scan.sequences:
            with timer(stage_name):
                try:
                    gland_sample.check_gaps(scan.gaps, sequence)
                    preprocessed = preprocess_sequence(preprocessed, gland_sample)
                    if sequence is MrSequence.DCE and MrSequence.KTRANS in sequences:
                        preprocessed = _add_kinetics(preprocessed)
                except NotAnalysableError as error:
                    preprocessed = replace(preprocessed, scan=preprocessed.scan.drop_sequence(sequence, str(error)))
    return preprocessed


def get_unusable_reason(scan: Scan, required_sequences: frozenset[MrSequence]) -> str:
    """Return why `required_sequences` are not all usable in `scan`, or "" if they are."""
    reasons = {**_MISSING_SEQUENCE_MESSAGES, **scan.unusable_reasons}
    reasons.setdefault(MrSequence.KTRANS, reasons[MrSequence.DCE])
    return " ".join(dict.fromkeys(reasons[sequence] for sequence in sorted(required_sequences - scan.sequences)))


def get_no_variant_reason(scan: Scan, variants: Iterable[frozenset[MrSequence]]) -> str:
    """Return why `scan` satisfies none of `variants`, or "". Ktrans is exempt: `preprocess_scan` can derive it."""
    return get_unusable_reason(scan, frozenset.intersection(*variants) - {MrSequence.KTRANS})


def _preprocess_diffusion(
    t2_edges: T2Edges, should_correct_motion: bool, preprocessed: PreprocessedScan, gland_sample: GlandSample
) -> PreprocessedScan:
    scan = preprocessed.scan
    diffusion = standardize_diffusion(scan)
    gland_sample.check_coverage("diffusion", diffusion.adc.grid)
    # Even without motion correction, `estimate_motion` rejects images that do not match the T2.
    with _wrap_mismatch_error("diffusion"):
        shift_lps = estimate_motion(t2_edges, diffusion.adc)
        is_dwi_aligned = is_aligned(t2_edges, diffusion.dwi, shift_lps)
    if should_correct_motion:
        diffusion = diffusion.translate(shift_lps)
        preprocessed = _record_motion(preprocessed, "diffusion", shift_lps)
    warnings = (*scan.warnings, *diffusion.warnings, *check_diffusion(diffusion, gland_sample, is_dwi_aligned))
    methods = (*preprocessed.methods, ("adc", "computed" if scan.adc is None else "scanner"))
    return replace(preprocessed, scan=replace(scan, warnings=warnings), diffusion=diffusion, methods=methods)


def _preprocess_proton_density(preprocessed: PreprocessedScan, gland_sample: GlandSample) -> PreprocessedScan:
    scan = preprocessed.scan
    assert scan.proton_density is not None
    warnings = (*scan.warnings, *gland_sample.check_signal("proton-density", scan.proton_density))
    return replace(preprocessed, scan=replace(scan, warnings=warnings))


def _preprocess_ktrans(preprocessed: PreprocessedScan, gland_sample: GlandSample) -> PreprocessedScan:
    input_ktrans = preprocessed.scan.ktrans
    assert input_ktrans is not None
    ktrans = input_ktrans.with_voxels(np.nan_to_num(input_ktrans.voxels, posinf=0).clip(0))
    warnings = (*preprocessed.scan.warnings, *gland_sample.check_signal("Ktrans", ktrans))
    return replace(preprocessed, scan=replace(preprocessed.scan, ktrans=ktrans, warnings=warnings))


def _preprocess_dce(
    t2_edges: T2Edges, should_correct_motion: bool, preprocessed: PreprocessedScan, gland_sample: GlandSample
) -> PreprocessedScan:
    scan, dce = preprocessed.scan, preprocessed.scan.dce
    assert dce is not None
    scan = replace(scan, warnings=(*scan.warnings, *gland_sample.check_coverage("DCE", dce.grid)))
    preprocessed = replace(preprocessed, scan=scan)
    if not should_correct_motion:
        return preprocessed
    enhanced_image = average_late_frames(dce)
    with _wrap_mismatch_error("DCE"):
        shift_lps = estimate_motion(t2_edges, enhanced_image)
    # The proton-density image is acquired just before the DCE and is the divisor of its signal.
    proton_density = scan.proton_density and scan.proton_density.translate(shift_lps)
    dce = replace(dce, grid=enhanced_image.translate(shift_lps).grid)
    preprocessed = replace(preprocessed, scan=replace(scan, dce=dce, proton_density=proton_density))
    return _record_motion(preprocessed, "dce", shift_lps)


def _add_kinetics(preprocessed: PreprocessedScan) -> PreprocessedScan:
    kinetics = fit_kinetics(preprocessed.scan, preprocessed.zones)
    return replace(
        preprocessed,
        scan=replace(preprocessed.scan, ktrans=kinetics.ktrans_per_min),
        kinetics=kinetics,
        methods=(*preprocessed.methods, *kinetics.methods.items()),
    )


def _record_motion(preprocessed: PreprocessedScan, sequence_name: str, shift_lps: Array) -> PreprocessedScan:
    description = f"moved by {np.linalg.norm(shift_lps):.1f} mm" if shift_lps.any() else "not moved"
    return replace(preprocessed, methods=(*preprocessed.methods, (f"{sequence_name}_alignment", description)))


@contextmanager
def _wrap_mismatch_error(series_name: str) -> Iterator[None]:
    try:
        yield
    except NotAnalysableError as error:
        raise NotAnalysableError(f"The {series_name} series does not match the T2. {error}") from error
