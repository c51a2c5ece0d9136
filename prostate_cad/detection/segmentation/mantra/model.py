"""The active shape model search, and serialization of the trained models."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax

from prostate_cad.detection.segmentation.mantra import attributes
from prostate_cad.detection.segmentation.mantra.box import BoxFinder
from prostate_cad.detection.segmentation.mantra.shape import ShapeModel, compute_normals
from prostate_cad.detection.segmentation.mantra.texture import STEP_MM, TextureModel, sample_patches
from prostate_cad.detection.segmentation.segmenter import select_held_out_models
from prostate_cad.imaging.volume import Array, Volume

MAX_FIELD_OF_VIEW_MM = np.array([180.0, 240.0, 240.0])
"""Larger images are centre-cropped to this extent, which covers the box finder's search range."""
SEARCH_RADIUS_STEPS = 4
MAX_ITERATIONS = 10
CONVERGENCE_TOLERANCE_MM = 0.05
SCORE_TOLERANCE_NATS = 0.1
"""Softmax temperature: the score difference from the maximum within which a position has significant weight."""
BORDER_STD_MM = 2.0
BOX_PRIOR_STD_MM = 8.0
"""Standard deviation per landmark of the prior, which is the mean shape scaled to the initial box."""

_COMPONENT_TYPES = {"box_finder": BoxFinder, "shape": ShapeModel, "texture": TextureModel}


@dataclass(frozen=True, eq=False)
class ActiveShapeModel:
    box_finder: BoxFinder
    shape: ShapeModel
    texture: TextureModel
    patient_keys: frozenset[str]

    def fit_landmarks(self, image: attributes.AttributeImage, box: Array) -> Array:
        """Alternate between the border search at each landmark and the shape fit, until convergence."""
        landmarks = initial_landmarks = self.shape.scale_to_box(box)
        initial_normals = compute_normals(initial_landmarks)
        for _ in range(MAX_ITERATIONS):
            normals = compute_normals(landmarks)
            borders, stds_mm = self._find_borders(image, landmarks, normals)
            previous_landmarks = landmarks
            landmarks = self.shape.fit_to_targets(
                np.stack([borders, initial_landmarks]),
                np.stack([normals, initial_normals]),
                np.stack([stds_mm, np.full_like(stds_mm, BOX_PRIOR_STD_MM)]),
            )
            if np.linalg.norm(landmarks - previous_landmarks, axis=1).mean() < CONVERGENCE_TOLERANCE_MM:
                break
        return landmarks

    def _find_borders(self, image: attributes.AttributeImage, landmarks: Array, normals: Array) -> tuple[Array, Array]:
        """Return the border point along each normal and its standard deviation, infinite at the image boundary."""
        scores = self.texture.score_borders(sample_patches(image, landmarks, normals, SEARCH_RADIUS_STEPS))
        weights = softmax(scores / SCORE_TOLERANCE_NATS, axis=1)
        offsets_mm = STEP_MM * np.arange(-SEARCH_RADIUS_STEPS, SEARCH_RADIUS_STEPS + 1)
        shifts_mm = weights @ offsets_mm
        stds_mm = np.sqrt(BORDER_STD_MM**2 + weights @ offsets_mm**2 - shifts_mm**2)
        borders = landmarks + shifts_mm[:, None] * normals
        return borders, np.where(image.contains(borders + STEP_MM * normals), stds_mm, np.inf)


@dataclass(frozen=True, eq=False)
class Mantra:
    FILE_NAME: ClassVar[str] = "gland_mantra.npz"

    models: tuple[ActiveShapeModel, ...]
    """The inference model, followed by models that each hold out one fold of the training patients."""

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:

            def load_model(index: int) -> ActiveShapeModel:
                components = {
                    name: component_type(
                        *(arrays[f"{index}.{name}.{field.name}"].astype(np.float32) for field in fields(component_type))
                    )
                    for name, component_type in _COMPONENT_TYPES.items()
                }
                patient_keys = frozenset(arrays[f"{index}.patients"].tolist())
                return ActiveShapeModel(**components, patient_keys=patient_keys)

            return cls(tuple(load_model(index) for index in range(arrays["models"])))

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {"models": len(self.models)}
        for index, model in enumerate(self.models):
            arrays[f"{index}.patients"] = sorted(model.patient_keys)
            for name in _COMPONENT_TYPES:
                for field_name, values in vars(getattr(model, name)).items():
                    arrays[f"{index}.{name}.{field_name}"] = values.astype(np.float16)
        np.savez_compressed(path, **arrays)

    def exclude_patient(self, patient_id: str) -> Self:
        return type(self)(select_held_out_models(patient_id, self.models, "MANTRA model"))

    def segment(self, t2: Volume) -> Volume:
        crop_margins = np.maximum(t2.grid.shape - MAX_FIELD_OF_VIEW_MM / t2.grid.spacing_mm, 0).astype(int) // 2
        central_box = tuple(map(slice, crop_margins, t2.grid.shape - crop_margins))
        cropped_t2 = t2.crop(central_box)
        model, image = self.models[0], attributes.compute_boundary_attributes(cropped_t2)
        box = model.box_finder.find_box(attributes.compute_context_attributes(image))
        labels = np.zeros(t2.grid.shape, np.uint8)
        labels[central_box] = model.shape.label_zones(model.fit_landmarks(image, box), cropped_t2.grid).voxels
        return t2.with_voxels(labels)
