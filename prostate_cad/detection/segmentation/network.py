"""The default segmenter: one small U-Net localizes the gland, and a second segments its zones."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from prostate_cad.concurrency.parallel import map_in_threads
from prostate_cad.detection.segmentation import patches
from prostate_cad.detection.segmentation.labels import build_zone_labels, find_largest_regions
from prostate_cad.detection.segmentation.segmenter import compute_dice, select_held_out_models
from prostate_cad.imaging.volume import Array, Volume, get_bounding_box

_SEARCH_MARGIN_MM = np.array([12.0, 0.0, 0.0])
_MAX_SEARCH_EXTENT_MM = (320.0, 480.0, 480.0)
_MAX_GLAND_EXTENT_MM = 130.0
_MAX_PROPOSALS = 3
_MIN_PROPOSAL_ML = 1.0
_EARLY_EXIT_CONFIDENCE = 0.9


@dataclass(frozen=True, eq=False)
class OnnxNetwork:
    model: bytes

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return OnnxNetwork, (self.model,)

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # For such small networks, parallel sessions are faster than intra-op threads. One thread is also fork-safe.
        options.intra_op_num_threads = 1
        # An arena would retain the memory of the largest image indefinitely.
        options.enable_cpu_mem_arena = False
        return onnxruntime.InferenceSession(self.model, options, ["CPUExecutionProvider"])

    def predict(self, inputs: Array) -> Array:
        """Return three probability channels: peripheral zone, rest of the gland, and a correctly oriented prostate."""
        slice_batch = np.ascontiguousarray(inputs.swapaxes(0, 1))
        (logits,) = self._session.run(None, {"window": slice_batch})
        logits[:, 1:3] -= logits[:, :1]
        odds = np.exp(np.clip(logits[:, 1:], -30, 30)).swapaxes(0, 1)
        odds[:2] /= 1 + odds[0] + odds[1]
        odds[2] /= 1 + odds[2]
        return np.asarray(odds)


@dataclass(frozen=True, eq=False)
class EnsembleMember:
    localization_network: OnnxNetwork
    segmentation_network: OnnxNetwork
    patient_keys: frozenset[str]


@dataclass(frozen=True, eq=False)
class GlandSegmentation:
    zones: Volume
    """Zone labels on the grid of the T2."""
    confidence: float
    """Predicted probability that the region is a correctly oriented prostate."""
    agreement: float
    """Mean Dice between the individual predictions and the ensemble mask."""
    outside_fraction: float
    """Fraction of the predicted gland that is outside the image."""


@dataclass(frozen=True, eq=False)
class GlandNetwork:
    """An ensemble whose members each hold out a subset of the patients."""

    FILE_NAME: ClassVar[str] = "gland_network.zip"  # Its member names and the ONNX input name are a stored format.

    members: tuple[EnsembleMember, ...]

    @classmethod
    def load(cls, path: Path) -> Self:
        with zipfile.ZipFile(path) as archive:
            return cls(
                tuple(
                    EnsembleMember(
                        OnnxNetwork(archive.read(f"locator-{index}.onnx")),
                        OnnxNetwork(archive.read(f"outliner-{index}.onnx")),
                        frozenset(patient_keys),
                    )
                    for index, patient_keys in enumerate(json.loads(archive.read("patients.json")))
                )
            )

    def save(self, path: Path) -> None:
        patient_keys = [sorted(member.patient_keys) for member in self.members]
        files = {"patients.json": json.dumps(patient_keys).encode()}
        for index, member in enumerate(self.members):
            files[f"locator-{index}.onnx"] = member.localization_network.model
            files[f"outliner-{index}.onnx"] = member.segmentation_network.model
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                # A ZipInfo has a fixed timestamp, so the archive is reproducible.
                archive.writestr(zipfile.ZipInfo(name), content)

    def exclude_patient(self, patient_id: str) -> Self:
        return type(self)(select_held_out_models(patient_id, self.members, "member of the gland network"))

    def segment(self, t2: Volume) -> Volume:
        return self.predict_gland(t2).zones

    def predict_gland(self, t2: Volume) -> GlandSegmentation:
        """Return the highest-confidence gland in the canonical `t2`, with empty zones if there is none."""
        t2 = patches.normalize_magnitude(t2)
        # One localization network is nearly always sufficient, and saves 25% of the time.
        segmentation = self._predict_gland(t2, self.members[:1])
        if segmentation.confidence < _EARLY_EXIT_CONFIDENCE and len(self.members) > 1:
            return self._predict_gland(t2, self.members)
        return segmentation

    def _predict_gland(self, t2: Volume, localization_members: Sequence[EnsembleMember]) -> GlandSegmentation:
        best_segmentation = GlandSegmentation(t2.with_voxels(np.zeros(t2.grid.shape, np.uint8)), 0.0, 0.0, 0.0)
        for proposal in _locate_gland(t2, [member.localization_network for member in localization_members]):
            prediction = self._refine_region(t2, proposal)
            if prediction and prediction.is_truncated:
                prediction = self._refine_region(t2, prediction)
            if prediction is None:
                continue
            confidence = (proposal.confidence * prediction.confidence) ** 0.5
            if confidence > best_segmentation.confidence:
                zones = build_zone_labels(prediction.probabilities.mean(axis=0)[:2], prediction.gland, t2.grid)
                best_segmentation = GlandSegmentation(
                    zones, confidence, prediction.agreement, prediction.outside_fraction
                )
            if best_segmentation.confidence >= _EARLY_EXIT_CONFIDENCE:
                break
        return best_segmentation

    def _refine_region(self, t2: Volume, proposal: "_RegionPrediction") -> "_RegionPrediction | None":
        gland_grid = proposal.gland.grid.crop(get_bounding_box(proposal.gland))
        extent_mm = np.minimum(gland_grid.spacing_mm * gland_grid.shape, _MAX_GLAND_EXTENT_MM)
        patch_extent_mm = extent_mm + 2 * patches.SEGMENTATION_MARGIN_MM
        grid = patches.build_patch_grid(t2.grid, gland_grid.centre_lps, patch_extent_mm, patches.SEGMENTATION_PIXEL_MM)
        patch = patches.regrid_volume(t2, grid)
        probabilities = _predict_with_flips([member.segmentation_network for member in self.members], patch)
        regions = find_largest_regions(probabilities[:, :2].sum(axis=1).mean(axis=0), 0.5, max_count=1)
        return _RegionPrediction(patch, probabilities, Volume(regions[0], grid)) if regions else None


@dataclass(frozen=True, eq=False)
class _RegionPrediction:
    """A region that the networks classified as gland in one patch."""

    patch: Volume
    probabilities: Array
    gland: Volume

    @cached_property
    def _visible_mask(self) -> Array:
        return np.asarray(self.gland.voxels & (self.patch.voxels > 0))

    @property
    def confidence(self) -> float:
        confidences = self.probabilities[:, 2, self._visible_mask]
        return float(confidences.mean()) if confidences.size else 0.0

    @property
    def agreement(self) -> float:
        masks = (self.probabilities[:, :2].sum(axis=1) > 0.5) & (self.patch.voxels > 0)
        return float(np.mean([compute_dice(mask, self._visible_mask) for mask in masks]))

    @property
    def outside_fraction(self) -> float:
        return 1 - float(self._visible_mask.sum() / self.gland.voxels.sum())

    @property
    def is_truncated(self) -> bool:
        """Whether the gland touches the patch boundary, and may therefore extend beyond it."""
        mask = self.gland.voxels
        return bool(mask[1:-1, 2:-2, 2:-2].sum() < mask.sum())


def _locate_gland(t2: Volume, networks: Sequence[OnnxNetwork]) -> list[_RegionPrediction]:
    """Return the most probable gland regions in the entire image."""
    extent_mm = np.minimum(t2.grid.spacing_mm * t2.grid.shape, _MAX_SEARCH_EXTENT_MM)
    grid = patches.build_patch_grid(
        t2.grid, t2.grid.centre_lps, extent_mm + 2 * _SEARCH_MARGIN_MM, patches.LOCALIZATION_PIXEL_MM
    )
    patch = patches.regrid_volume(t2, grid)
    probabilities = _predict_with_flips(networks, patch)
    gland_probability = probabilities[:, :2].sum(axis=1).mean(axis=0)
    return [
        _RegionPrediction(patch, probabilities, Volume(region, grid))
        for region in find_largest_regions(gland_probability, max(gland_probability.max() / 2.5, 0.05), _MAX_PROPOSALS)
        if region.sum() * grid.voxel_ml >= _MIN_PROPOSAL_ML
    ]


def _predict_with_flips(networks: Sequence[OnnxNetwork], patch: Volume) -> Array:
    """Predict `patch` and its mirror image with each network. The axes are (prediction, channel, z, y, x)."""
    inputs = patches.compute_local_contrast(patch.voxels, float(patch.grid.spacing_mm[2]))

    def predict_flipped(network: OnnxNetwork, x_step: int) -> Array:
        return network.predict(inputs[..., ::x_step])[..., ::x_step]

    pairs = [(network, x_step) for x_step in (1, -1) for network in networks]
    return np.stack(list(map_in_threads(lambda pair: predict_flipped(*pair), pairs)))
