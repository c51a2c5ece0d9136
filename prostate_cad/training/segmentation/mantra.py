"""Fitting of a `Mantra`: step 1 of Viswanath 2009, section 2.3, and the bounding box regressor."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg, ndimage

from prostate_cad.detection.segmentation.mantra import attributes
from prostate_cad.detection.segmentation.mantra import box as boxes
from prostate_cad.detection.segmentation.mantra.model import ActiveShapeModel, Mantra
from prostate_cad.detection.segmentation.mantra.shape import (
    LANDMARKS_PER_SIDE,
    PRIOR_BINS_PER_AXIS,
    ShapeModel,
    compute_normals,
    extract_landmarks,
    to_prior_indices,
)
from prostate_cad.detection.segmentation.mantra.texture import TextureModel, sample_patches
from prostate_cad.detection.segmentation.segmenter import hash_patient_id
from prostate_cad.errors import UserError
from prostate_cad.imaging.volume import Array, Volume, get_bounding_box
from prostate_cad.imaging.zones import PERIPHERAL_ZONE
from prostate_cad.training.progress import ProgressCallback, ignore_progress
from prostate_cad.training.segmentation.examples import TrainingExample, has_full_fov, load_canonical_pair

FOLD_COUNT = 3
SHAPE_MODE_COUNT = 40
TEXTURE_MODE_COUNT = 5
RIDGE_PENALTY = 0.1
CASCADE_JITTER_STDS = ((0.3, 0.2), (0.17, 0.15), (0.1, 0.1))
"""Standard deviations of shift and log scale of the training boxes, for each cascade step."""
BOXES_PER_STEP = 40
_TYPICAL_HALF_WIDTH_MM = 22.0
_MIRROR_SLICES = (slice(None), slice(None), slice(None, None, -1))


@dataclass(frozen=True, eq=False)
class _ShapeSample:
    box: Array
    landmarks_mm: Array
    zone_fractions: Array
    """Fraction of the gland's voxels in each cell of the prior: all, then peripheral zone only."""


@dataclass(frozen=True, eq=False)
class _TrainingSample:
    """Training data extracted from one image, so that the image need not stay in memory."""

    patient_key: str
    is_full_fov: bool
    shape: _ShapeSample
    patches: Array
    is_patch_in_fov: Array
    regression_data: list[tuple[Array, Array]]
    """Box features and regression targets: for the IoU, then for each cascade step."""


def fit_mantra(
    examples: Sequence[TrainingExample],
    extra_shapes: Iterable[Volume] = (),
    on_progress: ProgressCallback = ignore_progress,
) -> Mantra:
    """Fit MANTRA. `extra_shapes` are canonical zone labels of patients not in `examples`."""
    samples: list[_TrainingSample] = []
    for completed_count, example in enumerate(examples, 1):
        samples += _extract_samples(example)
        on_progress("Loading examples for MANTRA", completed_count, len(examples))
    # Round-robin assignment in this order balances full-FOV T2s across folds.
    patient_keys = dict.fromkeys(
        patient_key for _, patient_key in sorted((sample.is_full_fov, sample.patient_key) for sample in samples)
    )
    if len(patient_keys) < FOLD_COUNT:
        raise UserError(f"MANTRA requires zone labels of at least {FOLD_COUNT} patients; got {len(patient_keys)}.")
    fold_by_patient = {patient_key: index % FOLD_COUNT for index, patient_key in enumerate(patient_keys)}
    folds = [
        [sample for sample in samples if fold_by_patient[sample.patient_key] == fold] for fold in range(FOLD_COUNT)
    ]
    shapes = [_extract_shape(zones) for zones in extra_shapes]
    weights = [_fit_ridge_weights(folds, task_index) for task_index in range(1 + len(CASCADE_JITTER_STDS))]
    models = []
    for held_out_fold, iou_weights, *cascade_weights in zip((None, *range(FOLD_COUNT)), *weights, strict=True):
        training_samples = [sample for sample in samples if fold_by_patient[sample.patient_key] != held_out_fold]
        shape_model = _fit_shape_model(shapes + [sample.shape for sample in training_samples])
        box_finder = boxes.BoxFinder(shape_model.mean_half_widths_mm, iou_weights, np.stack(cascade_weights))
        training_patients = frozenset(sample.patient_key for sample in training_samples)
        models.append(
            ActiveShapeModel(box_finder, shape_model, _fit_texture_model(training_samples), training_patients)
        )
        on_progress("Fitting MANTRA", len(models), FOLD_COUNT + 1)
    return Mantra(tuple(models))


def _extract_samples(example: TrainingExample) -> Iterator[_TrainingSample]:
    """Yield one sample from the image and one from its left-right mirror image."""
    t2, zones = load_canonical_pair(example)
    patient_key, is_full_fov = hash_patient_id(example.patient), has_full_fov(t2.grid)
    rng = np.random.default_rng(int(patient_key, 16))
    for t2_view, zones_view in ((t2, zones), (t2.crop(_MIRROR_SLICES), zones.crop(_MIRROR_SLICES))):
        image, shape = attributes.compute_boundary_attributes(t2_view), _extract_shape(zones_view)
        normals = compute_normals(shape.landmarks_mm)
        yield _TrainingSample(
            patient_key,
            is_full_fov,
            shape,
            sample_patches(image, shape.landmarks_mm, normals, 0)[:, 0],
            image.contains(shape.landmarks_mm + 3 * normals),
            _sample_regression_data(attributes.compute_context_attributes(image), shape.box, is_full_fov, rng),
        )


def _extract_shape(zones: Volume) -> _ShapeSample:
    gland_box = get_bounding_box(zones)
    labels = zones.voxels[gland_box]
    points_mm = (np.argwhere(labels) + [axis_slice.start for axis_slice in gland_box]) * zones.grid.spacing_mm
    box = boxes.fit_box(points_mm)
    indices = np.rint(to_prior_indices(points_mm, box)).astype(int)
    cell_indices = np.ravel_multi_index(tuple(indices.T), (PRIOR_BINS_PER_AXIS,) * 3)
    cells_by_region = (cell_indices, cell_indices[labels[labels > 0] == PERIPHERAL_ZONE])
    counts = np.stack([np.bincount(region_cells, minlength=PRIOR_BINS_PER_AXIS**3) for region_cells in cells_by_region])
    fractions = (counts / len(cell_indices)).astype(np.float16).reshape(2, *(PRIOR_BINS_PER_AXIS,) * 3)
    return _ShapeSample(box, extract_landmarks(zones.with_voxels(zones.voxels > 0), box), fractions)


def _fit_shape_model(shapes: Sequence[_ShapeSample]) -> ShapeModel:
    centred_landmarks = np.stack([shape.landmarks_mm - shape.box[0] for shape in shapes])
    centred_landmarks = np.vstack(
        [centred_landmarks, np.roll(centred_landmarks, LANDMARKS_PER_SIDE, axis=1) * (1, 1, -1)]
    )
    mean, modes, stds = _fit_pca(centred_landmarks, SHAPE_MODE_COUNT)
    fractions = sum((shape.zone_fractions for shape in shapes), np.zeros(()))
    gland_sums, peripheral_sums = ndimage.gaussian_filter(fractions + fractions[..., ::-1], 0.6, axes=(1, 2, 3))
    return ShapeModel(
        mean,
        (modes * stds[:, None]).reshape(len(modes), *mean.shape),
        np.mean([shape.box[1] for shape in shapes], axis=0),
        peripheral_sums / np.maximum(gland_sums, 1e-12),
    )


def _fit_texture_model(samples: Sequence[_TrainingSample]) -> TextureModel:
    """Fit a PCA per landmark, excluding patches truncated by the image edge unless all are."""
    patches = np.stack([sample.patches for sample in samples], axis=1)
    fov_masks = np.stack([sample.is_patch_in_fov for sample in samples], axis=1)
    pca_results = [
        _fit_pca(landmark_patches[is_in_fov] if is_in_fov.any() else landmark_patches, TEXTURE_MODE_COUNT)
        for landmark_patches, is_in_fov in zip(patches, fov_masks, strict=True)
    ]
    return TextureModel(*(np.stack(component) for component in zip(*pca_results, strict=True)))


def _fit_pca(samples: Array, mode_count: int) -> tuple[Array, Array, Array]:
    """Return the mean, the leading unit modes as rows, and the standard deviation of each mode."""
    mean = samples.mean(axis=0)
    rows = (samples - mean).reshape(len(samples), -1)
    last_index = rows.shape[1] - 1
    variances, modes = linalg.eigh(rows.T @ rows / len(rows), subset_by_index=(last_index + 1 - mode_count, last_index))
    return mean, modes.T[::-1], np.sqrt(np.maximum(variances[::-1], 0))


def _sample_regression_data(
    context: attributes.AttributeImage, true_box: Array, is_full_fov: bool, rng: np.random.Generator
) -> list[tuple[Array, Array]]:
    def jitter_box(box_count: int, shift_std: float, scale_std: float) -> Array:
        jitter = rng.normal(size=(box_count, 6)) * np.repeat([shift_std, scale_std], 3)
        return boxes.apply_corrections(np.repeat(true_box[None], box_count, axis=0), jitter)

    # Only a full-FOV T2 contains the pelvic structures that can be confused with the gland.
    random_box_count = 150 if is_full_fov else 6
    offsets_mm = rng.uniform(-1, 1, (random_box_count, 3)) * boxes.get_search_radius_mm(context)
    half_widths_mm = _TYPICAL_HALF_WIDTH_MM * np.exp(rng.normal(0, 0.15, (random_box_count, 3)))
    random_boxes = np.stack([context.extent_mm / 2 + offsets_mm, half_widths_mm], axis=1)
    iou_boxes = np.vstack([jitter_box(6, 0.05, 0.05), jitter_box(14, 0.25, 0.2), random_boxes])
    cascade_boxes = [jitter_box(BOXES_PER_STEP, *stds) for stds in CASCADE_JITTER_STDS]
    tasks = [(iou_boxes, _compute_iou(iou_boxes, true_box))]
    tasks += [(step_boxes, boxes.compute_corrections(step_boxes, true_box)) for step_boxes in cascade_boxes]
    return [
        (boxes.compute_box_features(context, task_boxes).astype(np.float16), target) for task_boxes, target in tasks
    ]


def _compute_iou(candidate_boxes: Array, true_box: Array) -> Array:
    lower_corner = np.maximum(candidate_boxes[:, 0] - candidate_boxes[:, 1], true_box[0] - true_box[1])
    upper_corner = np.minimum(candidate_boxes.sum(axis=1), true_box.sum(axis=0))
    intersection = np.maximum((upper_corner - lower_corner) / 2, 0).prod(axis=1)
    return np.asarray(intersection / (candidate_boxes[:, 1].prod(axis=1) + true_box[1].prod() - intersection))


def _fit_ridge_weights(folds: Sequence[Sequence[_TrainingSample]], task_index: int) -> list[Array]:
    """Fit on all folds, then with each fold held out, forming each fold's normal equations once."""
    equations = []
    for fold in folds:
        inputs, targets = zip(*(sample.regression_data[task_index] for sample in fold), strict=True)
        design_matrix = np.vstack(inputs, dtype=np.float32)
        gram = design_matrix.T @ design_matrix
        gram[np.diag_indices_from(gram)] += RIDGE_PENALTY * len(design_matrix)
        equations.append((gram, design_matrix.T @ np.concatenate(targets, dtype=np.float32)))
    weights = []
    for held_out_fold in (None, *range(len(folds))):
        grams, moments = zip(*(equations[fold] for fold in range(len(folds)) if fold != held_out_fold), strict=True)
        cholesky_factor = linalg.cho_factor(sum(grams), overwrite_a=True)
        weights.append(linalg.cho_solve(cholesky_factor, sum(moments)))
    return weights
