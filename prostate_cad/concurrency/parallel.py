"""A parallel map over a thread pool."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def get_compute_thread_count() -> int:
    """Return ITK's thread count, the one setting that limits all image processing."""
    import SimpleITK as sitk  # Slow to import, and not needed for I/O-bound maps.

    return int(sitk.ProcessObject.GetGlobalDefaultNumberOfThreads())


def map_in_threads(
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> Generator[R, None, None]:
    """Yield `function(item)` in order. `thread_count` defaults to `get_compute_thread_count()`.

    An exception, or closing the generator, cancels the items that have not started.
    """
    pool = ThreadPoolExecutor(thread_count or get_compute_thread_count())
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
