"""Layers on one input, whose launches run beside each other."""

from unittest import mock

import pytest
import torch

from torch_jit_ops.planning import arguments
from torch_jit_ops.runtime import Counters

from .support.accuracy import COARSE, assert_within, dequantized, expected
from .support.backends import needs_hopper
from .support.checked import fp8_weight, rounded
from .support.plans import H100, launches, meta, splits
from .support.strategies import E4M3, laid_out, normal, poison_free_memory

siblings = torch.ops.dgjit._sibling_linears
BF16 = torch.bfloat16


@pytest.mark.parametrize("rows", [(), (0,), (3,), (2, 70)], ids=str)
@pytest.mark.parametrize("widths", [(40, 264, 0), (0, 72), (136, 24, 130)], ids=str)
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
def test_each_layer_is_right(backend, rows, widths, fp8):
    device, given, wanted = backend.device, [], []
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
        given += [weight, scale, bias]
    poison_free_memory(device)
    for result, reference in zip(siblings(x, *given), wanted, strict=False):
        assert_within(result, reference)


def _planned(m, k, widths):
    return launches("_sibling_linears", meta(m, k), *[x for n in widths for x in (meta(n, k), None, None)])


@pytest.mark.parametrize("m", [1, 16, 64, 128])
@pytest.mark.parametrize("widths", [(2048, 256, 256), (4096, 1024, 1024), (4104, 1032, 1032), (264, 136)], ids=str)
def test_layers_of_few_rows_fit_on_the_gpu_together(m, widths):
    assert sum(launch.grid[0] for launch in _planned(m, 8192, widths)) <= H100.sms


@pytest.mark.parametrize("widths", [(1024, 128, 128), (256, 256, 256), (512, 64)], ids=str)
def test_split_layers_have_counters_of_their_own(widths):
    with mock.patch.object(arguments, "Split", wraps=arguments.Split) as split:
        planned = _planned(1, 8192, widths)
    starts = [call.args[-1].value for call in split.call_args_list]
    for launch, start, end in zip(planned, starts, [*starts[1:], Counters.SIZE], strict=True):
        assert splits([launch])
        assert start + launch.grid[0] <= end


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


@needs_hopper
@pytest.mark.parametrize("m", [1, 64])
def test_split_layers_are_right_side_by_side(m):
    x, widths = normal((m, 8192), BF16, "cuda"), (264, 128, 128)
    weights = [normal((n, 8192), BF16, "cuda", 8192**-0.5) for n in widths]
    assert all(splits([launch]) for launch in _planned(m, 8192, widths))
    given = [each for weight in weights for each in (weight, None, None)]
    wanted, graph = siblings(x, *given), torch.cuda.CUDAGraph()
    for result, weight in zip(wanted, weights, strict=True):
        assert_within(result, expected(x, weight.t()))
    with torch.cuda.graph(graph):
        rounds = [siblings(x, *given) for _ in range(50)]
    graph.replay()
    assert all(all(map(torch.equal, results, wanted)) for results in rounds)
