"""`torch.export` and AOTInductor."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import CUDA_HOME

from torch_jit_ops import gemm, quantize

from .support.backends import DEVICE, OPS
from .support.compare import assert_same, copied, gradients
from .support.processes import QUICK_INDUCTOR, run_python
from .support.samples import BF16, E5M2, F16, SAMPLES, K, M, N, each, named, randn, weight

AOT_PASSES_DTYPES = torch.__version__ >= "2.12"


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(tensors)


def dynamic_rows(sample):
    rows = torch.export.Dim("tokens" if sample.grouped else "rows")  # In one program, one name is one size.
    rows = torch.export.Dim("many_rows", min=129) if sample.counts_blocks_of_rows else rows
    dims = sample.row_dims()
    return {name: {dims[name]: rows} if name in dims else None for name in sample.tensors()}


def exported(sample):
    return torch.export.export(Calls(sample), (sample.tensors(160),), dynamic_shapes=(dynamic_rows(sample),))


@each(SAMPLES)
def test_an_exported_program_keeps_the_op_and_serves_any_m(sample):
    program = exported(sample).run_decompositions()
    assert f"dgjit.{sample.op}.default" in program.graph_module.code
    for rows in (144, 384) if sample.counts_blocks_of_rows else (0, 1, sample.other_rows):
        tensors = sample.tensors(rows)
        assert_same(program.module()(copied(tensors)), sample(tensors))


@each([named("gemm", "swiglu"), named("fp8_linear", "swiglu"), named("grouped_gemm", "tail"), named("moe", "biases")])
def test_an_exported_program_can_be_trained(sample):
    tensors = sample.tensors(grad=True)
    assert_same(gradients(exported(sample).module()(tensors), tensors), gradients(sample(tensors), tensors))


def test_a_layer_with_parameters_exports_for_inference_without_saving_ops():
    class Layer(torch.nn.Linear):
        def forward(self, x):
            return gemm(x, self.weight.t(), self.bias, activation="gelu")

    layer, x = Layer(K, N, device=DEVICE, dtype=BF16), randn(M, K)
    program = torch.export.export(layer, (x,), strict=True).run_decompositions()
    assert "dgjit.gemm.default" in program.graph_module.code
    assert_same(program.module()(x), layer(x))


def test_a_saved_program_runs_in_a_new_process(tmp_path):
    everything = Calls(lambda tensors: [sample(given) for sample, given in zip(SAMPLES, tensors, strict=True)])
    inputs, shapes = [sample.tensors(160) for sample in SAMPLES], [dynamic_rows(sample) for sample in SAMPLES]
    torch.export.save(torch.export.export(everything, (inputs,), dynamic_shapes=(shapes,)), tmp_path / "program.pt2")
    inputs = [sample.tensors(sample.other_rows) for sample in SAMPLES]
    torch.save(inputs, tmp_path / "inputs.pt")
    script = """
import sys, torch, torch_jit_ops
program, inputs, results = sys.argv[1:]
torch.save(torch.export.load(program).module()(torch.load(inputs)), results)
"""
    run_python("-c", script, *[tmp_path / name for name in ("program.pt2", "inputs.pt", "results.pt")])
    assert_same(torch.load(tmp_path / "results.pt"), everything(inputs))


def packaged(program, folder):
    settings = QUICK_INDUCTOR | {"aot_inductor.precompile_headers": False}
    return torch._inductor.aoti_compile_and_package(
        program, package_path=str(folder / "model.pt2"), inductor_configs=settings
    )


def ahead_of_time(function, inputs, folder):
    return torch._inductor.aoti_load_package(packaged(torch.export.export(Calls(function), (inputs,)), folder))


class Block(torch.nn.Linear):
    def forward(self, x):
        return gemm(2 * gemm(x, self.weight.t(), self.bias, activation="gelu"), self.weight, None, x)


LOADS_BEFORE_AND_AFTER_THE_IMPORT = """
import logging, sys, torch
form, path, inputs, results = sys.argv[1:]
load = torch._inductor.aoti_load_package if form == "package" else lambda path: torch.export.load(path).module()
logging.getLogger("torch.export").addHandler(logging.StreamHandler(sys.stdout))
try:
    load(path)
except Exception as error:
    print("refused:", error)
import torch_jit_ops
model = load(path)
with torch.no_grad():
    torch.save([model(x) for x in torch.load(inputs)], results)
"""


@pytest.mark.parametrize("form", ["program", "package"])
def test_a_stored_model_names_the_missing_op_and_runs_after_the_import(form, tmp_path):
    if form == "package" and DEVICE == "cuda" and not Path(CUDA_HOME or "", "include", "cuda_runtime.h").is_file():
        pytest.skip("on a GPU, AOTInductor needs a CUDA toolkit")
    model, inputs = Block(K, N, device=DEVICE, dtype=BF16), [randn(M, K), randn(M - 8, K)]
    program = torch.export.export(model, (inputs[0],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    paths = [tmp_path / name for name in ("model.pt2", "inputs.pt", "results.pt")]
    if form == "package":
        packaged(program, tmp_path)
    else:
        torch.export.save(program, paths[0])
    torch.save(inputs, paths[1])
    printed = run_python("-c", LOADS_BEFORE_AND_AFTER_THE_IMPORT, form, *paths)
    assert "refused:" in printed
    assert re.search(r"dgjit(\.|::)gemm", printed), printed
    assert_same(torch.load(paths[2]), [model(x) for x in inputs])


def test_stored_programs_still_find_their_schemas():
    """A stored program names its ops and their arguments, and leaves out defaults.

    So a line of `schemas.txt` may only gain keyword arguments with defaults, at its end, and a new op adds a line.
    """
    pinned = Path(__file__).with_name("schemas.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(str(op.op._schema) for op in OPS) == pinned


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, one small package is enough")
def test_aot_inductor_gives_the_eager_results(tmp_path):
    samples = [sample for sample in SAMPLES if AOT_PASSES_DTYPES or not {"dtype", "out_dtype"} & set(sample.options)]

    def function(tensors):
        return [sample(given) for sample, given in zip(samples, tensors, strict=True)]

    inputs = [sample.tensors() for sample in samples]
    compiled = ahead_of_time(function, inputs, tmp_path)
    assert_same(compiled([copied(tensors) for tensors in inputs]), function(inputs))


@pytest.mark.skipif(AOT_PASSES_DTYPES, reason="this AOTInductor passes dtypes intact")
@pytest.mark.parametrize(
    ("name", "function"),
    [("out_dtype", lambda x: gemm(*x, out_dtype=F16)), ("dtype", lambda x: quantize(x[0], (1, 128), dtype=E5M2))],
)
def test_an_aot_inductor_that_corrupts_dtypes_is_refused(tmp_path, name, function):
    with pytest.raises(Exception, match=f"{name} is torch.*would pass another dtype"):
        ahead_of_time(function, [randn(M, K), weight(N, K).t()], tmp_path)
