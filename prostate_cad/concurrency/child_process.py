"""A child process that serves requests, and can hang or crash without affecting its parent.

The child is a new interpreter. A fork would inherit the parent's locks and database connections, and
multiprocessing's spawn would run the parent's script again unless the script has a `__main__` guard.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, TypeVar

RequestT = TypeVar("RequestT")
_POLL_INTERVAL_S = 0.2
_EXIT_TIMEOUT_S = 5


class ChildExitedError(Exception):
    """The child process exited before it sent a response."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code


class ChildProcess(Generic[RequestT]):
    """A process that runs the picklable function `target`, and exits when its parent does.

    `name` appears in the command line. With `start_new_session`, terminal signals are not received.
    """

    def __init__(self, name: str, target: Callable[[Connection], None], *, start_new_session: bool = False) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, name, str(child_connection.fileno())],
                stdin=subprocess.PIPE,  # Never written: end of file signals the parent's exit.
                pass_fds=[child_connection.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=start_new_session,
            )
        with suppress(ConnectionError):
            self._connection.send(target)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send_request(self, request: RequestT) -> None:
        with suppress(ConnectionError):  # `receive_response` reports the exit.
            self._connection.send(request)

    def receive_response(self, on_poll: Callable[[], object] = lambda: None) -> Any:
        """Return the next response or raise `ChildExitedError`. Kill the process if the periodic `on_poll` raises."""
        try:
            while not self._connection.poll(_POLL_INTERVAL_S):
                on_poll()
            with suppress(EOFError, OSError):
                return self._connection.recv()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_TIMEOUT_S)  # An immediate kill could hide the exit code.
        except BaseException:
            self.kill()
            raise
        self.kill()
        raise ChildExitedError(self._process.returncode)

    def kill(self) -> None:
        with self._connection, self._process:
            self._process.kill()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        parent_connection: Connection = Connection(int(sys.argv[-1]))
        parent_connection.recv()(parent_connection)
