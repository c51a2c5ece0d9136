"""Secondary capture pages: annotated slices and one summary. They contain no patient identifiers."""

from PIL import Image, ImageDraw

from prostate_cad.imaging.scan import Role
from prostate_cad.rendering import sectors, style
from prostate_cad.rendering.slices import SliceRenderer
from prostate_cad.results import text_report
from prostate_cad.results.document import Result
from prostate_cad.results.findings import Candidate

SLICE_SIZE_PX = 512
SUMMARY_WIDTH_PX = 1680
_MARGIN_PX = 30
_GAP_PX = 6
_ROW_HEIGHT_PX = 32
_ROLE_NAMES = {Role.T2: "T2", Role.ADC: "ADC", Role.HIGH_B: "High b"}
# Heading, x position and text anchor of each column.
_TABLE_COLUMNS = (
    ("#", 0, "la"),
    ("Sector", 40, "la"),
    ("Likelihood", 370, "ra"),
    ("Long axis", 485, "ra"),
    ("Volume", 595, "ra"),
    ("ADC*", 680, "ra"),
    ("Slice", 750, "ra"),
)


def render_slice_page(result: Result, renderer: SliceRenderer, slice_number: int) -> Image.Image:
    """Render a T2 slice with contours and the heat map. `renderer.get_slice_grid` returns its pixel grid."""
    page = renderer.render_slice(slice_number, SLICE_SIZE_PX, show_heatmap=True, show_zones=True, show_candidates=True)
    right, bottom = SLICE_SIZE_PX - 8, SLICE_SIZE_PX - 6
    style.draw_text(page, (8, 6), f"Prostate CAD, {text_report.format_version(result)}", 15, has_halo=True)
    style.draw_text(
        page, (right, 6), f"T2 slice {slice_number} of {renderer.slice_count}", 15, style.TEXT_COLOUR, "ra", True
    )
    for row, rank in enumerate(renderer.get_ranks(slice_number)):
        caption = _format_caption(result.candidates[rank - 1])
        style.draw_text(page, (8, 26 + 18 * row), caption, 15, style.CANDIDATE_COLOUR, has_halo=True)
    page.paste(style.BACKGROUND_COLOUR, (0, bottom - 40, SLICE_SIZE_PX, SLICE_SIZE_PX))
    style.draw_text(page, (8, bottom - 20), "Gland", 14, style.GLAND_COLOUR, "ld")
    style.draw_text(page, (58, bottom - 20), "Transition zone", 14, style.TZ_COLOUR, "ld")
    style.draw_text(page, (168, bottom - 20), "Candidate", 14, style.CANDIDATE_COLOUR, "ld")
    legend_label = f"Voxel likelihood  {style.HEATMAP_THRESHOLD:g}"
    style.draw_text(page, (right - 102, bottom - 20), legend_label, 14, anchor="rd")
    page.paste(style.render_colour_bar(82, 12), (right - 96, bottom - 34))
    style.draw_text(page, (right, bottom - 20), "1", 14, anchor="rd")
    style.draw_text(page, (8, bottom), result.notice, 14, style.MUTED_COLOUR, "ld")
    return page


def render_summary_page(result: Result, renderer: SliceRenderer) -> Image.Image:
    """Render the measurements and sector diagram above the key images. The height fits the content."""
    gland_block = _render_paragraphs(
        text_report.format_gland_lines(result), 23, style.TEXT_COLOUR, _TABLE_COLUMNS[-1][1]
    )
    measurements = _stack_blocks([gland_block, _render_table(result.candidates)], gap_px=16)
    top_block = Image.new("RGB", (SUMMARY_WIDTH_PX - 2 * _MARGIN_PX, max(measurements.height, sectors.HEIGHT_PX)))
    top_block.paste(measurements)
    top_block.paste(sectors.render_sector_diagram(result.candidates), (top_block.width - sectors.WIDTH_PX, 0))
    footer = f"{text_report.LIKELIHOOD_NOTE} {text_report.format_model_line(result)}"
    body = _stack_blocks(
        [
            _render_heading(result),
            _render_paragraphs(text_report.format_warning_lines(result), 22, style.WARNING_COLOUR, top_block.width),
            top_block,
            *_render_key_images(result, renderer, top_block.width),
            _render_paragraphs([footer, result.notice], 20, style.MUTED_COLOUR, top_block.width),
        ],
        gap_px=18,
    )
    page = Image.new("RGB", (SUMMARY_WIDTH_PX, body.height + 2 * _MARGIN_PX))
    page.paste(body, (_MARGIN_PX, _MARGIN_PX))
    return page


def _format_caption(candidate: Candidate) -> str:
    location = text_report.format_location(candidate)
    return f"{candidate.rank}: {location}, {text_report.format_percent(candidate.likelihood)}"


def _stack_blocks(blocks: list[Image.Image], gap_px: int) -> Image.Image:
    blocks = [block for block in blocks if block.height]
    height = sum(block.height + gap_px for block in blocks) - gap_px
    stacked_image = Image.new("RGB", (max(block.width for block in blocks), height))
    y = 0
    for block in blocks:
        stacked_image.paste(block, (0, y))
        y += block.height + gap_px
    return stacked_image


def _render_paragraphs(texts: list[str], font_size: int, colour: style.Colour, width: int) -> Image.Image:
    lines = [line for text in texts for line in style.wrap_text(text, font_size, width)]
    line_height = round(1.4 * font_size)
    block = Image.new("RGB", (width, line_height * len(lines)))
    for row, line in enumerate(lines):
        style.draw_text(block, (0, line_height * row), line, font_size, colour)
    return block


def _render_heading(result: Result) -> Image.Image:
    block = Image.new("RGB", (SUMMARY_WIDTH_PX - 2 * _MARGIN_PX, 96))
    style.draw_text(block, (0, 0), "Prostate MRI: computer-aided detection", 36)
    colour = style.MUTED_COLOUR if result.version == 1 else style.WARNING_COLOUR
    style.draw_text(block, (block.width, 8), text_report.format_version(result).capitalize(), 26, colour, "ra")
    style.draw_text(block, (0, 50), text_report.format_conclusion(result), 28)
    ImageDraw.Draw(block).line((0, 95, block.width, 95), style.DIVIDER_COLOUR)
    return block


def _render_table(candidates: tuple[Candidate, ...]) -> Image.Image:
    if not candidates:
        return Image.new("RGB", (0, 0))
    block = Image.new("RGB", (_TABLE_COLUMNS[-1][1], _ROW_HEIGHT_PX * (len(candidates) + 2)))
    for heading, x, anchor in _TABLE_COLUMNS:
        style.draw_text(block, (x, 2), heading, 20, style.MUTED_COLOUR, anchor)
    for row, candidate in enumerate(candidates, start=1):
        cells = (
            str(candidate.rank),
            text_report.format_location(candidate),
            text_report.format_percent(candidate.likelihood),
            f"{candidate.long_axis_mm:.0f} mm",
            f"{candidate.volume_ml:.2f} mL",
            "-" if candidate.adc_mean is None else f"{candidate.adc_mean:.0f}",
            str(candidate.slice),
        )
        ImageDraw.Draw(block).line((0, _ROW_HEIGHT_PX * row, block.width, _ROW_HEIGHT_PX * row), style.DIVIDER_COLOUR)
        for cell, (heading, x, anchor) in zip(cells, _TABLE_COLUMNS, strict=True):
            colour = style.CANDIDATE_COLOUR if heading == "#" else style.TEXT_COLOUR
            style.draw_text(block, (x, _ROW_HEIGHT_PX * row + 3), cell, 22, colour, anchor)
    note = "* Mean, in 10^-6 mm2/s. Slices count from the feet."
    style.draw_text(block, (0, block.height - 2), note, 17, style.MUTED_COLOUR, "ld")
    return block


def _render_key_images(result: Result, renderer: SliceRenderer, width: int) -> list[Image.Image]:
    """Render the slice through each candidate's centre, or the mid-gland slice if there is none."""
    key_slices = [
        (f"{_format_caption(candidate)}, slice {candidate.slice}", candidate.slice) for candidate in result.candidates
    ]
    if not key_slices:
        middle_slice = renderer.gland_slice_numbers[len(renderer.gland_slice_numbers) // 2]
        key_slices = [(f"Mid-gland, slice {middle_slice}", middle_slice)]
    cards_per_row = 1 if len(key_slices) <= 2 else 2
    card_width = (width - _MARGIN_PX * (cards_per_row - 1)) // cards_per_row
    image_size_px = (card_width - 2 * _GAP_PX) // 3
    row_images = []
    for start in range(0, len(key_slices), cards_per_row):
        row_image = Image.new("RGB", (width, _ROW_HEIGHT_PX + image_size_px))
        for column, (caption, slice_number) in enumerate(key_slices[start : start + cards_per_row]):
            left = column * (card_width + _MARGIN_PX)
            style.draw_text(row_image, (left, 0), caption, 22, style.CANDIDATE_COLOUR)
            for index, role in enumerate(renderer.roles):
                image = renderer.render_slice(
                    slice_number, image_size_px, role, show_zones=not result.candidates, show_candidates=True
                )
                style.draw_text(image, (6, 4), _ROLE_NAMES[role], 18, has_halo=True)
                row_image.paste(image, (left + index * (image_size_px + _GAP_PX), _ROW_HEIGHT_PX))
        row_images.append(row_image)
    return row_images
