import threading
from unittest import mock

from sqlalchemy.exc import OperationalError

from prostate_cad.concurrency.periodic_task import PeriodicTask
from prostate_cad.errors import format_error_for_log


def test_periodic_task_continues_and_logs_once_after_consecutive_errors(caplog):
    recovery_event = threading.Event()
    errors = [ValueError("Doe^John")] * 3

    def raise_next_error():
        if errors:
            raise errors.pop()
        recovery_event.set()

    with PeriodicTask("cleanup", raise_next_error, interval_s=0.001):
        assert recovery_event.wait(120)
    assert caplog.text.count("The cleanup failed") == 1
    assert "Doe" not in caplog.text


def test_periodic_task_skips_action_when_stopped_during_initial_delay():
    action = mock.Mock()
    with PeriodicTask("cleanup", action, interval_s=0, initial_delay_s=3600):
        pass
    action.assert_not_called()


def test_stop_returns_after_timeout_when_action_blocks():
    barrier = threading.Barrier(2, timeout=120)
    task = PeriodicTask("cleanup", lambda: (barrier.wait(), barrier.wait()), interval_s=3600)
    task.start()
    barrier.wait()
    task.stop(timeout_s=0)
    barrier.wait()
    task.stop()


def test_format_error_for_log_omits_parameters_of_operational_error():
    error = OperationalError("INSERT", ["Doe^John"], TimeoutError("database is locked"))
    assert format_error_for_log(error) == "TimeoutError: database is locked"
