"""The segmenter interface and shared functions."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, Protocol, Self, TypeVar

import numpy as np

from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Array, Volume


class Segmenter(Protocol):
    """A trained gland segmentation method, stored in one file of a bundle without pickle."""

    FILE_NAME: ClassVar[str]

    @classmethod
    def load(cls, path: Path) -> Self: ...

    def save(self, path: Path) -> None: ...

    def segment(self, t2: Volume) -> Volume:
        """Return uint8 zone labels on the grid of the canonical `t2`."""

    def exclude_patient(self, patient_id: str) -> Self:
        """Return a segmenter with only the models not trained on `patient_id`, for unbiased evaluation."""


def hash_patient_id(patient_id: str) -> str:
    """Return the key under which a model records a training patient without storing `patient_id`."""
    return hashlib.sha256(patient_id.encode()).hexdigest()[:16]


class _TrainedModel(Protocol):
    @property
    def patient_keys(self) -> frozenset[str]: ...


ModelT = TypeVar("ModelT", bound=_TrainedModel)


def select_held_out_models(patient_id: str, models: Iterable[ModelT], model_label: str) -> tuple[ModelT, ...]:
    key = hash_patient_id(patient_id)
    held_out_models = tuple(model for model in models if key not in model.patient_keys)
    if not held_out_models:
        raise UserError(f"Every {model_label} was trained on {patient_id}.")
    return held_out_models


def compute_dice(first_mask: Array, second_mask: Array) -> float:
    """Return the Dice coefficient of two boolean masks; 1 if both are empty."""
    voxel_count = np.count_nonzero(first_mask) + np.count_nonzero(second_mask)
    return float(2 * np.count_nonzero(first_mask & second_mask) / voxel_count) if voxel_count else 1.0
