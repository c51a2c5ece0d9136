"""Reported measurements of the gland and candidates: size, side, zone and sector."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage
from scipy.spatial import distance

from prostate_cad.imaging.volume import Array, Grid, Volume
from prostate_cad.imaging.zones import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_cad.results.findings import Candidate, Gland, Point, Side, Zone

MIDLINE_TOLERANCE_MM = 2.0
# PI-RADS v2.1 defines its sectors only by a diagram. These boundaries approximate it, as fractions
# of the gland's half-width and depth in the slice.
_MEDIAL_FRACTION = 0.45
_STROMA_WIDTH_FRACTION = 0.4
_STROMA_DEPTH_FRACTION = 0.2


def measure_gland(zones: Volume) -> Gland:
    """Measure the gland from `zones`, which must be on a canonical grid."""
    indices = np.argwhere(zones.voxels)
    length_mm, depth_mm, width_mm = (np.ptp(indices, axis=0) + 1) * zones.grid.spacing_mm
    peripheral_ml, transition_ml = (
        np.count_nonzero(zones.voxels == zone) * zones.grid.voxel_ml for zone in (PERIPHERAL_ZONE, TRANSITION_ZONE)
    )
    return Gland(
        volume_ml=round(float(peripheral_ml + transition_ml), 1),
        peripheral_zone_ml=round(float(peripheral_ml), 1),
        transition_zone_ml=round(float(transition_ml), 1),
        width_mm=round(float(width_mm), 1),
        depth_mm=round(float(depth_mm), 1),
        length_mm=round(float(length_mm), 1),
        position_mm=_to_point(zones.grid.to_position_lps(indices.mean(axis=0))),
    )


def measure_candidate(
    rank: int,
    likelihood: float,
    centre_lps: Array,
    mask: Volume,
    zones: Volume,
    gland: Gland,
    t2_grid: Grid,
    value_maps: Mapping[str, Volume],
) -> Candidate:
    """Measure the candidate in `mask`, which must be on the canonical grid of `zones`.

    `value_maps` are averaged over `mask`; their keys are field names of `Candidate`.
    """
    positions = mask.grid.to_position_lps(np.argwhere(mask.voxels))
    means = {name: _compute_mean(volume, positions) for name, volume in value_maps.items()}
    long_axis_ends = _find_long_axis_ends(mask)
    left_offset_mm = float(centre_lps[0] - gland.position_mm[0])
    zone = _classify_zone(mask.voxels, zones)
    adc_mean = means.pop("adc_mean", None)
    return Candidate(
        rank=rank,
        likelihood=round(likelihood, 3),
        position_mm=_to_point(centre_lps),
        volume_ml=round(len(positions) * mask.grid.voxel_ml, 3),
        long_axis_mm=round(float(np.linalg.norm(long_axis_ends[0] - long_axis_ends[1])), 1),
        long_axis_ends_mm=(_to_point(long_axis_ends[0]), _to_point(long_axis_ends[1])),
        side=classify_side(left_offset_mm),
        zone=zone,
        sector=classify_sector(centre_lps, left_offset_mm, zone, zones),
        slice=int(np.clip(np.rint(t2_grid.to_index_zyx(centre_lps)[0]), 0, t2_grid.shape[0] - 1)) + 1,
        adc_mean=None if adc_mean is None else float(round(adc_mean)),
        **{name: round(mean, 3) for name, mean in means.items() if mean is not None},
    )


def classify_side(left_offset_mm: float) -> Side:
    if abs(left_offset_mm) <= MIDLINE_TOLERANCE_MM:
        return "midline"
    return "left" if left_offset_mm > 0 else "right"


def classify_sector(centre_lps: Array, left_offset_mm: float, zone: Zone, zones: Volume) -> str:
    """Return the PI-RADS v2.1 sector. There is no midline sector, so the nearer side is used."""
    z, y, _ = zones.grid.to_index_zyx(centre_lps)
    slice_indices = np.flatnonzero(zones.voxels.any(axis=(1, 2)))
    z_fraction = (z - slice_indices[0] + 0.5) / (slice_indices[-1] - slice_indices[0] + 1)
    level = ("apex", "mid", "base")[int(np.clip(3 * z_fraction, 0, 2))]
    rows, columns = np.nonzero(zones.voxels[slice_indices[np.abs(slice_indices - z).argmin()]])
    posterior_fraction = (y - rows.min() + 0.5) / (np.ptp(rows) + 1)
    lateral_fraction = abs(left_offset_mm) / ((np.ptp(columns) + 1) * zones.grid.spacing_mm[2] / 2)
    if posterior_fraction < _STROMA_DEPTH_FRACTION and lateral_fraction < _STROMA_WIDTH_FRACTION:
        sector_name = "AS"
    elif zone == "transition":
        sector_name = "TZa" if posterior_fraction < 0.5 else "TZp"
    elif posterior_fraction < 0.5:
        sector_name = "PZa"
    elif lateral_fraction < _MEDIAL_FRACTION:
        sector_name = "CZ" if level == "base" else "PZpm"
    else:
        sector_name = "PZpl"
    return f"{'left' if left_offset_mm > 0 else 'right'} {level} {sector_name}"


def _classify_zone(mask: Array, zones: Volume) -> Zone:
    labels = zones.voxels[mask]
    if not labels.any():
        # A candidate just outside the capsule is assigned to the nearest zone.
        distance_mm = ndimage.distance_transform_edt(~mask, zones.grid.spacing_mm)
        gland_mask = zones.voxels > 0
        labels = zones.voxels[gland_mask & (distance_mm <= distance_mm[gland_mask].min() + 1)]
    voxel_counts = np.bincount(labels, minlength=3)
    return "peripheral" if voxel_counts[PERIPHERAL_ZONE] >= voxel_counts[TRANSITION_ZONE] else "transition"


def _find_long_axis_ends(mask: Volume) -> tuple[Array, Array]:
    """Return the end points of the longest in-slice chord of `mask`, measured to the voxel edges."""
    longest_chord = (0.0, np.zeros(3), np.zeros(3))
    for z in np.flatnonzero(mask.voxels.any(axis=(1, 2))):
        slice_mask = mask.voxels[z]
        contour_indices = np.argwhere(slice_mask & ~ndimage.binary_erosion(slice_mask))
        positions = mask.grid.to_position_lps(np.insert(contour_indices, 0, z, axis=1))
        lengths_mm = distance.cdist(positions, positions)
        start_index, end_index = np.unravel_index(lengths_mm.argmax(), lengths_mm.shape)
        if lengths_mm[start_index, end_index] >= longest_chord[0]:
            longest_chord = (lengths_mm[start_index, end_index], positions[start_index], positions[end_index])
    length_mm, start_lps, end_lps = longest_chord
    direction = (end_lps - start_lps) / length_mm if length_mm else mask.grid.axes_lps[2]
    half_voxel_lps = direction * mask.grid.spacing_mm[1:].mean() / 2
    return start_lps - half_voxel_lps, end_lps + half_voxel_lps


def _compute_mean(volume: Volume, positions_lps: Array) -> float | None:
    """Return the mean of `volume` at `positions_lps`, excluding missing values (0)."""
    values = volume.sample_nearest(positions_lps)
    valid_values = values[values > 0]
    return float(valid_values.mean()) if valid_values.size else None


def _to_point(position_lps: Array) -> Point:
    x, y, z = (round(float(value), 2) for value in position_lps)
    return x, y, z
