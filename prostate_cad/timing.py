"""Timing of named stages, with a callback for progress displays."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class StageTimer:
    def __init__(self, on_start: Callable[[str], object] = lambda stage_name: None) -> None:
        self.durations_s: dict[str, float] = {}
        self._on_start = on_start

    @contextmanager
    def __call__(self, stage_name: str) -> Iterator[None]:
        self._on_start(stage_name)
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.durations_s[stage_name] = self.durations_s.get(stage_name, 0.0) + time.perf_counter() - start_time
