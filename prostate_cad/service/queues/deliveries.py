"""The delivery queue: results for destinations, and notifications for the webhook.

    pending --> delivered | failed | dropped

Each final status of a study drops the deliveries that it supersedes, so no outdated result is sent.
A delivery waits until its study's status is final and `settle_seconds` have elapsed since `last_sent_at`.

Finishing a job only adds an outbox entry. A gateway creates the deliveries from its own settings,
so workers need no destination settings.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from typing import Any
from uuid import uuid4

from sqlalchemy import ColumnElement, and_, delete, exists, false, or_, select, update
from sqlalchemy.orm import Session

from prostate_cad.service.db.columns import compute_due_time, get_utc_now
from prostate_cad.service.db.database import Database
from prostate_cad.service.db.tables import PENDING_STATUSES, Delivery, OutboxEntry, ResultVersion, Status, Study
from prostate_cad.settings import Settings

WEBHOOK_ADDRESS = "webhook"
MAX_BACKOFF_S = 300

PayloadBuilder = Callable[[Study, ResultVersion | None], dict[str, Any]]


class DeliveryStatus(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"
    DROPPED = "dropped"


OPEN_STATUSES = (DeliveryStatus.PENDING, DeliveryStatus.FAILED)


@dataclass(frozen=True)
class DeliveryLease:
    delivery_id: int
    token: str
    result_directory: str | None
    stored_uids: frozenset[str]
    """The SOP Instance UIDs that the destination accepted in earlier attempts."""
    notification: dict[str, Any] | None


def list_addresses(settings: Settings) -> list[str]:
    """Return the addresses of all configured destinations and of the webhook."""
    webhook_addresses = [WEBHOOK_ADDRESS] if settings.webhook_url else []
    return [destination.address for destination in settings.destinations] + webhook_addresses


def add_outbox_entry(session: Session, study: Study) -> None:
    """Drop stale deliveries and add the entry, in the transaction that finishes the locked study's job."""
    result = _find_current_result(session, study)
    open_conditions = (Delivery.study_id == study.id, Delivery.status.in_(OPEN_STATUSES))
    for delivery in session.scalars(select(Delivery).where(*open_conditions).with_for_update()):
        if delivery.destination == WEBHOOK_ADDRESS or not result or delivery.result_id != result.id:
            finish_delivery(delivery, DeliveryStatus.DROPPED, f"Superseded: {_describe_outcome(study)}.")
    session.merge(OutboxEntry(study_id=study.id))


def process_outbox(database: Database, settings: Settings, build_payload: PayloadBuilder) -> None:
    """Enqueue the deliveries of each outbox entry. Several gateways can run this concurrently."""
    with database.read() as session:
        study_ids = session.scalars(select(OutboxEntry.study_id).order_by(OutboxEntry.study_id)).all()
    for study_id in study_ids:
        with database.write() as session:
            study = session.get(Study, study_id, with_for_update=True)
            delete_entry = delete(OutboxEntry).filter_by(study_id=study_id).returning(OutboxEntry.study_id)
            # A requeued study gets a new outbox entry when its job finishes.
            if session.scalar(delete_entry) and study and study.status not in PENDING_STATUSES:
                _schedule_deliveries(session, settings, study, build_payload)


def has_pending_delivery(settings: Settings) -> ColumnElement[bool]:
    """Return an SQL condition that is true if `Study` has an outbox entry or a pending delivery."""
    if not list_addresses(settings):
        return false()
    return exists().where(OutboxEntry.study_id == Study.id) | exists().where(
        Delivery.study_id == Study.id,
        Delivery.status == DeliveryStatus.PENDING,
        Delivery.destination.in_(list_addresses(settings)),
    )


def enqueue_deliveries(session: Session, result: ResultVersion, addresses: Iterable[str]) -> None:
    session.add_all(
        Delivery(study_id=result.study_id, result_id=result.id, destination=address, status=DeliveryStatus.PENDING)
        for address in addresses
    )


def finish_delivery(delivery: Delivery, status: DeliveryStatus, error: str | None) -> None:
    """Set a final `status` and revoke the lease, which stops a running attempt before its next object."""
    delivery.status, delivery.error = status, error
    delivery.lease, delivery.finished_at = None, get_utc_now()


def find_next_due_id(session: Session, settings: Settings, destination: str) -> int | None:
    """Return the ID of a due delivery. The query is read-only, so an idle gateway acquires no locks."""
    query = select(Delivery.id).where(Delivery.destination == destination, _is_due(settings))
    return session.scalar(query.order_by(Delivery.due_at).limit(1))


def lease_delivery(session: Session, settings: Settings, delivery_id: int) -> DeliveryLease | None:
    """Lease the delivery, or return None if another gateway has leased it or the study has changed."""
    token = uuid4().hex
    delivery = session.scalar(
        update(Delivery)
        .where(Delivery.id == delivery_id, _is_due(settings))
        .values(lease=token, attempts=Delivery.attempts + 1, due_at=compute_due_time(settings.lease_seconds))
        .returning(Delivery)
    )
    if delivery is None:
        return None
    if delivery.attempts > settings.delivery_attempts:
        # The last attempt was interrupted before it recorded its failure.
        delivery.attempts -= 1
        finish_delivery(delivery, DeliveryStatus.FAILED, "The gateway stopped during the last attempt.")
        return None
    result_directory = session.scalar(select(ResultVersion.directory).filter_by(id=delivery.result_id or 0))
    return DeliveryLease(delivery.id, token, result_directory, frozenset(delivery.stored_uids), delivery.notification)


def can_send(session: Session, settings: Settings, lease: DeliveryLease) -> bool:
    """Return whether `lease` is valid and the study has no new input. Check before sending each object."""
    return bool(session.scalar(select(exists().where(_has_lease(lease), _has_settled(settings)))))


def renew_lease(session: Session, settings: Settings, lease: DeliveryLease) -> None:
    session.execute(update(Delivery).where(_has_lease(lease)).values(due_at=compute_due_time(settings.lease_seconds)))


def record_stored_instance(session: Session, lease: DeliveryLease, sop_instance_uid: str) -> None:
    if delivery := _lock_leased_delivery(session, lease):
        delivery.stored_uids = [*delivery.stored_uids, sop_instance_uid]


def mark_delivered(session: Session, lease: DeliveryLease) -> None:
    if delivery := _lock_leased_delivery(session, lease):
        finish_delivery(delivery, DeliveryStatus.DELIVERED, None)


def fail_attempt(session: Session, settings: Settings, lease: DeliveryLease, error: str) -> None:
    """Schedule a retry with exponential backoff, or fail the delivery after `delivery_attempts`."""
    delivery = _lock_leased_delivery(session, lease)
    if delivery is None:
        return
    if delivery.attempts >= settings.delivery_attempts:
        finish_delivery(delivery, DeliveryStatus.FAILED, error)
        return
    backoff_s = settings.delivery_retry_seconds * 2 ** min(delivery.attempts - 1, 32)
    delay_s = min(backoff_s, max(MAX_BACKOFF_S, settings.delivery_retry_seconds))
    delivery.lease, delivery.error = None, error
    delivery.due_at = compute_due_time(delay_s)


def requeue_delivery(session: Session, lease: DeliveryLease) -> None:
    """Release `lease` without counting the attempt, after an interruption by the gateway."""
    if delivery := _lock_leased_delivery(session, lease):
        delivery.lease, delivery.due_at = None, get_utc_now()
        delivery.attempts -= 1


def _find_current_result(session: Session, study: Study) -> ResultVersion | None:
    return session.scalar(select(ResultVersion).filter_by(study_id=study.id, version=study.version or 0))


def _schedule_deliveries(session: Session, settings: Settings, study: Study, build_payload: PayloadBuilder) -> None:
    result = _find_current_result(session, study)
    if result:
        conditions = (Delivery.result_id == result.id, Delivery.status != DeliveryStatus.DROPPED)
        enqueued_addresses = session.scalars(select(Delivery.destination).where(*conditions)).all()
        addresses = [destination.address for destination in settings.destinations]
        enqueue_deliveries(session, result, [address for address in addresses if address not in enqueued_addresses])
    if settings.webhook_url:
        session.add(
            Delivery(
                study_id=study.id,
                result_id=result.id if result else None,
                destination=WEBHOOK_ADDRESS,
                status=DeliveryStatus.PENDING,
                notification=build_payload(study, result),
            )
        )


def _has_lease(lease: DeliveryLease) -> ColumnElement[bool]:
    return and_(Delivery.id == lease.delivery_id, Delivery.lease == lease.token)


def _lock_leased_delivery(session: Session, lease: DeliveryLease) -> Delivery | None:
    return session.scalar(select(Delivery).where(_has_lease(lease)).with_for_update())


def _is_due(settings: Settings) -> ColumnElement[bool]:
    is_pending = Delivery.status == DeliveryStatus.PENDING
    return and_(is_pending, Delivery.due_at <= get_utc_now(), _has_settled(settings))


def _has_settled(settings: Settings) -> ColumnElement[bool]:
    cutoff = get_utc_now() - timedelta(seconds=settings.settle_seconds)
    return (
        exists()
        .where(
            Study.id == Delivery.study_id,
            Study.status.not_in(PENDING_STATUSES),
            or_(Study.last_sent_at.is_(None), Study.last_sent_at <= cutoff),
        )
        .correlate(Delivery)
    )


def _describe_outcome(study: Study) -> str:
    if study.status is Status.DONE:
        return f"the study is done, at version {study.version}"
    return f"the study's status became {study.status}"
