"""Cases for every rank: unusual arguments and uses of the ops on DTensors."""

import contextlib
import gc

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.multiprocessing.reductions import StorageWeakRef

from torch_jit_ops import gemm, gemm_out, moe, quantize

from .backends import DEVICE
from .compare import assert_same, copied
from .samples import SHAPED, named, randn, weight
from .sharded import S0, S1, P, R, assert_all_near, case, check, cpu_case, mesh, outcome, spread, spread_all, whole


@cpu_case
def two_mesh_dimensions():
    ranks = mesh().size()
    for sample in [sample for sample in SHAPED if sample.grouped]:
        tensors = sample.tensors(grad=True)
        rows, experts = [name for name in tensors if name in ("a", "x", "b", "w_up")]
        for on in [mesh(size, ranks // size) for size in range(1, ranks + 1) if ranks % size == 0]:
            for placements in ({rows: (S0, R), experts: (R, S0)}, {experts: (S0, S0)}, {rows: (S0, S0)}):
                given = {name: spread(x, *placements.get(name, (R, R)), on=on) for name, x in tensors.items()}
                assert_all_near(outcome(sample, given), outcome(sample, copied(tensors)), sample.precision(tensors))


@cpu_case
def unsigned_expert_ids():
    """Shifting them to a rank's first expert must not wrap round."""
    tensors = named("moe", "biases").tensors(48, 512, 256)
    tensors["expert_ids"] = tensors["expert_ids"].to(torch.uint8)
    check(lambda t: moe(**t), tensors, {"w_up": S0, "w_down": S0}, 2**-6)


@cpu_case
def a_scale_for_the_whole_extent():
    x = randn(6, 256)
    for block in ((-1, -1), (1, -1), (-1, 1)):
        for placement in (S0, S1):
            assert_all_near(quantize(spread(x, placement), block), quantize(x, block), 0)


@cpu_case
def scales_for_blocks_of_rows():
    sample = named("grouped_gemm", "fp8-rows")
    for rows in (256, 384):
        tensors = sample.tensors(rows, 128, 128)
        tensors["a_scale"] = tensors["a_scale"][::128]
        for name in ("a", "b"):
            check(sample, tensors, {name: S0}, sample.precision(tensors))


@cpu_case
def offsets_out_of_order_or_out_of_range():
    sample = named("grouped_gemm", "tail")
    for offsets in ([7, 3, 40], [-5, 9, 2]):
        tensors = sample.tensors(12, 16, 16, grad=True) | {"offsets": torch.tensor(offsets, dtype=torch.int8)}
        for name in ("a", "b"):
            check(sample, tensors, {name: S0}, sample.precision(tensors))


@cpu_case
def accumulating_in_place():
    def function(t):
        gemm_out(t["out"], t["a"], t["b"], None, t["out"])
        return t["out"]

    for placement in (R, S0, S1, P):
        check(function, {"out": randn(5, 6), "a": randn(5, 8), "b": randn(8, 6)}, {"out": placement, "b": S0}, 2**-6)


@cpu_case
def fewer_rows_than_ranks():
    for sample, name in ((named("moe", "biases"), "w_up"), (named("grouped_gemm", "tail"), "b")):
        tensors = sample.tensors(1, 16, 16, grad=True)
        check(sample, tensors, {name: S0}, sample.precision(tensors))
        check(sample, tensors, {next(iter(tensors)): S0}, sample.precision(tensors))


@case
def changing_a_saved_input_raises():
    for changed in ("a", "b", "residual"):
        tensors = {"a": randn(48, 256), "b": weight(512, 256).t().requires_grad_(), "residual": randn(48, 512)}
        tensors = spread_all(tensors, {"b": S1})
        result = gemm(**tensors)
        with torch.no_grad():
            tensors[changed].mul_(2)
        with pytest.raises(RuntimeError, match="inplace") if changed == "a" else contextlib.nullcontext():
            result.backward(torch.ones_like(result))


@case
def an_input_that_is_not_saved_is_freed():
    a = spread(randn(48, 256), R)
    memory = StorageWeakRef(a.to_local().untyped_storage())
    result = gemm(a, spread(weight(512, 256).t(), S1), spread(randn(512).requires_grad_(), S0))
    del a
    gc.collect()
    assert result.requires_grad
    assert memory.expired()


@cpu_case
def parameters_move_without_autograd_too():
    sample = named("fp8_linear", "swiglu")
    tensors = sample.tensors(grad=True)
    given, compiled = spread_all(tensors, {"weight": S0, "x": S0}), torch.compile(sample, backend="aot_eager")
    for mode, function in ((torch.no_grad, sample), (torch.inference_mode, sample), (torch.no_grad, compiled)):
        with mode():
            result = function(given)
        assert not result.requires_grad
        assert_all_near(result, sample(tensors), 2**-7)


@cpu_case
def writing_to_a_saved_tensor_raises():
    for sample in (named("gemm_out", "residual"), named("masked_gemm_out", "bf16")):
        tensors = spread_all(sample.tensors(), {"b": S1})
        result = tensors["out"] * torch.ones_like(tensors["out"]).requires_grad_()
        sample(tensors)
        with pytest.raises(RuntimeError, match="inplace"):
            result.backward(torch.ones_like(result))


@cpu_case
def forward_mode_is_refused():
    a, b = spread(randn(6, 8), R), spread(weight(8, 4), S1)
    with pytest.raises((RuntimeError, NotImplementedError)):
        torch.func.jvp(lambda a: gemm(a, b), (a,), (a,))
    with pytest.raises((RuntimeError, NotImplementedError)), forward_ad.dual_level():
        gemm(forward_ad.make_dual(a, a), b)


@case
def autocast():
    def function(t):
        with torch.autocast(DEVICE, torch.bfloat16):
            return gemm(**t)

    tensors = {"a": randn(48, 256).float().requires_grad_(), "b": weight(512, 256).float().t().requires_grad_()}
    assert check(function, tensors, {"b": S1}, 2**-6).dtype == torch.bfloat16


@case
def errors():
    a, b = randn(6, 8), weight(8, 4)
    with pytest.raises(ValueError, match=r"b has shape \[7, 4\]; expected K = 8"):
        gemm(spread(a, S1), spread(b[:7], S0))
    with pytest.raises(TypeError, match="a is a plain tensor; expected a DTensor, like b"):
        gemm(a, spread(b, S1))
    with pytest.raises(ValueError, match=r"b is on DeviceMesh.*like a"):
        gemm(spread(a, R), spread(b, R, R, on=mesh(1, mesh().size())))
    with implicit_replication():
        result = gemm(a, spread(b, R))
    assert isinstance(result, DTensor)
    assert_same(whole(result), gemm(a, b))
