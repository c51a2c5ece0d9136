"""The directory of one result version.

The SR, the maps and the export context (stored as `edition.json`) are saved before the version is committed. The other
DICOM objects are built from those alone, by the first process that needs them.
"""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prostate_cad.destinations import ObjectKind
from prostate_cad.dicom.export.context import ExportContext
from prostate_cad.dicom.export.source import InstanceReference
from prostate_cad.dicom.selection.series import Selection
from prostate_cad.results.document import Result
from prostate_cad.results.findings import ResultMaps
from prostate_cad.service.storage.files import create_directory, fsync_path, remove_path
from prostate_cad.service.storage.map_files import load_maps, save_maps


@dataclass(frozen=True)
class ResultFiles:
    directory: Path

    def save(
        self, result: Result, maps: ResultMaps, selection: Selection, predecessor: "ResultFiles | None" = None
    ) -> None:
        """Durably write a new directory. `predecessor` is the version that this one supersedes."""
        # Imported lazily here and below, so that a gateway rarely loads highdicom (100 MB).
        from prostate_cad.dicom.export.objects import write_structured_report

        create_directory(self.directory)
        context = ExportContext.from_result(
            result, selection, predecessor._read_report_reference() if predecessor else None
        )
        write_structured_report(context, self.directory)
        save_maps(maps, self.directory / "maps.npz")
        (self.directory / "edition.json").write_text(context.model_dump_json(), "utf-8")
        _fsync_directory_contents(self.directory)

    def read_maps(self) -> ResultMaps:
        """Return the maps. The T2 is 0 outside the rendered field of view."""
        return load_maps(self.directory / "maps.npz")

    def get_paths(self, object_type: ObjectKind) -> list[Path]:
        """Return one path or, for secondary captures, those of the summary page and then the slices."""
        if object_type is ObjectKind.SR:
            return [self._report_path]
        self.build_objects()
        return sorted(self._objects_directory.glob(f"{object_type}*.dcm"))

    def build_objects(self) -> None:
        """Build the objects other than the SR if they are missing, or wait for a concurrent build."""
        if not self._objects_directory.is_dir():
            with self.lock_objects() as build_locked_objects:
                build_locked_objects()

    @contextmanager
    def lock_objects(self) -> Iterator[Callable[[], None]]:
        """Block `build_objects` in all processes, and yield a function that builds the objects."""
        with (self.directory / "edition.json").open("r+", encoding="utf-8") as context_file:
            fcntl.flock(context_file, fcntl.LOCK_EX)

            def build_locked_objects() -> None:
                if not self._objects_directory.is_dir():
                    self._write_objects(ExportContext.model_validate_json(context_file.read()))

            yield build_locked_objects

    def _write_objects(self, context: ExportContext) -> None:
        from prostate_cad.dicom.export.objects import write_images

        partial_directory = self.directory / "partial"
        remove_path(partial_directory)
        partial_directory.mkdir()
        write_images(context, self.read_maps(), partial_directory)
        _fsync_directory_contents(partial_directory)
        partial_directory.rename(self._objects_directory)
        fsync_path(self.directory)

    def _read_report_reference(self) -> InstanceReference | None:
        # A missing file of an earlier version must not block later versions.
        return InstanceReference.from_file(self._report_path) if self._report_path.is_file() else None

    @property
    def _report_path(self) -> Path:
        return self.directory / f"{ObjectKind.SR}.dcm"

    @property
    def _objects_directory(self) -> Path:
        return self.directory / "objects"


def _fsync_directory_contents(directory: Path) -> None:
    for path in (*directory.iterdir(), directory):
        fsync_path(path)
