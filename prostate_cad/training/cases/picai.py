"""The layout of the public PI-CAI data: extracted image directories and the picai_labels repository."""

from collections.abc import Iterator
from pathlib import Path

from prostate_cad.errors import UserError
from prostate_cad.imaging.case_directory import find_image
from prostate_cad.training.cases.case import LabelledCase
from prostate_cad.training.cases.images import PicaiStudy
from prostate_cad.training.cases.labels import apply_label_tables

_PATIENT_DIRECTORY_GLOB = "[0-9]" * 5
_MARKSHEET_PATH = "clinical_information/marksheet.csv"
_ZONES_DIRECTORY = "anatomical_delineations/zonal_pz_tz/AI/Yuan23"
_LESION_DIRECTORIES = tuple(
    f"csPCa_lesion_delineations/human_expert/{source}" for source in ("resampled", "Pooch25", "original")
)


def find_picai_cases(root: Path) -> list[LabelledCase]:
    """Return the PI-CAI cases under `root`; an empty list if it contains no PI-CAI images."""
    t2_files = {
        path.name.removesuffix("_t2w.mha"): path
        for path in _find_paths(root, f"{_PATIENT_DIRECTORY_GLOB}/[0-9]*_t2w.mha")
    }
    if not t2_files:
        return []
    marksheet = next(_find_paths(root, _MARKSHEET_PATH), None)
    if marksheet is None:
        raise UserError(f"{root} contains PI-CAI images without labels. Add the picai_labels repository to {root}.")
    labels_directory = marksheet.parents[1]
    cases = []
    for name, t2_file in sorted(t2_files.items()):
        lesion_files = (find_image(labels_directory / directory, name) for directory in _LESION_DIRECTORIES)
        zones_file = find_image(labels_directory / _ZONES_DIRECTORY, name)
        cases.append(
            LabelledCase(
                name,
                patient=t2_file.parent.name,
                image_source=PicaiStudy(t2_file.parent, name),
                zones_file=zones_file,
                lesions_file=next(filter(None, lesion_files), None),
                zones_source="model" if zones_file else None,
            )
        )
    return apply_label_tables(cases, [marksheet])


def _find_paths(root: Path, pattern: str) -> Iterator[Path]:
    """Yield matches of `pattern` at most two directory levels below `root`, because walking a DICOM tree is slow."""
    for depth in range(3):
        yield from sorted(root.glob("*/" * depth + pattern))
