"""Sequential and parallel iteration with progress reporting."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import TypeVar

from prostate_cad.concurrency.parallel import get_compute_thread_count, map_in_threads

ProgressCallback = Callable[[str, int, int], None]
"""A callback that receives the task name, the completed step count and the total step count."""

T = TypeVar("T")
R = TypeVar("R")
_MAX_THREADS = 4
"""Each thread may load a complete study, and training must fit in 8 GiB."""


def ignore_progress(task: str, completed_count: int, total_count: int) -> None:
    """Discard the progress update."""


def track_progress(items: Sequence[T], task: str, on_progress: ProgressCallback) -> Iterator[T]:
    for completed_count, item in enumerate(items):
        on_progress(task, completed_count, len(items))
        yield item
    on_progress(task, len(items), len(items))


def map_with_progress(
    function: Callable[[T], R], items: Sequence[T], task: str = "", on_progress: ProgressCallback = ignore_progress
) -> list[R]:
    """Apply `function` in threads and return the results in order. An error or interrupt cancels pending items."""
    thread_count = min(get_compute_thread_count(), _MAX_THREADS)
    with closing(map_in_threads(function, items, thread_count)) as results:
        return [next(results) for _ in track_progress(items, task, on_progress)]
