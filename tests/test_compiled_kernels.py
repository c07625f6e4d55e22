"""What plans and binaries look like for each GPU. Nothing here needs one."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from torch_jit_ops.planning.tiles import Choice
from torch_jit_ops.runtime import Target, binaries
from torch_jit_ops.runtime.target import _TYPICAL, device_target

from .support.backends import forced
from .support.machine_code import compiled
from .support.plans import H100, HOPPER, PORTABLE, launches, meta, scratch_bytes
from .support.strategies import E4M3

BF16, FP32 = torch.bfloat16, torch.float32
ADA = Target.named("sm_89")  # The least shared memory, and every dtype.
PROMOTING_STACK = 64  # Bytes, for the widest tiles of FP8 and of planes. None of them is used in the main loop.
SM_BYTES, DRIVER_BYTES, SM_REGISTERS = 228 * 1024, 1024, 65536  # An H100's SM, and what each block costs it.


def layer(m, n, k, dtype=BF16, quantizes=False, target=H100):
    """The launches of a plain linear layer."""
    weight = meta(n, k, dtype=dtype)
    if dtype != E4M3:
        return launches("gemm", meta(m, k, dtype=dtype), weight.t(), target=target)
    scale = meta(-(-n // 128), k // 128, dtype=FP32)
    if quantizes:
        return launches("fp8_linear", meta(m, k), weight, scale, target=target)
    a, a_scale = meta(m, k, dtype=E4M3), meta(k // 128, m, dtype=FP32).t()
    return launches("scaled_gemm", a, weight.t(), a_scale, scale.t(), target=target)


def heaviest(case, target):
    """Split and, as far as the tile allows, gated, with every term, a saved pre-activation and fp32 results."""
    m, n, k = case.tile.rows, 1024, 4096
    gated = case.allows(gated=True)
    each_col = case.allows(gated, scales_each_col=True)
    wide = torch.promote_types(FP32, BF16 if case.fp8 else case.dtype)
    terms = meta(n, dtype=wide), meta(m, n // 2 if gated else n, dtype=wide) if case.allows(plain=False) else None
    weight, scale = meta(n, k, dtype=case.dtype), meta(n if each_col else n // 128, k // 128, dtype=FP32)
    keywords = {"activation": "geglu" if gated else "gelu", "target": target}
    with forced(Choice(case.tile, 2), case.planes):
        if case.quantizes:
            return launches("_fp8_linear_saving", meta(m, k), weight, scale, *terms, keeps_x=False, **keywords)
        scales = (meta(m, k // 128, dtype=FP32), scale.t()) if case.fp8 else ()
        name = "_scaled_gemm_saving" if case.fp8 else "_gemm_saving"
        return launches(name, meta(m, k, dtype=case.dtype), weight.t(), *scales, *terms, **keywords)


def plain(case, target, ways=1):
    with forced(Choice(case.tile, ways), case.planes):
        return layer(case.tile.rows, 1024, 4096, case.dtype, case.quantizes, target)


def shared_memory(launch, kernel):
    extra = launch.attributes.shared_memory
    return -(-(kernel.shared_memory + extra) // 1024) * 1024 if extra else kernel.shared_memory


def assert_hopper_kernel_is_sound(launch, case):
    kernel = compiled(launch.variant, H100.arch)
    assert shared_memory(launch, kernel) <= H100.shared_memory
    assert "serialized" not in kernel.log
    if case.tile.shares_sm:
        assert 2 * (shared_memory(launch, kernel) + DRIVER_BYTES) <= SM_BYTES
        assert 2 * kernel.resources()["REG"] * kernel.threads <= SM_REGISTERS


@pytest.mark.parametrize("name", _TYPICAL)
@pytest.mark.parametrize(("m", "dtype"), [(1, BF16), (4096, BF16), (4096, FP32), (1, E4M3), (4096, E4M3)], ids=str)
def test_layers_fit_every_gpu_without_spills(name, m, dtype):
    target = Target.named(name)
    if dtype == E4M3 and target.arch < 89:
        with pytest.raises(RuntimeError, match=f"{name}; FP8 needs sm_89"):
            layer(m, 4096, 4096, dtype, True, target)
        return
    for launch in layer(m, 4096, 4096, dtype, True, target):
        kernel = compiled(launch.variant, target.arch)
        assert shared_memory(launch, kernel) <= target.shared_memory
        promotes = (name, m, launch.variant.kernel.__name__) == ("sm_90", 4096, "hopper_gemm") and dtype != BF16
        assert kernel.resources()["STACK"] <= PROMOTING_STACK * promotes


@pytest.mark.parametrize("case", PORTABLE, ids=str)
def test_portable_tile_does_not_spill(case):
    target = Target.named("sm_80") if case.planes else ADA  # The planner takes no planes on sm_89.
    (launch,) = plain(case, target)
    assert compiled(launch.variant, target.arch).resources()["STACK"] == 0


@pytest.mark.parametrize("case", [case for case in PORTABLE if case.dtype == BF16], ids=str)
def test_portable_tile_stays_pipelined_on_hopper(case):
    (launch,) = plain(case, H100)
    assert "serialized" not in compiled(launch.variant, H100.arch).log


@pytest.mark.parametrize("case", PORTABLE, ids=str)
def test_portable_tile_fits_with_the_heaviest_epilogue(case):
    (launch,) = heaviest(case, ADA)
    assert compiled(launch.variant, ADA.arch).shared_memory <= ADA.shared_memory


@pytest.mark.parametrize(
    ("case", "ways"), [(case, ways) for case in HOPPER for ways in (1, 2) if ways == 1 or case.tile.rows < 64], ids=str
)
def test_hopper_tile_uses_tma_and_wgmma_and_does_not_spill(case, ways):
    *_, launch = plain(case, H100, ways)
    kernel = compiled(launch.variant, H100.arch)
    assert_hopper_kernel_is_sound(launch, case)
    opcodes = kernel.opcodes()
    products = [i for i, opcode in enumerate(opcodes) if opcode.endswith("GMMA")]
    assert products
    assert "UTMALDG" in opcodes
    assert case.tile.rows < 64 or "UTMASTG" in opcodes
    assert kernel.resources()["STACK"] <= PROMOTING_STACK * ((case.fp8 or case.planes) and case.tile.cols > 128)
    share = len(products) // case.tile.roles  # The roles' code is alike, and comes one after the other.
    for first in range(0, len(products), share):
        loop = opcodes[products[first] : products[first + share - 1]]
        assert not {"LDL", "STL"} & set(loop)
        assert case.planes or "R2UR" not in loop  # It appears where ptxas has given up uniform registers.


@pytest.mark.parametrize("case", HOPPER, ids=str)
def test_hopper_tile_fits_with_the_heaviest_epilogue(case):
    *_, launch = heaviest(case, H100)
    assert_hopper_kernel_is_sound(launch, case)


def experts(tokens, dtype, target):
    ids, weights = (
        meta(tokens, 2, dtype=torch.int64),
        [meta(8, 1024, 1024, dtype=dtype), meta(8, 1024, 512, dtype=dtype)],
    )
    scales = [meta(8, 8, 8, dtype=FP32), meta(8, 8, 4, dtype=FP32)] * (dtype == E4M3)
    return launches("moe", meta(tokens, 1024), ids, meta(tokens, 2), *weights, *scales, target=target)


@pytest.mark.parametrize("target", [H100, ADA], ids=["sm_90", "sm_89"])
@pytest.mark.parametrize(
    "work", [(1, BF16), (64, BF16), (4096, BF16), (1, E4M3), (64, E4M3), (4096, E4M3), "along k"], ids=str
)
def test_grouped_kernels_fit_and_stay_pipelined(work, target):
    if work == "along k":
        planned = launches(
            "grouped_gemm", meta(8192, 4096).t(), meta(8192, 4096), meta(8, dtype=torch.int32), target=target
        )
    else:
        planned = experts(*work, target)
    for launch in planned:
        kernel = compiled(launch.variant, target.arch)
        assert shared_memory(launch, kernel) <= target.shared_memory
        assert "serialized" not in kernel.log
        assert kernel.resources()["STACK"] <= PROMOTING_STACK * (work[1] == E4M3)


@pytest.mark.parametrize("case", HOPPER + PORTABLE, ids=str)
def test_binary_depends_on_neither_the_exact_m_nor_the_sm_count(case):
    rows = (1, 2, 7, 8, 13, 16) if case.quantizes else (2, 7, 16, 17, 100, 128, 129)
    with forced(Choice(case.tile), case.planes):
        variants = {
            launch.variant
            for m, sms in itertools.product(rows, (78, 114, 132))
            for launch in layer(m, 128, 1024, case.dtype, case.quantizes, H100._replace(sms=sms))
        }
    assert len({variant for variant in variants if variant.kernel.__name__.endswith("gemm")}) == 1


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_a_few_binaries_serve_every_batch_size(dtype):
    sizes = [*range(1, 300), *range(300, 20000, 97)]
    assert len({launch.variant for m in sizes for launch in layer(m, 4096, 4096, dtype, True)}) <= 20


@pytest.mark.parametrize("target", [H100, ADA], ids=["sm_90", "sm_89"])
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_split_k_scratch_is_at_most_one_wave_of_tiles(dtype, target):
    shapes = itertools.product((1, 16, 100, 1000, 10000), (128, 4096, 65536), (1024, 16384, 2**20))
    largest = max(scratch_bytes(layer(*shape, dtype, target=target)) for shape in shapes)
    assert 0 < largest <= target.sms * 128 * 256 * 4


@pytest.mark.parametrize(("sms", "room"), [(132, 120), (114, 100)])
def test_clusters_of_four_all_run_at_once(sms, room):
    shapes = itertools.product(range(72, 1200, 40), (768, 1440, 2880, 5120))
    planned = [layer(m, n, 4096, target=H100._replace(sms=sms))[0] for m, n in shapes]
    assert max(launch.grid[0] for launch in planned if launch.attributes.cluster == (4, 1, 1)) == room


@pytest.mark.parametrize("target", [H100, ADA], ids=["sm_90", "sm_89"])
@pytest.mark.parametrize("m", [8, 64, 4096])
def test_aligned_operands_are_not_copied_in_any_layout(m, target):
    for a, b in itertools.product((meta(m, 2048), meta(2048, m).t()), (meta(2048, 4096), meta(4096, 2048).t())):
        assert len(launches("gemm", a, b, target=target)) == 1


def test_only_the_operand_that_tma_cannot_read_is_copied():
    planned = launches("gemm", meta(4096, 1025)[:, :1024], meta(1024, 4096))
    assert (len(planned), scratch_bytes(planned)) == (2, 4096 * 1024 * 2)


def test_turing_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="T4", major=7, minor=5))
    with pytest.raises(RuntimeError, match=r"T4 is sm_75.*needs sm_80"):
        device_target.__wrapped__(0)
    with pytest.raises(ValueError, match="'sm_75'; expected one of sm_80"):
        Target.named("sm_75")


def test_quantize_is_refused_below_ada():
    with pytest.raises(RuntimeError, match="sm_86; FP8 needs sm_89"):
        launches("quantize", meta(4, 128), (1, 128), target=Target.named("sm_86"))


def test_binary_that_does_not_fit_is_refused():
    (launch,) = layer(1, 4096, 4096, target=ADA)
    with pytest.raises(RuntimeError, match="bytes of shared memory; sm_89 has 1024"):
        binaries.binary(launch.variant, ADA._replace(shared_memory=1024))
