"""Colours and fonts. No distinction depends on red versus green."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from prostate_cad.imaging.volume import Array

Colour = tuple[int, int, int]

BACKGROUND_COLOUR = (0, 0, 0)
TEXT_COLOUR = (240, 240, 240)
MUTED_COLOUR = (165, 170, 178)
DIVIDER_COLOUR = (70, 74, 82)
WARNING_COLOUR = (255, 200, 87)
GLAND_COLOUR = (86, 180, 233)
PZ_COLOUR = (0, 114, 178)
TZ_COLOUR = (170, 220, 245)
CANDIDATE_COLOUR = (255, 236, 66)

# Purple to yellow. Lightness increases monotonically, so the order is preserved under any colour
# vision deficiency and on a greyscale monitor.
_HEATMAP_COLOURS = ((60, 15, 130), (140, 30, 140), (215, 75, 95), (250, 150, 40), (255, 245, 130))
HEATMAP_THRESHOLD = 0.1
_OPACITY_BY_LIKELIHOOD = {HEATMAP_THRESHOLD: 0.0, 0.25: 0.4, 1.0: 0.6}


def apply_colourmap(likelihood: Array) -> Array:
    """Return RGBA bytes along a new last axis. The scale is the same for every study."""
    levels = np.rint(np.clip(likelihood, 0, 1) * 255).astype(np.uint8)
    return np.asarray(_build_colourmap().take(levels, axis=0))


@cache
def _build_colourmap() -> Array:
    levels = np.linspace(0, 1, 256)
    stops = np.linspace(0, 1, len(_HEATMAP_COLOURS))
    channels = [np.interp(levels, stops, channel) for channel in zip(*_HEATMAP_COLOURS, strict=True)]
    opacity = np.interp(levels, list(_OPACITY_BY_LIKELIHOOD), list(_OPACITY_BY_LIKELIHOOD.values()))
    return np.ascontiguousarray(np.rint([*channels, 255 * opacity]).T, np.uint8)


def render_colour_bar(width: int, height: int) -> Image.Image:
    """Render the colour map from `HEATMAP_THRESHOLD` on the left to 1 on the right."""
    likelihood = np.tile(np.linspace(HEATMAP_THRESHOLD, 1, width), (height, 1))
    return Image.fromarray(apply_colourmap(likelihood)[..., :3])


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load Pillow's bundled font, which needs no system fonts but covers little beyond ASCII."""
    return ImageFont.load_default(size)


def draw_text(
    image: Image.Image,
    position: tuple[float, float],
    text: str,
    font_size: int,
    colour: Colour = TEXT_COLOUR,
    anchor: str = "la",
    has_halo: bool = False,
) -> None:
    """Draw `text` at a Pillow `anchor`. `has_halo` adds a dark stroke for legibility over anatomy."""
    ImageDraw.Draw(image).text(
        position, text, colour, load_font(font_size), anchor, stroke_width=2 * has_halo, stroke_fill=BACKGROUND_COLOUR
    )


def wrap_text(text: str, font_size: int, width: int) -> list[str]:
    lines: list[str] = []
    for word in text.split():
        if lines and load_font(font_size).getlength(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines
