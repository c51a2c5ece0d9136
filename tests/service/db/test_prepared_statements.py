"""Tests that prepared statements match SQLAlchemy's behaviour, on SQLite and Postgres."""

from datetime import date, datetime, timedelta, timezone

import pytest
from sqlalchemy import bindparam, select, update
from sqlalchemy.exc import IntegrityError

from prostate_cad.service.db.prepared_statements import PreparedStatement
from prostate_cad.service.db.tables import Status, Study

INPUT_VALUES = {
    "status": Status.NOT_ANALYSED,
    "study_date": date(2011, 7, 7),
    "last_sent_at": datetime(2020, 1, 1, 0, 30, tzinfo=timezone(timedelta(hours=2))),
    "images_removed": True,
    "reason": None,
    "patient_name": "O'Brien %s ?\0",
}
STORED_VALUES = INPUT_VALUES | {"patient_name": "O'Brien %s ?\ufffd"}
UID_CONDITION = Study.study_instance_uid == bindparam("uid")


@pytest.fixture(autouse=True)
def studies(database):
    with database.write() as session:
        session.add_all([Study(study_instance_uid="1"), Study(study_instance_uid="2")])


def test_prepared_statement_converts_parameters_and_results(database):
    update_statement = PreparedStatement(update(Study).where(UID_CONDITION), *INPUT_VALUES)
    select_statement = PreparedStatement(select(*(getattr(Study, name) for name in INPUT_VALUES)).where(UID_CONDITION))
    with database.engine.begin() as connection:
        row_counts = [update_statement.execute(connection, uid=uid, **INPUT_VALUES) for uid in ("2", "3")]
        row, missing_row = (
            select_statement.fetch_first_row(connection, uid="2"),
            select_statement.fetch_first_row(connection, uid="3"),
        )

    assert (row._asdict(), missing_row) == (STORED_VALUES, None)
    assert row_counts == [1, 0]
    assert row.status is Status.NOT_ANALYSED
    with database.read() as session:
        study = session.scalar(select(Study).filter_by(study_instance_uid="2"))
        assert {name: getattr(study, name) for name in INPUT_VALUES} == STORED_VALUES


def test_execute_raises_sqlalchemy_error_without_parameter_values(database):
    update_statement = PreparedStatement(update(Study).where(UID_CONDITION), "study_instance_uid", "patient_name")

    with pytest.raises(IntegrityError) as error_info, database.engine.begin() as connection:
        update_statement.execute(connection, uid="2", study_instance_uid="1", patient_name="Secret")
    assert "Secret" not in str(error_info.value)
