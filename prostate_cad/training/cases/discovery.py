"""Discovery of the labelled cases in a directory."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from prostate_cad.errors import UserError
from prostate_cad.imaging.case_directory import find_image, is_case_directory
from prostate_cad.training.cases.case import LabelledCase
from prostate_cad.training.cases.images import CaseDirectory, DicomStudy, DicomTar, ImageSource
from prostate_cad.training.cases.labels import apply_label_tables
from prostate_cad.training.cases.picai import find_picai_cases
from prostate_cad.training.cases.spreadsheets import TABLE_SUFFIXES

log = logging.getLogger(__name__)

_CASE_DIRECTORY_NAMES = frozenset({"cases", "dicom", "prostatex"})
_ARCHIVE_PATTERN = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
_LABEL_TABLE_PATTERN = re.compile("case|finding|mark|label|grade|lesion", re.IGNORECASE)


def find_cases(directory: Path) -> list[LabelledCase]:
    """Return the cases in `directory`, sorted by name. No image is read. See docs/training-data.md."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory.")
    root = directory.resolve()
    if root.name == "cases" and not _find_label_tables(root) and _find_label_tables(root.parent):
        root = root.parent
    cases = find_picai_cases(root) or _find_site_cases(root)
    unlabelled_count = sum(
        (case.is_significant_by_grade, case.lesions_file, case.is_significant_by_marks) == (None,) * 3 for case in cases
    )
    if unlabelled_count:
        log.warning(
            "Cases with no grade, lesion mask or labelled mark: %d of %d. They count as neither normal nor cancer.",
            unlabelled_count,
            len(cases),
        )
    return cases


def _find_site_cases(root: Path) -> list[LabelledCase]:
    if is_case_directory(root):
        raise UserError(f"{root} is a single case. Specify the directory that contains all the cases.")
    parent_paths = [path for path in _list_visible_paths(root) if path.name.casefold() in _CASE_DIRECTORY_NAMES]
    paths_by_name: dict[str, list[Path]] = defaultdict(list)
    for parent_directory in list(filter(Path.is_dir, parent_paths)) or [root]:
        for path in _list_visible_paths(parent_directory):
            if path.is_dir() or _ARCHIVE_PATTERN.search(path.name):
                paths_by_name[_ARCHIVE_PATTERN.sub("", path.name)].append(path)
    if not paths_by_name:
        raise UserError(f"{root} contains no cases. Each case requires its own directory or archive.")
    cases = [_build_case(name, paths) for name, paths in sorted(paths_by_name.items())]
    return apply_label_tables(cases, _find_label_tables(root))


def _build_case(name: str, paths: Sequence[Path]) -> LabelledCase:
    def find_case_image(stem: str) -> Path | None:
        return next(filter(None, (find_image(path, stem) for path in paths)), None)

    return LabelledCase(
        name,
        patient=name,
        image_source=_select_image_source(paths),
        zones_file=find_case_image("zones"),
        lesions_file=find_case_image("lesions"),
        ktrans_file=find_case_image("ktrans"),
    )


def _select_image_source(paths: Sequence[Path]) -> ImageSource:
    """Prefer image files, then an archive, then a DICOM directory. The other `paths` may contain only masks."""
    if directory := next(filter(is_case_directory, paths), None):
        return CaseDirectory(directory)
    if archive := next(filter(Path.is_file, paths), None):
        return DicomStudy(archive) if archive.suffix.casefold() == ".zip" else DicomTar(archive)
    return DicomStudy(min(paths, key=lambda path: path.parent.name == "cases"))


def _find_label_tables(directory: Path) -> list[Path]:
    """Return the tables whose names match `_LABEL_TABLE_PATTERN`; if there is none, every CSV file and workbook."""
    tables = [path for path in _list_visible_paths(directory) if path.suffix.casefold() in TABLE_SUFFIXES]
    label_tables = [path for path in tables if _LABEL_TABLE_PATTERN.search(path.stem)]
    return label_tables or [path for path in tables if path.suffix.casefold() != ".txt"]


def _list_visible_paths(directory: Path) -> list[Path]:
    """List `directory`, skipping hidden files, Office lock files and the `__MACOSX` directory."""
    return sorted(path for path in directory.iterdir() if not path.name.startswith((".", "~$", "__")))
