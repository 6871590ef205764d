"""The threads and the memory that a computation may use."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller finds it)
from threadpoolctl import ThreadpoolController

from sparsemme.errors import TooLargeError

Item = TypeVar("Item")
Result = TypeVar("Result")

WORTH_A_THREAD = 100_000  # elements; handing over less work costs more than doing it

# Until it has freed one block this large, glibc returns each temporary array to the system, and
# the page faults then take a third of a mid-sized fit. The block is never touched.
np.empty(31 << 20, np.uint8)

_threads: ContextVar[int] = ContextVar("threads", default=0)
_memory: ContextVar[float] = ContextVar("memory", default=0.0)


def thread_count() -> int:
    """The threads allowed here: the caller's limit, else the cores this process may run on."""
    if _threads.get():
        return _threads.get()
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Process:
    """What all fits of one process share: a thread pool, and the BLAS settings to restore."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.pool = ThreadPoolExecutor(64, "sparsemme", lambda: _threads.set(1))
        self.lock = threading.Lock()
        self.users = 0
        self.saved: list[int] = []


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.reset)


@cache
def _blas() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_blas(counts: Iterable[int]) -> None:
    for library, count in zip(_blas(), counts, strict=True):
        # From 3.8, threadpoolctl ignores every thread but the first that set OpenBLAS's count.
        release = getattr(library, "clear_controlling_thread", lambda force: None)
        release(force=True)
        library.set_num_threads(count)
        release(force=True)


@contextmanager
def limits(threads: int | None = None, memory: float | None = None) -> Iterator[None]:
    """Run within these limits, with BLAS on one thread except inside `wide`."""
    tokens = _threads.set(threads or _threads.get()), _memory.set(memory or _memory.get())
    with _process.lock:
        _process.users += 1
        if _process.users == 1:
            _process.saved = [library.num_threads for library in _blas()]
            _set_blas(1 for _ in _blas())
    try:
        yield
    finally:
        _threads.reset(tokens[0])
        _memory.reset(tokens[1])
        with _process.lock:
            _process.users -= 1
            if _process.users == 0:
                _set_blas(_process.saved)


def wide(task: Callable[[], Result], flops: float) -> Result:
    """Run a dense task, on every allowed BLAS thread if it is large.

    It then runs off the calling thread, which stays free to take Ctrl-C.
    """
    if flops < 4e8:
        return task()
    with limits():
        _set_blas(min(saved, thread_count()) for saved in _process.saved)
        try:
            return _process.pool.submit(task).result()
        finally:
            _set_blas(1 for _ in _blas())


def in_parallel(task: Callable[[Item], Result], items: Iterable[Item], size: float) -> list[Result]:
    """`task` of each item, in order. `size` is about how many elements they touch in all."""
    todo = list(items)
    if size < WORTH_A_THREAD or (workers := min(thread_count(), len(todo))) <= 1:
        return list(map(task, todo))
    queue = list(enumerate(todo))[::-1]
    results: dict[int, Result] = {}

    def drain() -> None:
        _threads.set(1)
        while True:
            try:
                index, item = queue.pop()
            except IndexError:
                return
            results[index] = task(item)

    helpers = [_process.pool.submit(copy_context().run, drain) for _ in range(workers - 1)]
    try:
        copy_context().run(drain)
    finally:
        queue.clear()
        wait(helpers)
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(todo))]


def spans(count: int, pieces: int) -> list[tuple[int, int]]:
    """0..count cut into at most `pieces` ranges of about equal length."""
    step = max(1, -(-count // pieces))
    return [(low, min(low + step, count)) for low in range(0, count, step)]


@cache
def _machine_memory() -> float:
    import psutil

    cgroup = Path("/sys/fs/cgroup/memory.max")
    quota = cgroup.read_text().strip() if cgroup.exists() else ""
    return min(float(psutil.virtual_memory().total), float(quota) if quota.isdigit() else 1e30)


def memory_limit() -> float:
    """Bytes that one allocation step may take: the caller's limit, else 80% of the machine."""
    return _memory.get() or 0.8 * _machine_memory()


def reserve(size: float, what: str, remedy: str = "") -> None:
    """Refuse, before it is allocated, work that needs `size` bytes and cannot have them."""
    if (_memory.get() or size > 1e8) and size > memory_limit():
        raise TooLargeError(
            f"{what} would need {_bytes(size)} of memory, and the limit is "
            f"{_bytes(memory_limit())}" + (f"; {remedy}" if remedy else "")
        )


def _bytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
