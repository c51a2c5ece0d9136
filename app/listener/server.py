"""The storage SCP server: connection handling, the association limit and graceful shutdown."""

import logging
import socket
import ssl
import threading
import time
from contextlib import suppress
from typing import Any, Self

from prometheus_client import Counter
from pynetdicom import AE
from pynetdicom.presentation import PresentationContext

from app.listener.allowlist import build_allowlist
from app.listener.dimse import StreamingDimseProvider
from app.listener.presentation_contexts import select_contexts
from app.pynetdicom_adapter import ScpHandler, ScpServer
from prostate_cad.errors import UserError
from prostate_cad.service.access.audit import Actor
from prostate_cad.service.ingestion.service import IngestionService, Transfer
from prostate_cad.settings import Settings

logger = logging.getLogger(__name__)

REJECTION_COUNTER = Counter("prostate_cad_associations_rejected", "Rejected associations.", ["reason"])

# Result, source and reason of an A-ASSOCIATE-RJ, PS3.8 section 9.3.4.
_CALLING_AE_TITLE_NOT_RECOGNIZED = (1, 1, 3)
_LOCAL_LIMIT_EXCEEDED = (2, 3, 2)
# Timeout for the A-ASSOCIATE-RQ. Until then, a connection does not count towards max_associations.
ASSOCIATION_REQUEST_TIMEOUT_S = 10
# An association idle for this long is closed at shutdown, or to admit a new one at the limit.
IDLE_THRESHOLD_S = 5
_POLL_INTERVAL_S = 0.2


class ConnectionHandler(ScpHandler):
    server: "StorageScp"
    request: socket.socket

    def setup(self) -> None:
        self._transfer = Transfer(Actor("", self.client_address[0]), is_incremental=True)

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.server.tls_context and not self._start_tls(self.server.tls_context):
            return
        self._channel = self.create_channel(self.server.request_timeout_s, self.server.settings.idle_seconds)
        self._dimse_provider = StreamingDimseProvider(self._channel, self.server.ingestion, self._transfer)
        try:
            self._channel.run_association(self._handle_association_request, self._dimse_provider.receive_fragments)
        finally:
            self._dimse_provider.delete_spool()

    def finish(self) -> None:
        try:
            self.request.close()
            self.server.ingestion.finish_transfer(self._transfer)
        finally:
            self.server.unregister_connection(self)

    @property
    def idle_s(self) -> float:
        return self._dimse_provider.idle_s

    def close_socket(self) -> None:
        """Shut down the socket from any thread. The connection's thread then reads EOF."""
        with suppress(OSError):
            socket.socket.shutdown(self.request, socket.SHUT_RDWR)  # Bypass the TLS layer, if any.

    def _start_tls(self, context: ssl.SSLContext) -> bool:
        """Run the TLS handshake here: in pynetdicom's accept loop, one slow peer would block all connections."""
        self.request.settimeout(self.server.request_timeout_s)
        try:
            self.request = context.wrap_socket(self.request, server_side=True)
        except OSError as error:
            REJECTION_COUNTER.labels("tls").inc()
            logger.warning("The TLS handshake with %s failed: %s", self.client_address[0], error)
            return False
        return True

    def _handle_association_request(self, calling_ae_title: str, proposed_contexts: list[PresentationContext]) -> None:
        """Accept or reject the association. pynetdicom ignores exceptions here, so contexts are enabled last."""
        calling_ae = self._transfer.sender = Actor(calling_ae_title.strip(), self.client_address[0])
        if not self.server.is_allowed(calling_ae):
            logger.warning("Rejected %s: not in PROSTATE_CAD_ALLOWED_CALLERS", calling_ae)
            self._reject_association("caller_not_allowed", _CALLING_AE_TITLE_NOT_RECOGNIZED)
        elif not self.server.register_connection(self):
            max_associations = self.server.settings.max_associations
            logger.warning("Rejected %s: at the limit of %d associations", calling_ae, max_associations)
            self._reject_association("too_many_associations", _LOCAL_LIMIT_EXCEEDED)
        else:
            self._channel.accept_association(select_contexts(proposed_contexts))

    def _reject_association(self, metric_label: str, result_source_reason: tuple[int, int, int]) -> None:
        REJECTION_COUNTER.labels(metric_label).inc()
        self._channel.reject_association(result_source_reason)


class StorageScp(ScpServer):
    """An SCP that binds its port on construction, and serves for the duration of its `with` block."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, settings: Settings, ingestion: IngestionService) -> None:
        self.settings = settings
        self.ingestion = ingestion
        self.tls_context = _create_tls_context(settings)
        self.request_timeout_s = min(ASSOCIATION_REQUEST_TIMEOUT_S, settings.idle_seconds)
        self._allowlist = build_allowlist(settings)
        self._connections: set[ConnectionHandler] = set()
        self._connections_changed = threading.Condition()
        self._is_draining = False
        ae = AE(settings.ae_title)
        # Must exceed request_timeout_s: a request read after the ACSE timeout gets no response.
        ae.acse_timeout = self.request_timeout_s + 2
        ae.network_timeout = settings.idle_seconds
        super().__init__(ae, (settings.host, settings.dicom_port), ConnectionHandler)

    @property
    def port(self) -> int:
        return self.server_address[1]

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[_POLL_INTERVAL_S], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop accepting associations, and give active ones `drain_seconds` to finish."""
        self._is_draining = True
        self.shutdown()
        deadline = time.monotonic() + self.settings.drain_seconds
        with self._connections_changed:
            while self._connections:
                for connection in self._connections:
                    if connection.idle_s > IDLE_THRESHOLD_S or time.monotonic() > deadline:
                        connection.close_socket()
                self._connections_changed.wait(_POLL_INTERVAL_S)

    def is_allowed(self, calling_ae: Actor) -> bool:
        return any(entry.matches(calling_ae.name, calling_ae.address or "") for entry in self._allowlist)

    def register_connection(self, new_connection: ConnectionHandler) -> bool:
        with self._connections_changed:
            if self._is_draining:
                return False
            if len(self._connections) >= self.settings.max_associations:
                longest_idle_connection = max(self._connections, key=lambda connection: connection.idle_s)
                if longest_idle_connection.idle_s < IDLE_THRESHOLD_S:
                    return False
                self._connections.remove(longest_idle_connection)
                longest_idle_connection.close_socket()
            self._connections.add(new_connection)
            return True

    def unregister_connection(self, connection: ConnectionHandler) -> None:
        with self._connections_changed:
            self._connections.discard(connection)
            self._connections_changed.notify_all()

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.exception("Unhandled error in the connection from %s", client_address[0])


def _create_tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.dicom_tls_cert is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.dicom_tls_cert, settings.dicom_tls_key)
        if settings.dicom_tls_ca:
            context.load_verify_locations(settings.dicom_tls_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise UserError(f"The PROSTATE_CAD_DICOM_TLS_* files cannot be used: {error}") from error
    return context
