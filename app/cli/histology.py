from pathlib import Path
from typing import Annotated

import typer

from app.cli.options import StudyArgument


def map_histology_section(
    study_path: StudyArgument,
    section_path: Annotated[
        Path, typer.Argument(metavar="section", exists=True, dir_okay=False, help="Image of one whole-mount section.")
    ],
    annotation_path: Annotated[
        Path,
        typer.Argument(
            metavar="outline", exists=True, dir_okay=False, help="Cancer mask, or an annotated copy of SECTION."
        ),
    ],
    slice_number: Annotated[
        int, typer.Option("--slice", min=1, help="Number of the matching T2 slice; 1 is the most inferior.")
    ],
    label_path: Annotated[
        Path, typer.Option("--out", dir_okay=False, help="Label file to create or update, such as lesions.nii.gz.")
    ],
    zones_path: Annotated[
        Path | None,
        typer.Option(
            "--zones", exists=True, dir_okay=False, help="Gland mask to use instead of the network's segmentation."
        ),
    ] = None,
    quarter_turns: Annotated[
        int, typer.Option("--turn", min=0, max=3, help="Clockwise 90-degree rotations that put anterior at the top.")
    ] = 0,
    should_flip: Annotated[
        bool, typer.Option("--flip", help="Mirror after rotating, so that the patient's right is on the left.")
    ] = False,
    should_skip_side_check: Annotated[
        bool, typer.Option("--trust-side", help="Continue even if the mirrored section registers better.")
    ] = False,
    should_replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite an existing lesion label in this slice.")
    ] = False,
) -> None:
    """Map a pathologist's annotation from a whole-mount section onto its T2 slice."""
    from prostate_cad import NOTICE
    from prostate_cad.analysis import load_scan
    from prostate_cad.detection.model.bundle import get_default_bundle_directory
    from prostate_cad.detection.segmentation.network import GlandNetwork
    from prostate_cad.detection.segmentation.validation import check_anatomy
    from prostate_cad.histology.labels import map_section, merge_into_label, write_qc_figure
    from prostate_cad.histology.section_images import read_section
    from prostate_cad.imaging.case_directory import IMAGE_SUFFIXES
    from prostate_cad.imaging.scan import MrSequence
    from prostate_cad.imaging.volume import read_volume

    if not label_path.name.endswith(IMAGE_SUFFIXES):
        raise typer.BadParameter(f"--out must end in one of {', '.join(IMAGE_SUFFIXES)}; got {label_path.name}.")
    section = read_section(section_path, annotation_path).rotate(quarter_turns)
    t2 = load_scan(study_path, frozenset({MrSequence.T2})).t2.to_canonical()
    if zones_path:
        zones = read_volume(zones_path)
    else:
        segmentation = GlandNetwork.load(get_default_bundle_directory() / GlandNetwork.FILE_NAME).predict_gland(t2)
        for warning in check_anatomy(segmentation, t2):
            typer.echo(f"Warning: {warning}", err=True)
        zones = segmentation.zones
    mapped_section = map_section(
        section.flip() if should_flip else section, t2, zones, slice_number - 1, not should_skip_side_check
    )
    label = merge_into_label(mapped_section, label_path, should_replace)
    qc_figure_path = label_path.with_name(f"{label_path.name.partition('.')[0]}-slice-{slice_number}.png")
    label_path.parent.mkdir(parents=True, exist_ok=True)
    write_qc_figure(mapped_section, qc_figure_path)
    label.write(label_path)
    typer.echo(
        f"Wrote {mapped_section.area_mm2:.0f} mm2 of cancer in slice {slice_number} to {label_path}. "
        f"Verify the registration and laterality in {qc_figure_path}. {NOTICE}"
    )
