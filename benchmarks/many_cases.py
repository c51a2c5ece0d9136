"""`python -m benchmarks.many_cases [COUNT]`: time and memory of `train` on replicated real cases.

The cases use the PI-CAI directory layout. Copies of a case leak across folds, so the reported accuracy is invalid.
"""

import argparse
import os
import resource
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import Measurement, measure_seconds
from prostate_cad.detection.diffusion import STANDARD_B_VALUE, standardize_diffusion
from prostate_cad.imaging.scan import MrSequence
from prostate_cad.training.cases import LabelledCase, find_cases
from tests.support.programs import CLI_EXECUTABLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=1500)
    case_count = parser.parse_args().count
    with tempfile.TemporaryDirectory(prefix="prostate-cad-many-") as temp_directory:
        cases_directory, output_directory, cache_directory, source_directory = (
            Path(temp_directory, name) for name in ("cases", "out", "cache", "originals")
        )
        _replicate_cases(_export_source_cases(source_directory), source_directory, cases_directory, case_count)
        command = [CLI_EXECUTABLE, "train", cases_directory, "--out", output_directory, "--cache", cache_directory]
        duration_s = measure_seconds(lambda: subprocess.run(command, check=True))
        cache_bytes = sum(path.stat().st_size for path in cache_directory.rglob("*.joblib"))
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    for measurement in (
        Measurement(f"`train` with its report, {case_count} cases", duration_s / 60, "min"),
        Measurement("- CPU time", (usage.ru_utime + usage.ru_stime) / 60, "min"),
        Measurement("- Peak memory", usage.ru_maxrss / 2**20, "GiB", limit=8),
        Measurement("- Cache size", cache_bytes / 2**30, "GiB"),
    ):
        print(measurement.to_markdown())


def _export_source_cases(directory: Path) -> list[LabelledCase]:
    """Write the images of the graded cases with DWI in PI-CAI's format, and return those cases."""
    directory.mkdir()
    cases = []
    for case in find_cases(Path(os.environ["PROSTATE_CAD_TEST_DATA"])):
        scan = case.read_scan(frozenset({MrSequence.T2, MrSequence.DIFFUSION}))
        if case.isup is not None and MrSequence.DIFFUSION in scan.sequences:
            diffusion = standardize_diffusion(scan)
            images = {"t2w": scan.t2, "adc": diffusion.adc, "hbv": diffusion.compute_dwi(STANDARD_B_VALUE)}
            for image_type, image in images.items():
                image.write(directory / f"{case.name}_{image_type}.mha")
            cases.append(case)
    return cases


def _replicate_cases(cases: list[LabelledCase], source_directory: Path, cases_directory: Path, case_count: int) -> None:
    lesions_directory = cases_directory / "picai_labels/csPCa_lesion_delineations/human_expert/resampled"
    marksheet_path = cases_directory / "picai_labels/clinical_information/marksheet.csv"
    for directory in (lesions_directory, marksheet_path.parent):
        directory.mkdir(parents=True)
    rows = ["patient_id,study_id,case_ISUP"]
    for case_index in range(case_count):
        case, patient_id, study_id = cases[case_index % len(cases)], 10_000 + case_index, 1_000_000 + case_index
        (cases_directory / str(patient_id)).mkdir()
        for image_type in ("t2w", "adc", "hbv"):
            image_path = cases_directory / f"{patient_id}/{patient_id}_{study_id}_{image_type}.mha"
            image_path.symlink_to(source_directory / f"{case.name}_{image_type}.mha")
        (lesions_directory / f"{patient_id}_{study_id}.nii.gz").symlink_to(case.lesions_file.resolve())
        rows.append(f"{patient_id},{study_id},{case.isup}")
    marksheet_path.write_text("\n".join(rows))


main()
