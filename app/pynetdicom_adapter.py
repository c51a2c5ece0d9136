"""The only module that depends on pynetdicom's internals. Review it when upgrading pynetdicom."""

import logging
import selectors
import socket
import time
from collections.abc import Callable, Iterable
from socketserver import BaseServer
from typing import Any, cast

from pynetdicom import AE, _config, evt
from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.pdu import P_DATA_TF
from pynetdicom.pdu_primitives import A_ASSOCIATE, P_DATA
from pynetdicom.presentation import PresentationContext
from pynetdicom.transport import AssociationSocket, RequestHandler, ThreadedAssociationServer

logger = logging.getLogger(__name__)

MAX_PDU_BYTES = 2**20
# Some senders exclude PDU headers from the size, so the hard limit exceeds the negotiated one.
_PDU_HARD_LIMIT_BYTES = 2 * MAX_PDU_BYTES
_READ_SIZE_BYTES = 2**18
# Maximum interval between checks of pynetdicom's timers.
_POLL_TIMEOUT_S = 0.5
# States of the upper layer, PS3.8 section 9.2.1.
_STATE_AWAITING_REQUEST, _STATE_DATA_TRANSFER = "Sta2", "Sta6"
_INVALID_PDU_EVENT = "Evt19"  # The state machine responds with an A-ABORT.


class ScpServer(ThreadedAssociationServer):
    """A threaded TCP server whose request handlers run their own associations."""

    def __init__(self, ae: AE, address: tuple[str, int], handler_class: type["ScpHandler"]) -> None:
        _config.LOG_HANDLER_LEVEL = "none"  # Otherwise each PDU is formatted, even if not logged.
        ae.maximum_pdu_size = MAX_PDU_BYTES
        super().__init__(ae, address, ae.ae_title, [], request_handler=handler_class)

    def shutdown(self) -> None:
        """Stop serving and close the socket. The inherited method works only after `AE.start_server`."""
        BaseServer.shutdown(self)
        self.server_close()

    def service_actions(self) -> None:
        """Skip pynetdicom's periodic garbage collection, which would stall every sender."""


class ScpHandler(RequestHandler):
    def create_channel(self, request_timeout_s: float, idle_timeout_s: float) -> "DimseChannel":
        association = self._create_association()
        connection = cast(socket.socket, self.request)
        dul = association.dul
        dul.socket = BlockingSocket(association, connection, request_timeout_s, idle_timeout_s)
        dul.event_queue.get()  # Both sockets have queued a connection event.
        dul.daemon = True
        association.dimse = DimseChannel(association)
        return association.dimse


class DimseChannel(DIMSEServiceProvider):
    """An incoming association that forwards message fragments instead of assembling them."""

    def run_association(
        self,
        on_request: Callable[[str, list[PresentationContext]], None],
        on_fragments: Callable[[Iterable[tuple[int, bytes]]], None],
    ) -> None:
        """Block until the association ends.

        `on_request` receives the calling AE title and the proposed presentation contexts.
        `on_fragments` receives each PDU's (context ID, fragment) pairs, in the reader thread.
        """

        def handle_request(_: evt.Event) -> None:
            request = cast(A_ASSOCIATE, self.assoc.requestor.primitive)
            on_request(request.calling_ae_title, request.presentation_context_definition_list)

        self._on_fragments = on_fragments
        self.assoc.bind(evt.EVT_REQUESTED, handle_request)
        try:
            self.assoc.run()
        finally:
            self.dul.kill_dul()
            self.dul.join()

    def accept_association(self, supported_contexts: list[PresentationContext]) -> None:
        self.assoc.acceptor.supported_contexts = supported_contexts

    def reject_association(self, result_source_reason: tuple[int, int, int]) -> None:
        self.assoc.acse.send_reject(*result_source_reason)
        self.assoc.kill()

    def abort_association(self) -> None:
        self.dul.event_queue.put(_INVALID_PDU_EVENT)

    def get_transfer_syntax(self, context_id: int) -> str | None:
        """Return None if the presentation context `context_id` was not accepted."""
        context = self.assoc._accepted_cx.get(context_id)
        return context.transfer_syntax[0] if context else None

    def send_fragment(self, context_id: int, fragment: bytes) -> None:
        """Write `fragment` to the socket immediately, bypassing pynetdicom's send queue."""
        primitive = P_DATA()
        primitive.presentation_data_value_list.append((context_id, fragment))
        self.dul._send(P_DATA_TF(primitive))

    def receive_primitive(self, primitive: P_DATA) -> None:
        self._on_fragments(primitive.presentation_data_value_list)

    def get_msg(self, block: bool = False) -> tuple[None, None]:
        """Wait up to `_POLL_TIMEOUT_S` for a release or an abort, the association thread's only events."""
        primitives = self.dul.to_user_queue
        with primitives.not_empty:
            primitives.not_empty.wait_for(lambda: primitives.queue, _POLL_TIMEOUT_S)
        return None, None


class BlockingSocket(AssociationSocket):
    """A socket that blocks, with a timeout, instead of polling."""

    def __init__(
        self, association: Association, connection: socket.socket, request_timeout_s: float, idle_timeout_s: float
    ) -> None:
        """Apply `request_timeout_s` to the A-ASSOCIATE-RQ, and `idle_timeout_s` to each later PDU."""
        super().__init__(association, client_socket=connection)
        self._connection = connection
        self._request_deadline = time.monotonic() + request_timeout_s
        self._idle_timeout_s = idle_timeout_s
        self._buffer = bytearray()
        self._selector = selectors.PollSelector()
        self._selector.register(connection, selectors.EVENT_READ)

    @property
    def ready(self) -> bool:
        state = self.assoc.dul.state_machine.current_state
        # Do not block while a PDU is due to be sent or a received PDU is unprocessed.
        if state not in (_STATE_AWAITING_REQUEST, _STATE_DATA_TRANSFER) or not self.event_queue.empty():
            return False
        return bool(self._buffer or self._selector.select(_POLL_TIMEOUT_S))

    def recv(self, nr_bytes: int) -> bytearray:
        """Read `nr_bytes` bytes. A short read makes pynetdicom close the connection."""
        if nr_bytes > _PDU_HARD_LIMIT_BYTES:
            logger.warning("Closing a connection that announced a PDU of %d bytes", nr_bytes)
            return bytearray()
        is_awaiting_request = self.assoc.dul.state_machine.current_state == _STATE_AWAITING_REQUEST
        deadline = self._request_deadline if is_awaiting_request else time.monotonic() + self._idle_timeout_s
        while len(self._buffer) < nr_bytes and (chunk := self._read_chunk(deadline)):
            self._buffer += chunk
        data = self._buffer[:nr_bytes]
        del self._buffer[:nr_bytes]
        return data

    def _read_chunk(self, deadline: float) -> bytes:
        if (remaining_s := deadline - time.monotonic()) <= 0:
            return b""
        try:
            # A sender that uses Nagle's algorithm waits for the TCP ACK, which Linux would delay by
            # 40 ms per image. TCP_QUICKACK is not persistent, so set it before each read.
            if hasattr(socket, "TCP_QUICKACK"):
                self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            self._connection.settimeout(remaining_s)
            return self._connection.recv(_READ_SIZE_BYTES)
        except OSError:
            return b""


class _ResponseOnlyProvider(DIMSEServiceProvider):
    def get_msg(self, block: bool = False) -> Any:
        """Return messages only to blocking calls, which come from the requesting thread."""
        return super().get_msg(block) if block else (None, None)


def protect_responses(association: Association) -> None:
    """Work around two pynetdicom races. Call directly after `associate`, and only if the peer sends no requests."""
    # The association thread polls the response queue. If that thread is not paused during a request,
    # it drops the response as unexpected, and the request times out.
    association.dimse = _ResponseOnlyProvider(association)
    # If a rejection closes the connection early, pynetdicom reports a connection failure instead.
    pending_pdu = association.dul.peek_next_pdu()
    if isinstance(pending_pdu, A_ASSOCIATE) and pending_pdu.result:
        association.acceptor.primitive, association.is_rejected = pending_pdu, True


def configure_scu_socket(event: evt.Event, timeout_s: float) -> None:
    """Handle EVT_CONN_OPEN. Without `timeout_s`, a peer that stops reading or writing blocks the thread forever."""
    connection: Any = cast(AssociationSocket, event.assoc.dul.socket).socket
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.settimeout(timeout_s)
