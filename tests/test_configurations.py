"""Every tile, forced, on problems whose edges are ragged in M, N and K."""

import itertools

import pytest
import torch

import torch_jit_ops
from torch_jit_ops.planning.tiles import HOPPER_16, Choice

from .support import checked
from .support.backends import BACKENDS, Backend, forced, needs_hopper
from .support.checked import fp8_operand, fp8_weight
from .support.plans import HOPPER, PORTABLE
from .support.strategies import Epilogue, laid_out, normal

CASES = [(Backend("tuned"), configuration) for configuration in HOPPER]
CASES += [(backend, configuration) for backend in BACKENDS if backend.name != "reference" for configuration in PORTABLE]


def each_tile(applies=lambda _: True):
    cases = [
        pytest.param(backend, case, id=f"{backend.name}-{case}", marks=[needs_hopper] * case.hopper)
        for backend, case in CASES
        if applies(case)
    ]
    return pytest.mark.parametrize(("backend", "case"), cases, indirect=["backend"])


def check(backend, case, ways=1, extra_cols=24, epilogue=None, transposed=False, weight_block=(128, 128), **order):
    """With the default `extra_cols` the result's rows are made of 16-byte pieces, which TMA can store."""
    tile, device, epilogue = case.tile, backend.device, epilogue or Epilogue()
    tiles, steps = (2, 18) if case.hopper else (1, 4)  # Whole ones. Hopper's longest ring has 16 stages.
    m = tile.rows - 3 if tile.rows < 64 else tiles * tile.rows + 21
    n = tiles * tile.cols + extra_cols
    k = steps * (128 if case.fp8 else tile.depth // case.dtype.itemsize) * (1 + (case.fp8 and tile.depth > 128)) + 16
    if case.fp8 and epilogue.widened(n) > n:  # No block of scales may hold both gate and up.
        n += -n % 128
    terms = epilogue.terms((m, n), device)
    with forced(Choice(tile, ways, **order), case.planes):
        if not case.fp8:
            layouts = ("padded_transposed", "padded") if transposed else ("padded", "padded_transposed")
            return checked.gemm(*checked.operands(m, epilogue.widened(n), k, case.dtype, device, layouts), **terms)
        weight, scale = fp8_weight(epilogue.widened(n), k, device, weight_block)
        if case.quantizes:
            x = laid_out(normal((m, k), torch.bfloat16, device), "padded")
            return checked.fp8_linear(x, weight, scale, **terms)
        a, a_scale = fp8_operand((m, k), (1, 128), device)
        return checked.scaled_gemm(a, weight.t(), a_scale, scale.t(), **terms)


def test_planner_can_reach_every_tile():
    assert [str(case) for case in HOPPER + PORTABLE if not case.allows()] == []


@each_tile()
def test_whole_k(backend, case):
    check(backend, case)


@each_tile(lambda case: case.hopper)
def test_several_tiles_to_a_block(backend, case):
    with torch_jit_ops.options(max_sms=2):
        check(backend, case)


@each_tile(lambda case: case.hopper and not case.quantizes)
def test_blocks_in_clusters(backend, case):
    """Of three rows and five columns of tiles, one to four neighbours share a or b. Some run out of work early."""
    orders = [(2, 16, 1), (2, 16, 2), (2, 2, 2), (4, 16, 1), (4, 1, 1), (4, 2, 1), (4, 16, 4)]
    for (cluster, band, across), sms in itertools.product(orders, (None, 4, 7)):
        with torch_jit_ops.options(max_sms=sms):
            check(backend, case, extra_cols=2 * case.tile.cols + 24, cluster=cluster, band=band, across=across)


@each_tile(lambda case: case.hopper and not case.tile.swap)
def test_residual_through_the_ring(backend, case):
    for cluster, sms in ((1, None), (1, 2), (2, 2), (2, 5), (4, None), (4, 5)):
        with torch_jit_ops.options(max_sms=sms):
            check(backend, case, epilogue=Epilogue(None, torch.bfloat16), cluster=cluster)


@each_tile(lambda case: case.hopper and (case.tile.rows, case.tile.cols) == (128, 64))
def test_blocks_in_order(backend, case):
    check(backend, case, in_order=True)


def hopper_choice(rows, cols, **order):
    return Choice(next(tile for tile in HOPPER_16 if (tile.rows, tile.cols) == (rows, cols)), **order)


@needs_hopper
@pytest.mark.parametrize("tile", [(64, 64), (128, 128), (128, 160)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_residual_of_each_dtype_and_batch_form_through_the_ring(tile, dtype):
    a, b = normal((3, 150, 320), torch.float16, "cuda"), normal((3, 320, 200), torch.float16, "cuda", 0.05)
    with forced(hopper_choice(*tile)), torch_jit_ops.options(max_sms=3):
        for shape in ((3, 150, 200), (150, 200)):
            checked.gemm(a, b, residual=laid_out(normal(shape, dtype, "cuda"), "padded"))


@needs_hopper
@pytest.mark.parametrize("tile", [(128, 256), (128, 176), (160, 256)], ids=str)
def test_held_results_are_stored_however_few_the_steps(tile):
    with forced(hopper_choice(*tile)), torch_jit_ops.options(max_sms=2):
        for steps in range(1, 10):
            checked.gemm(*checked.operands(400, 600, 64 * steps - 8, torch.bfloat16, "cuda"))


@needs_hopper
@pytest.mark.parametrize("tile", [(8, 64), (16, 128), (32, 64), (96, 128), (128, 160)], ids=str)
def test_transposed_operands_may_end_anywhere_in_a_box(tile):
    layouts = "padded_transposed", "padded"
    for cluster, extent in itertools.product((1, 2, 4), (2, 7, 8, 9, 31, 33, 56, 64, 65, 100, 129, 200)):
        with forced(hopper_choice(*tile, cluster=cluster, across=cluster)):
            checked.gemm(*checked.operands(extent, 8 * -(-extent // 8) + 64, 300, torch.bfloat16, "cuda", layouts))


@each_tile(lambda case: case.allows(plain=False))
def test_split_k_with_bias_residual_and_masked_stores(backend, case):
    epilogue = Epilogue(torch.float32, torch.bfloat16)
    check(backend, case, ways=5, extra_cols=21, epilogue=epilogue)
    if case.hopper and not case.tile.shares_sm:  # The same binary, with several pieces to a block.
        with torch_jit_ops.options(max_sms=4):
            check(backend, case, ways=3, extra_cols=21, epilogue=epilogue)


@each_tile(lambda case: not case.allows(plain=False))
def test_split_k_with_bias_and_activation(backend, case):
    check(backend, case, ways=3, epilogue=Epilogue(torch.bfloat16, None, "gelu"))


@each_tile(lambda case: case.allows(gated=True))
def test_gated(backend, case):
    check(backend, case, epilogue=Epilogue(torch.bfloat16, None, "swiglu"))


@each_tile(lambda case: not case.fp8 and case.allows(transposed=True))
def test_transposed_operands(backend, case):
    check(backend, case, transposed=True)


@each_tile(lambda case: case.fp8 and case.allows(scales_each_col=True))
def test_scales_for_each_column(backend, case):
    check(backend, case, weight_block=(1, 128))
