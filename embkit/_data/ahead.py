"""Working ahead in the background."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def ahead(items: Iterable[T]) -> Iterator[T]:
    """The same items, each made in a thread while the one before is in use."""
    source = iter(items)
    end = object()
    worker = ThreadPoolExecutor(1, "embkit")
    try:
        coming: Any = worker.submit(next, source, end)
        while (item := coming.result()) is not end:
            coming = worker.submit(next, source, end)
            yield item
            del item  # or it would stay in memory while we wait for the next
    finally:
        worker.shutdown(wait=False)
