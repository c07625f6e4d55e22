"""A parallel map over forked processes.

A fork already has PyTorch, the options and the kernels, even those of a notebook. Workers only plan and
compile, so it does not matter whether the parent has started CUDA.
"""

import gc
import multiprocessing
import signal
import warnings
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any

from ..runtime.store import log

SILENCE_SECONDS = 120.0  # A fork can inherit a lock that another thread held, and then never answers.
_work: Callable[[int], Any]


def _start(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # The parent's garbage may hold CUDA objects, which cannot be destroyed here.
    gc.enable()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _run(index: int) -> Any:
    return _work(index)


@contextmanager
def _forking() -> Iterator[None]:
    """A server's ranks are often daemons, which `multiprocessing` would refuse children."""
    process, collecting = multiprocessing.current_process(), gc.isenabled()
    daemon, process.daemon = process.daemon, False
    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of forking beside threads.
            yield
    finally:
        process.daemon = daemon
        if collecting:
            gc.enable()


def _in_workers[Result](work: Callable[[int], Result], count: int, jobs: int) -> Iterator[tuple[int, Result]]:
    """Leaves out the tasks that fail."""
    others, workers, pending = set(multiprocessing.active_children()), set(), {}
    pool = futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"), _start, (work,))
    try:
        try:
            with _forking():
                pending = {pool.submit(_run, index): index for index in range(count)}
        finally:
            workers = set(multiprocessing.active_children()) - others
        while pending:
            done, _ = futures.wait(pending, SILENCE_SECONDS, futures.FIRST_COMPLETED)
            if not done:
                log.warning("no worker has answered for %.0f s; this process does their work", SILENCE_SECONDS)
                return
            for future in done:
                index = pending.pop(future)
                if error := future.exception():
                    log.debug("a worker failed, so this process will try: %r", error)
                else:
                    yield index, future.result()
    finally:
        for worker in workers:  # They are idle, stuck or no longer wanted.
            worker.kill()
        pool.shutdown()


def parallel[Result](work: Callable[[int], Result], count: int, jobs: int) -> Iterator[tuple[int, Result]]:
    """Yield `(i, work(i))` for each i below `count`, in any order.

    What the workers fail to do is done here, so an error comes with its own type and traceback.
    """
    left = set(range(count))
    if min(jobs, count) > 1:
        with suppress(OSError, futures.BrokenExecutor):  # No memory for a fork, or no semaphores.
            for index, result in _in_workers(work, count, min(jobs, count)):
                left.remove(index)
                yield index, result
    for index in sorted(left):
        yield index, work(index)
