"""Population statistics from partial data (label maps, lesion crops): lesion location and significance predictors."""

import csv
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from sklearn.linear_model import LogisticRegression

from prostate_cad.detection.features.gland_frame import POSITION_BIN_COUNTS, GlandFrame
from prostate_cad.detection.recipes.default import ADC_RANGE, compute_log_tz_volume
from prostate_cad.imaging.volume import Array
from prostate_cad.training.label_maps import LabelMap


def fit_location_prior(label_maps: Sequence[LabelMap]) -> Array:
    """Return the log ratio of lesion frequency to its average, for each position bin of the gland."""
    lesion_histogram, gland_histogram = np.zeros(POSITION_BIN_COUNTS), np.zeros(POSITION_BIN_COUNTS)
    for label_map in label_maps:
        if not label_map.lesions.any():
            continue
        zones = label_map.zones
        frame = GlandFrame.from_zones(zones)
        # Each patient has equal weight, regardless of gland or lesion size.
        for histogram, mask in ((lesion_histogram, label_map.lesions), (gland_histogram, zones.voxels)):
            bin_indices = np.rint(frame.to_bin_indices(np.argwhere(mask))).astype(int)
            np.add.at(histogram, tuple(bin_indices.T), 1 / len(bin_indices))
    lesion_histogram, gland_histogram = (
        ndimage.gaussian_filter(histogram, 0.8) for histogram in (lesion_histogram, gland_histogram)
    )
    # The pseudo-count keeps the lesion-to-gland ratio near 1 in bins that few glands cover.
    pseudo_count = gland_histogram.mean() / 4
    return np.asarray(np.log((lesion_histogram + pseudo_count) / (gland_histogram + pseudo_count)), np.float32)


def fit_transition_zone_slope(label_maps: Sequence[LabelMap]) -> float:
    """Return the log odds of cancer per log mL. In men referred for MRI, hyperplasia alone can raise the PSA."""
    log_volumes = [compute_log_tz_volume(label_map.zones) for label_map in label_maps]
    return _fit_logistic_slope(log_volumes, [label_map.is_significant for label_map in label_maps])


def fit_adc_slope(directory: Path, excluded_patients: Collection[str]) -> float | None:
    """Return the log odds that a finding is significant per 1e-6 mm2/s; None without `lesion_crops.npz`."""
    if not (directory / "lesion_crops.npz").is_file():
        return None
    with (directory / "findings.csv").open(newline="", encoding="utf-8-sig") as csv_file:
        rows = [row for row in csv.DictReader(csv_file) if row["case"] not in excluded_patients]
    quartile_adcs, labels = [], []
    with np.load(directory / "lesion_crops.npz") as crops:
        for row in rows:
            crop = crops.get(f"{row['case']}/{row['finding']}/adc", np.zeros((0, 0)))
            central_region = crop[tuple(slice(size // 4, size - size // 4) for size in crop.shape)]
            if central_region.any():
                quartile_adcs.append(np.quantile(central_region[central_region > 0], 0.25).clip(*ADC_RANGE))
                labels.append(row["significant"] == "1")
    return _fit_logistic_slope(quartile_adcs, labels)


def _fit_logistic_slope(values: ArrayLike, labels: Sequence[bool]) -> float:
    std = np.std(np.asarray(values))
    z_scores = (np.asarray(values) - np.mean(np.asarray(values))) / std
    return float(LogisticRegression().fit(z_scores[:, None], labels).coef_[0, 0] / std)
