"""The compile backend with Inductor's code generation: how it is found, the calls that it writes, and the caches."""

import re
import shutil
import tomllib

import pytest
import torch
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

from torch_jit_ops import fp8_linear, gemm, quantize

from .support.backends import needs_gpu
from .support.compare import assert_near, assert_same, gradients
from .support.compiling import compiled
from .support.processes import PACKAGE, QUICK_INDUCTOR, ROOT, last_line_of
from .support.samples import F32, randn, weight
from .test_backend import mlp, mlp_tensors
from .test_inductor import assert_graphs_were_recorded


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with config.patch(QUICK_INDUCTOR):
        yield


def direct_calls(code):
    """The op and the result's buffers of each call."""
    return re.findall(r"^ +dgjit_(\w+)\((\(.*?\)|\w+),", "\n".join(code), re.MULTILINE)


def test_the_ops_write_to_reused_buffers_without_the_dispatcher():
    def function(x, w):
        for _ in range(6):
            x = functional.linear(x, w).relu()
        return x

    x, w = randn(8, 64, dtype=F32), weight(64, 64, dtype=F32)
    result, code = run_and_get_code(compiled(function), x, w)
    assert_near(result, function(x, w), 2.0**-17)
    assert [name for name, _ in direct_calls(code)] == ["gemm"] * 6
    assert len(re.findall(r"= empty_strided_\w+\(", code[0])) == 2
    assert "torch.ops.dgjit" not in code[0]


def test_stock_inductor_calls_ops_with_several_results_directly_even_if_some_are_unused():
    def function(x, w):
        return quantize(x, (1, 128))[1], quantize(w, (128, 128))[0], *quantize(gemm(x, w.t()), (1, 128))

    x, w = randn(8, 256), weight(128, 256)
    result, code = run_and_get_code(torch.compile(function, fullgraph=True), x, w)
    assert_same(result, function(x, w))
    assert sorted(name for name, _ in direct_calls(code)) == ["gemm", "quantize", "quantize", "quantize"]


def test_a_gated_mlp_trains_on_any_number_of_rows():
    tensors = dict(zip(["x", "gate", "up", "down"], mlp_tensors(learns=True), strict=True))
    function = compiled(mlp)
    for rows in (5, 9):
        tensors["x"] = randn(2, rows, tensors["x"].shape[-1], dtype=F32).requires_grad_()
        torch._dynamo.mark_dynamic(tensors["x"], 1)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            result, wanted = function(*tensors.values()), mlp(*tensors.values())
        assert_near(result, wanted, 2.0**-17)
        for ours, theirs in zip(*[gradients(y, tensors).values() for y in (result, wanted)], strict=True):
            assert_near(ours, theirs, 2.0**-17)


def test_training_in_fp8_gives_eager_bits():
    def function(x, w):
        return fp8_linear(fp8_linear(x, w), w.detach())

    tensors = {"x": randn(8, 128).requires_grad_(), "w": weight(128, 128).requires_grad_()}
    result, wanted = compiled(function)(*tensors.values()), function(*tensors.values())
    assert_same([result, gradients(result, tensors)], [wanted, gradients(wanted, tensors)])


def test_a_subgraph_calls_the_ops_directly():
    def function(flag, x, w):
        return torch.cond(flag, lambda: functional.linear(x, w).relu(), lambda: x @ w)

    x, w = randn(8, 64, dtype=F32), weight(64, 64, dtype=F32)
    result, code = run_and_get_code(compiled(function), torch.tensor(True), x, w)
    assert_near(result, functional.linear(x, w).relu(), 2.0**-17)
    assert [name for name, _ in direct_calls(code)] == ["gemm"] * 2


def test_a_cpp_wrapper_makes_the_ordinary_call():
    x, w = randn(8, 64, dtype=F32).cpu(), weight(64, 64, dtype=F32).cpu()  # On a GPU it needs a CUDA toolkit.
    function = compiled(lambda x, w: functional.linear(x, w).relu(), {"cpp_wrapper": True, "dgjit.force": True})
    result, code = run_and_get_code(function, x, w)
    assert_near(result, functional.linear(x, w).relu(), 2.0**-17)
    assert "dgjit" in code[0]
    assert not direct_calls(code)


def test_a_mode_reaches_inductor(monkeypatch):
    def compile_fx(module, inputs, config_patches, **_):
        seen.update(config_patches)
        return module

    seen = {}
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    torch.compile(mlp, backend="dgjit", mode="reduce-overhead")(*mlp_tensors())
    assert seen["triton.cudagraphs"]


@needs_gpu
@pytest.mark.parametrize("learns", [False, True])
def test_reduce_overhead_replays(learns):
    _, *weights = mlp_tensors(learns=learns)
    torch._dynamo.utils.counters.clear()
    function = torch.compile(mlp, backend="dgjit", mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # Warm-up, capture, and replays.
        tensors = dict(enumerate([mlp_tensors(learns=learns)[0], *weights]))
        torch.compiler.cudagraph_mark_step_begin()
        result, wanted = function(*tensors.values()), mlp(*tensors.values())
        assert_near(result, wanted, 2.0**-17)
        if learns:
            assert_near(gradients(result, tensors)[1], gradients(wanted, tensors)[1], 2.0**-17)
    assert_graphs_were_recorded()


def test_importing_the_package_imports_neither_dynamo_nor_inductor():
    source = "import sys, torch_jit_ops; print({'torch._dynamo', 'torch._inductor'} & set(sys.modules))"
    assert last_line_of(source) == "set()"


# Two graphs, one of them with a backward. None has anything for a C++ compiler to do.
PROGRAM = """
    import torch
    {imports}

    x, w = torch.ones(16, 16), torch.ones(16, 16, requires_grad=True)
    first = torch.compile(lambda x: (x @ x).relu(), backend="dgjit", options={options})(x)
    torch.compile(lambda x, w: x @ w, backend="dgjit", options={options})(first, w).backward(x)
    counters = torch._dynamo.utils.counters
    hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
    print(w.grad[0, 0].item(), *hits)
"""


def test_a_new_process_finds_the_backend_and_its_cached_graphs_until_a_pass_changes(tmp_path):
    def run(imports=""):
        source = PROGRAM.format(imports=imports, options={"dgjit.force": True})
        settings = {"TORCHINDUCTOR_COMPILE_THREADS": 1, "TORCHINDUCTOR_VEC_ISA_OK": 0}
        return last_line_of(source, tmp_path, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache", **settings)

    shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    assert run("import torch_jit_ops") == "256.0 0 0"

    ((group, entries),) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (installed := tmp_path / "torch_jit_ops-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: torch-jit-ops\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\ndgjit = {entries['dgjit']}\n")
    assert run() == "256.0 2 3"

    with (tmp_path / PACKAGE.name / "integrations" / "compile" / "sums.py").open("a") as file:
        file.write("# Changed.\n")
    assert run() == "256.0 0 0"
