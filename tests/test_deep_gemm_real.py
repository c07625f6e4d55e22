"""The same calls go to `torch_jit_ops.deep_gemm` and to DeepGEMM, where that is installed."""

import pytest
import torch

from torch_jit_ops import deep_gemm
from torch_jit_ops.bench import peers

from .support.accuracy import Bounded, assert_within
from .support.backends import needs_hopper
from .support.compare import assert_same
from .support.deep_gemm_calls import CASES
from .support.samples import randn, scales

pytestmark = needs_hopper


@pytest.fixture
def real():
    if not peers.has_deep_gemm():
        pytest.skip(f"needs DeepGEMM: {peers.deep_gemm()}")
    return peers.deep_gemm()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_products_agree(real, case):
    call = case.make()
    ours, theirs = [call.run(getattr(library, case.function))[call.valid] for library in (deep_gemm, real)]
    reference = Bounded(*[x[call.valid] for x in call.reference])
    assert_within(theirs, reference)
    assert_within(ours, reference)


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize("name", ["per_token_cast_to_fp8", "per_channel_cast_to_fp8", "per_block_cast_to_fp8"])
def test_casts_give_the_same_bits(real, name, use_ue8m0):
    x = randn(256, 200)
    x[:128, :128] *= 1e-6
    ours, theirs = [getattr(library, name)(x, use_ue8m0) for library in (deep_gemm, real)]
    assert_same((ours[0].view(torch.uint8), ours[1]), (theirs[0].view(torch.uint8), theirs[1]))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("get_mk_alignment_for_contiguous_layout", ()),
        ("get_theoretical_mk_alignment_for_contiguous_layout", ()),
        ("get_tma_aligned_size", (5, 4)),
        ("get_num_sms", ()),
        ("ceil_div", (129, 128)),
        ("align", (129, 128)),
    ],
)
def test_numbers_agree(real, name, arguments):
    assert getattr(deep_gemm, name)(*arguments) == getattr(real, name)(*arguments)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("get_mn_major_tma_aligned_tensor", ()),
        ("transform_sf_into_required_layout", (5, 384, (1, 128, 128), None, True)),
    ],
)
def test_scale_layouts_agree(real, name, arguments):
    given = scales(5, 3)
    ours, theirs = [torch.from_dlpack(getattr(library, name)(given, *arguments)) for library in (deep_gemm, real)]
    assert_same(ours, theirs)
    assert ours.stride() == theirs.stride()
