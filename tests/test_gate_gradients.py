"""SwiGLU's backward in a product's epilogue."""

import pytest
import torch

import torch_jit_ops
from torch_jit_ops.planning.tiles import Choice

from .support import checked
from .support.backends import forced, needs_hopper
from .support.plans import HOPPER
from .support.strategies import HALF, laid_out, normal, poison_free_memory


def check(m, n, k, dtype, device, layouts=("padded", "padded")):
    """The accuracy rule, passed on by each gradient's factor. The slope has a zero, so it gets an error of its own."""
    a, b = checked.operands(m, n, k, dtype, device, ("padded", "padded"))
    gate, up = [laid_out(normal((m, n), dtype, device, 4), layout) for layout in layouts]
    poison_free_memory(device)
    results = torch.ops.dgjit._gate_gradients(a, b, gate, up)
    a, b, gate, up = [x.double() for x in (a, b, gate, up)]
    factors = torch.ops.aten.silu_backward(up, gate), torch.nn.functional.silu(gate)
    sums, sizes, info = a @ b, a.abs() @ b.abs(), torch.finfo(dtype)
    for result, factor, own in zip(results, factors, (2**-19 * up.abs(), 0), strict=True):
        bound = info.eps * (sums * factor).abs() + sizes * ((8 + k / 16) * 2**-23 * factor.abs() + own) + info.tiny
        assert ((result - sums * factor).abs() <= bound).all()


@pytest.mark.parametrize("dtype", HALF, ids=str)
@pytest.mark.parametrize("shape", [(0, 8, 8), (5, 40, 0), (3, 72, 2048), (150, 136, 320)], ids=str)
@pytest.mark.parametrize("layouts", [("padded", "padded"), ("padded", "stepped"), ("transposed", "padded")], ids=str)
def test_both_gradients_are_right(backend, dtype, shape, layouts):
    check(*shape, dtype, backend.device, layouts)


@needs_hopper
@pytest.mark.parametrize(
    "case", [x for x in HOPPER if x.dtype == torch.bfloat16 and x.tile.rows == 128 and x.tile.cols % 32 == 0], ids=str
)
def test_gate_and_up_come_through_the_ring(case):
    for cluster, sms in ((1, 2), (2, 5), (4, 9)):
        with forced(Choice(case.tile, cluster=cluster)), torch_jit_ops.options(max_sms=sms):
            check(300, 2 * case.tile.cols + 24, 2600, torch.bfloat16, "cuda")
