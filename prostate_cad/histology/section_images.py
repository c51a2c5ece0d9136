"""Loading of a section image and the pathologist's annotation of it."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageOps
from scipy import ndimage
from skimage.measure import label, regionprops

from prostate_cad.errors import LimitExceededError, UnreadableFileError, UserError
from prostate_cad.imaging.volume import Array

MAX_PIXELS = 64_000_000
WORKING_SIZE_PIXELS = 1000
"""Maximum length of the longer side. This is still several times finer than any T2."""
_IMAGE_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")
_MIN_ANNOTATION_DIFFERENCE = 40
"""Intensity difference, on a 0-255 scale, that exceeds the compression artefacts in a copy of the section."""
_MIN_SOLIDITY = 0.35
"""A component that fills less than this fraction of its convex hull is an open contour."""


@dataclass(frozen=True, eq=False)
class HistologySection:
    rgb: Array
    """Axes (y, x, channel), with values from 0 to 1."""
    cancer_mask: Array

    def flip(self) -> "HistologySection":
        return HistologySection(self.rgb[:, ::-1], self.cancer_mask[:, ::-1])

    def rotate(self, quarter_turns: int) -> "HistologySection":
        return HistologySection(*(np.rot90(image, -quarter_turns) for image in (self.rgb, self.cancer_mask)))


def read_section(section_path: Path, annotation_path: Path) -> HistologySection:
    """Read a section and its annotation: a mask, or closed contours on a uniform background or on the section."""
    section, annotation = _read_image(section_path), _read_image(annotation_path)
    if annotation.size != section.size:
        raise UserError(
            f"The annotation is {annotation.width} x {annotation.height} pixels and the section "
            f"{section.width} x {section.height}. Export both from the same view."
        )
    uniform_background = Image.new("RGB", annotation.size, annotation.getpixel((0, 0)))
    reduction_factor = math.ceil(max(section.size) / WORKING_SIZE_PIXELS)
    candidate_masks = (
        _extract_annotation(annotation, uniform_background, 0, reduction_factor),
        _extract_annotation(annotation, section, _MIN_ANNOTATION_DIFFERENCE, reduction_factor),
    )
    annotation_mask = min(candidate_masks, key=np.count_nonzero)
    if not annotation_mask.any():
        raise UserError(f"{annotation_path.name} contains no annotation.")
    return HistologySection(
        np.asarray(section.reduce(reduction_factor), np.float32) / 255, _fill_contours(annotation_mask)
    )


def _read_image(path: Path) -> Image.Image:
    """Read an RGB image, applying its EXIF orientation and compositing it onto white."""
    size_error = LimitExceededError(
        f"{path.name} has more than {MAX_PIXELS // 10**6} million pixels. Export a smaller "
        "view: a width of 2,000 pixels is sufficient."
    )
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_IMAGE_FORMATS) as source_image,
        ):
            if source_image.width * source_image.height > MAX_PIXELS:
                raise size_error
            image = ImageOps.exif_transpose(source_image)
    except Image.DecompressionBombError as error:
        raise size_error from error
    except (OSError, SyntaxError, ValueError) as error:
        raise UnreadableFileError(f"{path.name} is not a complete PNG, JPEG, TIFF or BMP file.") from error
    if image.mode.startswith(("I", "F")):  # Image.convert would clip these modes at 255.
        values = np.asarray(image, np.float32)
        image = Image.fromarray((255 * values / (values.max() or 1)).astype(np.uint8))
    white_background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white_background, image.convert("RGBA")).convert("RGB")


def _extract_annotation(
    annotation: Image.Image, background: Image.Image, min_difference: int, reduction_factor: int
) -> Array:
    """Return the mask where `annotation` differs from `background`, downsampled so that thin lines are preserved."""
    difference = np.asarray(ImageChops.difference(annotation, background)).max(axis=-1)
    annotation_mask = difference > max(int(difference.max()) // 3, min_difference)
    return np.asarray(Image.fromarray(annotation_mask * np.uint8(255)).reduce(reduction_factor)) > 0


def _fill_contours(annotation_mask: Array) -> Array:
    filled_mask = ndimage.binary_fill_holes(annotation_mask)
    if any(component.solidity < _MIN_SOLIDITY for component in regionprops(label(filled_mask))):
        raise UserError(f"An annotation contour is not closed (solidity < {_MIN_SOLIDITY}). Close or fill the contour.")
    return np.asarray(filled_mask)
