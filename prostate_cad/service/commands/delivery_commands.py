"""Administrator commands that retry, cancel or repeat deliveries."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from prostate_cad.service.db.columns import get_utc_now
from prostate_cad.service.db.pagination import MAX_ID
from prostate_cad.service.db.tables import Delivery, Study
from prostate_cad.service.errors import ConflictError, NotFoundError
from prostate_cad.service.queries import delivery_queries
from prostate_cad.service.queries.delivery_queries import DeliverySummary, summarize_delivery
from prostate_cad.service.queries.results import find_result
from prostate_cad.service.queries.study_queries import find_study
from prostate_cad.service.queues import deliveries
from prostate_cad.service.queues.deliveries import OPEN_STATUSES, WEBHOOK_ADDRESS, DeliveryStatus
from prostate_cad.settings import Settings


def retry_delivery(session: Session, settings: Settings, delivery_id: int) -> DeliverySummary:
    """Schedule a pending or failed delivery immediately, and end its study's settle time."""
    delivery, study, version = _lock_open_delivery(session, delivery_id)
    if delivery.destination not in deliveries.list_addresses(settings):
        raise ConflictError(f"The destination of delivery {delivery_id} is no longer in the settings.")
    _schedule_immediately(delivery, study)
    return summarize_delivery(settings, delivery, study, version)


def cancel_delivery(session: Session, settings: Settings, delivery_id: int) -> DeliverySummary:
    delivery, study, version = _lock_open_delivery(session, delivery_id)
    deliveries.finish_delivery(delivery, DeliveryStatus.DROPPED, "Cancelled by an administrator.")
    return summarize_delivery(settings, delivery, study, version)


def resend_result(
    session: Session, settings: Settings, study_instance_uid: str, destination: str | None = None
) -> list[DeliverySummary]:
    """Enqueue all objects of the current result for `destination`, or for all destinations if None."""
    study = find_study(session, study_instance_uid, for_update=True)
    result = find_result(session, study_instance_uid)
    configured_addresses = [address for address in deliveries.list_addresses(settings) if address != WEBHOOK_ADDRESS]
    if not configured_addresses:
        raise ConflictError("No destination is configured: set PROSTATE_CAD_DESTINATIONS.")
    if destination is not None and destination not in configured_addresses:  # Not echoed: may contain a password.
        raise NotFoundError(
            f"There is no such destination. Configured destinations: {', '.join(configured_addresses)}."
        )
    requested_addresses = configured_addresses if destination is None else [destination]
    open_conditions = (
        Delivery.result_id == result.id,
        Delivery.destination.in_(requested_addresses),
        Delivery.status.in_(OPEN_STATUSES),
    )
    for delivery in session.scalars(select(Delivery).where(*open_conditions).with_for_update()):
        deliveries.finish_delivery(delivery, DeliveryStatus.DROPPED, "Sent again by an administrator.")
    deliveries.enqueue_deliveries(session, result, requested_addresses)
    study.last_sent_at = None
    query = delivery_queries.select_delivery_rows().where(*open_conditions).order_by(Delivery.id)
    return [summarize_delivery(settings, *row) for row in session.execute(query)]


def _schedule_immediately(delivery: Delivery, study: Study) -> None:
    study.last_sent_at = None
    if not delivery_queries.is_being_sent(delivery):
        delivery.status, delivery.due_at = DeliveryStatus.PENDING, get_utc_now()
        delivery.attempts, delivery.lease, delivery.finished_at = 0, None, None


def _lock_open_delivery(session: Session, delivery_id: int) -> tuple[Delivery, Study, int | None]:
    query = delivery_queries.select_delivery_rows().where(Delivery.id == delivery_id)
    row = session.execute(query).first() if 0 < delivery_id <= MAX_ID else None
    if row is None:
        raise NotFoundError(f"There is no delivery with ID {delivery_id}.")
    delivery, study, version = row
    find_study(session, study.study_instance_uid, for_update=True)
    session.refresh(delivery, with_for_update=True)
    if delivery.status not in OPEN_STATUSES:
        raise ConflictError(f"Delivery {delivery_id} already has the final status {delivery.status}.")
    return delivery, study, version
