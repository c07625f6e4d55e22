"""Ordered split-K. Each piece of a tile publishes its sum, and the last to arrive adds them all in K order.

No block waits for another, and the bits do not depend on who arrives last.
"""

import triton
import triton.language as tl

from .arguments import Split, Work


@triton.jit
def _gather(
    totals: tl.tuple, at: tl.tensor, wanted: tl.tensor, ways: tl.tensor, PIECE: tl.constexpr, UNROLL: tl.constexpr
) -> tl.tuple:
    """`UNROLL` pieces are in flight at once, since each round trip to L2 costs about 0.3 us."""
    totals = [tl.where(False, total, 0) for total in totals]  # Zeros in the same layout.
    for start in range(0, ways, UNROLL):
        for ahead in tl.static_range(UNROLL):
            piece, mask, sums = at + (start + ahead) * PIECE, wanted & (start + ahead < ways), ()
            for i in tl.static_range(len(totals)):
                sums += (totals[i] + tl.load(piece + i * at.numel, mask=mask, other=0, cache_modifier=".cg"),)
            totals = sums
    return totals


@triton.jit
def merge(
    totals: tl.tuple,
    offsets: tl.tensor,
    wanted: tl.tensor,
    split: Split,
    work: Work,
    ROLE: tl.constexpr,
    ROLES: tl.constexpr,
    THREADS: tl.constexpr,
) -> tl.tuple:
    """Return the sums over all of K, and whether this block is the one that has them.

    `totals` are one role's accumulators, all of one shape. `offsets` numbers the elements of one of
    them, and `wanted` marks those that reach the result.
    """
    SHARE: tl.constexpr = len(totals) * offsets.numel
    PIECE: tl.constexpr = ROLES * SHARE
    tile = (work.piece.to(tl.uint32) // split.ways.to(tl.uint32)).to(tl.int32)
    for i in tl.static_range(len(totals)):
        tl.store(split.partials + (work.piece * PIECE + ROLE * SHARE + i * offsets.numel) + offsets, totals[i], wanted)
    tl.debug_barrier()  # One thread arrives for all.
    counter = split.counters + (split.first_counter + tile * ROLES + ROLE)
    complete = tl.atomic_add(counter, 1, sem="acq_rel") == split.ways - 1
    if complete:
        tl.store(counter, 0)
        at = split.partials + (tile * split.ways * PIECE + ROLE * SHARE) + offsets
        totals = _gather(totals, at, wanted, split.ways, PIECE, min(max(64 * THREADS // SHARE, 1), 4))
    return totals, complete
