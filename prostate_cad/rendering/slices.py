"""Axial slices around the gland in radiological convention: inferior view, anterior at the top."""

import numpy as np
from PIL import Image, ImageDraw

from prostate_cad.imaging.scan import Role
from prostate_cad.imaging.volume import Array, Grid, Volume, get_bounding_box
from prostate_cad.imaging.zones import TRANSITION_ZONE
from prostate_cad.rendering import style
from prostate_cad.rendering.contours import find_contours_yx, smooth_contour
from prostate_cad.results.findings import ResultMaps

MIN_FIELD_OF_VIEW_MM = 80.0
MARGIN_MM = 14.0
# ADC display window, in 1e-6 mm2/s. ADC is quantitative, so the window is the same in every study.
ADC_WINDOW = (400.0, 2200.0)
_RENDER_SCALE = 2  # Pillow draws lines without anti-aliasing.


def compute_field_of_view(zones: Volume) -> Grid:
    """Return a canonical grid of T2 voxels: a square around the gland, through all slices."""
    canonical_zones = zones.to_canonical()
    _, *box = get_bounding_box(canonical_zones)
    spacing_mm = canonical_zones.grid.spacing_mm[1:]
    first_yx, last_yx = np.array([[axis_slice.start, axis_slice.stop - 1] for axis_slice in box]).T
    width_mm = max(MIN_FIELD_OF_VIEW_MM, ((last_yx - first_yx) * spacing_mm).max() + 2 * MARGIN_MM)
    row_count, column_count = np.rint(width_mm / spacing_mm).astype(int).tolist()
    corner = np.rint((first_yx + last_yx + 1 - [row_count, column_count]) / 2)
    origin_lps = canonical_zones.grid.to_position_lps([0, *corner])
    return Grid((canonical_zones.grid.shape[0], row_count, column_count), origin_lps, canonical_zones.grid.steps_lps)


def _crop_to_grid(volume: Volume, grid: Grid) -> Volume:
    """Crop and zero-pad `volume`, which is on the native T2 grid, to `grid`."""
    canonical_volume = volume.to_canonical()
    start_index = np.rint(canonical_volume.grid.to_index_zyx(grid.origin_lps)).astype(int)
    return canonical_volume.crop(tuple(map(slice, start_index.clip(0), start_index + grid.shape))).pad_to_grid(grid)


def _interpolate_volume(volume: Volume, positions_lps: Array) -> Array:
    """Interpolate linearly without `Volume.resample`: SimpleITK would add 95 MiB to the gateway."""
    from scipy.ndimage import map_coordinates

    indices = volume.grid.to_index_zyx(positions_lps).T
    # Clamp at the edges: interpolating towards 0 would resemble restricted diffusion.
    values = map_coordinates(volume.voxels, indices, np.float32, order=1, mode="nearest")
    return np.asarray(values * volume.grid.contains(positions_lps))


class SliceRenderer:
    """Renderer of square images of a result's slices, numbered from 1 at the inferior end."""

    def __init__(self, maps: ResultMaps) -> None:
        self._view_grid = compute_field_of_view(maps.zones)
        # Keep only crops: the viewer caches this object, and the full maps are many times larger.
        self._zones = _crop_to_grid(maps.zones, self._view_grid).voxels
        self._rank_map = _crop_to_grid(maps.candidates, self._view_grid).voxels
        self._likelihood = _crop_to_grid(maps.likelihood, self._view_grid).voxels.astype(np.float32)
        t2 = _crop_to_grid(maps.t2, self._view_grid)
        images = {Role.T2: t2, Role.ADC: maps.adc, Role.HIGH_B: maps.high_b}
        self._images = {role: image for role, image in images.items() if image}
        self._display_windows = {role: self._compute_display_window(role) for role in self._images}

    @property
    def slice_count(self) -> int:
        return self._view_grid.shape[0]

    @property
    def roles(self) -> list[Role]:
        """Roles among T2, ADC and high b for which the result has an image."""
        return list(self._images)

    @property
    def gland_slice_numbers(self) -> range:
        """Numbers of the slices that intersect the gland or a candidate."""
        slice_numbers = np.flatnonzero((self._zones | self._rank_map).any(axis=(1, 2))) + 1
        return range(slice_numbers[0], slice_numbers[-1] + 1)

    def get_ranks(self, slice_number: int) -> list[int]:
        ranks = self._rank_map[slice_number - 1]
        return [int(rank) for rank in np.unique(ranks[ranks > 0])]

    def get_slice_grid(self, slice_number: int, size_px: int) -> Grid:
        """Return the grid of a rendered slice of `size_px` x `size_px` pixels."""
        scale = np.array([1, *(np.array(self._view_grid.shape[1:]) / size_px)])
        origin_lps = self._view_grid.to_position_lps([slice_number - 1, *(scale[1:] - 1) / 2])
        return Grid((1, size_px, size_px), origin_lps, self._view_grid.steps_lps * scale[:, None])

    def render_slice(
        self,
        slice_number: int,
        size_px: int,
        role: Role = Role.T2,
        *,
        show_heatmap: bool = False,
        show_zones: bool = False,
        show_candidates: bool = False,
    ) -> Image.Image:
        """Render one slice in RGB with the requested overlays and laterality markers."""
        greyscale_image = Image.fromarray(self._render_greyscale(role, slice_number))
        image = greyscale_image.resize((size_px, size_px), Image.Resampling.BICUBIC).convert("RGB")
        if show_heatmap:
            self._draw_heatmap(image, slice_number)
        if show_zones:
            self._draw_contours(image, self._zones[slice_number - 1] == TRANSITION_ZONE, style.TZ_COLOUR, 0.5)
            self._draw_contours(image, self._zones[slice_number - 1] > 0, style.GLAND_COLOUR, 1)
        if show_candidates:
            for rank in self.get_ranks(slice_number):
                self._draw_candidate(image, self._rank_map[slice_number - 1] == rank, rank)
        font_size = max(size_px // 24, 16)
        style.draw_text(image, (6, size_px / 2), "R", font_size, anchor="lm", has_halo=True)
        style.draw_text(image, (size_px - 6, size_px / 2), "L", font_size, anchor="rm", has_halo=True)
        return image

    def _render_greyscale(self, role: Role, slice_number: int) -> Array:
        slice_mask = np.zeros(self._view_grid.shape, bool)
        slice_mask[slice_number - 1] = True
        window_min, window_max = self._display_windows[role]
        grey_levels = (self._sample_values(role, slice_mask) - window_min) * (255 / (window_max - window_min or 1))
        return np.asarray(np.clip(grey_levels, 0, 255), np.uint8).reshape(self._view_grid.shape[1:])

    def _sample_values(self, role: Role, mask: Array) -> Array:
        """Return the values of the `role` image at the view-grid voxels in `mask`."""
        if role is Role.T2:
            return np.asarray(self._images[role].voxels[mask], np.float32)
        return _interpolate_volume(self._images[role], self._view_grid.to_position_lps(np.argwhere(mask)))

    def _compute_display_window(self, role: Role) -> tuple[float, float]:
        """Compute the window from gland voxels only, so that fat, urine or coil flare cannot darken the gland."""
        if role is Role.ADC:
            return ADC_WINDOW
        median, high_intensity = np.percentile(self._sample_values(role, self._zones > 0), [50, 99.7]).tolist()
        if role is Role.T2:
            return 0.0, 1.2 * high_intensity
        # Keep normal tissue dark grey even if the gland has no hyperintense region.
        return 0.3 * median, max(1.15 * high_intensity, 2.4 * median)

    def _draw_heatmap(self, image: Image.Image, slice_number: int) -> None:
        likelihood = self._likelihood[slice_number - 1]
        if likelihood.max() > style.HEATMAP_THRESHOLD:
            resized_likelihood = Image.fromarray(likelihood).resize(image.size, Image.Resampling.BILINEAR)
            overlay = Image.fromarray(style.apply_colourmap(np.asarray(resized_likelihood)))
            image.paste(overlay, mask=overlay)

    def _draw_contours(self, image: Image.Image, mask: Array, colour: style.Colour, line_weight: float) -> Array:
        """Draw the contours of `mask` and return their points in image (x, y) pixels."""
        scale = image.width / np.array(mask.shape)
        polylines = [((smooth_contour(contour) + 0.5) * scale)[:, ::-1] for contour in find_contours_yx(mask)]
        if not polylines:
            return np.empty((0, 2))
        points = np.concatenate(polylines)
        line_width = round(_RENDER_SCALE * max(line_weight * max(image.width / 400, 1), 1))
        corner = np.floor(points.min(axis=0)).astype(int) - line_width
        extent = np.ceil(points.max(axis=0)).astype(int) + line_width - corner
        alpha_mask = Image.new("L", tuple((_RENDER_SCALE * extent).tolist()))
        for polyline in polylines:
            closed_polyline = _RENDER_SCALE * (np.concatenate([polyline, polyline[:1]]) - corner)
            ImageDraw.Draw(alpha_mask).line(closed_polyline.ravel().tolist(), 255, line_width)
        alpha_mask = alpha_mask.reduce(_RENDER_SCALE)
        image.paste(colour, (*corner.tolist(), *(corner + extent).tolist()), alpha_mask)
        return points

    def _draw_candidate(self, image: Image.Image, mask: Array, rank: int) -> None:
        # A dark border keeps the yellow contour visible on a bright lesion.
        self._draw_contours(image, mask, style.BACKGROUND_COLOUR, 2)
        points = self._draw_contours(image, mask, style.CANDIDATE_COLOUR, 1.2)
        # Put the label on the side away from the image centre, where it occludes the least anatomy.
        font_size = max(image.width // 30, 15)
        angle = np.arctan2(*(points.mean(axis=0) - image.width / 2)[::-1])
        outward_direction = np.array([np.cos(angle), np.sin(angle)])
        x, y = points[np.argmax(points @ outward_direction)] + 0.75 * font_size * outward_direction
        style.draw_text(image, (x, y), str(rank), font_size, style.CANDIDATE_COLOUR, "mm", has_halo=True)
