"""Read-only views of the delivery queue."""

from collections.abc import Collection
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.pagination import PAGE_SIZE, Page, ResponseModel, fetch_page
from prostate_cad.service.db.tables import PENDING_STATUSES, Delivery, ResultVersion, Study
from prostate_cad.service.queries.study_queries import find_study
from prostate_cad.service.queues import deliveries
from prostate_cad.service.queues.deliveries import OPEN_STATUSES, DeliveryStatus
from prostate_cad.settings import Settings


class DeliverySummary(ResponseModel):
    id: int
    study_instance_uid: str
    accession: str
    version: int | None
    """Null for a notification about a study without a result."""
    destination: str
    """The address without credentials, or `webhook`."""
    status: DeliveryStatus
    waiting_for: str | None
    """The condition that delays a pending delivery. Null while it is being sent."""
    next_attempt_at: datetime | None
    attempts: int
    objects_stored: int
    error: str | None
    """The error of the latest attempt, or the reason why the delivery was dropped."""
    created_at: datetime
    finished_at: datetime | None


class Backlog(ResponseModel):
    """The open deliveries of one destination."""

    destination: str
    waiting: int
    """The number of pending deliveries without a failed attempt."""
    retrying: int
    failed: int
    """The number of deliveries that have exhausted their attempts."""


def list_deliveries(
    session: Session,
    settings: Settings,
    *,
    study_instance_uid: str | None = None,
    statuses: Collection[DeliveryStatus] = (),
    cursor: str | None = None,
    limit: int = PAGE_SIZE,
) -> Page[DeliverySummary]:
    query = select_delivery_rows()
    if study_instance_uid is not None:
        query = query.where(Study.id == find_study(session, study_instance_uid).id)
    if statuses:
        query = query.where(Delivery.status.in_(statuses))
    return fetch_page(session, query, Delivery.id, partial(summarize_delivery, settings), cursor, limit)


def list_backlogs(session: Session, settings: Settings) -> list[Backlog]:
    """Return the backlog of each configured destination, and of any other with open deliveries."""
    has_failed = Delivery.error.is_not(None).label("has_failed")
    group_columns = (Delivery.destination, Delivery.status, has_failed)
    query = select(*group_columns, func.count()).where(Delivery.status.in_(OPEN_STATUSES)).group_by(*group_columns)
    counts = {tuple(row[:3]): row[3] for row in session.execute(query)}
    return [
        Backlog(
            destination=address,
            waiting=counts.get((address, DeliveryStatus.PENDING, False), 0),
            retrying=counts.get((address, DeliveryStatus.PENDING, True), 0),
            failed=counts.get((address, DeliveryStatus.FAILED, True), 0),
        )
        for address in dict.fromkeys([*deliveries.list_addresses(settings), *(key[0] for key in counts)])
    ]


def select_delivery_rows() -> Select[*tuple[Any, ...]]:
    return (
        select(Delivery, Study, ResultVersion.version)
        .join_from(Delivery, Study)
        .outerjoin(ResultVersion, ResultVersion.id == Delivery.result_id)
    )


def is_being_sent(delivery: Delivery) -> bool:
    return delivery.lease is not None and delivery.due_at > get_utc_now()


def _get_wait_state(settings: Settings, delivery: Delivery, study: Study) -> tuple[str | None, datetime | None]:
    """Return the public `waiting_for` value of `delivery`, and the time of its next attempt if known."""
    if delivery.status != DeliveryStatus.PENDING or is_being_sent(delivery):
        return None, None
    if delivery.destination not in deliveries.list_addresses(settings):
        return "its destination, which is no longer in the settings", None
    if study.status in PENDING_STATUSES:
        return "the study to be analysed again", None
    if study.last_sent_at:
        settled_at = study.last_sent_at + timedelta(seconds=settings.settle_seconds)
        if settled_at > max(get_utc_now(), delivery.due_at):
            return "the study to settle", settled_at
    return "the next attempt" if delivery.attempts else "its turn", delivery.due_at


def summarize_delivery(settings: Settings, delivery: Delivery, study: Study, version: int | None) -> DeliverySummary:
    waiting_for, next_attempt_at = _get_wait_state(settings, delivery, study)
    return DeliverySummary(
        id=delivery.id,
        study_instance_uid=study.study_instance_uid,
        accession=study.accession,
        version=version,
        destination=delivery.destination,
        status=DeliveryStatus(delivery.status),
        waiting_for=waiting_for,
        next_attempt_at=next_attempt_at,
        attempts=delivery.attempts,
        objects_stored=len(delivery.stored_uids),
        error=delivery.error,
        created_at=delivery.created_at,
        finished_at=delivery.finished_at,
    )
