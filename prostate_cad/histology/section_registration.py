"""Registration of a whole-mount section to its T2 slice."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

from prostate_cad.errors import NotAnalysableError
from prostate_cad.histology.cofemi import build_cofemi_metric
from prostate_cad.histology.collinarus import PIXEL_MM, MaskedImage, MetricFactory, Warp, register_collinarus
from prostate_cad.imaging.volume import Array, Grid, Volume, get_bounding_box

CANVAS_MARGIN_MM = 10.0
MIN_GLAND_AREA_MM2 = 200.0
_MIN_STAIN_CONTRAST = 0.08
"""Minimum difference between tissue and the slide background, on a 0-1 intensity scale."""
_CLOSING_RADIUS_FRACTION = 0.01
"""Fraction of the image size. Morphological closing fills tears and cuts up to twice this width."""


@dataclass(frozen=True, eq=False)
class SectionRegistration:
    canvas: Grid
    """Single-slice grid around the gland."""
    t2: MaskedImage
    section_tissue_mask: Array
    warp: Warp

    def warp_to_canvas(self, image: Array) -> Array:
        """Warp a single-channel `image` of the section's size onto the canvas."""
        return self.warp.warp_image(_resample_to_canvas(image, self.section_tissue_mask, self.t2.tissue_mask))

    @property
    def sources_yx(self) -> Array:
        """Position in the section image of each canvas pixel."""
        scale, offset = _compute_canvas_transform(self.section_tissue_mask, self.t2.tissue_mask)
        return np.asarray(self.warp.sources_yx * scale + offset)


def register_section(
    section: Array, t2: Volume, gland: Volume, slice_index: int, build_metric: MetricFactory = build_cofemi_metric
) -> SectionRegistration:
    """Register `section`, with axes (y, x, channel) and values from 0 to 1, to one slice.

    `t2` must be canonical, and `gland` must be on its grid.
    """
    slice_box = (slice(slice_index, slice_index + 1), slice(None), slice(None))
    gland_mask = gland.with_voxels(gland.voxels > 0).crop(slice_box)
    if (area_mm2 := gland_mask.voxels.sum() * gland_mask.grid.spacing_mm[1:].prod()) < MIN_GLAND_AREA_MM2:
        raise NotAnalysableError(
            f"Slice {slice_index + 1} has too little gland to register ({area_mm2:.0f} < {MIN_GLAND_AREA_MM2:g} mm2)."
        )
    gland_grid = gland_mask.grid.crop(get_bounding_box(gland_mask))
    canvas_shape_yx = np.ceil(((gland_grid.spacing_mm * gland_grid.shape)[1:] + 2 * CANVAS_MARGIN_MM) / PIXEL_MM)
    canvas = gland_grid.with_spacing((gland_grid.spacing_mm[0], PIXEL_MM, PIXEL_MM), (1, *map(int, canvas_shape_yx)))
    fixed = MaskedImage(t2.crop(slice_box).resample(canvas).voxels[0], gland_mask.resample(canvas).voxels[0] > 0.5)
    tissue_mask = segment_tissue(section)
    moving = MaskedImage(
        _resample_to_canvas(section.mean(axis=-1), tissue_mask, fixed.tissue_mask),
        _resample_to_canvas(tissue_mask, tissue_mask, fixed.tissue_mask) > 0.5,
    )
    return SectionRegistration(canvas, fixed, tissue_mask, register_collinarus(fixed, moving, build_metric))


def segment_tissue(section: Array) -> Array:
    """Return the largest component that differs from the border colour, with holes filled."""
    border = np.concatenate([section[0], section[-1], section[:, 0], section[:, -1]])
    stain = np.abs(section - np.median(border, axis=0)).max(axis=-1)
    # Halved, because the Otsu threshold can fall between light and dark tissue.
    stain_mask = stain > max(threshold_otsu(stain) / 2, _MIN_STAIN_CONTRAST)
    closing_size = 2 * round(_CLOSING_RADIUS_FRACTION * max(stain.shape)) + 1
    component_labels, component_count = ndimage.label(
        ndimage.grey_closing(ndimage.binary_opening(stain_mask), closing_size)
    )
    component_sizes = np.bincount(component_labels.ravel())[1:]
    if not component_count or component_sizes.max() < 0.02 * stain.size:
        raise NotAnalysableError("No tissue was found in the section image. The background must be uniform.")
    if (piece_count := np.count_nonzero(component_sizes > component_sizes.max() / 5)) > 1:
        raise NotAnalysableError(f"The image has several pieces of tissue ({piece_count}): crop to one section.")
    return np.asarray(ndimage.binary_fill_holes(component_labels == component_sizes.argmax() + 1))


def _compute_canvas_transform(tissue_mask: Array, gland_mask: Array) -> tuple[float, Array]:
    """Return the canvas-to-section scale and offset. The scale equalizes the areas, because fixation shrinks tissue."""
    scale = float(np.sqrt(tissue_mask.sum() / gland_mask.sum()))
    return scale, np.subtract(ndimage.center_of_mass(tissue_mask), scale * np.array(ndimage.center_of_mass(gland_mask)))


def _resample_to_canvas(image: Array, tissue_mask: Array, gland_mask: Array) -> Array:
    scale, offset = _compute_canvas_transform(tissue_mask, gland_mask)
    smoothed_image = ndimage.gaussian_filter(image.astype(np.float32), np.sqrt(max(scale**2 - 1, 0)) / 2.5)
    return np.asarray(ndimage.affine_transform(smoothed_image, (scale, scale), offset, gland_mask.shape, order=1))
