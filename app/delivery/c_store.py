"""The C-STORE and C-ECHO SCU."""

import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, build_context, evt
from pynetdicom.association import Association
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, STORAGE_SERVICE_CLASS_STATUS, code_to_category

from app.delivery.transport import DeliveryError, InstanceRejectedError, OutboundInstance, create_tls_context
from app.pynetdicom_adapter import configure_scu_socket, protect_responses
from prostate_cad.destinations import DicomDestination
from prostate_cad.settings import Settings

_ABORTED_MESSAGE = "The destination aborted the association or timed out."


@contextmanager
def open_connection(
    destination: DicomDestination, settings: Settings, instances: Sequence[OutboundInstance]
) -> Iterator[Callable[[OutboundInstance], None]]:
    """Open one association and yield a function that stores an instance or raises DeliveryError."""
    sop_classes = dict.fromkeys(instance.sop_class_uid for instance in instances)
    with _open_association(destination, settings, sop_classes) as association:
        yield partial(_store_instance, association)


def check_connection(destination: DicomDestination, settings: Settings) -> None:
    with _open_association(destination, settings, [Verification]) as association:
        if (status := association.send_c_echo().get("Status")) != 0:
            raise DeliveryError(f"The destination did not return a success status for C-ECHO; got {status}.")


def _store_instance(association: Association, instance: OutboundInstance) -> None:
    accepted_classes = {context.abstract_syntax for context in association.accepted_contexts}
    if instance.sop_class_uid not in accepted_classes:
        raise InstanceRejectedError(_format_rejected_classes_error([instance.sop_class_uid]))
    try:
        status = association.send_c_store(instance.path).get("Status")
    except RuntimeError as error:  # The association ended after the previous instance.
        raise DeliveryError(_ABORTED_MESSAGE) from error
    if status is None:
        raise DeliveryError(_ABORTED_MESSAGE)
    if code_to_category(status) not in (STATUS_SUCCESS, STATUS_WARNING):
        _, description = STORAGE_SERVICE_CLASS_STATUS.get(status, ("", "Failure"))
        raise InstanceRejectedError(f"{instance.sop_class_uid.name} failed with status 0x{status:04X} ({description}).")


@contextmanager
def _open_association(
    destination: DicomDestination, settings: Settings, sop_classes: Iterable[UID]
) -> Iterator[Association]:
    timeout_s = settings.delivery_timeout_seconds
    ae = AE(settings.ae_title)
    ae.connection_timeout = ae.acse_timeout = timeout_s
    ae.dimse_timeout = ae.network_timeout = timeout_s
    transfer_syntaxes = [ExplicitVRLittleEndian, ImplicitVRLittleEndian]
    try:
        association = ae.associate(
            destination.host,
            destination.port,
            [build_context(sop_class, list(transfer_syntaxes)) for sop_class in sop_classes],
            destination.ae_title,
            tls_args=(create_tls_context(settings), destination.host) if destination.uses_tls else None,
            evt_handlers=[(evt.EVT_CONN_OPEN, configure_scu_socket, [timeout_s])],
        )
    except OSError as error:
        raise DeliveryError(f"The destination cannot be reached: {error}") from error
    protect_responses(association)
    if not association.is_established:
        raise DeliveryError(_diagnose_association_failure(association, destination, settings))
    try:
        yield association
    finally:
        association.release()


def _diagnose_association_failure(association: Association, destination: DicomDestination, settings: Settings) -> str:
    if association.is_rejected and (response := association.acceptor.primitive):
        return (
            f"The destination rejected the association from {settings.ae_title} to "
            f"{destination.ae_title}: {response.reason_str}."
        )
    if association.rejected_contexts:
        return _format_rejected_classes_error(
            UID(context.abstract_syntax or "") for context in association.rejected_contexts
        )
    # pynetdicom only logs the connection error, so reconnect to obtain it.
    address = (destination.host, destination.port)
    try:
        with socket.create_connection(address, settings.delivery_timeout_seconds) as connection:
            if destination.uses_tls:
                create_tls_context(settings).wrap_socket(connection, server_hostname=destination.host).close()
    except OSError as error:
        return f"The destination cannot be reached: {error}"
    return (
        "The destination accepted the TCP connection but no association was established. "
        "Check its port, its TLS and client certificate requirements, and its allowlist."
    )


def _format_rejected_classes_error(sop_classes: Iterable[UID]) -> str:
    return f"The destination does not accept {', '.join(uid.name for uid in sop_classes)}."
