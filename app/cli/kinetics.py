from pathlib import Path
from typing import Annotated

import typer

from app.cli.options import StudyArgument


def write_kinetic_maps(
    study_path: StudyArgument,
    output_directory: Annotated[Path, typer.Option("--out", file_okay=False, help="Output directory for the maps.")],
) -> None:
    """Write ktrans, kep, ve, tau and late_wash maps of a study's DCE series."""
    import json

    from app.cli.progress import show_stage_progress
    from prostate_cad import NOTICE
    from prostate_cad.analysis import load_scan
    from prostate_cad.detection.kinetics.maps import fit_kinetics, require_fast_dce
    from prostate_cad.detection.model.bundle import get_default_bundle_directory
    from prostate_cad.detection.quality_control import GlandSample
    from prostate_cad.detection.segmentation.network import GlandNetwork
    from prostate_cad.detection.segmentation.validation import check_anatomy
    from prostate_cad.imaging.case_directory import is_case_directory
    from prostate_cad.imaging.scan import MrSequence

    if is_case_directory(study_path) and output_directory.resolve() == study_path.resolve():
        raise typer.BadParameter(f"--out must not be the case directory {study_path}: ktrans would be overwritten.")
    with show_stage_progress() as timer:
        with timer("Reading"):
            sequences = frozenset({MrSequence.T2, MrSequence.DCE, MrSequence.PROTON_DENSITY})
            scan = load_scan(study_path, sequences)
            require_fast_dce(scan)  # Fail before the gland is segmented.
        with timer("Gland"):
            t2 = scan.t2.to_canonical()
            segmentation = GlandNetwork.load(get_default_bundle_directory() / GlandNetwork.FILE_NAME).predict_gland(t2)
            warnings = [*scan.warnings, *check_anatomy(segmentation, t2)]
            gland_sample = GlandSample.from_zones(segmentation.zones)
            for sequence in sequences:
                gland_sample.check_gaps(scan.gaps, sequence)
        with timer("Kinetics"):
            kinetics = fit_kinetics(scan, segmentation.zones, margin_mm=None)
            maps = {
                "ktrans": kinetics.ktrans_per_min,
                "kep": kinetics.kep_per_min,
                "ve": kinetics.ve,
                "tau": kinetics.tau_s,
                "late_wash": kinetics.late_wash_per_min,
            }
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, volume in maps.items():
        volume.write(output_directory / f"{name}.nii.gz")
    metadata = {
        "bolus_arrival_s": round(kinetics.arrival_s, 1),
        "methods": dict(kinetics.methods),
        "warnings": warnings,
        "notice": NOTICE,
    }
    (output_directory / "kinetics.json").write_text(json.dumps(metadata, indent=2) + "\n")
    for warning in warnings:
        typer.echo(f"Warning: {warning}", err=True)
    typer.echo(
        f"Bolus arrival at {kinetics.arrival_s:.0f} s; input function: {kinetics.methods['input_function']}. "
        f"The maps are in {output_directory}. {NOTICE}"
    )
