"""Warm-up: it finds exactly the kernels that real calls need, builds them in other processes, and ships them."""

import multiprocessing
import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_jit_ops
from torch_jit_ops import Layer, warming, warmup
from torch_jit_ops.bench import startup
from torch_jit_ops.runtime import binaries
from torch_jit_ops.runtime.op import OPS
from torch_jit_ops.warming import workers
from torch_jit_ops.warming.sweeps import variants_of

from .support.backends import needs_gpu
from .support.plans import H100, meta
from .support.processes import run_python

SCRIPT = """
import sys, torch, triton, triton.language as tl, torch_jit_ops
from torch_jit_ops.runtime import Launch, jit_op

@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, at < n)

def like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape)

@jit_op("mine::ones", output=like)
def ones(out, x):
    block = 64 if x.shape[0] == 1777 else 128
    return [Launch(fill, triton.cdiv(x.numel(), block), (out, x.numel()), BLOCK=block)]

layer = torch_jit_ops.Layer(ones, lambda m: (torch.empty(m, 16, device="meta"),))
torch_jit_ops.set_options(on_compile="error")
for _ in range(2):
    print(*torch_jit_ops.warmup(layer, rows=3000, target="sm_90", jobs=2, folder=sys.argv[1])[:2])
"""


class Block(nn.Module):
    def __init__(self, device):
        super().__init__()
        shapes = (512, 256), (256, 256), (256,)
        made = [torch.randn(shape, dtype=torch.bfloat16, device=device) / 16 for shape in shapes]
        self.up, self.down, self.bias = map(nn.Parameter, made)

    def forward(self, x):
        self.last = x
        y = torch_jit_ops.gemm(x, self.up.t(), activation="swiglu")
        if x.shape[-2] % 50 == 37:
            return torch_jit_ops.gemm(y, self.down.t(), activation="relu")
        return torch_jit_ops.fp8_linear(y, self.down, None, self.bias, x)


class Needed(TorchDispatchMode):
    """The variants that calls with concrete sizes plan."""

    def __init__(self):
        super().__init__()
        self.variants = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if op := OPS.get(func.name()):
            joined = op.signature.join(args, kwargs or {})
            self.variants |= {x.variant for x in op.plan(joined, op.allocate(joined), H100).launches if 0 not in x.grid}
        return func(*args, **kwargs or {})


def found(model, example=None, *, rows, batches=None, backward=False, jobs=1):
    sweeps, _ = warming._sweeps(model, example, list(rows), batches, backward, warming._bars(False))
    return set(variants_of(sweeps, H100, jobs, lambda _: None))


def needed(model, inputs, backward=False):
    with Needed() as mode, torch.set_grad_enabled(backward):
        for x in inputs:
            y = model(x)
            if backward:
                y.backward(y.new_empty(y.shape))
    return mode.variants


@pytest.mark.parametrize("backward", [False, True])
def test_finds_exactly_what_every_size_of_a_model_needs(backward):
    model, rows = Block("meta"), range(1, 140)
    learnt = found(model, meta(4, 256).requires_grad_(), rows=rows, backward=backward)
    assert not hasattr(model, "last")
    assert model.up.grad is None
    assert learnt == needed(model, [meta(m, 256).requires_grad_() for m in rows], backward)


@pytest.mark.parametrize(
    "view", [lambda m: meta(m, 300)[:, 1:257], lambda m: meta(256, m).t()], ids=["misaligned", "transposed"]
)
def test_keeps_the_layout_of_the_example(view):
    weight, rows = meta(256, 256), range(2, 70)

    def model(x):
        return torch_jit_ops.gemm(x, weight)

    learnt = found(model, view(8), rows=rows)
    assert learnt == needed(model, map(view, rows))
    assert learnt != found(model, meta(8, 256), rows=rows)


@pytest.mark.parametrize("wrapped", [False, True], ids=["module", "function"])
def test_real_model_is_left_as_it_was(wrapped):
    model = nn.Sequential(nn.BatchNorm1d(256), nn.Linear(256, 256), Block("cpu"))
    before, x = {name: value.clone() for name, value in model.state_dict().items()}, torch.randn(4, 256)
    with torch.autocast("cpu"):
        assert found((lambda x: model(x).sum()) if wrapped else model, x, rows=range(2, 20), backward=True)
        assert not hasattr(model[2], "last")
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
        assert all(type(weight) is nn.Parameter and weight.grad is None for weight in model.parameters())
        assert type(model(x)) is torch.Tensor


def test_covers_batches_of_ids():
    table, weight = meta(100, 256), meta(512, 256)

    def model(ids):
        x = nn.functional.embedding(ids, table)
        return torch_jit_ops.gemm(x[:, 1:], weight.t()), torch_jit_ops.gemm(x[:, -1], weight.t(), activation="relu")

    inputs = [meta(b, s, dtype=torch.int64) for b in (1, 3, 20) for s in range(1, 80 // b + 1)]
    assert found(model, inputs[5], rows=range(1, 81), batches=[1, 3, 20]) == needed(model, inputs)


@pytest.mark.parametrize("backward", [False, True])
def test_layer_of_experts_matches_its_calls(backward):
    up, down, rows = meta(8, 256, 128).requires_grad_(), meta(8, 128, 128).requires_grad_(), range(1, 200, 7)

    def model(m):
        x, weights = meta(m, 128).requires_grad_(), meta(m, 2, dtype=torch.float32).requires_grad_()
        return torch_jit_ops.moe(x, meta(m, 2, dtype=torch.int64), weights, up, down)

    assert found(Layer("moe", (8, 2, 128, 128)), rows=rows, backward=backward) == needed(model, rows, backward)


def test_workers_find_what_one_process_finds_under_the_options():
    layer, rows = Layer("fp8_linear", (4096, 4096)), range(1, 1500)
    with torch_jit_ops.options(portable=True):
        portable = found(layer, rows=rows, jobs=2)
        assert portable == found(layer, rows=rows)
    assert {variant.kernel.__name__ for variant in portable} == {"portable_gemm", "quantize_tiles"}


def test_kernel_of_a_script_is_built_for_its_one_odd_size_and_shipped(tmp_path):
    script, shipped = tmp_path / "script.py", tmp_path / "to ship"
    script.write_text(SCRIPT)
    assert run_python(script, shipped, DGJIT_DISABLE_CACHE=1).splitlines() == ["2 2", "2 0"]
    elsewhere = {"DGJIT_CACHE_DIR": f"{tmp_path / 'own'}{os.pathsep}{shipped}", "DGJIT_DISABLE_CACHE": ""}
    assert run_python(script, tmp_path / "again", **elsewhere).splitlines() == ["2 0", "2 0"]


@pytest.mark.parametrize(("model", "hidden", "ops"), [(startup.dense, 4096, 5), (startup.sparse, 2048, 5)])
def test_repeated_layers_of_the_timed_models_are_planned_once(model, hidden, ops):
    sweeps, _ = warming._sweeps(model, meta(1, 16, hidden), [1], None, False, warming._bars(False))
    assert len(sweeps) == ops


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_work_of_a_lost_worker_is_done_by_the_parent(fate, monkeypatch):
    monkeypatch.setattr(workers, "SILENCE_SECONDS", 0.5)
    parent, before = os.getpid(), multiprocessing.active_children()

    def work(i):
        if i == 2 and os.getpid() != parent:
            os.kill(os.getpid(), fate)
            time.sleep(5)
        return i * i

    assert sorted(workers.parallel(work, 5, 2)) == [(i, i * i) for i in range(5)]
    assert multiprocessing.active_children() == before


def test_daemon_has_workers_and_their_errors_are_raised(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert os.getpid() not in dict(workers.parallel(lambda _: os.getpid(), 2, 2)).values()
    with pytest.raises(ZeroDivisionError):
        list(workers.parallel(lambda i: 1 / i, 3, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": 0}, "rows is 0"),
        ({"rows": range(5)}, "rows is range"),
        ({"target": "h100"}, "target is 'h100'"),
        ({"sms": 0}, "sms is 0"),
        ({"jobs": 0}, "jobs is 0"),
        ({"model": ["gemm"]}, "expected a module"),
        ({"model": torch.relu}, "example has no tensor"),
        ({"model": torch.relu, "example": meta(4, 4)}, "calls no op"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        warmup(**{"model": Layer("gemm", (64, 64)), "rows": 4, "target": "sm_90", "progress": False} | arguments)


@pytest.mark.parametrize(
    ("op", "shape", "options", "message"),
    [
        ("gemm", 64, {}, r"shape is \(64,\); for gemm, expected N,K"),
        ("gemm", (64, 64), {"activation": torch.relu}, "activation is"),
        ("gemm", (64, 64), {"b": meta(64, 64)}, "b is given twice"),
        ("scaled_gemm", (64, 64), {"fp8": False}, "only FP8 weights"),
        ("gemm", lambda m: meta(m, 64), {}, "shape gave a Tensor"),
        ("gemm", lambda m: (meta(m, 64),), {}, "shape gave no b"),
        ("gemm", lambda m: (meta(m, 64),) * 7, {}, "shape gave 7 arguments"),
        ("gemm", lambda m: (meta(m, 64), meta(64, 64)), {"bias": True}, "describe a shape"),
        ("quantize", lambda m: (meta(m, 64), (1, 128)), {"dtype": torch.float8_e5m2}, "describe a shape"),
    ],
)
def test_a_layer_refuses_what_it_would_ignore_or_misread(op, shape, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        found(Layer(op, shape, **options), rows=[4])


def test_attention_does_not_take_a_trace_for_each_size():
    seen = []

    def model(x):
        seen.append(x)
        heads = x.unflatten(-1, (4, 16)).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(
            heads, heads[:, :2], heads[:, :2], is_causal=True, enable_gqa=True
        )
        return torch_jit_ops.gemm(mixed.transpose(1, 2).flatten(2), meta(64, 64))

    assert found(model, meta(1, 4, 64), rows=range(1, 30))
    assert len(seen) <= 3


def test_sizes_that_depend_on_values_are_refused():
    def model(x):
        return torch_jit_ops.gemm(x[x[:, 0] > torch.tensor(0)], meta(64, 64))

    with pytest.raises(ValueError, match="depends on the values in a tensor"):
        found(model, meta(4, 64), rows=[4])


@needs_gpu
@pytest.mark.parametrize("backward", [False, True])
def test_no_call_compiles_after_a_warmup_that_allocates_nothing(backward, monkeypatch):
    model, x = Block("cuda"), torch.randn(140, 256, dtype=torch.bfloat16, device="cuda")
    example, held = x[:4].detach().requires_grad_(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert warmup(model, example, rows=140, backward=backward, progress=False).kernels > 2
    assert torch.cuda.max_memory_allocated() <= held + 512  # PyTorch's fake tensors may start CUDA with one element.
    monkeypatch.setattr(binaries, "_read_or_compile", None)  # A hit on the disk would hide a kernel that was missed.
    with torch_jit_ops.options(on_compile="error"), torch.set_grad_enabled(backward):
        for m in range(1, 141):
            y = model(x[:m].detach().requires_grad_())
            if backward:
                y.backward(torch.ones_like(y))
            assert y.isfinite().all()
