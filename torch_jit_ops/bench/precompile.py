"""Filling DeepGEMM's disk cache and ours from many processes, as DeepGEMM takes seconds for each kernel.

`torch.compile` is left out: it would tune its kernels on a GPU that the other processes keep busy.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch
from tqdm import tqdm

from .case import OWN, Case
from .peers import DEEPGEMM

PROCESS_BYTES = 6 * 2**30  # The largest case, and a CUDA context.


def _call_once(case: Case, device: str) -> None:
    """Failures are left for the timed run to meet and report."""
    with contextlib.suppress(Exception):
        torch.cuda.empty_cache()
        for rival in reversed(case.contest(device).rivals):
            if rival.name in (*OWN, DEEPGEMM):
                with contextlib.suppress(Exception):
                    rival.call(0)


def processes_that_fit() -> int:
    return min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // PROCESS_BYTES)


def precompile(cases: Sequence[Case], processes: int, device: str = "cuda") -> None:
    if (processes := min(processes, len(cases))) < 2:
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
    with pool, contextlib.suppress(BrokenProcessPool):
        for _ in tqdm(pool.map(_call_once, cases, [device] * len(cases)), "compiling", len(cases), unit="case"):
            pass
