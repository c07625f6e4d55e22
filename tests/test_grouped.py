"""`grouped_gemm`, `grouped_gemm_out` and `masked_gemm_out` against the accuracy rule."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_jit_ops as ops
from torch_jit_ops.planning.tiles import Choice

from .support.accuracy import COARSE, Bounded, assert_within, dequantized, expected
from .support.backends import DEVICE, forced, needs_gpu, needs_hopper
from .support.compare import assert_same, copied
from .support.groups import clamped, ends_of, expected_groups, in_fp8, randn
from .support.plans import HOPPER
from .support.samples import named

NAN = float("nan")
SIZES = [(5, 7, 9), (1, 127, 129), (0, 0, 300, 0), (64, 65, 0, 191), (3,)]
sizes = st.lists(st.sampled_from([0, 0, 1, 5, 16, 63, 64, 65, 129]), min_size=1, max_size=4)


def turned(x, wanted):
    return x.mT.contiguous().mT if wanted else x


@settings(max_examples=20)
@given(
    sizes=sizes,
    tail=st.sampled_from([0, 3, 70]),
    n=st.sampled_from([8, 50, 192]),
    k=st.sampled_from([8, 77, 192]),
    along_k=st.booleans(),
    layout=st.tuples(st.booleans(), st.booleans()),
    epilogue=st.sampled_from([(False, None), (True, None), (True, "swiglu"), (False, "gelu")]),
    dtype=st.sampled_from([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]),
)
def test_any_groups_match_the_rule(backend, sizes, tail, n, k, along_k, layout, epilogue, dtype):
    like, (terms, activation), total = {"device": backend.device, "dtype": dtype}, epilogue, sum(sizes) + tail
    if along_k:
        a, b = randn(k, total, **like), randn(total, n, **like)
        a[:, sum(sizes) :] = b[sum(sizes) :] = NAN
    else:
        a, b = randn(total, k, **like), randn(len(sizes), k, n, **like)
        a[sum(sizes) :] = NAN
    a, b, offsets = turned(a, layout[0]), turned(b, layout[1]), ends_of(sizes, backend.device)
    bias = randn(len(sizes), n, **like) if terms else None
    residual = randn(a.shape[0], n // (2 if activation == "swiglu" else 1), **like) if terms else None
    result = ops.grouped_gemm(a, b, offsets, None, None, bias, residual, activation=activation)
    assert_within(result, expected_groups(a, b, offsets, bias, residual, activation))


def test_row_groups_start_anywhere_in_an_aligned_transposed_a(backend):
    a, b = randn(64, 96, device=backend.device).t(), randn(3, 64, 72, device=backend.device)
    offsets = ends_of([5, 70, 9], backend.device)
    assert_within(ops.grouped_gemm(a, b, offsets), expected_groups(a, b, offsets))


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("quantized", [True, False], ids=["fp8 a", "16-bit a"])
def test_fp8_row_groups(backend, sizes, quantized):
    x, offsets = randn(sum(sizes) + 6, 320, device=backend.device), ends_of(sizes, backend.device)
    a, a_scale, real_a = in_fp8(x, (1, 128))
    w, w_scale, real_w = in_fp8(randn(len(sizes), 192, 320, device=backend.device), (128, 128))
    x[sum(sizes) :] = a_scale[sum(sizes) :] = NAN
    result = ops.grouped_gemm(a if quantized else x, w.mT, offsets, a_scale if quantized else None, w_scale.mT)
    assert_within(result, expected_groups(real_a, real_w.mT, offsets, fp8=True))


@pytest.mark.parametrize("sizes", SIZES)
def test_fp8_groups_along_k_count_blocks_from_column_zero(backend, sizes):
    offsets = ends_of(sizes, backend.device)
    a, a_scale, real_a = in_fp8(randn(136, sum(sizes) + 9, device=backend.device), (1, 128))
    b, b_scale, real_b = in_fp8(randn(sum(sizes) + 9, 200, device=backend.device), (128, 1))
    a.view(torch.uint8)[:, sum(sizes) :] = b.view(torch.uint8)[sum(sizes) :] = 0x7F  # NaN.
    result = ops.grouped_gemm(a, b, offsets, a_scale, b_scale, out_dtype=torch.float32)
    assert_within(result, expected_groups(real_a, real_b, offsets, fp8=True))


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", [False, True])
def test_a_nan_stays_in_its_group_along_k(backend, layout):
    a, b = turned(randn(72, 200, device=backend.device), layout), randn(200, 72, device=backend.device)
    a[:, 30:37] = b[30:37] = NAN
    result = ops.grouped_gemm(a, b, ends_of([30, 7, 0, 163], backend.device))
    assert result.isnan().all(2).all(1).tolist() == result.isnan().any(2).any(1).tolist() == [False, True, False, False]
    assert not result[2].any()


@pytest.mark.parametrize("offsets", [[-5, 40, 20, 90], [10**12, 3, -(10**12)], [200, 10], [-1, -1]])
@pytest.mark.parametrize("along_k", [False, True])
def test_bad_offsets_are_clamped(backend, offsets, along_k):
    offsets = torch.tensor(offsets, device=backend.device).repeat_interleave(2)[::2]
    a, b = randn(96, 96, device=backend.device), randn(*offsets.shape[along_k:], 96, 40, device=backend.device)
    assert_within(ops.grouped_gemm(a, b, offsets), expected_groups(a, b, offsets))


@pytest.mark.parametrize(("m", "n", "k", "groups"), [(0, 8, 8, 2), (8, 0, 8, 2), (8, 8, 0, 2), (8, 8, 8, 0)])
@pytest.mark.parametrize("along_k", [False, True])
def test_empty_dimensions(backend, m, n, k, groups, along_k):
    offsets = ends_of([3] * groups, backend.device)
    a, b = randn(m, k, device=backend.device), randn(*offsets.shape[along_k:], k, n, device=backend.device)
    bias = randn(groups, n, device=backend.device)
    assert_within(ops.grouped_gemm(a, b, offsets, bias=bias), expected_groups(a, b, offsets, bias))


def test_the_most_groups_work_and_more_are_refused(backend):
    sizes = torch.zeros(4096, dtype=torch.long)
    sizes[[0, 17, 2048, 4095]] = torch.tensor([3, 70, 1, 9])
    a, b = randn(90, 8, device=backend.device), randn(4097, 8, 8, device=backend.device)
    offsets = sizes.cumsum(0).to(backend.device)
    rows = torch.arange(4096).repeat_interleave(sizes).to(backend.device)
    result = ops.grouped_gemm(a, b[:4096], offsets)
    assert_within(result[:83, None], expected(a[:83, None], b[rows]))
    with pytest.raises(ValueError, match="offsets has 4097 groups; expected at most 4096"):
        ops.grouped_gemm(a, b, torch.cat([offsets, offsets[-1:]]))


@pytest.mark.sanitize
@pytest.mark.parametrize("n", [64, 61])
def test_out_is_all_that_is_written_and_may_accumulate(backend, n):
    a, b = randn(150, 40, device=backend.device), randn(3, 40, n, device=backend.device)
    offsets, buffer = ends_of([5, 70, 60], backend.device), randn(160, 80, device=backend.device)
    before, out = buffer.clone(), buffer[4:154, 8 : 8 + n]
    wanted = expected_groups(a, b, offsets, residual=out)
    ops.grouped_gemm_out(out, a, b, offsets, residual=out)
    assert_within(out, wanted)
    out.copy_(before[4:154, 8 : 8 + n])
    assert torch.equal(buffer, before)


def check_masked(out, before, counts, wanted):
    for group, count in enumerate(counts.clamp(min=0).tolist()):
        assert_within(out[group, :count], Bounded(wanted.value[group, :count], wanted.slack[group, :count]))
        assert torch.equal(out[group, count:], before[group, count:])


@pytest.mark.parametrize(("capacity", "counts"), [(5, [5, 0, 3]), (40, [-3, 41, 17]), (200, [129, 64, 10**9])])
@pytest.mark.parametrize("expected_rows", [None, 2])
@pytest.mark.parametrize("fp8", [False, True])
def test_masked_writes_only_the_counted_rows(backend, capacity, counts, expected_rows, fp8):
    a, w = randn(3, capacity, 256, device=backend.device), randn(3, 136, 256, device=backend.device)
    counts, bias = torch.tensor(counts, device=backend.device), randn(3, 136, device=backend.device)
    a[torch.arange(capacity, device=backend.device) >= counts[:, None]] = NAN
    (a, a_scale, real_a), (w, w_scale, real_w) = (
        (in_fp8(a, (1, 128)), in_fp8(w, (128, 128))) if fp8 else [(x, None, x) for x in (a, w)]
    )
    out = randn(3, capacity, 136, device=backend.device)
    before, scales = out.clone(), (a_scale, w_scale.mT if fp8 else None)
    ops.masked_gemm_out(out, a, w.mT, counts, *scales, bias, expected_rows=expected_rows)
    groups = [expected(x, y.t(), z, c=COARSE if fp8 else None) for x, y, z in zip(real_a, real_w, bias, strict=True)]
    check_masked(out, before, counts, Bounded(*map(torch.stack, zip(*groups, strict=True))))


@pytest.mark.parametrize("capacity", [7, 24, 64, 150])
@pytest.mark.parametrize(("n", "activation"), [(208, None), (512, "swiglu"), (140, "relu")])
def test_masked_fp8_result_is_the_quantised_product(backend, capacity, n, activation):
    a, a_scale, _ = in_fp8(randn(2, capacity, 256, device=backend.device), (1, 128))
    w, w_scale, _ = in_fp8(randn(2, n, 256, device=backend.device), (128, 128))
    counts, width = torch.tensor([capacity - 2, 3], device=backend.device), n // (2 if activation == "swiglu" else 1)
    exact = torch.ones(2, capacity, width, device=backend.device)
    out = torch.ones(2, capacity, width, device=backend.device).to(torch.float8_e4m3fn)
    scale = torch.ones(2, capacity, -(-width // 128), device=backend.device)
    ops.masked_gemm_out(exact, a, w.mT, counts, a_scale, w_scale.mT, activation=activation)
    ops.masked_gemm_out(out, a, w.mT, counts, a_scale, w_scale.mT, None, scale, activation=activation)
    wanted, wanted_scale = ops.quantize(exact, (1, 128))
    counted = torch.arange(capacity, device=backend.device) < counts[:, None]
    assert torch.equal(scale[counted], wanted_scale[counted])
    assert torch.equal(out.float()[counted], wanted.float()[counted])
    assert (dequantized(out, scale)[~counted] == 1).all()


def test_masked_results_may_overwrite_the_inputs_and_share_a_buffer():
    sample = named("masked_gemm_out", "fp8-out")
    tensors = sample.tensors()
    rows = tensors["a"]
    tensors |= {"out": rows[..., :128], "out_scale": rows.view(torch.float32)[..., 32:33]}
    tensors["out_scale"].fill_(0.0)
    apart = copied(tensors)
    assert_same((sample(tensors), tensors["out_scale"]), (sample(apart), apart["out_scale"]))


def test_masked_results_that_overlap_each_other_are_refused():
    sample = named("masked_gemm_out", "fp8-out")
    tensors = sample.tensors()
    inside = tensors["out"].view(torch.float32).flatten()[4:][: tensors["out_scale"].numel()]
    sample(tensors)  # A plan for these shapes must not let the next call through.
    with pytest.raises(ValueError, match=r"^out_scale overlaps out; expected separate memory"):
        sample(tensors | {"out_scale": inside.view_as(tensors["out_scale"])})


@needs_hopper
@pytest.mark.parametrize(
    "case", [x for x in HOPPER if x.allows(transposed=True, plain=False) and not (x.quantizes or x.planes)], ids=str
)
@pytest.mark.parametrize(("along_k", "cluster"), [(False, 1), (False, 2), (True, 1)])
def test_every_hopper_tile_serves_groups(case, along_k, cluster):
    fp8, offsets = case.fp8, ends_of([5, 0, 129, 700, 64, 200], "cuda")
    a = randn(1104, 304, device="cuda")
    a, b = (a.t(), randn(1104, 400, device="cuda")) if along_k else (a, randn(6, 400, 304, device="cuda").mT)
    (a, a_scale, real_a), (b, b_scale, real_b) = (
        (in_fp8(a, (1, 128)), in_fp8(b, (128, 128))) if fp8 else [(x, None, x) for x in (a, b)]
    )
    with forced(Choice(case.tile, cluster=cluster)), ops.options(max_sms=5):
        result = ops.grouped_gemm(a, b, offsets, a_scale, b_scale)
    assert_within(result, expected_groups(real_a, real_b, offsets, fp8=fp8))


@needs_gpu
@pytest.mark.parametrize("rows", [48, 1000])
def test_nothing_is_touched_beside_tensors_that_begin_or_end_an_allocation(rows):
    """TMA reads near a map's base for rows that are out of bounds, so a base outside the tensor can fault."""
    offsets = ends_of([5, 0, rows - 9], DEVICE)
    for side in (slice(rows * 128), slice(-rows * 128, None)):
        torch.cuda.empty_cache()
        a, b, out = [torch.randn(2**24, device=DEVICE, dtype=torch.bfloat16)[side].view(rows, 128) for _ in range(3)]
        weights = ops.grouped_gemm(a.t(), b, offsets)
        assert_within(weights, expected_groups(a.t(), b, offsets))
        ops.grouped_gemm_out(out, a, weights, offsets)
        assert_within(out, expected_groups(a, weights, offsets))


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn], ids=str)
def test_large_masked_results_stop_at_their_counts(dtype):
    a, w, counts = (
        randn(3, 300, 64, device=DEVICE),
        randn(3, 512, 64, device=DEVICE),
        torch.tensor([1, 299, 130], device=DEVICE),
    )
    out, scale = torch.ones(3, 300, 512, device=DEVICE).to(dtype), torch.ones(3, 300, 4, device=DEVICE)
    ops.masked_gemm_out(out, a, w.mT, counts, None, None, None, scale if dtype.itemsize == 1 else None)
    counted, (value, slack) = torch.arange(300, device=DEVICE) < counts[:, None], expected(a, w.mT)
    result = dequantized(out, scale)
    assert (result[~counted] == 1).all()
    rounding = torch.finfo(dtype).eps * (
        value.abs() + dequantized(torch.ones_like(value), scale) * (dtype.itemsize == 1) / 64
    )
    assert_within(result[counted], Bounded(value[counted], (slack + rounding)[counted]))


@needs_gpu
def test_a_group_of_many_bands(backend):
    a, b, offsets = randn(7000, 64, device=DEVICE), randn(3, 64, 520, device=DEVICE), ends_of([4500, 3, 2400], DEVICE)
    assert_within(ops.grouped_gemm(a, b, offsets), expected_groups(a, b, offsets))


@needs_gpu
@pytest.mark.parametrize("along_k", [False, True])
def test_offsets_may_change_between_graph_replays(backend, along_k):
    a, offsets = randn(320, 320, device=DEVICE), ends_of([80] * 4, DEVICE)
    b, graph = randn(*offsets.shape[along_k:], 320, 136, device=DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.grouped_gemm(a, b, offsets)
    for sizes in ([80] * 4, [0, 320, 0, 0], [1, 127, 129, 5], [0] * 4):
        offsets.copy_(ends_of(sizes, DEVICE))
        result.fill_(NAN)
        graph.replay()
        assert_within(result, expected_groups(a, b, offsets))


@needs_gpu
def test_the_last_weight_may_lie_past_two_to_the_31(backend):
    b = torch.empty(33, 8192, 8192, dtype=torch.bfloat16, device=DEVICE)
    b[32].normal_()
    a, offsets = randn(70, 8192, device=DEVICE), ends_of([0] * 32 + [70], DEVICE)
    assert clamped(offsets, 70)[32] == slice(0, 70)
    assert_within(ops.grouped_gemm(a, b.mT, offsets), expected(a, b[32].t()))
