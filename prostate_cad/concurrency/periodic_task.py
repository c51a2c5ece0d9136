"""A background thread that calls a function at a fixed interval."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from prostate_cad.errors import format_error_for_log

logger = logging.getLogger(__name__)


class PeriodicTask:
    """A thread that waits `interval_s` between calls of `run_task`, and continues after errors."""

    def __init__(
        self, name: str, run_task: Callable[[], object], interval_s: float, initial_delay_s: float = 0
    ) -> None:
        self._run_task = run_task
        self._interval_s = interval_s
        self._initial_delay_s = initial_delay_s
        self._wake_event = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run_loop, name=name, daemon=True)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout_s: float | None = None) -> None:
        """Prevent further calls, and wait up to `timeout_s` for a call in progress."""
        self._is_stopping = True
        self.wake()
        self._thread.join(timeout_s)

    def wake(self) -> None:
        """End the current or the next interval early."""
        self._wake_event.set()

    def _run_loop(self) -> None:
        task_name, is_failing = self._thread.name, False
        self._wait_for_wake_event(self._initial_delay_s)
        while not self._is_stopping:
            try:
                self._run_task()
            except Exception as error:
                if not is_failing:
                    detail = format_error_for_log(error)
                    logger.error("The %s failed and will be retried: %s", task_name, detail)
                is_failing = True
            else:
                if is_failing:
                    logger.info("The %s has recovered.", task_name)
                is_failing = False
            self._wait_for_wake_event(self._interval_s)

    def _wait_for_wake_event(self, timeout_s: float) -> None:
        self._wake_event.wait(timeout_s)
        self._wake_event.clear()
