import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from prostate_cad.detection.segmentation.segmenter import compute_dice
from prostate_cad.errors import LimitExceededError, UnreadableFileError, UserError
from prostate_cad.histology.section_images import read_section

IMAGE_SIZE, CANCER_BOX = (240, 180), (60, 50, 120, 100)


def draw_cancer(image, **draw_options):
    ImageDraw.Draw(image).ellipse(CANCER_BOX, **draw_options)
    return image


def create_section():
    image = Image.new("RGB", IMAGE_SIZE, "white")
    ImageDraw.Draw(image).ellipse((20, 20, 220, 160), fill=(220, 130, 180))
    return image


def write_and_read_section(directory, annotation, file_name="annotation.png", **save_options):
    create_section().save(directory / "section.png")
    annotation.save(directory / file_name, **save_options)
    return read_section(directory / "section.png", directory / file_name)


CANCER_MASK = np.asarray(draw_cancer(Image.new("1", IMAGE_SIZE), fill=1))
ANNOTATIONS = {
    "mask.png": draw_cancer(Image.new("L", IMAGE_SIZE), fill=255),
    "label.png": draw_cancer(Image.new("L", IMAGE_SIZE), fill=1),
    "sixteen-bit.tif": Image.fromarray(CANCER_MASK.astype(np.uint16) * 1000),
    "black-on-white.bmp": draw_cancer(Image.new("1", IMAGE_SIZE, 1), outline=0),
    "layer.png": draw_cancer(Image.new("RGBA", IMAGE_SIZE), outline="black", width=2),
    "annotated-copy.png": draw_cancer(create_section(), outline="blue", width=2),
    "annotated-copy.jpg": draw_cancer(create_section(), outline="blue", width=3),
}


@pytest.mark.parametrize("file_name", ANNOTATIONS)
def test_read_section_returns_same_mask_for_each_annotation_format(tmp_path, file_name):
    assert (
        compute_dice(write_and_read_section(tmp_path, ANNOTATIONS[file_name], file_name).cancer_mask, CANCER_MASK)
        > 0.95
    )


def test_read_section_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 2
    flipped_annotation = ANNOTATIONS["mask.png"].transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    assert (
        compute_dice(
            write_and_read_section(tmp_path, flipped_annotation, "annotation.jpg", exif=exif).cancer_mask, CANCER_MASK
        )
        > 0.95
    )


def test_read_section_preserves_thin_contour_when_downsampling(tmp_path):
    annotation = Image.new("L", (3000, 300))
    ImageDraw.Draw(annotation).rectangle((300, 60, 599, 209), outline=255)
    annotation.save(tmp_path / "annotation.png")
    Image.new("L", annotation.size, 128).save(tmp_path / "section.png")
    assert read_section(tmp_path / "section.png", tmp_path / "annotation.png").cancer_mask.sum() == 100 * 50


@pytest.mark.parametrize("line_width_px", [1, 6])
def test_read_section_rejects_open_contour(tmp_path, line_width_px):
    annotation = Image.new("L", IMAGE_SIZE)
    ImageDraw.Draw(annotation).arc(CANCER_BOX, 0, 330, fill=255, width=line_width_px)
    with pytest.raises(UserError, match="not closed"):
        write_and_read_section(tmp_path, annotation)


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (Image.new("L", IMAGE_SIZE), "contains no annotation"),
        (create_section(), "contains no annotation"),
        (Image.new("L", (10, 10)), "10 x 10 pixels and the section 240 x 180"),
    ],
)
def test_read_section_rejects_empty_or_mismatched_annotation(tmp_path, annotation, message):
    with pytest.raises(UserError, match=message):
        write_and_read_section(tmp_path, annotation)


def test_read_section_rejects_oversized_or_truncated_file(tmp_path):
    with pytest.raises(LimitExceededError, match="64 million pixels"):
        write_and_read_section(tmp_path, Image.new("1", (9000, 8000)))
    (tmp_path / "truncated.png").write_bytes((tmp_path / "section.png").read_bytes()[:300])
    with pytest.raises(UnreadableFileError, match=r"truncated\.png"):
        read_section(tmp_path / "truncated.png", tmp_path / "section.png")
