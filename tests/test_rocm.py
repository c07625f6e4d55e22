"""The path that AMD GPUs take: compiled for gfx942, and run through Triton's launcher on whatever GPU is here."""

from unittest import mock

import pytest
import torch

import torch_jit_ops
from examples import rms_norm
from torch_jit_ops import Target
from torch_jit_ops.runtime import _triton, op, via_triton

from .support import checked
from .support.backends import forget_plans, needs_gpu
from .support.plans import launches, meta
from .support.strategies import Epilogue

MI300 = Target.amd("gfx942", 304)
BF16 = torch.bfloat16
IDS = meta(16, 2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("name", "args", "keywords"),
    [
        ("gemm", (meta(4096, 4096), meta(4096, 4096).t(), meta(4096)), {"activation": "gelu"}),
        ("gemm", (meta(4, 8192), meta(512, 8192).t()), {}),
        ("gemm", (meta(512, 512, dtype=torch.float32),) * 2, {}),
        ("grouped_gemm", (meta(256, 512), meta(512, 256), meta(8, dtype=torch.int32)), {}),
        ("moe", (meta(16, 256), IDS, meta(16, 2), meta(8, 256, 256), meta(8, 256, 128)), {}),
    ],
    ids=["large", "split", "fp32", "k-groups", "moe"],
)
def test_the_portable_kernels_compile_for_gfx942(name, args, keywords, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    planned = launches(name, *args, target=MI300, **keywords)
    assert planned
    for launch in planned:
        compiled = _triton.compile_for_launcher(launch.variant, "gfx942")
        assert compiled.asm["hsaco"].startswith(b"\x7fELF")
        assert compiled.metadata.shared <= MI300.shared_memory


def test_fp8_is_refused_by_the_gpus_name():
    with pytest.raises(RuntimeError, match="this GPU is gfx942; FP8 needs"):
        launches("quantize", meta(4, 128), (1, 128), target=MI300)


@pytest.fixture
def _through_triton():
    def forget():
        forget_plans()
        rms_norm.rms_norm._cache.clear()
        rms_norm.rms_norm_backward._cache.clear()

    forget()
    with (
        mock.patch.object(op, "device_target", return_value=MI300),
        mock.patch.object(via_triton, "bind", wraps=via_triton.bind) as bind,
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
    forget()
    assert bind.called


@needs_gpu
@pytest.mark.usefixtures("_through_triton")
@pytest.mark.parametrize(("m", "n", "k"), [(5, 72, 4104), (300, 200, 136)])
def test_gemm_runs_through_tritons_launcher(m, n, k):
    a, b = checked.operands(m, n, k, BF16, "cuda", ("contiguous", "transposed"))
    for _ in range(2):
        checked.gemm(a, b, **Epilogue(BF16, BF16, "gelu").terms((m, n), "cuda"))


@needs_gpu
@pytest.mark.usefixtures("_through_triton")
def test_a_users_op_runs_through_tritons_launcher_and_warms_up():
    rms_norm.main()
    x = torch.ones(4, 64, device="cuda")
    with torch_jit_ops.options(on_compile="error"):
        with pytest.raises(RuntimeError, match="on_compile is 'error'"):
            rms_norm.rms_norm(x, x[0])
        with mock.patch("torch_jit_ops.warming.device_target", return_value=MI300):
            torch_jit_ops.warmup(lambda y: rms_norm.rms_norm(y, x[0]), x, rows=8, jobs=1, progress=False)
        torch.testing.assert_close(rms_norm.rms_norm(x, x[0], 3.0), x / 2)
