"""The STOW-RS client (DICOM PS3.18, section 10.5). Each instance has a separate request and response status."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from uuid import uuid4

import httpx

from app.delivery import transport
from prostate_cad.destinations import DicomWebDestination
from prostate_cad.settings import Settings

_FAILED_SOP_SEQUENCE = "00081198"
_REJECTION_STATUS_CODES = (400, 409, 413, 415)


@contextmanager
def open_connection(
    destination: DicomWebDestination, settings: Settings
) -> Iterator[Callable[[transport.OutboundInstance], None]]:
    """Yield a function that stores an instance or raises DeliveryError."""
    with _open_client(destination, settings) as client:
        yield partial(_store_instance, client)


def check_connection(destination: DicomWebDestination, settings: Settings) -> None:
    """Search for a nonexistent study, because DICOMweb has no equivalent of C-ECHO."""
    with _open_client(destination, settings) as client:
        response = client.get("studies", params={"StudyInstanceUID": "2.25.0"})
    # A store-only server responds to GET with 405.
    if not response.is_success and response.status_code != httpx.codes.METHOD_NOT_ALLOWED:
        raise transport.DeliveryError(
            f"The destination responded to a QIDO-RS search with {transport.format_status(response)}."
        )


@contextmanager
def _open_client(destination: DicomWebDestination, settings: Settings) -> Iterator[httpx.Client]:
    with transport.open_http_client(settings) as client:
        client.base_url = httpx.URL(destination.address)
        client.headers["Accept"] = "application/dicom+json"
        if destination.credentials:
            client.auth = httpx.BasicAuth(*destination.credentials)
        if destination.token:
            client.headers["Authorization"] = f"Bearer {destination.token}"
        yield client


def _store_instance(client: httpx.Client, instance: transport.OutboundInstance) -> None:
    boundary = uuid4().hex
    part_header = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
    response = client.post(
        "studies",
        content=part_header + instance.path.read_bytes() + f"\r\n--{boundary}--\r\n".encode(),
        headers={"Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'},
    )
    if not response.is_success and response.status_code not in _REJECTION_STATUS_CODES:
        raise transport.DeliveryError(f"The destination responded with {transport.format_status(response)}.")
    if not (response.is_success and _is_storage_confirmed(response, instance)):
        raise transport.InstanceRejectedError(
            f"{instance.sop_class_uid.name} was not stored ({transport.format_status(response)})."
        )


def _is_storage_confirmed(response: httpx.Response, instance: transport.OutboundInstance) -> bool:
    """Return whether the body confirms storage: a 2xx response can list a failed instance or be a login page."""
    if not response.content:
        return response.status_code != httpx.codes.ACCEPTED
    try:
        has_failed = bool(response.json().get(_FAILED_SOP_SEQUENCE, {}).get("Value"))
    except (ValueError, AttributeError):  # Some servers return XML regardless of the Accept header.
        has_failed = response.status_code != httpx.codes.OK
    return not has_failed and instance.sop_instance_uid in response.text
