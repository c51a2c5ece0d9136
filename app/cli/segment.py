from pathlib import Path
from typing import Annotated

import typer

from app.cli.options import LocalModelDirOption, SegmentationMethod


def segment_gland(
    t2_path: Annotated[
        Path, typer.Argument(metavar="t2", exists=True, help="Axial T2 image file, or any input that `detect` accepts.")
    ],
    mask_path: Annotated[Path, typer.Option("--out", dir_okay=False, help="Output mask file, such as zones.nii.gz.")],
    method: Annotated[SegmentationMethod, typer.Option(help="Segmentation method.")] = SegmentationMethod.NETWORK,
    model_dir: LocalModelDirOption = None,
) -> None:
    """Segment the gland on the T2 grid: label 1 is the peripheral zone and 2 the remainder."""
    from app.cli.progress import show_stage_progress
    from prostate_cad import NOTICE
    from prostate_cad.analysis import load_scan
    from prostate_cad.detection.model.bundle import Bundle, get_default_bundle_directory
    from prostate_cad.detection.quality_control import GlandSample
    from prostate_cad.detection.segmentation.registry import get_segmenter_class
    from prostate_cad.detection.segmentation.validation import check_anatomy, check_gland_overlap
    from prostate_cad.imaging.case_directory import IMAGE_SUFFIXES
    from prostate_cad.imaging.scan import MrSequence, Scan
    from prostate_cad.imaging.volume import read_volume

    if not mask_path.name.endswith(IMAGE_SUFFIXES):
        raise typer.BadParameter(f"--out must end in one of {', '.join(IMAGE_SUFFIXES)}; got {mask_path.name}.")
    if mask_path.resolve() == t2_path.resolve():
        raise typer.BadParameter(f"--out must not be the T2 input file; got {mask_path}.")
    with show_stage_progress() as timer:
        with timer("Reading"):
            is_image_file = t2_path.is_file() and t2_path.name.lower().endswith((*IMAGE_SUFFIXES, ".mhd", ".nhdr"))
            scan = Scan(read_volume(t2_path)) if is_image_file else load_scan(t2_path, frozenset({MrSequence.T2}))
        with timer("Gland"):
            canonical_t2 = scan.t2.to_canonical()
            segmentation = Bundle.load(model_dir).network.predict_gland(canonical_t2)
            warnings = (*scan.warnings, *check_anatomy(segmentation, canonical_t2))
            zones = segmentation.zones
            if method is not SegmentationMethod.NETWORK:
                segmenter_class = get_segmenter_class(method)
                # A site's bundle contains only the segmenters that it uses.
                model_path = (model_dir or get_default_bundle_directory()) / segmenter_class.FILE_NAME
                segmenter = segmenter_class.load(
                    model_path if model_path.exists() else get_default_bundle_directory() / model_path.name
                )
                zones = segmenter.segment(canonical_t2)
                check_gland_overlap(zones, segmentation, method)
            GlandSample.from_zones(zones).check_gaps(scan.gaps, MrSequence.T2)
    mask_path.parent.mkdir(parents=True, exist_ok=True)
    zones.pad_to_grid(scan.t2.grid).write(mask_path)
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)
    volume_ml = (zones.voxels > 0).sum() * zones.grid.voxel_ml
    typer.echo(f"Gland volume: {volume_ml:.1f} mL. The mask is in {mask_path}. {NOTICE}")
