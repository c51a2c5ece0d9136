"""Simulated histology sections: real T2 slices with a known warp and a different contrast."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from prostate_cad.histology.section_registration import SectionRegistration
from prostate_cad.imaging.volume import Array, Volume

MAX_WARP_MM = 6.0
WARP_SMOOTHNESS_MM = 10.0
MAX_ROTATION_DEG = 15.0
SECTION_PIXEL_MM = 0.3
_IMAGE_SIZE_PIXELS = 360
_LIGHT_STAIN_RGB, _DARK_STAIN_RGB = np.array([0.93, 0.68, 0.82]), np.array([0.35, 0.12, 0.45])


@dataclass(frozen=True, eq=False)
class SimulatedSection:
    image: Array
    """Axes (y, x, channel), with values from 0 to 1."""
    source_positions_lps: Array
    """Position in the T2 from which each pixel was sampled."""

    def sample_volume(self, volume: Volume) -> Array:
        """Interpolate `volume` at the source position of each pixel."""
        indices = np.moveaxis(volume.grid.to_index_zyx(self.source_positions_lps), -1, 0)
        voxels = volume.voxels.astype(np.float32)
        return np.asarray(ndimage.map_coordinates(voxels, indices, order=1, mode="grid-constant"))

    def compute_errors_mm(self, registration: SectionRegistration) -> Array:
        """Return the registration error of each gland pixel: the distance from its position to its true source."""
        sources_yx = registration.sources_yx[registration.t2.tissue_mask].T
        true_positions_lps = np.column_stack(
            [
                ndimage.map_coordinates(coordinates, sources_yx, order=1)
                for coordinates in np.moveaxis(self.source_positions_lps, -1, 0)
            ]
        )
        mapped_positions_lps = registration.canvas.to_position_lps(np.argwhere(registration.t2.tissue_mask[None]))
        return np.asarray(np.linalg.norm(true_positions_lps - mapped_positions_lps, axis=1))

    def compute_affine_error_mm(self, gland: Volume) -> float:
        """Return the mean error of the least-squares affine fit, a measure of the warp's difficulty."""
        tissue_mask = self.sample_volume(gland.with_voxels(gland.voxels > 0)) > 0.5
        design_matrix = np.column_stack([np.argwhere(tissue_mask), np.ones(tissue_mask.sum())])
        positions_lps = self.source_positions_lps[tissue_mask]
        fitted_positions_lps = design_matrix @ np.linalg.lstsq(design_matrix, positions_lps)[0]
        return float(np.linalg.norm(fitted_positions_lps - positions_lps, axis=1).mean())


def find_largest_slice(gland: Volume) -> int:
    return int(np.count_nonzero(gland.voxels, axis=(1, 2)).argmax())


def simulate_section(t2: Volume, gland: Volume, slice_index: int, rng: np.random.Generator) -> SimulatedSection:
    """Mask the gland, rotate it, warp it by up to 6 mm, and apply an uneven pink-purple stain."""
    shape, mask = (_IMAGE_SIZE_PIXELS,) * 2, gland.with_voxels(gland.voxels > 0)
    centre_lps = t2.grid.to_position_lps((slice_index, *ndimage.center_of_mass(mask.voxels[slice_index])))
    angle_rad = np.radians(rng.uniform(-MAX_ROTATION_DEG, MAX_ROTATION_DEG))
    rotation = np.array([[np.cos(angle_rad), np.sin(angle_rad)], [-np.sin(angle_rad), np.cos(angle_rad)]])
    plane_mm = (np.moveaxis(np.indices(shape), 0, -1) - _IMAGE_SIZE_PIXELS / 2) * SECTION_PIXEL_MM @ rotation

    def create_geometry(offsets_mm: Array) -> SimulatedSection:
        return SimulatedSection(np.zeros(0), centre_lps + offsets_mm @ t2.grid.axes_lps[1:])

    unwarped_mask = create_geometry(plane_mm).sample_volume(mask) > 0.5
    displacement = np.stack([_generate_smooth_noise(rng, WARP_SMOOTHNESS_MM) for _ in "yx"], axis=-1)
    displacement -= displacement[unwarped_mask].mean(axis=0)
    max_displacement = np.linalg.norm(displacement[unwarped_mask], axis=1).max()
    warped_section = create_geometry(plane_mm + displacement * MAX_WARP_MM / max_displacement)
    tissue_mask, signal = warped_section.sample_volume(mask) > 0.5, warped_section.sample_volume(t2)
    quantiles = np.searchsorted(np.sort(signal[tissue_mask]), signal) / tissue_mask.sum()
    # Both the lowest and the highest intensities stain dark, so the contrast is not monotonic.
    stain = 0.15 + 0.7 * (1 - np.sin(0.8 * np.pi * quantiles))
    stain += 0.1 * _generate_smooth_noise(rng, 8.0) + 0.1 * _generate_smooth_noise(rng, SECTION_PIXEL_MM)
    colours = _LIGHT_STAIN_RGB + np.clip(stain, 0, 1)[..., None] * (_DARK_STAIN_RGB - _LIGHT_STAIN_RGB)
    return SimulatedSection(np.where(tissue_mask[..., None], colours, 0.97), warped_section.source_positions_lps)


def _generate_smooth_noise(rng: np.random.Generator, sigma_mm: float) -> Array:
    spectrum = np.fft.fft2(rng.normal(size=(_IMAGE_SIZE_PIXELS,) * 2))
    noise = np.fft.ifft2(ndimage.fourier_gaussian(spectrum, sigma_mm / SECTION_PIXEL_MM)).real
    return np.asarray(noise / noise.std())
