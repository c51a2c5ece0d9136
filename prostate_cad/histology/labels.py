"""Mapping of a section's annotation onto its T2 slice, and merging into a lesion label."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from prostate_cad import NOTICE
from prostate_cad.errors import NotAnalysableError, UserError
from prostate_cad.histology.collinarus import PIXEL_MM
from prostate_cad.histology.section_images import HistologySection
from prostate_cad.histology.section_registration import SectionRegistration, register_section
from prostate_cad.imaging.volume import Array, Volume, read_volume

MAX_MIRROR_MI_RATIO = 1.2
"""Reject a section as flipped if the mutual information of its mirror image is higher by this ratio."""
_CHECKER_SIZE_MM = 8.0


@dataclass(frozen=True, eq=False)
class MappedSection:
    section: HistologySection
    registration: SectionRegistration
    cancer_fraction: Array
    """Cancer fraction (0 to 1) of each pixel of the registration canvas."""
    lesions: Volume
    """Lesion mask on the canonical T2 grid."""
    slice_index: int

    @property
    def area_mm2(self) -> float:
        return float(self.lesions.voxels.sum() * self.lesions.grid.spacing_mm[1:].prod())


def map_section(
    section: HistologySection, t2: Volume, gland: Volume, slice_index: int, should_check_laterality: bool = True
) -> MappedSection:
    """Register `section` to one slice of the canonical `t2` and map its cancer mask.

    `section` must be in radiological convention: anterior at the top, the patient's right on the left.
    """
    if not 0 <= slice_index < t2.grid.shape[0]:
        raise UserError(f"The T2 has no slice {slice_index + 1}: its slice count is {t2.grid.shape[0]}.")
    gland = gland.resample(t2.grid, nearest=True)
    registration = register_section(section.rgb, t2, gland, slice_index)
    if (tissue_fraction := registration.section_tissue_mask[section.cancer_mask].mean()) < 0.5:
        raise UserError(
            f"{1 - tissue_fraction:.0%} of the annotation is outside the section's tissue; the limit is 50%."
        )
    if should_check_laterality:
        mirrored_registration = register_section(section.flip().rgb, t2, gland, slice_index)
        if mirrored_registration.warp.information_nats > MAX_MIRROR_MI_RATIO * registration.warp.information_nats:
            raise NotAnalysableError(
                f"The mirrored section has over {MAX_MIRROR_MI_RATIO} times the mutual information, so the cancer may "
                "be on the other side. Change --flip, or pass --trust-side if the side is certain."
            )
    if registration.warp.jacobian_determinants[registration.t2.tissue_mask].min() <= 0:
        raise NotAnalysableError(
            f"The warp to slice {slice_index + 1} folds (Jacobian determinant <= 0). Check --slice and --turn."
        )
    cancer_fraction = registration.warp_to_canvas(section.cancer_mask)
    voxels = np.zeros(t2.grid.shape, np.uint8)
    slice_grid = t2.grid.crop((slice(slice_index, slice_index + 1), slice(None), slice(None)))
    voxels[slice_index] = Volume(cancer_fraction[None], registration.canvas).resample(slice_grid).voxels[0] >= 0.5
    if not voxels.any():
        raise NotAnalysableError(f"The annotated cancer is smaller than one voxel of T2 slice {slice_index + 1}.")
    return MappedSection(section, registration, cancer_fraction, t2.with_voxels(voxels), slice_index)


def merge_into_label(mapped_section: MappedSection, path: Path, should_replace: bool) -> Volume:
    """Return the label at `path`, if it exists, with the mapped section's slice inserted."""
    if not path.exists():
        return mapped_section.lesions
    existing_label, grid = read_volume(path).to_canonical(), mapped_section.lesions.grid
    corners = np.vstack([np.zeros(3), np.diag(grid.shape)])
    if existing_label.grid.shape != grid.shape or not np.allclose(
        existing_label.grid.to_position_lps(corners), grid.to_position_lps(corners), rtol=0, atol=0.1
    ):
        raise UserError(f"{path.name} exists and is not on this T2's grid. Use another file name.")
    if existing_label.voxels[mapped_section.slice_index].any() and not should_replace:
        raise UserError(
            f"{path.name} already has a lesion in slice {mapped_section.slice_index + 1}. "
            "Pass --replace to overwrite that slice."
        )
    voxels = existing_label.voxels.copy()
    voxels[mapped_section.slice_index] = mapped_section.lesions.voxels[mapped_section.slice_index]
    return Volume(voxels, grid)


def write_qc_figure(mapped_section: MappedSection, path: Path) -> None:
    """Plot the section, the registered section, a checkerboard, and the T2 with the label."""
    registration, section = mapped_section.registration, mapped_section.section
    warped_rgb = np.stack(
        [registration.warp_to_canvas(channel) for channel in np.moveaxis(section.rgb, -1, 0)], axis=-1
    )
    max_intensity = np.percentile(registration.t2.image[registration.t2.tissue_mask], 99.5)
    t2_rgb = np.repeat(registration.t2.image[..., None] / max_intensity, 3, axis=-1)
    checkerboard = (np.indices(registration.t2.image.shape) // round(_CHECKER_SIZE_MM / PIXEL_MM)).sum(axis=0) % 2
    panels = {
        "Section": (section.rgb, section.cancer_mask),
        "Section, registered": (warped_rgb, mapped_section.cancer_fraction),
        "Both": (np.where(checkerboard[..., None], warped_rgb, t2_rgb), mapped_section.cancer_fraction),
        f"T2, slice {mapped_section.slice_index + 1}": (t2_rgb, mapped_section.cancer_fraction),
    }
    figure = Figure((14, 4.2), layout="constrained")
    for axes, (title, (image, cancer_mask)) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        axes.imshow(image.clip(0, 1))
        axes.contour(cancer_mask, [0.5], colors="lime", linewidths=1.2)
        axes.set(title=title, xticks=[], yticks=[], xlabel="Patient's right  |  Patient's left")
    figure.supxlabel(NOTICE, fontsize="small")
    figure.savefig(path, dpi=110)
