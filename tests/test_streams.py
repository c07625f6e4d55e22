"""Calls from threads, on streams and in CUDA graphs. Operands are small integers, so results are exact."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import torch_jit_ops
from torch_jit_ops import fp8_linear, gemm
from torch_jit_ops.runtime import counters
from torch_jit_ops.runtime.target import device_target

from .support import plans
from .support.backends import DEVICE, forget_plans, needs_gpu
from .support.processes import last_line_of
from .support.strategies import E4M3, integers, poison_free_memory

pytestmark = needs_gpu
BF16 = torch.bfloat16


def split_operands():
    """A product whose K is split, so that it needs scratch memory and counters."""
    a, b = integers((9, 8192), BF16, DEVICE), integers((128, 8192), BF16, DEVICE).t()
    assert plans.splits(plans.launches("gemm", a, b, target=device_target(a.get_device())))
    return a, b


def exact(a, b):
    return (a.double() @ b.double()).to(BF16)


def captured(function, *args):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*args)
    return graph, result


def hold_stream():
    """Keep the current stream busy, so that the launches that follow pile up and then run back to back."""
    torch.cuda._sleep(50_000_000)


def repeated(a, b):
    return torch.stack([gemm(a, b) for _ in range(50)])


def test_very_first_call_can_be_captured():
    source = """
        import torch, torch_jit_ops

        a, b = [torch.ones(rows, 8192, dtype=torch.bfloat16, device="cuda") for rows in (9, 128)]
        graph, seen = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            result = torch_jit_ops.gemm(a, b.t())
        for value in (1, 2):
            a.fill_(value)
            graph.replay()
            seen += result.cpu().float().unique().tolist()
        print(seen, torch_jit_ops.cache_info().compiles)
    """
    assert last_line_of(source, DGJIT_DISABLE_CACHE=1) == "[8192.0, 16384.0] 1"


def test_split_k_replays_follow_new_data_between_eager_calls(backend):
    a, b = split_operands()
    graph, result = captured(gemm, a, b)
    for _ in range(5):
        a.copy_(integers(a.shape, BF16, DEVICE))
        graph.replay()
        poison_free_memory(DEVICE)
        assert torch.equal(gemm(a, b), exact(a, b))
        assert torch.equal(result, exact(a, b))


def test_two_streams_split_k_at_once(backend):
    problems, streams, results = [split_operands() for _ in range(2)], [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for _ in range(3):  # The first round loads the kernel, which may wait for the device.
        hold_stream()
        for stream, problem in zip(streams, problems, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                results.append((repeated(*problem), problem))
        torch.cuda.synchronize()
    assert all((result == exact(*problem)).all() for result, problem in results)


def test_two_graphs_from_one_stream_replay_at_once(backend):
    problems, streams = [split_operands() for _ in range(2)], [torch.cuda.Stream() for _ in range(2)]
    graphs = [captured(repeated, *problem) for problem in problems]
    for _ in range(3):
        hold_stream()
        for stream, (graph, result) in zip(streams, graphs, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                result.fill_(torch.nan)
                graph.replay()
        torch.cuda.synchronize()
        assert all((result == exact(*problem)).all() for (_, result), problem in zip(graphs, problems, strict=True))


def test_counters_of_destroyed_graphs_are_used_again():
    a, b = split_operands()
    reference = exact(a, b)
    survivor, its_result = captured(gemm, a, b)
    with mock.patch.object(counters, "_new_slab", wraps=counters._new_slab) as new_slab:
        for _ in range(4 * counters.BLOCKS_PER_SLAB):
            graph, result = captured(gemm, a, b)
            graph.replay()
            assert torch.equal(result, reference)
            del graph, result
    assert new_slab.call_count <= 1
    survivor.replay()
    assert torch.equal(its_result, reference)


def test_new_thread_needs_no_context_of_its_own(backend):
    """The kernel is loaded and the allocator has free blocks, so nothing else gives the thread a context."""
    a, b = split_operands()
    gemm(a, b)
    with ThreadPoolExecutor(1) as pool:
        results = [pool.submit(gemm, a, b).result() for _ in ("plan miss", "plan hit")]
    assert all(torch.equal(result, exact(a, b)) for result in results)


@pytest.mark.parametrize("own_streams", [False, True], ids=["one-stream", "own-streams"])
def test_many_threads_make_the_same_call_on_their_own_data(backend, own_streams):
    problems, start = [split_operands() for _ in range(8)], threading.Barrier(8, timeout=60)
    torch.cuda.synchronize()

    def work(problem):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else torch.cuda.default_stream()):
            start.wait()
            return repeated(*problem)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, problems))
    torch.cuda.synchronize()
    assert all((result == exact(*problem)).all() for result, problem in zip(results, problems, strict=True))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_call_synchronises_with_the_host():
    a, b = split_operands()
    out, weight = exact(a, b), b.t().clone().requires_grad_()
    forget_plans()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in ("plan miss", "plan hit"):
            torch_jit_ops.gemm_out(out, a, b)
            (data, scale), (fp8, fp8_scale) = torch_jit_ops.quantize(a, (1, 128)), torch_jit_ops.quantize(b, (-1, -1))
            torch_jit_ops.scaled_gemm(data, fp8, scale, fp8_scale)
            fp8_linear(a, weight).backward(out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, exact(a, b))


def signed_permutation(size):
    return (torch.eye(size)[torch.randperm(size)] * (torch.randint(0, 2, (size,)) * 2 - 1)).to(DEVICE, BF16)


def assert_chain_gives(reference, chain):
    """Launches overlap most when they are queued up, or replayed."""
    assert torch.equal(chain(), reference)
    poison_free_memory(DEVICE)
    hold_stream()
    assert torch.equal(chain(), reference)
    graph, result = captured(chain)
    for _ in range(3):
        graph.replay()
        assert torch.equal(result, reference)


@pytest.mark.parametrize("m", [8, 512])
def test_result_is_complete_before_the_next_launch_reads_it_as_a_or_b(backend, m):
    start, step = integers((m, 1024), BF16, DEVICE), signed_permutation(1024)

    def chain(product=gemm):
        x, weight = start, step
        for _ in range(12):
            weight = product(product(weight, weight.t()), product(weight, step.t()).t())
            x = product(product(x, weight.t()), step.t())
        return x

    assert_chain_gives(chain(exact), chain)


@pytest.mark.parametrize("m", [8, 512])
def test_fp8_launches_wait_for_the_quantising_before_them(backend, m):
    """Signs and zeros pass through FP8 unchanged, once a result is rounded to bf16."""
    start, step = integers((m, 1024), BF16, DEVICE).sign(), signed_permutation(1024)
    fp8, scale = step.to(E4M3), torch.ones(8, 8, device=DEVICE)

    def chain(frozen=lambda x: fp8_linear(x, fp8, scale), trained=fp8_linear):
        x, weight = start, step
        for _ in range(12):
            weight = frozen(weight)
            x = frozen(trained(x, weight))
        return x

    assert_chain_gives(chain(lambda x: exact(x, step.t()), lambda x, weight: exact(x, weight.t())), chain)
