"""Analysis of one study. The worker and `detect` share this module, so their results are identical."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.detection.pipeline import detect_lesions
from prostate_cad.dicom.loading.directory import read_study
from prostate_cad.dicom.loading.scan import get_loaded_roles, read_scan
from prostate_cad.dicom.selection.series import Selection
from prostate_cad.imaging.case_directory import is_case_directory, read_case_directory
from prostate_cad.imaging.scan import MrSequence, Scan
from prostate_cad.results.document import Model, Result
from prostate_cad.results.findings import ResultMaps
from prostate_cad.timing import StageTimer


@dataclass(frozen=True)
class Analysis:
    result: Result
    maps: ResultMaps


def analyse_study(
    source: Selection | Path,
    bundle: Bundle,
    *,
    version: int = 1,
    psa_ng_ml: float | None = None,
    timer: StageTimer | None = None,
) -> Analysis:
    """Analyse a series selection or a case directory, or raise `NotAnalysableError`."""
    timer = timer or StageTimer()
    selection = source if isinstance(source, Selection) else None
    with timer("Reading"):
        scan = read_scan(source) if isinstance(source, Selection) else read_case_directory(source, bundle.sequences)
    findings = detect_lesions(scan, bundle, timer)
    series_uids = selection.series_uids if selection else {}
    used_roles = {role for role in get_loaded_roles(scan) if role.sequence in findings.sequences}
    result = Result(
        study_instance_uid=selection.study_instance_uid if selection else None,
        version=version,
        created_at=datetime.now(UTC),
        model=Model(
            name=bundle.name, version=bundle.version, recipe=bundle.recipe.name, prevalence=findings.prevalence
        ),
        series={role: uid for role, uid in series_uids.items() if role in used_roles},
        likelihood=findings.likelihood,
        gland=findings.gland,
        psa_ng_ml=psa_ng_ml,
        candidates=findings.candidates,
        warnings=findings.warnings,
        methods={**findings.methods, **(selection.notes if selection else {})},
    )
    return Analysis(result, findings.maps)


def load_scan(study_path: Path, sequences: frozenset[MrSequence]) -> Scan:
    """Read the scan from a DICOM directory, a zip archive or a case directory."""
    read_input = read_case_directory if is_case_directory(study_path) else read_study
    return read_input(study_path, sequences)
