from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from prostate_cad.concurrency import parallel
from prostate_cad.training.progress import map_with_progress


def test_map_with_progress_preserves_order_and_reports_every_step():
    updates = []
    squares = map_with_progress(lambda n: n * n, range(50), "Squares", lambda *update: updates.append(update))
    assert squares == [n * n for n in range(50)]
    assert updates == [("Squares", completed_count, 50) for completed_count in range(51)]


def test_map_with_progress_propagates_error():
    with pytest.raises(ZeroDivisionError):
        map_with_progress(lambda n: 1 / n, [2, 1, 0, 3])


def test_map_with_progress_cancels_pending_items_on_interrupt(monkeypatch):
    started_items, shutdown_event = [], Event()

    class SignallingExecutor(ThreadPoolExecutor):
        def shutdown(self, **options):
            super().shutdown(**options | {"wait": False})
            shutdown_event.set()
            super().shutdown()

    def raise_interrupt(_task, completed_count, _total_count):
        if completed_count:
            raise KeyboardInterrupt

    monkeypatch.setattr(parallel, "ThreadPoolExecutor", lambda _: SignallingExecutor(1))
    with pytest.raises(KeyboardInterrupt):
        map_with_progress(
            lambda n: started_items.append(n) or (n and shutdown_event.wait()), range(50), "Task", raise_interrupt
        )
    assert len(started_items) <= 2
