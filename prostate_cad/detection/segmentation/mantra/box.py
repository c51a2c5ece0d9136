"""Localization of the box that initializes the shape model. The paper placed its boxes manually.

A box is an array of two rows: its centre and its half-widths. Boxes of typical size are scored on a
grid of positions. The highest-scoring boxes are refined by a cascade of linear regressions on the
attributes in and around them, and the result is the median of the best refined boxes.
"""

from dataclasses import dataclass

import numpy as np

from prostate_cad.detection.segmentation.mantra.attributes import AttributeImage
from prostate_cad.imaging.volume import Array

SAMPLE_OFFSETS = np.stack(
    np.meshgrid(*(np.linspace(-1.25, 1.25, count) for count in (7, 8, 8)), indexing="ij"), axis=-1
).reshape(-1, 3)
"""Sample positions of a box, in half-widths from its centre."""
SEARCH_STEP_MM = np.array([9.0, 8.0, 8.0])
SEARCH_RADIUS_MM = np.array([27.0, 56.0, 40.0])
"""Maximum offset of the searched box centres from the image centre."""
REFINED_BOX_COUNT = 40
AVERAGED_BOX_COUNT = 12
HALF_WIDTH_LIMITS_MM = (8.0, 50.0)


@dataclass(frozen=True, eq=False)
class BoxFinder:  # The field names are keys in the model file.
    usual_half_widths_mm: Array
    overlap_weights: Array
    """Regression weights for the overlap of a box with the gland's box."""
    correction_weights: Array
    """Regression weights for `compute_corrections`, per cascade stage. Each stage is applied twice."""

    def find_box(self, image: AttributeImage) -> Array:
        step_counts = get_search_radius_mm(image) // SEARCH_STEP_MM
        steps = np.stack(np.meshgrid(*(np.arange(-n, n + 1) for n in step_counts)), -1).reshape(-1, 3)
        centres = image.extent_mm / 2 + steps * SEARCH_STEP_MM
        boxes = np.stack(np.broadcast_arrays(centres, self.usual_half_widths_mm), axis=1)
        boxes = self._select_best_boxes(image, boxes, REFINED_BOX_COUNT)
        for weights in np.repeat(self.correction_weights, 2, axis=0):
            boxes = apply_corrections(boxes, compute_box_features(image, boxes) @ weights)
        return np.asarray(np.median(self._select_best_boxes(image, boxes, AVERAGED_BOX_COUNT), axis=0))

    def _select_best_boxes(self, image: AttributeImage, boxes: Array, box_count: int) -> Array:
        overlap = compute_box_features(image, boxes) @ self.overlap_weights
        return boxes[np.argsort(-overlap)[:box_count]]


def get_search_radius_mm(image: AttributeImage) -> Array:
    return np.asarray(np.minimum(SEARCH_RADIUS_MM, image.extent_mm / 3))


def compute_box_features(image: AttributeImage, boxes: Array) -> Array:
    """Return one feature row per box. Samples outside the image are 0, the value of typical tissue."""
    points = boxes[:, :1] + SAMPLE_OFFSETS * boxes[:, 1:]
    samples = image.sample_points(points) * image.contains(points)[..., None]
    intercept_and_size = 10 * np.column_stack([np.ones(len(boxes)), np.log(boxes[:, 1] / 22)])
    return np.hstack([samples.reshape(len(boxes), -1), intercept_and_size], dtype=np.float32)


def compute_corrections(boxes: Array, true_box: Array) -> Array:
    """Return the shift in half-widths and the log scale factor that map each of `boxes` to `true_box`."""
    shift = (true_box[0] - boxes[:, 0]) / boxes[:, 1]
    return np.hstack([shift, np.log(true_box[1] / boxes[:, 1])])


def apply_corrections(boxes: Array, corrections: Array) -> Array:
    centres = boxes[:, 0] + corrections[:, :3] * boxes[:, 1]
    half_widths = np.clip(boxes[:, 1] * np.exp(corrections[:, 3:]), *HALF_WIDTH_LIMITS_MM)
    return np.stack([centres, half_widths], axis=1)


def fit_box(points_mm: Array) -> Array:
    """Return the box of the ellipsoid with the same mean and standard deviation as `points_mm`."""
    return np.stack([points_mm.mean(axis=0), np.sqrt(5) * points_mm.std(axis=0)])
