"""A call of each of DeepGEMM's products, which this library and the real one both accept, with its reference."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .accuracy import COARSE, Bounded, assert_within, dequantized, expected
from .backends import DEVICE
from .samples import BF16, E4M3, F32, blocks, randn, scales

M, N, K = 192, 256, 384
ROWS = (100, 0, 130, 50)
DEPTHS = (128, 0, 256)


class Call(NamedTuple):
    """`valid` picks the rows of `d` that count."""

    a: object
    b: object
    d: torch.Tensor
    rest: tuple
    keywords: dict
    reference: Bounded
    valid: object = ...
    accumulates: bool = False

    def run(self, function, d=None):
        d = self.d.clone() if d is None else d
        function(self.a, self.b, d, *self.rest, **self.keywords, **{"c": d} if self.accumulates else {})
        return d

    def check(self, d):
        assert_within(d[self.valid], Bounded(*[x[self.valid] for x in self.reference]))


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def nans(*shape, dtype=BF16):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def operand(fp8, *shape, block=1):
    """An operand `[..., rows, K]`, and its real values."""
    if not fp8:
        return (x := randn(*shape)), x.double()
    *groups, rows, depth = shape
    pair = randn(*shape, dtype=E4M3, std=16), scales(*groups, rows if block == 1 else blocks(rows), blocks(depth))
    return pair, dequantized(*pair)


def each_part(function, x):
    return tuple(map(function, x)) if isinstance(x, tuple) else function(x)


def turned(x):
    """FP8 data stays K-major, the only way that DeepGEMM reads it on Hopper."""
    return each_part(lambda part: part.mT, x) if isinstance(x, tuple) else x.mT.contiguous()


def spoil(x, padding):
    """NaN in the data and in the scales of the rows that do not count."""
    for part in x if isinstance(x, tuple) else (x,):
        part.view(torch.uint8)[padding] = 255


def product(fp8, a, b, c=None):
    return expected(a, b.mT, residual=c, c=COARSE if fp8 else (8 + a.shape[-1] / 16) * 2.0**-23)


def dense(fp8, layout, accumulates=False):
    """In FP8, DeepGEMM accumulates only with a scale for each row of b, and into fp32."""
    (a, real_a), (b, real_b) = operand(fp8, M, K), operand(fp8, N, K, block=1 if accumulates else 128)
    a, b = turned(a) if layout[0] == "t" else a, b if layout[1] == "t" else turned(b)
    d = randn(M, N, dtype=F32) if accumulates else nans(M, N)
    keywords = {"recipe": (1, 1, 128)} if fp8 and accumulates else {}
    return Call(a, b, d, (), keywords, product(fp8, real_a, real_b, d if accumulates else None), ..., accumulates)


def row_ids(sizes, alignment=128):
    return [i for group, size in enumerate(sizes) for i in [group] * size + [-1] * (-size % alignment)]


def contiguous(fp8, layout, psum=False, ids=None):
    ids = ids or row_ids(ROWS) + [-1] * 128
    (a, real_a), (b, real_b) = operand(fp8, len(ids), K), operand(fp8, len(ROWS), N, K, block=128)
    group, rows = ints(ids).long(), torch.arange(len(ids), device=DEVICE)
    reference = Bounded(*[x[group.clamp(0, len(ROWS) - 1), rows] for x in product(fp8, real_a, real_b)])
    spoil(a, group < 0)
    ends = list(itertools.accumulate(ROWS, lambda end, size: end + -end % 128 + size))
    rest, keywords = (ints(ends if psum else ids),), {"use_psum_layout": psum}
    return Call(a, b if layout == "nt" else turned(b), nans(len(ids), N), rest, keywords, reference, group >= 0)


def masked(fp8):
    (a, real_a), (b, real_b) = operand(fp8, len(ROWS), 256, K), operand(fp8, len(ROWS), N, K, block=128)
    valid = torch.arange(256, device=DEVICE) < ints(ROWS)[:, None]
    spoil(a, ~valid)
    return Call(a, b, nans(len(ROWS), 256, N), (ints(ROWS), 70), {}, product(fp8, real_a, real_b), valid)


def along_k(fp8, depths=DEPTHS):
    (a, real_a), (b, real_b) = operand(fp8, 256, sum(depths)), operand(fp8, N, sum(depths))
    d = randn(len(depths), 256, N, dtype=F32)
    parts = [product(fp8, x, y, c) for x, y, c in zip(real_a.split(depths, 1), real_b.split(depths, 1), d, strict=True)]

    def flat(data, scale):
        pieces = [piece.flatten() for piece in data.view(torch.uint8).split(depths, 1)]
        return torch.cat(pieces).view(E4M3), scale.t().contiguous().t()

    a, b = [flat(*x) if fp8 else turned(x) for x in (a, b)]
    reference = Bounded(*map(torch.stack, zip(*parts, strict=True)))
    return Call(a, b, d, (list(depths), ints(depths)), {}, reference, ..., True)


class Case(NamedTuple):
    function: str
    label: str
    maker: Callable
    arguments: tuple = ()

    def make(self, **how):
        return self.maker("fp8" in self.function, *self.arguments, **how)

    def __str__(self):
        return f"{self.function}-{self.label}".rstrip("-")


CASES = [
    case
    for kind in ("bf16", "fp8")
    for case in [
        *[Case(f"{kind}_gemm_{layout}", "", dense, (layout,)) for layout in ("nt", "nn", "tn", "tt")],
        Case(f"{kind}_gemm_nt", "accumulating", dense, ("nt", True)),
        *[Case(f"m_grouped_{kind}_gemm_{layout}_contiguous", "", contiguous, (layout,)) for layout in ("nt", "nn")],
        Case(f"m_grouped_{kind}_gemm_nt_contiguous", "psum", contiguous, ("nt", True)),
        Case(f"{kind}_m_grouped_gemm_nt_masked", "", masked),
        Case(f"k_grouped_{kind}_gemm_{'nt' if kind == 'fp8' else 'tn'}_contiguous", "", along_k),
    ]
]
