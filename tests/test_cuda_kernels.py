"""CUDA C++ kernels: their names, constants, cache keys and errors, and what they compute."""

import math
import shutil

import pytest
import torch
from torch import Tensor

from examples import cuda_kernel as example
from torch_jit_ops.runtime import Constant, CudaKernel, Launch, Target, TensorMap, TensorSpec, compile_kernel, jit_op
from torch_jit_ops.runtime.launch import compiler_of

from .support.backends import DEVICE, needs_gpu, needs_hopper
from .support.user_kernels import CONVERT, FILL, RANKS, REVERSE, SCALARS, SOURCE, TILE, triton_fill

X, INTS = torch.empty(64, 32, device="meta"), torch.empty(64, dtype=torch.int32, device="meta")
NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


def build(kernel, *args, target="sm_90", **options):
    return compile_kernel(kernel, args, target=target, **options)


def run(kernel, grid, *args, **options):
    compile_kernel(kernel, args, **options).load()(grid, *args)


def key(kernel, *args, arch=90, **options):
    args = [TensorSpec.of(x, Target.named("sm_90"), 0) if isinstance(x, Tensor) else x for x in args]
    variant = Launch(kernel, 1, tuple(args), **options).variant
    return compiler_of(variant).identity(variant, arch)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_one_source_holds_plain_and_mangled_kernels(target):
    assert build(FILL, X, 1, 1.0, target=target).name == "fill"
    assert build(REVERSE, INTS, INTS, 1, target=target).name == "_Z7reversePKiPii"


@pytest.mark.parametrize("dtype", NARROW)
def test_dtypes_instantiate_templates_and_bring_their_headers(dtype):
    name = build(CONVERT, X.to(dtype), X, From=dtype, To=torch.float32).name
    assert name.startswith("_ZN3lib7convertI")
    assert ("__half" if dtype == torch.float16 else "__nv_") in name


@pytest.mark.parametrize(
    ("value", "condition"),
    [
        (True, "V && sizeof(V) == 1"),
        (-7, "V == -7 && sizeof(V) == 4"),
        (-(2**63), "V < 0 && V + 1 == -9223372036854775807LL"),
        (2**64 - 1, "V == ~0ULL"),
        (0.1, "V == 0.1"),
        (-math.inf, "V < -1.7e308"),
        (math.nan, "V != V"),
        (torch.bfloat16, "sizeof(V) == 2"),
    ],
)
def test_constants_arrive_exactly(value, condition):
    assert build(CudaKernel(f"static_assert({condition}); __global__ void k() {{}}", "k"), V=value).name == "_Z1kv"


def test_text_cannot_enter_the_source():
    class Sly(int):
        def __str__(self):
            return "1; int other"

    for value in ("1; int other", Sly(1), None, torch.complex64):
        with pytest.raises(TypeError, match=r"V is .*expected a bool"):
            build(FILL, X, 1, 1.0, V=value)
    with pytest.raises(ValueError, match="expected a C"):
        build(FILL, X, 1, 1.0, **{"a = 1; int b": 1})
    with pytest.raises(ValueError, match="name is"):
        CudaKernel(SOURCE, "fill); int other(")


def test_compile_error_points_at_the_users_line():
    kernel = CudaKernel("__global__ void k() {\n\n    misspelt();\n}", "k")
    with pytest.raises(RuntimeError, match=r'k\.cu\(3\): error: identifier "misspelt"'):
        build(kernel, T=torch.float16, N=1)
    with pytest.raises(RuntimeError, match='"absent" is undefined'):
        build(CudaKernel(SOURCE, "absent"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X, 1), r"takes 3 arguments \(float\*, int32_t, float\); got 2"),
        ((INTS, 1, 1.0), r"args\[0\] of fill is a torch.int32 tensor, but .* float\*"),
        ((1, 1, 1.0), r"args\[0\] of fill is an int"),
        ((X, 1.0, 1.0), r"args\[1\] of fill is a float, but .* int32_t"),
        ((X, X, 1.0), r"args\[1\] of fill is a torch.float32 tensor"),
        ((X, None, 1.0), r"args\[1\] of fill is None"),
        ((X, Constant(1), 1.0), "as a keyword"),
        ((TensorMap(X, (8, 32)), 1, 1.0), "is a TensorMap"),
    ],
)
def test_argument_that_does_not_suit_its_parameter_is_named(args, message):
    with pytest.raises(TypeError, match=message):
        build(FILL, *args)


def test_untyped_pointers_take_any_tensor_and_structures_are_refused():
    source = "struct S { int a; }; __global__ void k(void*, const float4*) {} __global__ void s(S) {}"
    assert build(CudaKernel(source, "k"), INTS, X).binary.parameters == ["8x", "8x"]
    with pytest.raises(TypeError, match="a structure"):
        build(CudaKernel(source, "s"), 1)


def test_tensor_maps_are_checked_before_the_driver_sees_them():
    swizzled = CudaKernel(SOURCE, "tile", swizzles=[128])
    ((box, swizzle),) = build(swizzled, X, TensorMap(X, (8, 32)), 0).binary.tensor_maps
    assert (box, swizzle) == ([8, 32], 3)
    for kernel, block in [(TILE, (8, 3)), (TILE, (512, 32)), (swizzled, (8, 64))]:
        with pytest.raises(ValueError, match="has the block"):
            build(kernel, X, TensorMap(X, block), 0)
    with pytest.raises(NotImplementedError, match="sm_90 or newer"):
        build(TILE, X, TensorMap(X, (8, 32)), 0, target="sm_80")


def test_key_follows_what_changes_the_binary_and_nothing_else():
    args = X, 1, 1.0
    others = [
        key(CudaKernel(SOURCE + "\n", "fill"), *args),
        key(CudaKernel(SOURCE, "fill", flags=["--use_fast_math"]), *args),
        key(REVERSE, *args),
        key(FILL, INTS, 1, 1.0),
        *[key(FILL, *args, **options) for options in ({}, {"N": 1}, {"N": True}, {"maxnreg": 32}, {"arch": 80})],
    ]
    assert len(set(others)) == len(others)
    assert key(FILL, *args) == key(FILL, X[0, 1:], 2**40, 2.0, threads=64, shared_memory=8, cluster=1)


@pytest.mark.parametrize(
    "directive",
    [
        '#include "lib/a.h"',
        '#define NAME "lib/a.h"\n#include NAME',
        '/* N */ #include "lib/a.h"',
        '#include /* N */ "lib/a.h"',
        '#include \\\r\n "lib/a.h"',
    ],
)
def test_key_has_the_contents_of_included_files_and_no_path(tmp_path, directive):
    first, second = tmp_path / "first", tmp_path / "second"
    (first / "lib").mkdir(parents=True)
    (first / "lib/a.h").write_text('#pragma once\n#include "b.h"\n')
    (first / "lib/b.h").write_text('#pragma once\n#include "a.h"\nconstexpr int N = 1234;\n')
    shutil.copytree(first, second)
    one, two = [
        CudaKernel(directive + "\n__global__ void k(int* x) { *x = N; }", "k", include=[f]) for f in (first, second)
    ]
    assert key(one, INTS) == key(two, INTS)
    (second / "lib/b.h").write_text("constexpr int N = 5678;\n")
    assert key(one, INTS) != key(two, INTS)
    assert "5678" in build(two, INTS).ptx
    assert str(tmp_path).encode() not in build(one, INTS).cubin


def test_working_directory_is_not_searched(tmp_path, monkeypatch):
    (tmp_path / "near.h").write_text("\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RuntimeError, match=r"near\.h"):
        build(CudaKernel('#include "near.h"\n__global__ void k() {}', "k"))


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (FILL, {"threads": (32, 33)}, "threads is"),
        (FILL, {"cluster": 32}, "cluster is"),
        (FILL, {"cluster": 3}, "multiple of the cluster"),
        (FILL, {"shared_memory": -1}, "shared_memory is"),
        (FILL, {"num_ctas": 2}, "give only cluster"),
        (triton_fill, {"num_ctas": 3}, "num_ctas is 3"),
        (triton_fill, {"threads": 64}, "num_warps"),
    ],
)
def test_wrong_launch_option_is_named(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        Launch(kernel, 32, (), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_example_op(dtype):
    x, y = torch.randint(-8, 8, (2, 1000), device=DEVICE).to(dtype)
    for a in (2.0, -0.5):
        assert torch.equal(example.axpy(x, y, a), a * x + y)
    assert "axpy" in build(example.KERNEL, x, y, x, 1000, 2.0, T=dtype, BLOCK=256).name


@needs_gpu
def test_python_numbers_take_their_parameters_types():
    out = torch.zeros(7, dtype=torch.float64, device="cuda")
    run(SCALARS, 1, out, -3, 2**40, 2, 0.1, None, True, 255, threads=1)
    assert out.tolist() == [-3, 2**40, 2, 0.1, 1, 1, 255]


@needs_gpu
@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_convert_as_in_pytorch(dtype):
    x, out = torch.randn(128, device="cuda"), torch.empty(128, dtype=dtype, device="cuda")
    run(CONVERT, 1, x, out, From=x.dtype, To=dtype)
    assert torch.equal(out.float(), x.to(dtype).float())


@needs_gpu
def test_dynamic_shared_memory_beyond_48_kib():
    for n in (20_000, 100, 24_000):
        x = torch.arange(n, dtype=torch.int32, device="cuda")
        out = torch.zeros_like(x)
        run(REVERSE, 1, x, out, n, shared_memory=4 * n)
        assert torch.equal(out, x.flip(0))


@needs_hopper
@pytest.mark.parametrize("cluster", [2, 8, 16])
def test_clusters_with_dependent_launch(cluster):
    out = torch.full((32,), -1, dtype=torch.int32, device="cuda")
    run(RANKS, 32, out, threads=1, cluster=cluster, dependent=True)
    assert out.tolist() == [i % cluster for i in range(32)]


def eight_rows(x: Tensor, row: int) -> Tensor:
    return x.new_empty(8, 32)


@jit_op("cuda_kernel_tests::tile", output=eight_rows)
def tile(out, x, row):
    return [Launch(TILE, 1, (out, TensorMap(x, (8, 32)), row), threads=256)]


@needs_hopper
def test_op_passes_a_tensor_map_and_a_number_after_it():
    for x in torch.randn(2, 64, 32, device="cuda"):
        assert torch.equal(tile(x, 5), x[5:13])


def test_source_may_be_saved_as_on_windows(tmp_path):
    (folder := tmp_path / "mes en-têtes").mkdir()
    (folder / "n.h").write_bytes("// é\r\nconstexpr int N = 1234;\r\n".encode("cp1252"))
    source = '\ufeff#include "n.h"\r\n// é\r\n__global__ void k(int* x) { *x = N; }'
    assert "1234" in build(CudaKernel(source, "k", include=[folder]), INTS).ptx


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_header_with_a_byte_order_mark_is_named(tmp_path, encoding):
    (tmp_path / "n.h").write_text("constexpr int N = 1;\n", encoding=encoding)
    with pytest.raises(RuntimeError, match=r"n\.h starts with a byte order mark"):
        build(CudaKernel('#include "n.h"\n__global__ void k() {}', "k", include=[tmp_path]))
