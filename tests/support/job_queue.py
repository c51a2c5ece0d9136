"""A driver that simulates ingestion and a worker on the database, without images or a model."""

from datetime import timedelta

from sqlalchemy import update

from prostate_cad.results.document import Model, Result
from prostate_cad.results.findings import Candidate, Gland
from prostate_cad.service.commands import study_commands
from prostate_cad.service.db import tables
from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.tables import Job, Status, Study
from prostate_cad.service.queries import study_queries
from prostate_cad.service.queues import jobs


def get_time_after(offset_s):
    return get_utc_now() + timedelta(seconds=offset_s)


def create_minimal_result(uid, version):
    long_axis_ends_mm = ((8.0, 2.0, 3.0), (16.0, 2.0, 3.0))
    candidate = Candidate(
        1, 0.7, (12.0, 2.0, 3.0), 0.4, 8.0, long_axis_ends_mm, "left", "peripheral", "left mid PZpl", 5, 750
    )
    return Result(
        study_instance_uid=uid,
        version=version,
        created_at=get_utc_now(),
        model=Model(name="test", version="1", recipe="default", prevalence=0.3),
        series={},
        likelihood=0.7,
        gland=Gland(40.0, 15.0, 25.0, 50.0, 35.0, 45.0, (0.0, 0.0, 0.0)),
        candidates=(candidate,),
        warnings=(),
        methods={},
    )


class QueueDriver:
    def __init__(self, database, settings, **overrides):
        self.database = database
        self.settings = settings.model_copy(update=overrides)

    def run_command(self, command, *arguments, **options):
        with self.database.write() as session:
            return command(session, *arguments, **options)

    def run_query(self, query, *arguments, **options):
        with self.database.read() as session:
            return query(session, *arguments, **options)

    def get_study(self, uid="1.1"):
        return self.run_query(study_queries.get_study_detail, uid)

    def add_study(self, uid="1.1", quiet_period_s=0, **columns):
        """Add a study with one series of one file, and return its row."""
        with self.database.write() as session:
            study = Study(study_instance_uid=uid, **columns)
            session.add(study)
            session.flush()
            session.add(tables.Series(study_id=study.id, series_instance_uid=f"{uid}.1"))
            self.add_file(session, study, "first")
            jobs.schedule_job(session, study.id, get_time_after(quiet_period_s))
        return study

    def add_file(self, session, study, file_name):
        path = tables.get_images_directory(study.directory) / file_name
        self._write_file(path)
        row = {"series_instance_uid": f"{study.study_instance_uid}.1", "sop_instance_uid": file_name}
        row |= {"path": str(path), "size_bytes": 1, "digest": "", "header": "{}"}
        session.add(tables.Instance(study_id=study.id, **row))

    def lease_job(self, worker_name="worker"):
        return self.run_command(jobs.lease_next_job, self.settings, worker_name)

    def record_result(self, session, lease):
        job, study = jobs.lock_leased_job(session, lease)
        result = create_minimal_result(study.study_instance_uid, study.latest_version + 1)
        result_directory = tables.get_result_directory(study.directory, result.version)
        self._write_file(result_directory / "sr.dcm")
        study_commands.add_version(session, study, result, "fingerprint", str(result_directory))
        jobs.finish_job(session, job, study, Status.DONE, "Done.")

    def run_next_job(self):
        self.run_command(self.record_result, self.lease_job())

    def make_jobs_due(self):
        with self.database.write() as session:
            session.execute(update(Job).where(Job.due_at.is_not(None)).values(due_at=get_utc_now()))

    def list_files(self):
        studies_directory = self.database.data_dir / "studies"
        return sorted(path.name for path in studies_directory.rglob("*") if path.is_file())

    def _write_file(self, relative_path):
        path = self.database.data_dir / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"x")
