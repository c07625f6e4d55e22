"""Cases that take long to compile, each in a process of its own. They compile together, and are timed in turn.

Filling the disk caches first would not do: `torch.compile` traces for seconds even when they hit.
"""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import torch
from tqdm import tqdm

from .case import Case, Result
from .timing import Run, describe

PATIENCE_SECONDS, EXIT_SECONDS = 900, 5


def time_rivals(run: Run) -> None:
    assert run.contest.timer
    run.time(run.contest.timer)


def _serve(case: Case, device: str, finish: Callable[[Run], None], parent: Connection) -> None:
    """Sends the result twice: when the rivals are checked, and when they are timed."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The cores are taken by the other cases.
    torch.set_num_threads(1)
    result, run = Result(case.label, case.group), None
    try:
        run = Run(case.contest(device), result)
        torch.cuda.empty_cache()
    except Exception as error:
        result.errors.append(describe(error))
    parent.send(result)
    parent.recv()
    try:
        if run and run.rivals:
            finish(run)
    except Exception as error:
        result.errors.append(describe(error))
    parent.send(result)
    parent.poll(None)  # Leaving now would disturb the case that is timed next.


class _Worker:
    def __init__(self, case: Case, device: str, finish: Callable[[Run], None]) -> None:
        context = multiprocessing.get_context("spawn")
        self.result, self.failed = Result(case.label, case.group), False
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(case, device, finish, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def receive(self, deadline: float) -> None:
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                self.result = self.pipe.recv()
                return
        self.failed = True
        self.stop(time.monotonic() + EXIT_SECONDS)
        self.result.errors.append(f"its process died or hung; the status is {self.process.exitcode}")

    def finish(self) -> None:
        if not self.failed:
            with contextlib.suppress(OSError):
                self.pipe.send(None)
            self.receive(time.monotonic() + PATIENCE_SECONDS)

    def stop(self, deadline: float) -> None:
        self.process.join(max(deadline - time.monotonic(), 0))
        self.process.kill()
        self.process.join()


def measure_apart(
    cases: Sequence[Case], processes: int, device: str = "cuda", finish: Callable[[Run], None] = time_rivals
) -> list[Result]:
    """Nothing compiles while a case is timed, and a case that crashes costs only its own result."""
    results, processes = [], max(processes, 1)
    for first in range(0, len(cases), processes):
        workers = [_Worker(case, device, finish) for case in cases[first : first + processes]]
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            for worker in tqdm(workers, "compiling", unit="case"):
                worker.receive(deadline)
            for worker in tqdm(workers, "timing", unit="case"):
                worker.finish()
        finally:
            for worker in workers:
                worker.pipe.close()
            deadline = time.monotonic() + EXIT_SECONDS
            for worker in workers:
                worker.stop(deadline)
        results += [worker.result for worker in workers]
    return results
