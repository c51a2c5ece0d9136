import os
import signal
import subprocess
import sys
from functools import partial

import pytest

from prostate_cad.concurrency.child_process import ChildExitedError, ChildProcess
from tests.support.deployment import has_exited
from tests.support.servers import wait_until

SERVER_MODULE = """
import os, signal
def send_pid_and_block(connection):
    connection.send(os.getpid())
    signal.pause()
"""
# The script has no `__main__` guard, and exits without cleanup while the child process is blocked.
PARENT_SCRIPT = """
import os, sys
import prostate_cad.concurrency.periodic_task
from blocking_server import send_pid_and_block
from prostate_cad.concurrency.child_process import ChildProcess
assert not {"numpy", "sqlalchemy", "SimpleITK"} & sys.modules.keys()
child = ChildProcess("test", send_pid_and_block)
print(child.receive_response(), flush=True)
os._exit(0)
"""


def call_requested_functions(connection):
    while True:
        connection.send(connection.recv()())


@pytest.fixture
def child_process():
    process = ChildProcess("test", call_requested_functions)
    yield process
    process.kill()


def test_child_process_returns_responses_in_request_order(child_process):
    child_process.send_request(os.getppid)
    child_process.send_request(partial(bytes, 2**22))
    assert (child_process.receive_response(), child_process.receive_response()) == (os.getpid(), bytes(2**22))


def test_receive_response_raises_with_exit_code_when_child_exits(child_process):
    child_process.send_request(partial(os._exit, 3))
    with pytest.raises(ChildExitedError) as error_info:
        child_process.receive_response()
    assert error_info.value.exit_code == 3


def test_receive_response_kills_child_when_on_poll_raises(child_process):
    def raise_timeout():
        raise TimeoutError

    child_process.send_request(signal.pause)
    with pytest.raises(TimeoutError):
        child_process.receive_response(raise_timeout)
    assert not child_process.is_alive


def test_child_process_exits_with_parent_script(tmp_path):
    (tmp_path / "blocking_server.py").write_text(SERVER_MODULE)
    (tmp_path / "script.py").write_text(PARENT_SCRIPT)
    child_pid = int(subprocess.check_output([sys.executable, tmp_path / "script.py"], timeout=120))
    wait_until(lambda: has_exited(child_pid))
