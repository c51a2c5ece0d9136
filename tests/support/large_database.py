"""A database with many synthetic studies, and the dashboard pages that are measured on it."""

from datetime import date, timedelta

from sqlalchemy import insert, literal, select, text, update

from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import AuditEntry, Delivery, Job, ResultVersion, Status, Study
from tests.support.gateway import LocalGateway
from tests.support.job_queue import create_minimal_result

SMALL_DB_SIZE, LARGE_DB_SIZE = 1_000, 100_000
STUDIES_PER_DAY = 50
STUDIES_PER_FAILURE = 16

PAGE_PATHS = {
    "Overview": "/",
    "Study list": "/studies",
    "Search by accession number": "/studies?accession=A501",
    "Search by patient ID": "/studies?patient_id=P250",
    "Search by date": "/studies?date_from=2020-01-05&date_to=2020-01-05",
    "Studies without a result": "/studies?status=failed,not_analysed",
    "Study detail": "/studies/2.25.501",
    "Job list": "/jobs?cursor=900",
    "Pending jobs": "/jobs?status=receiving,queued,running",
    "Delivery list": "/deliveries",
    "Completed deliveries": "/deliveries?status=delivered",
    "Failed deliveries": "/deliveries?status=failed",
    "Audit log": "/audit",
}


def get_study_date(study_number: int) -> date:
    return date(2020, 1, 1) + timedelta(days=study_number // STUDIES_PER_DAY)


def populate_database(database: Database, study_count: int) -> None:
    """Add `study_count` studies to an empty database, each with a job and a result but no files."""
    study_numbers = range(1, study_count + 1)
    result_row = {"version": 1, "fingerprint": "", "likelihood": 0.7, "folder": ""}  # Stored column names.
    result_row["document"] = create_minimal_result("2.25.1", 1).model_dump_json()
    study_rows = [
        {
            "study_instance_uid": f"2.25.{study_number}",
            "accession": f"A{study_number}",
            "patient_id": f"P{study_number // 2}",
            "study_date": get_study_date(study_number),
            "status": Status.DONE if study_number % STUDIES_PER_FAILURE else Status.FAILED,
            "latest_version": 1,
        }
        for study_number in study_numbers
    ]
    with database.write() as session:
        connection = session.connection()
        connection.execute(insert(Study), study_rows)
        connection.execute(insert(Job), [{"study_id": study_number} for study_number in study_numbers])
        connection.execute(
            insert(ResultVersion), [result_row | {"study_id": study_number} for study_number in study_numbers]
        )
        if connection.dialect.name == "postgresql":
            connection.execute(text("ANALYZE"))  # Update statistics, as autovacuum would.


def populate_with_history(database: Database, study_count: int) -> None:
    """Populate `database`, with a delivery and an audit entry per study.

    The last `STUDIES_PER_DAY` jobs finish at the current time.
    """
    populate_database(database, study_count)
    with database.write() as session:
        connection = session.connection()
        connection.execute(update(Job).values(finished_at=get_utc_now() - timedelta(days=2)))
        connection.execute(update(Job).where(Job.id > study_count - STUDIES_PER_DAY).values(finished_at=get_utc_now()))
        delivery_rows = select(Study.id, Study.id, literal("dicom://PACS@pacs:104"), literal("delivered"))
        columns = ["study_id", "result_id", "destination", "status"]
        connection.execute(insert(Delivery).from_select(columns, delivery_rows))
        audit_rows = select(literal("reporting"), literal("read_result"), Study.study_instance_uid)
        columns = ["actor", "action", "study_instance_uid"]
        connection.execute(insert(AuditEntry).from_select(columns, audit_rows))
        if connection.dialect.name == "postgresql":
            connection.execute(text("ANALYZE"))


def request_page(gateway: LocalGateway, path: str) -> None:
    gateway.http.get(gateway.url + path).raise_for_status()
