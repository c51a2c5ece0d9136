"""Evaluation of motion correction on real sequences with known synthetic translations."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from prostate_cad.detection.diffusion import standardize_diffusion
from prostate_cad.detection.motion_correction import T2Edges, average_late_frames, estimate_motion
from prostate_cad.detection.segmentation.network import GlandNetwork
from prostate_cad.errors import NotAnalysableError
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.imaging.volume import Array, Volume
from prostate_cad.training.cases import LabelledCase
from prostate_cad.training.progress import ProgressCallback
from prostate_cad.training.report import Cell, Table

_SHIFTS_MM = (0, 7, 25)


def evaluate_motion_correction(
    network: GlandNetwork, cases: Sequence[LabelledCase], on_progress: ProgressCallback
) -> Table:
    """Tabulate the errors relative to the unshifted image's estimate, because the true motion is unknown."""
    rng = np.random.default_rng(0)
    measurements: dict[tuple[str, int], list[tuple[float, float]]] = defaultdict(list)
    for completed_count, case in enumerate(cases, 1):
        scan = case.read_scan(frozenset({MrSequence.T2, MrSequence.DIFFUSION, MrSequence.DCE}))
        images_by_sequence = {}
        if MrSequence.DIFFUSION in scan.sequences:
            images_by_sequence["ADC"] = standardize_diffusion(scan).adc
        if scan.dce:
            images_by_sequence["DCE"] = average_late_frames(scan.dce)
        t2 = scan.t2.to_canonical()
        if images_by_sequence and (zones := network.exclude_patient(case.patient).segment(t2)).voxels.any():
            t2_edges = T2Edges(t2, zones)
            for name, moving_image in images_by_sequence.items():
                direction = rng.normal(size=3)
                shifts_lps = np.outer(_SHIFTS_MM, direction / np.linalg.norm(direction))
                motions_lps = np.array(
                    [_estimate_motion_or_nan(t2_edges, moving_image.translate(shift_lps)) for shift_lps in shifts_lps]
                )
                errors_mm = np.linalg.norm(motions_lps + shifts_lps - motions_lps[0], axis=1)
                for shift_mm, motion_lps, error_mm in zip(_SHIFTS_MM, motions_lps, errors_mm, strict=True):
                    measurements[name, shift_mm].append((float(np.linalg.norm(motion_lps)), error_mm))
        on_progress("Motion correction", completed_count, len(cases))
    columns = [  # Stable keys of `report.json`.
        "Sequence",
        "Moved by, mm",
        "Cases",
        "Refused",
        "Corrected",
        "Largest correction, mm",
        "Median error, mm",
        "Largest error, mm",
    ]
    rows = [[*key, *_summarize_measurements(np.array(measurements[key]))] for key in sorted(measurements)]
    return Table("Known shifts", columns, rows, decimals=1)


def _estimate_motion_or_nan(t2_edges: T2Edges, moving_image: Volume) -> Array:
    try:
        return estimate_motion(t2_edges, moving_image)
    except NotAnalysableError:
        return np.full(3, np.nan)


def _summarize_measurements(measurements: Array) -> list[Cell]:
    corrections_mm, errors_mm = (column[np.isfinite(column)] for column in measurements.T)
    counts = [len(measurements), len(measurements) - len(corrections_mm), int(np.count_nonzero(corrections_mm))]
    if not errors_mm.size:
        return [*counts, None, None, None]
    return [*counts, float(corrections_mm.max()), float(np.median(errors_mm)), float(errors_mm.max())]
