"""`torch_jit_ops.deep_gemm` against a plain reference. `test_deep_gemm_real.py` compares it with DeepGEMM."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_jit_ops
from torch_jit_ops import deep_gemm
from torch_jit_ops.deep_gemm.contiguous import contiguous_out

from .support import deep_gemm_calls as calls
from .support.accuracy import dequantized
from .support.backends import DEVICE, interpret_without_gpu, needs_gpu
from .support.compare import assert_same
from .support.deep_gemm_calls import CASES, ROWS, ints, row_ids
from .support.machine_code import compiled
from .support.plans import H100, meta
from .support.samples import E4M3, F32, randn, scales

each_case = pytest.mark.parametrize("case", CASES, ids=str)
grouped_nt = deep_gemm.m_grouped_bf16_gemm_nt_contiguous


@pytest.fixture
def backend(backend, monkeypatch):
    if backend.name == "interpreter":
        interpret_without_gpu(monkeypatch, contiguous_out)
    return backend


@pytest.fixture
def set_alignment():
    yield deep_gemm.set_mk_alignment_for_contiguous_layout
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)


@each_case
def test_valid_rows_are_right_whatever_the_padding_holds(case):
    call = case.make()
    call.check(call.run(getattr(deep_gemm, case.function)))


@each_case
def test_no_product_reads_a_tensor_on_the_host(case):
    call = case.make()
    with FakeTensorMode() as mode:
        fake = calls.Call(*tree_map_only(torch.Tensor, mode.from_tensor, tuple(call)))
        assert fake.run(getattr(deep_gemm, case.function)).shape == call.d.shape


@needs_gpu
@pytest.mark.parametrize("case", [case for case in CASES if "_nt" in case.function or "k_" in case.function], ids=str)
def test_a_cuda_graph_follows_new_operands_and_groups(case):
    changes = {calls.along_k: {"depths": (256, 128, 0)}}
    if case.maker is calls.contiguous and not case.label:
        changes[case.maker] = {"ids": row_ids((0, 300, 1, 128))}
    first, second, graph = case.make(), case.make(**changes.get(case.maker, {})), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first.run(getattr(deep_gemm, case.function), first.d)
    for target, source in zip(*[tree_leaves(call[:4]) for call in (first, second)], strict=True):
        if isinstance(target, torch.Tensor):
            target.copy_(source)
    graph.replay()
    second.check(first.d)


@pytest.mark.parametrize("psum", [False, True])
def test_both_contiguous_layouts_on_each_backend(backend, psum):
    call = calls.contiguous(False, "nt", psum)
    call.check(call.run(grouped_nt))


@pytest.mark.parametrize("alignment", [1, 96])
def test_groups_follow_the_alignment(backend, set_alignment, alignment):
    set_alignment(alignment)
    assert deep_gemm.get_mk_alignment_for_contiguous_layout() == alignment
    call = calls.contiguous(False, "nt", ids=[-1] * 1056 * (alignment == 1) + row_ids((0, 100, 7, 0), alignment))
    call.check(call.run(grouped_nt))


def test_a_row_whose_group_is_out_of_order_or_out_of_range_gets_nan(backend):
    ids = [1] * 100 + [2] * 28 + [0] * 128 + [len(ROWS)] * 128 + [3] * 70
    call = calls.contiguous(False, "nt", ids=ids)
    d, served = call.run(grouped_nt), ints(ids) % 2 == 1
    call._replace(valid=served).check(d)
    assert d[~served].isnan().all()


@pytest.mark.parametrize("psum", [False, True])
def test_the_layout_kernels_compile(psum):
    layout = meta(4 if psum else 640, dtype=torch.int32)
    args = meta(640, 256), meta(640, 384), meta(4, 256, 384).mT, layout, None, None, 128, psum
    own = [x for x in contiguous_out.plan(args, None, H100).launches if "deep_gemm" in x.variant.kernel.fn.__module__]
    assert len(own) == 2 - psum
    assert all(compiled(launch.variant, 90).cubin for launch in own)


@pytest.mark.parametrize("depths", [(384,), (0, 0)])
def test_groups_along_k_may_be_one_or_all_empty(depths):
    call = calls.along_k(True, depths)
    call.check(call.run(deep_gemm.k_grouped_fp8_gemm_nt_contiguous))


def test_masked_rows_are_left_alone():
    call = calls.masked(True)
    assert (call.run(deep_gemm.m_grouped_fp8_gemm_nt_masked, torch.ones_like(call.d))[~call.valid] == 1).all()


@pytest.mark.parametrize("case", [case for case in CASES if case.label == "accumulating" or "k_" in str(case)], ids=str)
def test_c_may_be_another_tensor(case):
    call, function = case.make(), getattr(deep_gemm, case.function)
    apart = call._replace(accumulates=False, keywords=call.keywords | {"c": call.d})
    call.check(apart.run(function, torch.full_like(call.d, torch.nan)))


def test_other_spellings_are_the_same_functions():
    for name in {case.function for case in CASES if case.function.startswith(("fp8_gemm", "m_grouped_fp8"))}:
        assert getattr(deep_gemm, name.replace("fp8", "fp8_fp4")) is getattr(deep_gemm, name)
    assert deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked is deep_gemm.fp8_m_grouped_gemm_nt_masked
    assert deep_gemm.m_grouped_bf16_gemm_nt_masked is deep_gemm.bf16_m_grouped_gemm_nt_masked


def test_what_is_not_supported_says_so():
    a, b, d = calls.dense(True, "nt")[:3]
    rows, along_k = calls.contiguous(False, "nt"), calls.along_k(True)
    nt, k_grouped = deep_gemm.fp8_gemm_nt, deep_gemm.k_grouped_fp8_gemm_nt_contiguous
    for kind, message, call in [
        (TypeError, "a is a Tensor; expected a pair", lambda: nt(a[0], b, d)),
        (TypeError, "b holds Tensor and NoneType", lambda: nt(a, (b[0], None), d)),
        (TypeError, "b is torch.int8; expected torch.float8", lambda: nt(a, (b[0].view(torch.int8), b[1]), d)),
        (TypeError, "a_scale is torch.int32", lambda: nt((a[0], a[1].int()), b, d)),
        (NotImplementedError, r"blocks of \(1, 32\)", lambda: nt(a, b, d, recipe_a=(1, 32), recipe_b=(1, 32))),
        (ValueError, r"b's scale has shape \[2, 3\]; expected \[256, 3\]", lambda: nt(a, b, d, recipe=(1, 1, 128))),
        (ValueError, "two in each of the others", lambda: nt(a, b, d, recipe_a=(1, 128))),
        (ValueError, r"grouped_layout has shape \[4\]; expected \[640\]", lambda: grouped_nt(*rows[:3], ints(ROWS))),
        (TypeError, "grouped_layout is torch.int64", lambda: grouped_nt(*rows[:3], rows.rest[0].long())),
        (NotImplementedError, "use_psum_layout", lambda: k_grouped(*along_k[:3], *along_k.rest, use_psum_layout=True)),
        (ValueError, "multiples of 128", lambda: k_grouped(*along_k[:3], [100, 28, 256], along_k.rest[1])),
        (ValueError, "expected 256 x 128", lambda: k_grouped(*along_k[:3], [128, 0, 0], along_k.rest[1])),
        (AttributeError, "has no fp8_mqa_logits; it has", lambda: deep_gemm.fp8_mqa_logits),
    ]:
        with pytest.raises(kind, match=message):
            call()


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(("name", "block"), [("token", (1, 128)), ("channel", (128, 1)), ("block", (128, 128))])
def test_casts_scale_each_block_by_its_largest_value(name, block, use_ue8m0):
    x = randn(130, 200)
    x[:128, :128], x[-1, -1] = 0, 448
    data, scale = getattr(deep_gemm, f"per_{name}_cast_to_fp8")(x, use_ue8m0)
    largest = torch.nn.functional.max_pool2d(x.cpu().double().abs()[None], block, ceil_mode=True)[0]
    wanted = largest.clamp_min(1e-4) / 448
    torch.testing.assert_close(
        scale.cpu(), (wanted.log2().ceil().exp2() if use_ue8m0 else wanted).float(), atol=0, rtol=2**-22
    )
    assert (data.dtype, data.is_contiguous(), scale.is_contiguous()) == (E4M3, True, True)
    half_a_subnormal = dequantized(torch.ones_like(x), scale) * 2**-10
    assert ((dequantized(data, scale) - x.double()).abs() <= x.double().abs() / 16 + half_a_subnormal).all()


def test_scales_are_laid_out_for_tma():
    assert [deep_gemm.get_tma_aligned_size(5, size) for size in (1, 2, 4)] == [16, 8, 8]
    assert (deep_gemm.ceil_div(129, 128), deep_gemm.align(129, 128), deep_gemm.align(128, 128)) == (2, 256, 128)
    for given, strides in ((scales(5, 3), (1, 8)), (scales(2, 5, 3), (24, 1, 8))):
        aligned = deep_gemm.get_mn_major_tma_aligned_tensor(given)
        assert_same(aligned, given)
        assert aligned.stride() == strides
        assert deep_gemm.get_mn_major_tma_aligned_tensor(aligned) is aligned
    transform, of_b = deep_gemm.transform_sf_into_required_layout, torch.ones(4, 2, 3, dtype=F32, device=DEVICE)
    assert transform(scales(5, 3), 5, 384, (1, 128, 128), is_sfa=True).stride() == (1, 8)
    assert transform(of_b, 256, 384, (1, 128, 128), 4, False) is of_b


def test_settings_are_kept():
    with torch_jit_ops.options():
        deep_gemm.set_num_sms(20)
        assert deep_gemm.get_num_sms() == torch_jit_ops.get_options().max_sms == 20
        deep_gemm.set_num_sms(0)
        assert torch_jit_ops.get_options().max_sms is None
    for enabled in (True, False):
        deep_gemm.set_pdl(enabled)
        assert deep_gemm.get_pdl() is enabled
