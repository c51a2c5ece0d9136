"""Webhook notifications, signed so that the receiver can verify the sender and the timestamp."""

import base64
import hmac
import json
import time
from typing import Any
from uuid import uuid4

from app.delivery.transport import DeliveryError, format_status, open_http_client
from prostate_cad.service.db.tables import ResultVersion, Study
from prostate_cad.settings import Settings


def build_payload(study: Study, result: ResultVersion | None) -> dict[str, Any]:
    """Return the request body. It is stored with the delivery, so retries send the same bytes."""
    result_path = f"/api/v1/studies/{study.study_instance_uid}/result?version={study.version}"
    return {
        "id": uuid4().hex,
        "at": study.updated_at.isoformat(),
        "study_instance_uid": study.study_instance_uid,
        "accession": study.accession,
        "patient_id": study.patient_id,
        "status": study.status.value,
        "reason": study.reason,
        "version": study.version,
        "likelihood": result.likelihood if result else None,
        "result_path": result_path if result else None,
    }


def post_notification(notification: dict[str, Any], settings: Settings) -> None:
    assert settings.webhook_url is not None
    assert settings.webhook_secret is not None
    body = json.dumps(notification).encode()
    timestamp = str(int(time.time()))
    signed_content = f"{notification['id']}.{timestamp}.".encode() + body
    digest = hmac.digest(settings.webhook_secret.get_secret_value().encode(), signed_content, "sha256")
    headers = {
        "Content-Type": "application/json",
        "Webhook-Id": notification["id"],
        "Webhook-Timestamp": timestamp,
        "Webhook-Signature": f"v1,{base64.b64encode(digest).decode()}",
    }
    with (
        open_http_client(settings) as client,
        client.stream("POST", settings.webhook_url, content=body, headers=headers) as response,
    ):
        if not response.is_success:
            raise DeliveryError(f"The webhook responded with {format_status(response)}.")
