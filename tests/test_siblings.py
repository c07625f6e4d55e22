"""Layers on one input, whose launches run beside each other."""

import pytest
import torch

from .support.accuracy import COARSE, assert_within, dequantized, expected
from .support.backends import needs_hopper
from .support.checked import fp8_weight, rounded
from .support.plans import launches, meta, splits
from .support.strategies import E4M3, laid_out, normal, poison_free_memory

siblings = torch.ops.dgjit._sibling_linears
BF16 = torch.bfloat16


@pytest.mark.parametrize("rows", [(), (0,), (3,), (2, 70)], ids=str)
@pytest.mark.parametrize("widths", [(40, 264, 0), (0, 72), (136, 24, 130)], ids=str)
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_each_layer_is_right(backend, rows, widths, fp8):
    device, arguments, wanted = backend.device, [], []
    x = normal((*rows, 256), BF16, device)
    for i, n in enumerate(widths):
        bias = normal((n,), BF16, device) if i == 1 else None
        if fp8:
            weight, scale = fp8_weight(n, 256, device)
            a = rounded(x, (1, 128)) if x.numel() else x
            wanted.append(expected(a, dequantized(weight, scale).t(), bias, c=COARSE))
        else:  # The last has to be copied.
            weight = laid_out(normal((n, 256), BF16, device, 1 / 16), "padded_offset" if i == 2 else "padded")
            scale = None
            wanted.append(expected(x, weight.t(), bias))
        arguments += [weight, scale, bias]
    poison_free_memory(device)
    for result, reference in zip(siblings(x, *arguments), wanted, strict=False):
        assert_within(result, reference)


def test_only_the_first_launch_may_hold_the_counters():
    planned = launches("_sibling_linears", meta(1, 8192), *[meta(256, 8192), None, None] * 3)
    assert [splits([launch]) for launch in planned] == [True, False, False]


def test_fp8_layers_quantise_many_rows_once():
    layer = meta(256, 256, dtype=E4M3), meta(2, 2, dtype=torch.float32), None
    names = [launch.variant.kernel.__name__ for launch in launches("_sibling_linears", meta(2, 100, 256), *layer * 3)]
    assert names == ["quantize_tiles", *["hopper_gemm"] * 3]


@needs_hopper
@pytest.mark.parametrize("widths", [(16384, 2048, 2048), (2048, 2048, 2048)], ids=str)
def test_a_chain_in_a_graph_waits_for_every_launch(widths):
    """Each round reads all results of the one before, from memory that the next round writes again."""
    weights = [normal((n, 2048), BF16, "cuda", 2048**-0.5) for n in widths]
    mix, start = normal((2048, 2048), BF16, "cuda", 0.7 * 2048**-0.5), normal((4, 2048), BF16, "cuda")

    def chain(pause):
        x = start
        for _ in range(12):
            q, k, v = siblings(x, weights[0], None, None, weights[1], None, None, weights[2])
            pause()
            x = torch.ops.dgjit.gemm(q[:, -2048:], mix, None, k)
            pause()
            x = torch.ops.dgjit.gemm(v, mix, None, x, activation="relu")
            pause()
        return x

    wanted, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(result, wanted)
