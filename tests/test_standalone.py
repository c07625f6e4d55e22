"""Kernels used alone: what they tell without a GPU, what they hand a mock driver, and how they run."""

import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from torch_jit_ops.runtime import Int, TensorMap, compile_kernel, driver

from .support import machine_code
from .support.backends import needs_gpu, needs_hopper
from .support.mock_driver import mock_driver
from .support.user_kernels import (
    FILL,
    RANKS,
    REVERSE,
    SCALARS,
    TILE,
    gluon_fill,
    triton_accumulate,
    triton_fill,
    triton_tile,
)

X, INTS = torch.zeros(64, 32), torch.zeros(64, dtype=torch.int32)
FILLS = pytest.mark.parametrize("kernel", [FILL, triton_fill, gluon_fill], ids=["cuda", "triton", "gluon"])
TILES = pytest.mark.parametrize(("kernel", "warps"), [(TILE, 8), (triton_tile, 4)], ids=["cuda", "triton"])


def build(kernel, *args, target="sm_90", **options):
    return compile_kernel(kernel, args, target=target, **options)


def address(tensor):
    return struct.pack("Q", tensor.data_ptr())


@pytest.fixture
def fake():
    with mock_driver() as mocked:
        yield mocked


@FILLS
def test_kernel_describes_itself_without_a_gpu(kernel):
    compiled = build(kernel, X.to("meta"), 1, 1.0)
    assert "fill(" in compiled.source
    assert f".entry {compiled.name}" in compiled.ptx
    assert compiled.registers == machine_code.Compiled(compiled.cubin, 0, 0, "").resources()["REG"]
    assert (compiled.threads, compiled.shared_memory) == (128, 0)
    assert compiled.compile_seconds > 0


def test_each_stage_is_shown_as_it_stood():
    ir = build(triton_fill, X, 1, 1.0).ir
    assert ["#ttg.blocked" in ir[stage] for stage in ("ttir", "ttgir", "llir")] == [False, True, False]


def test_shared_memory_counts_both_kinds_and_must_fit():
    assert build(REVERSE, INTS, INTS, 1, shared_memory=1000).shared_memory == 1256
    with pytest.raises(ValueError, match="bytes of shared memory; sm_90 has"):
        build(REVERSE, INTS, INTS, 1, shared_memory=227 * 1024)


def test_triton_defaults_apply_and_can_be_overridden():
    assert build(triton_fill, X, 1, 1.0).cubin == build(triton_fill, X, 1, 1.0, None, block=128).cubin
    assert build(triton_fill, X, 1, 1.0).cubin != build(triton_fill, X, 1, 1.0, block=256).cubin


@pytest.mark.parametrize(
    ("kernel", "args", "options", "error", "message"),
    [
        (triton_fill, (X, 1), {}, TypeError, "triton_fill takes"),
        (triton_fill, (X, 1, 1.0, None, 128), {}, TypeError, "block of triton_fill is a constexpr"),
        (triton_fill, (X.cfloat(), 1, 1.0), {}, TypeError, "cannot take a torch.complex64"),
        (triton.heuristics({})(triton_fill), (X, 1, 1.0), {}, TypeError, "without autotune"),
        (triton_fill, (X, 1, 1.0), {"num_ctas": 2, "target": "sm_80"}, NotImplementedError, "sm_90 or newer"),
        (FILL, (X, 1, 1.0), {"cluster": 2, "target": "sm_80"}, ValueError, "sm_90 or newer"),
        (triton_tile, (X, TensorMap(X, (8, 32)), 0), {"target": "sm_80"}, NotImplementedError, "sm_90 or newer"),
        (triton_tile, (X, TensorMap(X.t(), (8, 32)), 0), {}, ValueError, "last stride of 1"),
        (triton_accumulate, (TensorMap(X, (8, 32)),), {}, NotImplementedError, "only load and store"),
    ],
)
def test_what_cannot_work_is_refused(kernel, args, options, error, message):
    with pytest.raises(error, match=message):
        build(kernel, *args, **options)


def test_numbers_are_packed_as_the_kernel_declares_them(fake):
    args = X.double(), -3, 7, 2, 0.1, None, True, 255
    loaded = build(SCALARS, *args).load(0)
    loaded(1, *args, stream=0)
    numbers = [struct.pack(*pair) for pair in zip("iqfdQ?B", (-3, 7, 2, 0.1, 0, True, 255), strict=True)]
    assert fake.launches[0].values == [address(args[0]), *numbers]
    with pytest.raises(ValueError, match=r"2147483648 .*32-bit integer"):
        loaded(1, args[0], 2**31, *args[2:], stream=0)
    with pytest.raises(ValueError, match=r"256 .*8-bit unsigned integer"):
        loaded._function.numbers.pack_into(bytearray(64), 0, 1, 1, 1, 1, 1, 256)


@TILES
def test_tensor_map_and_its_neighbours_land_in_their_slots(fake, kernel, warps):
    args = X, TensorMap(X[8:], (8, 32)), 5
    loaded = build(kernel, *args, num_warps=warps).load(0)
    loaded(1, *args, stream=0)
    sizes = [] if kernel is TILE else [struct.pack(*pair) for pair in zip("iiqq", (56, 32, 32, 1), strict=True)]
    wanted = [address(X), address(X[8:]) + b"\7" * 120, *sizes, struct.pack("i", 5)]
    assert fake.launches[0].values[: len(wanted)] == wanted
    slots = loaded._function.number_slots
    assert [slot and slot[1] for slot in slots] == ([None] * 4 + ["i"] if kernel is TILE else list("iiqqi"))
    assert slots[-1][0] == fake.layouts[0][len(wanted) - 1][0]


def test_launch_options_reach_the_driver(fake):
    loaded = build(RANKS, INTS, threads=(8, 4), cluster=(8, 2), shared_memory=60_000, dependent=True).load(0)
    loaded((16, 2), INTS, stream=1234)
    config = fake.launches[0].config
    assert (config.gridDimX, config.gridDimY, config.blockDimX, config.blockDimY) == (16, 2, 8, 4)
    assert (config.sharedMemBytes, int(config.hStream), config.numAttrs) == (60_000, 1234, 2)
    assert config.attrs[0].value.programmaticStreamSerializationAllowed == 1
    assert [getattr(config.attrs[1].value.clusterDim, axis) for axis in "xyz"] == [8, 2, 1]
    assert fake.limits["CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] == 1
    assert fake.limits["CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"] >= 60_000
    assert loaded.occupancy == 64


def test_num_ctas_multiplies_the_grid(fake):
    build(triton_fill, X, 1, 1.0, num_ctas=2, block=512).load(0)(3, X, 1, 1.0, stream=0)
    config = fake.launches[0].config
    assert (config.gridDimX, config.attrs[0].value.clusterDim.x) == (6, 2)


def test_dependent_launch_is_ignored_before_hopper():
    with mock_driver("sm_80") as fake:
        build(FILL, X, 1, 1.0, target="sm_80", dependent=True).load(0)(1, X, 1, 1.0, stream=0)
        assert fake.launches[0].config.numAttrs == 0
        with pytest.raises(ValueError, match="compiled for sm_90"):
            build(FILL, X, 1, 1.0).load(0)


def test_call_is_checked_against_what_was_compiled(fake):
    loaded = build(triton_fill, X, Int(16, 16), 1.0).load(0)
    for args, message in [
        ((X, Int(32, 16)), "compiled for 3 arguments"),
        ((INTS, Int(32, 16), 1.0), "torch.int32 tensor"),
        ((X[0, 1:], Int(32, 16), 1.0), "not aligned"),
        ((X, Int(33, 16), 1.0), "multiple of 16"),
        ((X.to("meta"), Int(32, 16), 1.0), "is on meta"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            loaded(1, *args, stream=0)
    loaded(0, X, Int(32, 16), 1, stream=0)
    assert not fake.launches


def test_unload_frees_only_its_own_copy_and_never_a_captured_one(fake):
    compiled = build(FILL, X, 1, 1.0)
    captured, plain = compiled.load(0), compiled.load(0)
    fake.capturing = True
    captured(1, X, 1, 1.0, stream=7)
    with pytest.raises(RuntimeError, match="break the graph capture"):
        plain.unload()
    fake.capturing = False
    with pytest.raises(RuntimeError, match="captured in a CUDA graph"):
        captured.unload()
    plain.unload()
    plain.unload()
    assert fake.unloaded == [2]
    with pytest.raises(RuntimeError, match="was unloaded"):
        plain(1, X, 1, 1.0, stream=0)


@needs_gpu
@FILLS
def test_kernel_runs_from_any_thread_unloads_and_loads_again(kernel):
    out = torch.zeros(256, device="cuda")
    compiled = compile_kernel(kernel, (out.to("meta"), 256, 1.0))
    for value in (1.0, 2.0):
        loaded = compiled.load()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loaded, 2, out, 201, value).result()
        assert loaded.occupancy >= 8
        assert loaded.load_seconds > 0
        registers = driver.cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        assert driver.check(driver.cuda.cuFuncGetAttribute(registers, loaded._function.handle)) == compiled.registers
        loaded.unload()
        assert out.tolist() == [value] * 201 + [0] * 55


@needs_gpu
def test_launch_waits_its_turn_on_the_given_stream():
    out, stream = torch.zeros(128, device="cuda"), torch.cuda.Stream()
    loaded = compile_kernel(FILL, (out, 128, 1.0)).load()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        out.fill_(1)
    loaded(1, out, 128, 2.0, stream=stream)
    torch.cuda.synchronize()
    assert out.tolist() == [2] * 128


@needs_gpu
def test_captured_kernel_stays_loaded():
    out, graph = torch.zeros(128, device="cuda"), torch.cuda.CUDAGraph()
    loaded = compile_kernel(FILL, (out, 128, 1.0)).load()
    with torch.cuda.graph(graph):
        loaded(1, out, 128, 3.0)
    with pytest.raises(RuntimeError, match="captured"):
        loaded.unload()
    graph.replay()
    assert out.tolist() == [3] * 128


@needs_hopper
@TILES
def test_tensor_map_loads_a_tile(kernel, warps):
    x, out = torch.randn(64, 32, device="cuda"), torch.zeros(8, 32, device="cuda")
    args = out, TensorMap(x, (8, 32)), 5
    compile_kernel(kernel, args, num_warps=warps).load()(1, *args)
    assert torch.equal(out, x[5:13])


@needs_hopper
@pytest.mark.parametrize("options", [{"num_ctas": 2}, {"cluster": 2, "shared_memory": 100_000}], ids=str)
def test_triton_kernel_runs_in_clusters(options):
    out = torch.zeros(2048, device="cuda")
    compile_kernel(triton_fill, (out, 1, 1.0, None), block=512, **options).load()(4, out, 2000, 1.0, None)
    assert out.tolist() == [1] * 2000 + [0] * 48
