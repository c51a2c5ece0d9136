"""Tests of instance storage and job scheduling during ingestion, on SQLite and Postgres."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydicom import uid as uids
from sqlalchemy import event, func, select

from prostate_cad.dicom.parsing.header import Instance
from prostate_cad.dicom.parsing.parser import read_header
from prostate_cad.service.access.audit import Actor
from prostate_cad.service.commands import study_commands
from prostate_cad.service.db import tables
from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.ingestion import service
from prostate_cad.service.ingestion.service import IngestionService, OutOfSpaceError, Transfer
from prostate_cad.service.queries import study_queries
from prostate_cad.service.storage.deletions import process_deletions
from prostate_cad.service.storage.files import StagingDirectory, generate_file_name
from tests.support.images import PATIENT_ID, create_image, create_image_bytes, create_uid, encode_dataset
from tests.support.servers import wait_until

QUIET_PERIOD_S = 3600
CAD_RESULT_ATTRIBUTES = {"Manufacturer": "prostate-cad", "series_number": 9}


class Sender:
    def __init__(self, ingestion):
        self.ingestion = ingestion

    def create_transfer(self, is_incremental=False):
        return Transfer(Actor("test", None), is_incremental)

    def ingest_files(self, transfer, *files):
        paths = [self.ingestion.staging_directory.generate_path() for _ in files]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        return self.ingestion.ingest_instances(transfer, [Instance(path, read_header(path)) for path in paths])

    def send_files(self, *files, is_incremental=False):
        transfer = self.create_transfer(is_incremental)
        self.ingest_files(transfer, *files)
        self.ingestion.finish_transfer(transfer)

    def read_stored_files(self, uid):
        """Return the contents of the study's files, by SOP Instance UID."""
        database = self.ingestion.database
        with database.read() as session:
            study = study_queries.find_study(session, uid)
            rows = session.scalars(select(tables.Instance).filter_by(study_id=study.id))
            return {row.sop_instance_uid: (database.data_dir / row.path).read_bytes() for row in rows}


@pytest.fixture
def sender(database, database_settings, monkeypatch):
    monkeypatch.setattr(service, "LEASE_RENEWAL_INTERVAL_S", 0.05)
    service_settings = database_settings.model_copy(update={"quiet_seconds": QUIET_PERIOD_S, "min_free_bytes": 0})
    with IngestionService(service_settings, database, lambda: None) as ingestion:
        yield Sender(ingestion)


@pytest.mark.parametrize("is_new_transfer", [True, False], ids=["new transfer", "ongoing transfer"])
@pytest.mark.parametrize(("file_count", "matrix_size"), [(1, 4), (1, 1024), (3, 4)])
def test_ingestion_fsyncs_files_and_directory_before_commit(
    sender, database, monkeypatch, is_new_transfer, file_count, matrix_size
):
    transfer = sender.create_transfer()
    sender.ingest_files(sender.create_transfer() if is_new_transfer else transfer, create_image_bytes("1.1", 9))
    [directory] = database.data_dir.glob("studies/*/*/images")
    entries_by_synced_inode, commit_snapshots = {}, []
    original_fsync = os.fsync

    def record_fsync(descriptor):
        entries_by_synced_inode[os.fstat(descriptor).st_ino] = set(directory.iterdir())
        original_fsync(descriptor)

    def record_commit(connection):
        if connection.scalar(select(func.count(tables.Instance.id))) > 1:
            commit_snapshots.append(entries_by_synced_inode.copy())

    initial_paths = set(directory.iterdir())
    monkeypatch.setattr(os, "fsync", record_fsync)
    event.listen(database.engine, "commit", record_commit)

    sender.ingest_files(
        transfer,
        *(create_image_bytes("1.1", instance_number, matrix_size=matrix_size) for instance_number in range(file_count)),
    )

    added_paths = set(directory.iterdir()) - initial_paths
    assert len(added_paths) == file_count
    assert {path.stat().st_ino for path in added_paths} <= commit_snapshots[0].keys()
    assert added_paths <= commit_snapshots[0][directory.stat().st_ino]


def test_ingestion_ignores_duplicate_with_different_transfer_syntax(sender, queue):
    original_file = create_image_bytes("1.1")
    sender.send_files(original_file)
    queue.run_next_job()

    sender.send_files(original_file, encode_dataset(create_image("1.1"), uids.ImplicitVRLittleEndian))

    assert queue.get_study().status == "done"
    assert list(sender.read_stored_files("1.1").values()) == [original_file]


def test_corrected_instance_replaces_file_and_invalidates_result(sender, queue):
    sender.send_files(create_image_bytes("1.1"))
    queue.run_command(study_commands.set_psa, "1.1", 6.5)
    queue.run_next_job()
    corrected_file = create_image_bytes("1.1", PatientID="corrected-id", PatientName="", SeriesDescription="corrected")

    sender.send_files(corrected_file)

    study = queue.get_study()
    assert (study.status, study.version, study.patient_id) == ("queued", None, "corrected-id")
    assert (study.patient_name, study.psa_ng_ml) == ("", None)
    assert [series.description for series in study.series] == ["corrected"]
    assert list(sender.read_stored_files("1.1").values()) == [corrected_file]


def test_resend_requeues_failed_study_and_restores_missing_file(sender, queue, database):
    file = create_image_bytes("1.1")
    sender.send_files(file)
    queue.run_command(study_commands.cancel_job, queue.get_study().job.id)
    sender.send_files(file)
    assert queue.get_study().status == "queued"

    next(database.data_dir.glob("studies/**/*.dcm")).unlink()
    sender.send_files(file)

    assert list(sender.read_stored_files("1.1").values()) == [file]


def test_ingestion_stores_cad_results_and_reports_without_scheduling_job(sender, queue):
    sender.send_files(create_image_bytes("1.1"))
    queue.run_next_job()
    report_file = create_image_bytes("1.1", series_number=5, SOPClassUID=uids.BasicTextSRStorage, PatientID="")

    sender.send_files(
        create_image_bytes("1.1", **CAD_RESULT_ATTRIBUTES),
        report_file,
        create_image_bytes("2.2", **CAD_RESULT_ATTRIBUTES),
        is_incremental=True,
    )

    [study] = queue.run_query(study_queries.list_studies).items
    assert (study.status, study.instance_count, study.patient_id) == ("done", 3, PATIENT_ID)
    reasons = [series.unused_reason for series in queue.get_study().series]
    assert reasons == [None, "Not an MR image.", "One of this service's own results."]


def test_ingestion_schedules_job_when_patient_mismatch_is_added_or_corrected(sender, queue):
    report_attributes = {"series_number": 5, "SOPClassUID": uids.BasicTextSRStorage}
    sender.send_files(create_image_bytes("1.1"))

    for file in (
        create_image_bytes("1.1", **report_attributes, PatientID="other"),
        create_image_bytes("1.1", **report_attributes),
    ):
        queue.run_next_job()
        sender.send_files(file)

        assert (queue.get_study().status, queue.get_study().patient_id) == ("queued", PATIENT_ID)


def test_ingestion_restarts_quiet_period_for_every_instance(sender, queue):
    for file in (create_image_bytes("1.1", 1), create_image_bytes("1.1", 2), create_image_bytes("1.1", 2)):
        sent_at = get_utc_now()
        sender.send_files(file, is_incremental=True)

        study = queue.get_study()
        assert study.status == "receiving"
        assert sent_at <= study.job.due_at - timedelta(seconds=QUIET_PERIOD_S) <= get_utc_now()


def test_study_is_leased_until_last_transfer_finishes(sender, queue):
    first_transfer, second_transfer = sender.create_transfer(), sender.create_transfer()
    sender.ingest_files(first_transfer, create_image_bytes("1.1", 1))
    sender.ingest_files(second_transfer, create_image_bytes("1.1", 2))

    sender.ingestion.finish_transfer(first_transfer)
    leased_study = queue.get_study()
    wait_until(lambda: queue.get_study().job.due_at > leased_study.job.due_at)
    sender.ingestion.finish_transfer(second_transfer)

    assert (leased_study.status, queue.get_study().status) == ("receiving", "queued")


def test_lease_of_idle_transfer_expires_after_max_age(sender, queue, monkeypatch):
    sender.ingest_files(sender.create_transfer(), create_image_bytes("1.1", 1))
    monkeypatch.setattr(service, "MAX_LEASE_AGE_S", 0)

    sender.send_files(create_image_bytes("1.1", 2))

    assert queue.get_study().status == "queued"


def test_ingestion_sets_last_sent_at_only_for_incremental_transfer(sender, queue):
    sender.send_files(create_image_bytes("1.1"), is_incremental=True)
    sender.send_files(create_image_bytes("2.2"))

    assert queue.run_query(study_queries.find_study, "1.1").last_sent_at is not None
    assert queue.run_query(study_queries.find_study, "2.2").last_sent_at is None


def test_concurrent_gateways_store_each_instance_once(sender, queue, database):
    files = [
        create_image_bytes(uid, instance_number) for instance_number in range(8) for uid in ("1.1", "1.10", "11.0")
    ]
    with IngestionService(sender.ingestion.settings, database, lambda: None) as second_ingestion:
        senders = [sender, Sender(second_ingestion)] * 2
        with ThreadPoolExecutor(len(senders)) as pool:
            list(pool.map(lambda concurrent_sender: [concurrent_sender.send_files(file) for file in files], senders))

    assert [study.instance_count for study in queue.run_query(study_queries.list_studies).items] == [8, 8, 8]
    assert len(queue.list_files()) == len(files)


def raise_disk_full(_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_ingestion_raises_out_of_space_when_fsync_fails_with_enospc(sender, queue, monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(OutOfSpaceError):
        sender.send_files(create_image_bytes("1.1"))
    assert queue.run_query(study_queries.list_studies).items == []


def test_ingestion_rolls_back_when_fsync_fails_after_move(sender, queue, monkeypatch):
    transfer, first_file = sender.create_transfer(), create_image_bytes("1.1")
    sender.ingest_files(transfer, first_file)
    monkeypatch.setattr(os, "fsync", raise_disk_full)

    with pytest.raises(OutOfSpaceError):
        sender.ingest_files(transfer, create_image_bytes("1.1", pixel_value=1))
    assert list(sender.read_stored_files("1.1").values()) == [first_file]
    assert len(queue.list_files()) == 1


INSTANCE_SPECS = st.tuples(st.integers(1, 3), st.integers(1, 2), st.integers(0, 1))


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(INSTANCE_SPECS, min_size=1, max_size=5), min_size=1, max_size=3))
def test_ingestion_keeps_latest_copy_of_each_resent_instance(sender, queue, spec_batches):
    uid, latest_by_uid = create_uid(), {}
    for instance_specs in spec_batches:
        files = [
            create_image_bytes(
                uid, series_number=series_number, pixel_value=pixel_value, SOPInstanceUID=f"1.{instance_number}"
            )
            for instance_number, series_number, pixel_value in instance_specs
        ]
        sender.send_files(*files)
        latest_by_uid |= {f"1.{spec[0]}": (spec[1], file) for spec, file in zip(instance_specs, files, strict=True)}
    process_deletions(queue.database)

    study = queue.get_study(uid)
    assert sender.read_stored_files(uid) == {sop_uid: file for sop_uid, (_, file) in latest_by_uid.items()}
    series_numbers = [series.number for series in study.series for _ in range(series.instance_count)]
    assert series_numbers == sorted(series_number for series_number, _ in latest_by_uid.values())
    assert all(series.instance_count for series in study.series)
    directory = queue.database.data_dir / queue.run_query(study_queries.find_study, uid).directory
    assert len(list(directory.rglob("*.dcm"))) == study.instance_count == len(latest_by_uid)


def test_staging_directory_removes_only_stale_directories(tmp_path):
    active_staging = StagingDirectory(tmp_path)
    active_path = active_staging.generate_path()
    stale_path = tmp_path / "incoming" / generate_file_name() / "partial"
    unrelated_path = tmp_path / "incoming" / "unrelated" / "image.dcm"
    for path in (active_path, stale_path, unrelated_path):
        path.parent.mkdir(exist_ok=True)
        path.touch()

    StagingDirectory(tmp_path).close()

    assert active_path.exists()
    assert list(unrelated_path.parent.iterdir()) == [unrelated_path]
    assert not stale_path.parent.exists()
    active_staging.close()
