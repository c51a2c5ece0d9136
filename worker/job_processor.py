"""Processing of one leased job in the analysis subprocess, and the commit of its outcome."""

import gc
import hashlib
import json
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from prostate_cad import __version__
from prostate_cad.analysis import analyse_study
from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.dicom.export.objects import preload_dependencies
from prostate_cad.dicom.parsing.header import Header, Instance
from prostate_cad.dicom.selection.rules import DEFAULT_RULES, load_rules
from prostate_cad.dicom.selection.series import Selection, select_series
from prostate_cad.errors import UserError
from prostate_cad.imaging.scan import Role
from prostate_cad.results.document import Result
from prostate_cad.service.commands import study_commands
from prostate_cad.service.db import tables
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import ResultVersion, Series, Status, Study
from prostate_cad.service.queries import results
from prostate_cad.service.queues import jobs
from prostate_cad.service.queues.jobs import JobLease, LeaseLostError
from prostate_cad.service.storage.files import create_directory, fsync_path, remove_path
from prostate_cad.service.storage.result_files import ResultFiles
from prostate_cad.settings import Settings
from prostate_cad.timing import StageTimer

UNUSED_SERIES_REASON = "It was chosen, but the analysis did without it."  # Stored as `Series.unused_reason`.


@dataclass(frozen=True)
class StagedResult:
    result: Result
    fingerprint: str
    staging_path: Path
    """The result's directory before it is moved into the study directory."""


@dataclass(frozen=True)
class JobOutcome:
    status: Status
    detail: str
    used_roles: Collection[Role] = tuple(Role)
    """The roles that the result used. A selected series can be excluded during loading."""
    staged_result: StagedResult | None = None


class JobProcessor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._database = Database(settings)
        self._bundle = Bundle.load(settings.model_dir)
        self._rules = load_rules(settings.site_rules) if settings.site_rules else DEFAULT_RULES
        # A new version's objects are locked from before the commit until `write_objects` returns.
        # Otherwise a gateway could build the objects first, which adds 170 MiB to the gateway's memory usage.
        self._objects_lock = ExitStack()
        self._locked_builders: dict[str, Callable[[], None]] = {}
        preload_dependencies()
        gc.freeze()  # Otherwise every garbage collection would traverse the libraries' objects.

    @property
    def model_version(self) -> str:
        return self._bundle.version

    def process_job(self, lease: JobLease, staging_path: Path) -> Status | None:
        """Run the job and return the study's final status, or None if `lease` was lost."""
        timer = StageTimer()
        with timer("Choosing series"):
            with self._database.read() as session:
                study = session.get(Study, lease.study_id)
                if study is None:
                    return None
                latest_result = results.find_version(session, study, study.latest_version)
                instances = self._load_instances(session, study)
            overrides = {Role(role): uid for role, uid in study.overrides.items()}
            selection = select_series(instances, self._bundle.sequences, overrides, self._rules, self._settings.limits)
        outcome = self._analyse_study(study, selection, latest_result, staging_path, timer)
        try:
            with self._objects_lock as lock_stack:  # Released here only if the commit fails.
                self._commit_outcome(lease, selection, outcome, timer)
                self._objects_lock = lock_stack.pop_all()
        except LeaseLostError:
            return None
        return outcome.status

    def write_objects(self, study_id: int) -> None:
        """Build the DICOM objects of the latest version ahead of the first request for them."""
        with self._objects_lock:
            with self._database.read() as session:
                study = session.get(Study, study_id)
                latest_result = results.find_version(session, study, study.latest_version) if study else None
            if latest_result is None:
                return
            timer = StageTimer()
            with timer("Writing DICOM objects"):
                result_files = self._get_result_files(latest_result)
                self._locked_builders.get(latest_result.directory, result_files.build_objects)()
        with self._database.write() as session:
            if session.get(Study, study_id, with_for_update=True):
                detail = f"The objects of version {latest_result.version} are ready."
                jobs.add_event(session, study_id, "objects", detail, timer.durations_s)

    def _load_instances(self, session: Session, study: Study) -> list[Instance]:
        rows = session.execute(select(tables.Instance.path, tables.Instance.header).filter_by(study_id=study.id))
        data_dir = self._database.data_dir
        return [Instance(data_dir / path, Header.from_json(header)) for path, header in rows]

    def _analyse_study(
        self,
        study: Study,
        selection: Selection,
        latest_result: ResultVersion | None,
        staging_path: Path,
        timer: StageTimer,
    ) -> JobOutcome:
        if selection.rejection_reason:
            return JobOutcome(Status.NOT_ANALYSED, selection.rejection_reason)
        fingerprint = self._compute_fingerprint(study, selection)
        if latest_result and latest_result.fingerprint == fingerprint:
            detail = f"Nothing that version {latest_result.version} used has changed."
            return JobOutcome(Status.DONE, detail, Result.model_validate_json(latest_result.document).series)
        version = study.latest_version + 1
        try:
            analysis = analyse_study(selection, self._bundle, version=version, psa_ng_ml=study.psa_ng_ml, timer=timer)
        except UserError as error:
            return JobOutcome(Status.NOT_ANALYSED, str(error))
        with timer("Writing the report"):
            predecessor = self._get_result_files(latest_result) if latest_result else None
            ResultFiles(staging_path).save(analysis.result, analysis.maps, selection, predecessor)
        staged_result = StagedResult(analysis.result, fingerprint, staging_path)
        return JobOutcome(Status.DONE, f"Version {version}.", analysis.result.series, staged_result)

    def _compute_fingerprint(self, study: Study, selection: Selection) -> str:
        """Hash the result's inputs. `selection.fingerprint` covers file contents, including the patient."""
        study_inputs = [selection.fingerprint, study.psa_ng_ml, study.overrides]
        versions = [self._bundle.version, __version__]
        return hashlib.sha256(json.dumps([study_inputs, versions], sort_keys=True).encode()).hexdigest()

    def _commit_outcome(self, lease: JobLease, selection: Selection, outcome: JobOutcome, timer: StageTimer) -> None:
        with self._database.write() as session:
            job, study = jobs.lock_leased_job(session, lease)
            for series in session.scalars(select(Series).filter_by(study_id=study.id)):
                if usage := selection.usage_by_series.get(series.series_instance_uid):
                    series.role = ",".join(role for role in usage.roles if role in outcome.used_roles) or None
                    series.unused_reason = None if series.role else usage.unused_reason or UNUSED_SERIES_REASON
            if staged_result := outcome.staged_result:
                result_directory = tables.get_result_directory(study.directory, staged_result.result.version)
                _move_directory(staged_result.staging_path, self._database.data_dir / result_directory)
                self._lock_objects(str(result_directory))
                study_commands.add_version(
                    session, study, staged_result.result, staged_result.fingerprint, str(result_directory)
                )
            jobs.finish_job(session, job, study, outcome.status, outcome.detail, timer.durations_s)

    def _lock_objects(self, result_directory: str) -> None:
        lock_context = ResultFiles(self._database.data_dir / result_directory).lock_objects()
        self._locked_builders[result_directory] = self._objects_lock.enter_context(lock_context)
        self._objects_lock.callback(self._locked_builders.pop, result_directory)

    def _get_result_files(self, result_version: ResultVersion) -> ResultFiles:
        return ResultFiles(self._database.data_dir / result_version.directory)


def _move_directory(source_directory: Path, target_directory: Path) -> None:
    remove_path(target_directory)  # Left by an attempt that crashed between this move and its commit.
    create_directory(target_directory.parent)
    source_directory.rename(target_directory)
    fsync_path(target_directory.parent)
