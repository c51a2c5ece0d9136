"""Training of a `GlandNetwork`. Requires the `train` extra."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from numpy.random import Generator
from torch import Tensor

from prostate_cad.detection.segmentation.network import EnsembleMember, GlandNetwork, OnnxNetwork
from prostate_cad.errors import UserError
from prostate_cad.training.progress import ProgressCallback, ignore_progress
from prostate_cad.training.segmentation.examples import TrainingExample
from prostate_cad.training.segmentation.export import to_onnx
from prostate_cad.training.segmentation.sampling import (
    CachedCase,
    cache_example,
    sample_localization_batch,
    sample_segmentation_batch,
)
from prostate_cad.training.segmentation.trainer import train_unet

ENSEMBLE_SIZE = 3
SEGMENTATION_STEPS = 3700


@dataclass(frozen=True)
class _NetworkSpec:
    title: str
    checkpoint_prefix: str
    """Stored in checkpoint file names; changing the prefix invalidates existing checkpoints."""
    widths: tuple[int, int, int, int]
    sample_batch: Callable[[Generator, list[CachedCase]], tuple[Tensor, Tensor]]
    step_fraction: float


_LOCALIZATION_SPEC = _NetworkSpec("Localization", "locator", (16, 16, 24, 32), sample_localization_batch, 0.35)
_SEGMENTATION_SPEC = _NetworkSpec("Segmentation", "outliner", (24, 32, 48, 64), sample_segmentation_batch, 1.0)


def fit_gland_network(
    examples: Sequence[TrainingExample],
    work_directory: Path,
    on_progress: ProgressCallback = ignore_progress,
    step_count: int = SEGMENTATION_STEPS,
) -> GlandNetwork:
    """Train each ensemble member on two thirds of the patients.

    `work_directory` stores about 5 MB per case, plus the checkpoints. A second call with the same
    `examples` and `work_directory` resumes from the last checkpoint.
    """
    work_directory.mkdir(parents=True, exist_ok=True)
    cases = []
    for example in examples:
        cases.append(cache_example(example, work_directory))
        on_progress("Loading examples", len(cases), len(examples))
    fold_by_patient = _assign_folds(cases)
    if len(fold_by_patient) < ENSEMBLE_SIZE:
        raise UserError(
            f"The gland network requires zone labels of at least {ENSEMBLE_SIZE} patients; got {len(fold_by_patient)}."
        )
    members = []
    for fold in range(ENSEMBLE_SIZE):
        training_cases = [case for case in cases if fold_by_patient[case.patient_key] != fold]
        localization_network, segmentation_network = (
            _train_network(spec, training_cases, fold, step_count, work_directory, on_progress)
            for spec in (_LOCALIZATION_SPEC, _SEGMENTATION_SPEC)
        )
        patient_keys = frozenset(case.patient_key for case in training_cases)
        members.append(EnsembleMember(localization_network, segmentation_network, patient_keys))
    return GlandNetwork(tuple(members))


def _assign_folds(cases: list[CachedCase]) -> dict[str, int]:
    """Assign patients to folds round-robin, balancing full-FOV T2s and slice thicknesses."""
    sorted_cases = sorted(cases, key=lambda case: (case.is_full_fov, round(case.slice_mm, 1), case.patient_key))
    patient_keys = dict.fromkeys(case.patient_key for case in sorted_cases)
    return {key: index % ENSEMBLE_SIZE for index, key in enumerate(patient_keys)}


def _train_network(
    spec: _NetworkSpec,
    cases: list[CachedCase],
    fold: int,
    step_count: int,
    directory: Path,
    on_progress: ProgressCallback,
) -> OnnxNetwork:
    step_count = max(round(step_count * spec.step_fraction), 1)
    checkpoint_key = repr((spec.widths, step_count, fold, [case.stem.name for case in cases]))
    checkpoint_name = f"{spec.checkpoint_prefix}-{hashlib.sha256(checkpoint_key.encode()).hexdigest()[:16]}.pt"
    title = f"{spec.title} network {fold + 1} of {ENSEMBLE_SIZE}"
    unet = train_unet(
        spec.widths,
        lambda rng: spec.sample_batch(rng, cases),
        step_count,
        seed=fold,
        checkpoint_path=directory / checkpoint_name,
        on_step=lambda completed_count: on_progress(title, completed_count, step_count),
    )
    return to_onnx(unet)
