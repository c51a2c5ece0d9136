"""The uvicorn server, with timeouts for idle connections and for graceful shutdown."""

import asyncio
import math
import socket
import ssl

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from app.application import create_app
from app.context import AppContext
from prostate_cad.errors import UserError


class HttpServer(uvicorn.Server):
    """A uvicorn server that binds its port on construction."""

    def __init__(self, context: AppContext) -> None:
        settings = context.settings

        class ConfiguredProtocol(_HeaderTimeoutProtocol):
            idle_timeout_s = settings.idle_seconds

        config = uvicorn.Config(
            create_app(context),
            http=ConfiguredProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # Query strings can contain patient identifiers.
            server_header=False,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            timeout_graceful_shutdown=math.ceil(settings.drain_seconds),
        )
        try:
            config.load()
        except ssl.SSLError as error:
            raise UserError(f"The PROSTATE_CAD_TLS_* files cannot be used: {error}") from error
        super().__init__(config)
        self._context = context
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        self._socket = socket.create_server(
            (settings.host, settings.http_port),
            family=family,
            backlog=config.backlog,
            dualstack_ipv6=settings.host == "::",
        )
        # Accepted connections inherit TCP_NODELAY. asyncio sets it only on sockets that it binds.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @property
    def url(self) -> str:
        host, port = self._socket.getsockname()[:2]
        scheme = "https" if self.config.is_ssl else "http"
        return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"

    def serve_until_signalled(self) -> None:
        """Serve until a signal arrives, complete in-flight requests, then re-raise the signal."""
        self.run([self._socket])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._context.stop_event.set()
        await super().shutdown(sockets)


class _HeaderTimeoutProtocol(H11Protocol):
    """HTTP/1.1 with the header timeout that uvicorn lacks: idle connections close after 1 to 2 `idle_timeout_s`."""

    idle_timeout_s: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self.idle_timeout_s, self._close_if_idle, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self, last_completed_cycle: object) -> None:
        if self.cycle is last_completed_cycle:
            self.transport.abort()
        else:
            completed_cycle = self.cycle if self.cycle.response_complete else None
            self._timer = self.loop.call_later(self.idle_timeout_s, self._close_if_idle, completed_cycle)
