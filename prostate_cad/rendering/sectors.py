"""Diagram of the PI-RADS v2.1 sectors at base, mid-gland and apex, with the candidates marked."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from prostate_cad.imaging.volume import Array
from prostate_cad.rendering import style
from prostate_cad.results.findings import Candidate

WIDTH_PX, HEIGHT_PX = 840, 290
_RENDER_SCALE = 2
_RADIUS_BY_LEVEL = {"base": 122, "mid": 128, "apex": 106}
# Angular range of each sector, in degrees from anterior (0) to posterior (180).
_INNER_SECTORS = {"TZa": (0, 90), "TZp": (90, 180)}
_OUTER_SECTORS = {"AS": (0, 38), "PZa": (38, 90), "PZpl": (90, 145), "PZpm": (145, 180)}
_SECONDARY_CANDIDATE_COLOUR = (190, 176, 90)
_FILL_COLOURS = {"AS": (58, 60, 66), "TZ": (40, 46, 56), "PZ": (34, 66, 92), "CZ": (46, 56, 84)}


def build_sector_polygons() -> dict[str, Array]:
    """Return the polygon of each sector, such as `left mid PZpl`, in diagram (x, y) pixels."""
    polygons = {}
    for column, (level, radius) in enumerate(_RADIUS_BY_LEVEL.items()):
        centre = np.array([(column + 0.5) * WIDTH_PX / 3, 0.54 * HEIGHT_PX])
        for name, span_deg in (_INNER_SECTORS | _OUTER_SECTORS).items():
            half_polygon = _build_half_sector(span_deg, is_inner=name in _INNER_SECTORS) * radius
            region = "CZ" if (level, name) == ("base", "PZpm") else name
            # Radiological convention: the patient's left is on the right.
            polygons[f"left {level} {region}"] = centre + half_polygon
            polygons[f"right {level} {region}"] = centre + half_polygon * [-1, 1]
    return polygons


def _build_half_sector(span_deg: tuple[int, int], is_inner: bool) -> Array:
    angles = np.radians(np.linspace(*span_deg, 24))
    x, y = np.sin(angles), -np.cos(angles)
    inner_contour = np.stack([0.56 * x, 0.44 * y - 0.1], axis=1)
    if is_inner:
        return np.concatenate([inner_contour, [[0, -0.1]]])
    # The outer contour is wider posteriorly, with a midline indentation at the rectum.
    indentation = 0.07 * np.exp(-(((np.pi - angles) / 0.3) ** 2))
    outer_contour = np.stack([x * (1 + 0.14 * y), 0.87 * y - indentation], axis=1)
    return np.concatenate([outer_contour, inner_contour[::-1]])


def _compute_centroid(polygon: Array) -> Array:
    next_vertices = np.roll(polygon, -1, axis=0)
    areas = polygon[:, 0] * next_vertices[:, 1] - polygon[:, 1] * next_vertices[:, 0]
    return np.asarray(areas @ (polygon + next_vertices) / (3 * areas.sum()))


def render_sector_diagram(candidates: Sequence[Candidate]) -> Image.Image:
    """Draw each candidate's rank in the sector of its centre. Rank 1 has the brightest fill."""
    polygons = build_sector_polygons()
    rank_labels = {
        sector: ",".join(str(candidate.rank) for candidate in candidates if candidate.sector == sector)
        for sector in polygons
    }
    oversampled_image = Image.new("RGB", (_RENDER_SCALE * WIDTH_PX, _RENDER_SCALE * HEIGHT_PX), style.BACKGROUND_COLOUR)
    draw = ImageDraw.Draw(oversampled_image)
    for sector, polygon in polygons.items():
        points = (_RENDER_SCALE * np.concatenate([polygon, polygon[:1]])).ravel().tolist()
        fill_colour = (
            style.CANDIDATE_COLOUR if rank_labels[sector].split(",")[0] == "1" else _SECONDARY_CANDIDATE_COLOUR
        )
        draw.polygon(points, fill_colour if rank_labels[sector] else _FILL_COLOURS[sector.split()[2][:2]])
        draw.line(points, style.MUTED_COLOUR, _RENDER_SCALE)
    image = oversampled_image.reduce(_RENDER_SCALE)
    for sector, polygon in polygons.items():
        x, y = _compute_centroid(polygon)
        if rank_labels[sector]:
            style.draw_text(image, (x, y), rank_labels[sector], 24, style.BACKGROUND_COLOUR, "mm")
        else:
            style.draw_text(image, (x, y), sector.split()[2], 14, style.MUTED_COLOUR, "mm")
    for column, level in enumerate(_RADIUS_BY_LEVEL):
        centre_x = (column + 0.5) * WIDTH_PX / 3
        style.draw_text(image, (centre_x, 6), level.capitalize(), 22, anchor="ma")
        style.draw_text(image, (centre_x - 112, 56), "R", 22, anchor="mm")
        style.draw_text(image, (centre_x + 112, 56), "L", 22, anchor="mm")
    return image
