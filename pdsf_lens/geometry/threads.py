"""Layers side by side on a CPU.

LAPACK barely uses a second core on matrices of a few hundred rows, so small problems run faster
with a layer per core than with all cores per layer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

# Past this, threads mostly wait for Python's interpreter lock.
MAX_THREADS = 8


def side_by_side(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map`, with torch's threads shared out between the items."""
    threads = torch.get_num_threads()
    workers = min(threads, len(items), MAX_THREADS)
    if workers < 2:
        yield from map(work, items)
        return
    share = (threads // workers,)
    try:
        with ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=share) as pool:
            yield from pool.map(work, items)
    finally:
        torch.set_num_threads(threads)  # the workers also changed the default for new threads


class lazy(Generic[R]):
    """`cached_property` without the lock that all instances share on Python 3.11."""

    def __init__(self, compute: Callable[[Any], R]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> R:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
