"""Tests of result versioning, with the default model."""

import fcntl
import json
from contextlib import closing
from dataclasses import replace
from io import BytesIO
from unittest import mock

import pytest
from pydicom import dcmread

from prostate_cad.analysis import analyse_study
from prostate_cad.destinations import ObjectKind
from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.imaging.scan import Role
from prostate_cad.service.commands import study_commands
from prostate_cad.service.commands.retention import apply_retention
from prostate_cad.service.db import tables
from prostate_cad.service.db.database import Database
from prostate_cad.service.queries.results import find_result
from prostate_cad.service.queries.study_queries import find_study
from prostate_cad.service.queues import jobs
from prostate_cad.service.storage.files import generate_file_name
from prostate_cad.service.storage.result_files import ResultFiles
from prostate_cad.settings import Settings
from tests.support.images import PATIENT_ID, create_image_bytes
from tests.support.ingestion import ingest_files
from tests.support.job_queue import QueueDriver
from tests.support.numbered_studies import ADC_SERIES, DWI_SERIES, T2_SERIES, NumberedStudy
from worker.job_processor import JobProcessor


class ProcessorDriver(QueueDriver):
    def __init__(self, database, settings):
        super().__init__(database, settings)
        self.processor = JobProcessor(settings)

    def process_study(self, study, files=()):
        if files:
            ingest_files(self.database, self.settings, files)
        self.processor.process_job(self.lease_job(), self.database.data_dir / generate_file_name())
        return self.get_study(study.uid)

    def get_document(self, study, version=None):
        return json.loads(self.run_query(find_result, study.uid, version).document)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    settings = Settings(data_dir=tmp_path_factory.mktemp("data"), min_free_bytes=0)
    with closing(Database.open(settings)) as database:
        yield ProcessorDriver(database, settings)


@pytest.fixture
def study(driver):
    """A study with status `done` and version 1."""
    study = NumberedStudy()
    assert driver.process_study(study, study.get_files().values()).version == 1
    return study


def test_study_without_t2_is_not_analysed_until_t2_is_received(driver):
    study = NumberedStudy()
    rejected_study = driver.process_study(study, study.get_files(DWI_SERIES, ADC_SERIES).values())
    assert (rejected_study.status, "T2" in rejected_study.reason) == ("not_analysed", True)
    assert all(series.role or series.unused_reason for series in rejected_study.series)
    completed_study = driver.process_study(study, study.get_files(T2_SERIES).values())
    assert (completed_study.status, completed_study.reason, completed_study.version) == ("done", None, 1)
    assert [series.role for series in completed_study.series] == ["t2", "dwi", "adc"]
    assert {"Choosing series", "Reading"} < completed_study.timeline[-1].stage_seconds.keys()


def test_retry_or_unused_series_creates_no_version(driver, study):
    first_document = driver.get_document(study)
    driver.run_command(study_commands.request_analysis, study.uid)
    assert driver.process_study(study).version == 1
    study_detail = driver.process_study(study, [create_image_bytes(study.uid, series_number=9)])
    assert (study_detail.version, study_detail.series[-1].role) == (1, None)
    assert study_detail.series[-1].unused_reason
    assert driver.get_document(study) == first_document


def test_psa_and_series_override_each_add_version_and_preserve_earlier_versions(driver, study):
    first_document = driver.get_document(study)
    driver.run_command(study_commands.set_psa, study.uid, 8.0)
    assert driver.process_study(study).version == 2
    driver.run_command(study_commands.override_series, study.uid, {Role.T2: study.get_series_uid(T2_SERIES)})
    assert driver.process_study(study).version == 3
    assert driver.get_document(study)["psa_ng_ml"] == 8.0
    assert driver.get_document(study, 1) == first_document


def test_study_is_not_analysed_while_patient_ids_differ(driver, study):
    corrected_patient_id = PATIENT_ID[::-1]
    corrected_files = [
        content.replace(PATIENT_ID.encode(), corrected_patient_id.encode()) for content in study.get_files().values()
    ]
    assert driver.process_study(study, corrected_files[:30]).status == "not_analysed"
    assert driver.process_study(study, corrected_files[30:]).version == 2
    result_directory = driver.database.data_dir / driver.run_query(find_result, study.uid).directory
    (report_path,) = ResultFiles(result_directory).get_paths(ObjectKind.SR)
    assert dcmread(BytesIO(report_path.read_bytes())).PatientID == corrected_patient_id


def test_model_change_creates_new_version(driver, study):
    retrained_bundle = replace(Bundle.load(), version="retrained")
    with mock.patch.object(Bundle, "load", return_value=retrained_bundle):
        retrained_driver = ProcessorDriver(driver.database, driver.settings)
    retrained_driver.run_command(study_commands.request_analysis, study.uid)
    assert retrained_driver.process_study(study).version == 2
    assert retrained_driver.get_document(study)["model"]["version"] == "retrained"


def test_process_job_replaces_files_of_uncommitted_attempt(driver):
    study = NumberedStudy()
    ingest_files(driver.database, driver.settings, study.get_files().values())
    study_directory = driver.run_query(find_study, study.uid).directory
    orphaned_path = driver.database.data_dir / tables.get_result_directory(study_directory, 1) / "orphan"
    orphaned_path.mkdir(parents=True)
    assert driver.process_study(study).version == 1
    assert not orphaned_path.exists()


def test_resend_after_image_expiry_restores_instances_and_keeps_version(driver, study):
    apply_retention(driver.database, driver.settings.model_copy(update={"keep_images_days": 0}))
    assert driver.get_study(study.uid).images_removed
    study_detail = driver.process_study(study, study.get_files().values())
    assert (study_detail.version, study_detail.images_removed, study_detail.instance_count) == (1, False, 80)
    assert [series.instance_count for series in study_detail.series] == [20, 40, 20]


def test_series_has_role_only_if_used_by_result(driver):
    def analyse_without_dwi(*arguments, **options):
        analysis = analyse_study(*arguments, **options)
        series = {role: uid for role, uid in analysis.result.series.items() if role != Role.DWI}
        return replace(analysis, result=analysis.result.model_copy(update={"series": series}))

    study = NumberedStudy()
    with mock.patch("worker.job_processor.analyse_study", analyse_without_dwi):
        first_detail = driver.process_study(study, study.get_files().values())
    driver.run_command(study_commands.request_analysis, study.uid)
    for completed_study in (first_detail, driver.process_study(study)):
        assert [series.role for series in completed_study.series] == ["t2", None, "adc"]
        assert completed_study.series[1].unused_reason


def is_objects_lock_held(driver, study):
    study_directory = driver.run_query(find_study, study.uid).directory
    result_directory = driver.database.data_dir / tables.get_result_directory(study_directory, 1)
    with (result_directory / "edition.json").open() as context_file:
        try:
            fcntl.flock(context_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_objects_lock_is_held_from_before_commit_until_objects_are_written(driver):
    study, lock_states = NumberedStudy(), []
    original_finish_job = jobs.finish_job

    def record_lock_state(*arguments):
        original_finish_job(*arguments)
        lock_states.append(is_objects_lock_held(driver, study))

    with mock.patch.object(jobs, "finish_job", record_lock_state):
        driver.process_study(study, study.get_files().values())
    lock_states.append(is_objects_lock_held(driver, study))
    driver.processor.write_objects(driver.run_query(find_study, study.uid).id)
    lock_states.append(is_objects_lock_held(driver, study))
    assert lock_states == [True, True, False]
    result_directory = driver.database.data_dir / driver.run_query(find_result, study.uid).directory
    assert (result_directory / "objects" / f"{ObjectKind.SEG}.dcm").is_file()


def test_objects_lock_is_released_when_transaction_fails(driver):
    study = NumberedStudy()
    with mock.patch.object(jobs, "finish_job", side_effect=jobs.LeaseLostError):
        assert not driver.process_study(study, study.get_files().values()).version
    assert not is_objects_lock_held(driver, study)
