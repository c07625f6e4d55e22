"""From a case to its result: check every rival, then time them in turns and take the medians."""

import functools
import gc
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from .case import OWN, Case, Contest, Result, Rival, tensors_in, worst_row_error

REPLAY_SECONDS, FEWEST_CALLS, MOST_CALLS = 0.6e-3, 2, 100
# The GPU rests for several times as long as it worked, so that no rival inherits another's lowered clocks.
REST_SECONDS, REST_FACTOR = 3e-3, 4
BUSY_CYCLES = 1_000_000  # About 0.5 ms, in which the host queues the start event and the graph.


class WrongResultError(Exception):
    """A rival's result is not the reference's."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _attempt(result: Result, rival: Rival, step: Callable[[Rival], object]) -> bool:
    """Whether `step` works for `rival`. A peer that fails is dropped, while our own failure is an error."""
    try:
        step(rival)
    except Exception as error:
        reason = f"wrong: {error}" if isinstance(error, WrongResultError) else f"refuses: {describe(error)}"
        result.dropped[rival.title] = reason
        if rival.name in OWN:
            result.errors.append(f"{rival.title} {reason}")
        return False
    return True


class _Graph:
    """`calls` calls of a rival, going round the copies of the weights."""

    def __init__(self, rival: Rival, copies: int, calls: int) -> None:
        self.graph, self.calls = torch.cuda.CUDAGraph(), calls
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
            for i in range(calls):
                self.output = rival.call(i % copies)

    def fresh_output(self) -> Any:
        for tensor in tensors_in(self.output):
            tensor.zero_()
        self.graph.replay()
        return self.output

    def seconds_per_call(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(BUSY_CYCLES)
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / self.calls


def calls_per_replay(seconds_per_call: float, copies: int) -> int:
    """Enough to hide a replay's fixed cost, and whole turns of the rotation."""
    wanted = min(max(REPLAY_SECONDS / seconds_per_call, FEWEST_CALLS), MOST_CALLS)
    return copies * math.ceil(wanted / copies)


class Run:
    """One contest under way. `rivals` are those that have been right so far."""

    def __init__(self, contest: Contest, result: Result) -> None:
        self.contest, self.result, self.rivals = contest, result, list(contest.rivals)
        self.reference = contest.reference()
        self._keep(lambda rival: self._check(rival, self._call_all(rival)))

    def _keep(self, step: Callable[[Rival], object]) -> None:
        self.rivals = [rival for rival in self.rivals if _attempt(self.result, rival, step)]

    def _call_all(self, rival: Rival) -> Any:
        for i in range(self.contest.copies):
            output = rival.call(i)
        return output

    def _check(self, rival: Rival, output: Any) -> None:
        error = worst_row_error(rival.read(output), self.reference) if rival.read else 0.0
        if not error <= self.contest.tolerance:
            raise WrongResultError(f"a row is off by {error:.3g} of its norm; allowed is {self.contest.tolerance}")

    def time(self, timer: Callable[[Rival, int], float]) -> None:
        """Each round starts with the next rival, so that none always runs first."""
        samples: dict[Rival, list[float]] = {rival: [] for rival in self.rivals}
        for turn in range(self.contest.rounds):
            first = turn % len(self.rivals)
            for rival in self.rivals[first:] + self.rivals[:first]:
                samples[rival].append(timer(rival, turn))
        for rival, seconds in samples.items():
            self.result.times.setdefault(rival.name, {})[rival.variant] = statistics.median(seconds) * 1e6

    def time_graphs(self) -> None:
        # Every graph lives to the end, since destroying one may free the cuBLAS workspace that the others use.
        copies, graphs = self.contest.copies, dict[Rival, _Graph]()
        probe = _Graph(self.rivals[0], copies, copies)
        estimate = min(probe.seconds_per_call() for _ in range(2))
        calls = calls_per_replay(estimate, copies)

        def capture(rival: Rival) -> None:
            graphs[rival] = _Graph(rival, copies, calls)
            self._check(rival, graphs[rival].fresh_output())

        def rested(rival: Rival, _: int) -> float:
            time.sleep(max(REST_SECONDS, REST_FACTOR * estimate * calls))
            return graphs[rival].seconds_per_call()

        self._keep(capture)
        if self.rivals:
            self.time(rested)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _run(contest: Contest, result: Result) -> None:
    if contest.timer:
        if (run := Run(contest, result)).rivals:
            run.time(contest.timer)
        return
    # A backward pass runs on its forward's stream, so all calls, captured or not, use one that can be captured.
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        if (run := Run(contest, result)).rivals:
            run.time_graphs()
    torch.cuda.synchronize()


def measure(case: Case, device: str = "cuda") -> Result:
    """Whatever goes wrong ends up in the result, so that one case does not cost the others."""
    result = Result(case.label, case.group)
    try:
        gc.collect()
        torch.cuda.empty_cache()
        _run(case.contest(device), result)
    except Exception as error:
        result.errors.append(describe(error))
    return result
