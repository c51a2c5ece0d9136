"""Routes for the delivery queue of results and webhook notifications."""

from collections.abc import Callable
from http import HTTPStatus

from fastapi import APIRouter
from sqlalchemy.orm import Session

from app.api.auth import Admin, Principal, Reader
from app.api.parameters import Cursor, Limit, QueryList
from prostate_cad.service.access import audit
from prostate_cad.service.commands import delivery_commands
from prostate_cad.service.db.pagination import PAGE_SIZE, Page
from prostate_cad.service.queries import delivery_queries
from prostate_cad.service.queries.delivery_queries import DeliverySummary
from prostate_cad.service.queues.deliveries import DeliveryStatus
from prostate_cad.settings import Settings

router = APIRouter(tags=["Deliveries"])


@router.get("/deliveries")
def list_deliveries(
    principal: Reader,
    status: QueryList[DeliveryStatus],
    study_instance_uid: str | None = None,
    cursor: Cursor = None,
    limit: Limit = PAGE_SIZE,
) -> Page[DeliverySummary]:
    with principal.audit_read("list_deliveries", study_instance_uid or None) as session:
        return delivery_queries.list_deliveries(
            session,
            principal.context.settings,
            study_instance_uid=study_instance_uid or None,
            statuses=status,
            cursor=cursor,
            limit=limit,
        )


@router.post("/deliveries/{delivery_id}/retry", status_code=HTTPStatus.ACCEPTED)
def retry_delivery(principal: Admin, delivery_id: int) -> DeliverySummary:
    """Attempt a pending or failed delivery now, without waiting for the study's settle period."""
    return _update_delivery(principal, "retry_delivery", delivery_commands.retry_delivery, delivery_id)


@router.post("/deliveries/{delivery_id}/cancel")
def cancel_delivery(principal: Admin, delivery_id: int) -> DeliverySummary:
    return _update_delivery(principal, "cancel_delivery", delivery_commands.cancel_delivery, delivery_id)


# `name` sets the public OpenAPI operation ID.
@router.post("/studies/{study_instance_uid}/send", name="send_again", status_code=HTTPStatus.ACCEPTED)
def resend_result(principal: Admin, study_instance_uid: str, destination: str | None = None) -> list[DeliverySummary]:
    """Send the current result now, to every configured destination or only to `destination`."""
    with principal.audit_write("send_again", study_instance_uid) as session:
        return delivery_commands.resend_result(session, principal.context.settings, study_instance_uid, destination)


def _update_delivery(
    principal: Principal,
    action_name: str,
    run_command: Callable[[Session, Settings, int], DeliverySummary],
    delivery_id: int,
) -> DeliverySummary:
    with principal.context.database.write() as session:
        delivery = run_command(session, principal.context.settings, delivery_id)
        audit.record_action(session, principal.actor, action_name, delivery.study_instance_uid)
    return delivery
