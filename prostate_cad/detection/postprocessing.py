"""Conversion of scored regions to findings: measured candidates and maps on the T2 grid."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from prostate_cad.detection.diffusion import STANDARD_B_VALUE
from prostate_cad.detection.measurements import measure_candidate, measure_gland
from prostate_cad.detection.preprocessing import PreprocessedScan, get_unusable_reason
from prostate_cad.detection.recipes.recipe import Detector, Recipe
from prostate_cad.detection.regions import Region
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.imaging.volume import Volume, get_bounding_box
from prostate_cad.results.findings import Findings, ResultMaps

MAX_CANDIDATES = 5
_GLAND_MARGIN_MM = 10.0


def select_candidates(
    scores: Sequence[float], threshold: float, accept_region: Callable[[int], bool] = lambda _: True
) -> list[int]:
    """Return the indices of the highest `scores` that are >= `threshold`, in descending order.

    `accept_region` is called in that order; a rejected region does not count towards `MAX_CANDIDATES`.
    """
    indices = (index for index, score in enumerate(scores) if score >= threshold)
    ranking = sorted(indices, key=lambda index: -scores[index])
    return list(islice(filter(accept_region, ranking), MAX_CANDIDATES))


def build_findings(
    t2: Volume,
    preprocessed: PreprocessedScan,
    recipe: Recipe,
    detector: Detector,
    likelihood: Volume,
    regions: Sequence[Region],
    scores: Sequence[float],
) -> Findings:
    """Rank and measure the candidates. `t2` is the input T2, which need not be canonical."""
    zones = preprocessed.zones.crop(get_bounding_box(preprocessed.zones, _GLAND_MARGIN_MM))
    gland = measure_gland(zones)
    value_maps = _get_value_maps(preprocessed)
    rank_map = np.zeros(zones.grid.shape, np.uint8)

    def assign_rank(index: int) -> bool:
        """Assign the next rank to the region's unranked voxels, and return whether there are any."""
        coverage = likelihood.with_voxels(regions[index].mask).resample(zones.grid).voxels
        mask = (coverage >= max(coverage.max() / 2, 1e-3)) & (rank_map == 0)
        rank_map[mask] = rank_map.max() + 1
        return bool(mask.any())

    candidates = []
    for rank, index in enumerate(select_candidates(scores, detector.threshold, assign_rank), 1):
        mask, centre_lps = zones.with_voxels(rank_map == rank), regions[index].centre_lps
        candidates.append(
            measure_candidate(rank, scores[index], centre_lps, mask, zones, gland, preprocessed.zones.grid, value_maps)
        )
    diffusion = preprocessed.diffusion
    return Findings(
        likelihood=round(max(scores, default=0.0), 3),
        prevalence=detector.prevalence,
        sequences=preprocessed.scan.sequences,
        gland=gland,
        candidates=tuple(candidates),
        warnings=(*preprocessed.scan.warnings, *_collect_warnings(preprocessed, recipe, detector)),
        methods={
            "gland": recipe.gland_method,
            "sequences": ", ".join(sequence for sequence in MrSequence if sequence in detector.sequences),
            **dict(preprocessed.methods),
        },
        maps=ResultMaps(
            t2,
            zones.pad_to_grid(t2.grid),
            zones.with_voxels(rank_map).pad_to_grid(t2.grid),
            likelihood.resample(zones.grid).pad_to_grid(t2.grid),
            adc=diffusion.adc if diffusion else None,
            high_b=diffusion.compute_dwi(STANDARD_B_VALUE) if diffusion else None,
        ),
    )


def _get_value_maps(preprocessed: PreprocessedScan) -> dict[str, Volume]:
    maps = {"adc_mean": preprocessed.diffusion.adc} if preprocessed.diffusion else {}
    if kinetics := preprocessed.kinetics:
        maps.update(ktrans_per_min=kinetics.ktrans_per_min, kep_per_min=kinetics.kep_per_min, ve=kinetics.ve)
    return maps


def _collect_warnings(preprocessed: PreprocessedScan, recipe: Recipe, detector: Detector) -> list[str]:
    scan = preprocessed.scan
    warnings = [
        f"A slice of the {role.upper()} series is missing, away from the gland."
        for role in dict.fromkeys(gap.role for gap in scan.gaps)
        if role.sequence in scan.sequences
    ]
    if reason := get_unusable_reason(scan, recipe.variants[0] - detector.sequences):
        warnings.append(f"{reason} A model trained without that input was used.")
    return warnings
