from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from app.cli.options import LocalModelDirOption, StudyArgument

if TYPE_CHECKING:
    from prostate_cad.analysis import Analysis
    from prostate_cad.dicom.selection.series import Selection
    from prostate_cad.imaging.scan import Role

_RESULT_FILE = "result.json"
_MARKER_FILE = "candidates.nii.gz"
_MAP_NAMES = ("candidates", "zones", "likelihood")


def run_detection(
    study_path: StudyArgument,
    output_directory: Annotated[Path, typer.Option("--out", file_okay=False, help="Output directory for the result.")],
    psa_ng_ml: Annotated[float | None, typer.Option("--psa", help="PSA in ng/mL, used for the PSA density.")] = None,
    model_dir: LocalModelDirOption = None,
    series_overrides: Annotated[
        list[str] | None,
        typer.Option("--series", metavar="ROLE=UID", help="Use this series as t2, adc, dwi, hbv, pd or dce."),
    ] = None,
    rules_path: Annotated[
        Path | None,
        typer.Option("--site-rules", envvar="PROSTATE_CAD_SITE_RULES", help="TOML file of series selection rules."),
    ] = None,
) -> None:
    """Analyse one study, and write its result as JSON, NIfTI and DICOM."""
    from app.cli.progress import show_stage_progress
    from prostate_cad.dicom.loading.directory import open_study
    from prostate_cad.dicom.selection.rules import DEFAULT_RULES, load_rules
    from prostate_cad.dicom.selection.series import Selection, select_series
    from prostate_cad.imaging.case_directory import is_case_directory
    from prostate_cad.results.document import validate_psa
    from prostate_cad.results.text_report import format_report

    if psa_ng_ml is not None:
        validate_psa(psa_ng_ml)
    if is_case_directory(study_path) and output_directory.resolve() == study_path.resolve():
        raise typer.BadParameter(f"--out must not be the case directory {study_path}: zones would be overwritten.")
    if is_case_directory(study_path) and series_overrides:
        raise typer.BadParameter("--series requires DICOM input. In a case directory, file names determine the roles.")
    overrides = dict(map(_parse_series_override, series_overrides or ()))
    _remove_previous_result(output_directory)
    with ExitStack() as stack, show_stage_progress() as timer:
        with timer("Model"):
            from prostate_cad.analysis import analyse_study
            from prostate_cad.detection.model.bundle import Bundle

            bundle = Bundle.load(model_dir)
        source: Selection | Path = study_path
        if not is_case_directory(study_path):
            with timer("Headers"):
                parsed_study = stack.enter_context(open_study(study_path))
                rules = load_rules(rules_path) if rules_path else DEFAULT_RULES
                source = select_series(parsed_study.instances, bundle.sequences, overrides, rules)
            for skipped_file in parsed_study.skipped_files:
                typer.echo(f"Skipped {skipped_file.name}: {skipped_file.reason}", err=True)
        analysis = analyse_study(source, bundle, psa_ng_ml=psa_ng_ml, timer=timer)
        with timer("Writing"):
            _write_outputs(analysis, source if isinstance(source, Selection) else None, output_directory)
    typer.echo(f"{format_report(analysis.result)}\nThe files are in {output_directory}.")


def _write_outputs(analysis: "Analysis", selection: "Selection | None", output_directory: Path) -> None:
    """Write the result files. result.json is written last and marks the output as complete."""
    result, maps = analysis.result, analysis.maps
    output_directory.mkdir(parents=True, exist_ok=True)
    # Lets the next run detect the partial output of an interrupted run.
    (output_directory / _MARKER_FILE).touch()
    for name in _MAP_NAMES:
        getattr(maps, name).write(output_directory / f"{name}.nii.gz")
    if selection:
        from prostate_cad.dicom.export.objects import write_objects

        write_objects(result, maps, selection, output_directory / "dicom")
    (output_directory / _RESULT_FILE).write_text(result.model_dump_json(indent=2), "utf-8")


def _parse_series_override(option_value: str) -> tuple["Role", str]:
    from prostate_cad.imaging.scan import Role

    role, _, uid = option_value.partition("=")
    if role not in list(Role) or not uid:
        raise typer.BadParameter(f"--series must be ROLE=UID with ROLE in {', '.join(Role)}; got {option_value!r}.")
    return Role(role), uid


def _remove_previous_result(output_directory: Path) -> None:
    """Delete old output, so that a rejected study does not leave another patient's result."""
    from prostate_cad.destinations import ObjectKind

    if not any((output_directory / name).exists() for name in (_MARKER_FILE, _RESULT_FILE)):
        return
    paths = [output_directory / f"dicom/{object_type}.dcm" for object_type in ObjectKind]
    paths += output_directory.glob(f"dicom/{ObjectKind.SC}-[0-9][0-9][0-9][0-9].dcm")
    paths += [output_directory / f"{name}.nii.gz" for name in _MAP_NAMES]
    for path in (*paths, output_directory / _RESULT_FILE):
        path.unlink(missing_ok=True)
