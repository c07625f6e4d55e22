"""Import, options, the plan cache, and what a call asks of the device's memory."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver as cuda

import torch_jit_ops
from torch_jit_ops.runtime import Target, TensorMap, TensorSpec, dispatch, driver
from torch_jit_ops.runtime.op import OPS

from .support import checked
from .support.accuracy import COARSE, assert_within, dequantized, expected
from .support.backends import DEVICE, forget_plans, needs_gpu, needs_hopper
from .support.checked import fp8_weight, operands, quantized
from .support.processes import last_line_of
from .support.strategies import normal, poison_free_memory, same_bits

BF16 = torch.bfloat16


def test_import_starts_no_cuda_compiles_nothing_and_writes_no_file(tmp_path):
    source = """
        import torch, torch_jit_ops
        from cuda.bindings import driver

        try:
            started = driver.cuCtxGetCurrent()[0] != driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
        except Exception:  # There is no driver to start.
            started = False
        print(started, torch.cuda.is_initialized(), torch_jit_ops.cache_info().compiles)
    """
    folders = {name: tmp_path / name for name in ("XDG_CACHE_HOME", "DGJIT_CACHE_DIR", "TRITON_CACHE_DIR")}
    assert last_line_of(source, HOME=tmp_path, TMPDIR=tmp_path, **folders) == "False False 0"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("max_sm", 4, TypeError),
        ("max_sms", 0, ValueError),
        ("max_sms", 1.5, ValueError),
        ("max_sms", True, ValueError),
        ("on_compile", "never", ValueError),
        ("batch_invariant", 1, TypeError),
        ("portable", "yes", TypeError),
    ],
)
def test_wrong_option_is_named_and_changes_nothing(name, value, error):
    before = torch_jit_ops.get_options()
    with pytest.raises(error, match=f"{name}.*expected"):
        torch_jit_ops.set_options(**{"max_sms": 7, name: value})
    assert torch_jit_ops.get_options() == before


def test_options_nest_reach_other_threads_and_are_restored_after_an_error():
    before = torch_jit_ops.get_options()
    with torch_jit_ops.options(max_sms=3), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), torch_jit_ops.options(portable=True, max_sms=4):
            raise KeyError
        assert pool.submit(torch_jit_ops.get_options).result() == before._replace(max_sms=3)
    assert torch_jit_ops.get_options() == before


def test_plan_cache_is_bounded_and_drops_its_oldest():
    cache = dispatch.PlanCache()
    for key in range(dispatch.MAX_PLANS + 10):
        cache.keep((key,), print)
        cache.shorten(key, [torch.ones(1)], print)
    assert [key for (key,) in cache.plans] == list(cache.shortcuts) == list(range(10, dispatch.MAX_PLANS + 10))


def test_layouts_with_as_many_elements_keep_their_own_plans(backend):
    memory, b = operands(64, 64, 64, BF16, backend.device)
    shapes = [(64, 64), (1, 64, 64), *[(2**i, 64 >> i, 64) for i in range(1, 7)]]
    for a in [memory.t(), *map(memory.reshape, shapes)] * 3:
        checked.gemm(a, b)
        checked.gemm(a.half(), b.half())


@pytest.mark.parametrize("spoil", [lambda x: x, lambda x: x.t().contiguous().t()])
def test_into_fills_the_given_results(backend, spoil):
    gemm, saving = (OPS[f"dgjit::{name}"] for name in ("gemm", "_gemm_saving"))
    for a, b in [operands(24, 64, 64, BF16, backend.device) for _ in range(3)]:
        wanted = saving(a, b, None, None, activation="relu")
        one, *two = (spoil(torch.full_like(wanted[0], torch.nan)) for _ in range(3))
        gemm.into(one, a, b, None, None, "relu", None)
        saving.into(two, a, b, None, None, "relu", None)
        assert all(map(torch.equal, (one, *two), (wanted[0], *wanted)))


@needs_gpu
def test_layout_is_planned_once_until_its_plan_is_dropped(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_PLANS", 4)
    forget_plans()
    a, b = operands(8, 64, 64, BF16, DEVICE)

    def plans_made(*sizes):
        before = torch_jit_ops.cache_info().plans
        for m in sizes:
            checked.gemm(a[:m], b)
        return torch_jit_ops.cache_info().plans - before

    assert [plans_made(2, 3, 2, 3), plans_made(4, 5, 6), plans_made(6), plans_made(2)] == [2, 3, 0, 1]


@needs_gpu
def test_plan_hit_follows_the_new_tensors(backend):
    for a, b in [operands(70, 72, 136, BF16, DEVICE) for _ in range(3)]:
        checked.gemm(a, b)


@needs_hopper
@pytest.mark.parametrize(
    ("shape", "box"), [((2**17,), (64,)), ((300, 1024), (44, 64)), ((3, 2**20, 2**12), (1, 8, 64))]
)
def test_tensor_map_is_what_the_bindings_encode(shape, box):
    driver.activate(0)
    spec = TensorSpec.of(torch.empty(shape, dtype=BF16, device="meta"), Target.named("sm_90"), 0)
    room = torch.zeros(driver.MAP_BYTES, dtype=torch.uint8)  # PyTorch aligns it to 64 bytes.
    driver.encode_map(room.data_ptr(), TensorMap(spec, box, 128), ([], 0))
    wanted = cuda.cuTensorMapEncodeTiled(
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(shape),
        512,
        [cuda.cuuint64_t(size) for size in shape[::-1]],
        [cuda.cuuint64_t(2 * stride) for stride in spec.strides[-2::-1] or (0,)],
        [cuda.cuuint32_t(size) for size in box[::-1]],
        [cuda.cuuint32_t(1)] * len(shape),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    assert bytes(room.tolist()) == ctypes.string_at(driver.check(wanted).getPtr(), driver.MAP_BYTES)


@needs_gpu
def test_first_call_needs_no_toolchain(tmp_path):
    source = """
        import torch, torch_jit_ops

        a = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
        print(torch_jit_ops.gemm(a, a).cpu().float().unique().tolist(), torch_jit_ops.cache_info().compiles)
    """
    assert last_line_of(source, PATH="", CUDA_HOME=tmp_path, DGJIT_CACHE_DIR=tmp_path) == "[64.0] 1"


@needs_gpu
@pytest.mark.parametrize(("m", "n", "k", "scratch"), [(4096, 4096, 512, 0), (9, 128, 8192, 2**22)])
def test_call_takes_only_its_result_and_bounded_scratch(backend, m, n, k, scratch):
    def requested(when):
        return torch.cuda.memory_stats()[f"requested_bytes.all.{when}"]

    a, b = operands(m, n, k, BF16, DEVICE)
    checked.gemm(a, b)
    before = requested("current")
    torch.cuda.reset_peak_memory_stats()
    result = torch_jit_ops.gemm(a, b)
    assert requested("peak") - before <= result.nbytes + scratch
    assert requested("current") - before <= result.nbytes


def check_ends(m):
    """Products and quantising with [m, 1024] tensors, checked at both ends of their memory."""
    ends = torch.cat([torch.arange(128), torch.arange(m - 256, m)]).to(DEVICE)
    x = torch.empty(m, 1024, dtype=BF16, device=DEVICE).normal_()
    weight, (fp8, fp8_scale) = normal((1024, 1024), BF16, DEVICE), fp8_weight(1024, 1024, DEVICE)
    batch, weights = x.view(-1, 128, 1024), torch.empty(m // 128, 1024, 8, dtype=BF16, device=DEVICE).normal_()

    def at_ends(result, dim=0):
        picked = result.index_select(dim, ends)
        del result
        poison_free_memory(DEVICE)
        return picked

    assert_within(at_ends(torch_jit_ops.gemm(x, weight.t(), residual=x)), expected(x[ends], weight.t(), None, x[ends]))
    assert_within(at_ends(torch_jit_ops.gemm(weight, x.t()), 1), expected(weight, x[ends].t()))
    assert_within(torch_jit_ops.gemm(batch, weights)[-2:], expected(batch[-2:], weights[-2:]))
    data, scale = torch_jit_ops.quantize(x, (1, 128))
    wanted = quantized(x[ends], (1, 128))
    assert same_bits(data[-256:], wanted[0][-256:])
    reference = expected(dequantized(*wanted), dequantized(fp8, fp8_scale).t(), c=COARSE)
    assert_within(at_ends(torch_jit_ops.scaled_gemm(data, fp8.t(), scale, fp8_scale.t())), reference)


@needs_gpu
def test_tensors_of_more_than_2_to_the_31_elements():
    """One test for both kinds of kernel, so that parallel workers never hold its 13 GB twice."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB of free device memory")
    for portable in (False, True):
        with torch_jit_ops.options(portable=portable):
            check_ends(2**21 + 128)
        torch.cuda.empty_cache()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_gpu_than_the_current_one():
    for device in ("cuda:0", "cuda:1", "cuda:1", "cuda:0"):
        a, b = operands(9, 128, 8192, BF16, device)
        assert checked.gemm(a, b).device == a.device
        assert torch.cuda.current_device() == 0
