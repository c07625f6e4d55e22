"""A role's epilogue: from its sums to finished chunks."""

import triton.language as tl

from ..arguments import Product, Schedule, Work
from ..epilogue import finish, load_bias, load_scale, preactivation, quantize_result, to_save
from ..planes import is_lost, settle
from ..split import merge
from . import residual
from ._gluon import gl, gluon
from .ring import Position
from .store import Outbox, indices, place, send


@gluon.jit
def load_terms(product: Product, schedule: Schedule, work: Work, ROLE: gl.constexpr, SHAPE: gl.constexpr) -> tl.tuple:
    """For each chunk, a's final scales, b's and the bias. A thread holds one value of each until the epilogue."""
    COMPACT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    terms = ()
    for side in gl.static_range(len(SHAPE.b)):
        for j in gl.static_range(gl.constexpr(SHAPE.chunks)):
            rows = work.row + place(SHAPE, ROLE, j)[0] + gl.arange(0, SHAPE.chunk if SHAPE.swap else 64, COMPACT)
            cols = work.col + place(SHAPE, ROLE, j)[1] + gl.arange(0, 64 if SHAPE.swap else SHAPE.chunk, COMPACT)
            a_scale = load_scale(product.a, work, rows, work.row_end)
            b_scale = load_scale(product.parts[side].b, work, cols, schedule.n)
            terms += ((a_scale, b_scale, load_bias(product.parts[side], schedule, work, cols)),)
    return terms


@gluon.jit
def _write(
    chunks: tl.tuple,
    terms: tl.tuple,
    at: Position,
    route: tl.tuple,
    product: Product,
    staging: tl.tensor,
    outbox: Outbox,
    schedule: Schedule,
    work: Work,
    ROLE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> tl.tuple:
    LAYOUT: gl.constexpr = chunks[0].type.layout
    SIDES: gl.constexpr = len(SHAPE.b)
    EACH: gl.constexpr = SHAPE.stores // SHAPE.chunks
    # A store's fence waits for earlier loads, so residuals are read in batches: as many as 64 registers hold.
    BITS: gl.constexpr = 16 if product.residual is None else product.residual.data.dtype.element_ty.primitive_bitwidth
    BATCH: gl.constexpr = max(64 * 32 * 128 // (chunks[0].numel * BITS * (1 + (product.up is not None))), 1)
    TOGETHER: gl.constexpr = 1 if product.out.scale is None else 128 // chunks[0].shape[1]  # They share a scale.
    places: tl.tuple = ()
    residuals: tl.tuple = ()
    results = ()
    for j in gl.static_range(gl.constexpr(SHAPE.chunks)):
        places += ((work.row + place(SHAPE, ROLE, j)[0], work.col + place(SHAPE, ROLE, j)[1]),)
    for j in gl.static_range(gl.constexpr(SHAPE.chunks)):
        if SHAPE.residual is None:
            for ahead in gl.static_range(len(residuals), min(j - j % BATCH + BATCH, SHAPE.chunks)):
                residuals += (residual.read(product, schedule, work, *places[ahead], chunks[0]),)
            own = [residual.narrow(x, LAYOUT) for x in residuals[j]]
        else:
            if j == len(residuals):
                taken, at = residual.take(at, route, j, ROLE, SHAPE)
                residuals += taken
            own = residuals[j]
        values = ()
        for side in gl.static_range(SIDES):
            a_scale, b_scale, bias = terms[side * SHAPE.chunks + j]
            a_scale = gl.convert_layout(a_scale, gl.SliceLayout(1, LAYOUT))
            b_scale, bias = [gl.convert_layout(term, gl.SliceLayout(0, LAYOUT)) for term in (b_scale, bias)]
            total = chunks[side * SHAPE.chunks + j]
            values += (preactivation(total, a_scale, b_scale, bias, product.a, product.parts[side], schedule, work),)
            if product.saves:
                saved = to_save(values[side], own, product)
                outbox = send(saved, product, staging, outbox, schedule, work, j * EACH + side, ROLE, SHAPE)
        results += (finish(values[0], values[SIDES - 1], own, product),)
        if len(results) == TOGETHER:
            if product.out.scale is not None:
                row, start = places[j + 1 - TOGETHER]
                rows, cols = indices(chunks[0], row, start)
                results = quantize_result(results, product.out, schedule, work, rows, cols, start, staging.dtype)
            for i in gl.static_range(TOGETHER):
                outbox = send(
                    results[i], product, staging, outbox, schedule, work, (j + 2 - TOGETHER + i) * EACH - 1, ROLE, SHAPE
                )
            results = ()
    return at, outbox


@gluon.jit
def _settle(
    chunks: tl.tuple, product: Product, schedule: Schedule, work: Work, ROLE: gl.constexpr, SHAPE: gl.constexpr
) -> tl.tuple:
    row, sizes, settled = work.row + place(SHAPE, ROLE, 0)[0], gl.abs(chunks[0]), ()
    for j in gl.static_range(1, len(chunks)):
        sizes += gl.abs(chunks[j])
    lost = is_lost(sizes, schedule, work, *indices(sizes, row, work.col))
    any_lost = gl.max(gl.max(lost.to(gl.int32), 1), 0) > 0
    for j in gl.static_range(len(chunks)):
        rows, cols = indices(sizes, row, work.col + j % SHAPE.chunks * SHAPE.chunk)
        settled += (
            settle(chunks[j], any_lost, product.a, product.parts[j // SHAPE.chunks].b, schedule, work, rows, cols),
        )
    return settled


@gluon.jit
def _merge(chunks: tl.tuple, schedule: Schedule, work: Work, ROLE: gl.constexpr, SHAPE: gl.constexpr) -> tl.tuple:
    """Sums go through memory in the order of their registers, so that a thread moves 16 bytes at once."""
    FLAT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    EIGHTS: gl.constexpr = SHAPE.chunk // 8
    offsets, flat, merged = gl.arange(0, 64 * SHAPE.chunk, FLAT), (), ()
    # A chunk's rows are (warp, half, quad), and its columns (eight, thread in the quad, pair).
    for i in gl.static_range(len(chunks)):
        ordered = chunks[i].reshape(4, 2, 8, EIGHTS, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(64 * SHAPE.chunk)
        flat += (gl.convert_layout(ordered, FLAT, assert_trivial=True),)
    rows = offsets // 512 * 8 if SHAPE.swap else offsets // 128 % 4 * 16 + offsets // 16 % 8
    wanted = work.row + place(SHAPE, ROLE, 0)[0] + rows < work.row_end
    flat, complete = merge(flat, offsets, wanted, schedule.split, work, ROLE, SHAPE.roles, 128)
    for i in gl.static_range(len(chunks)):
        chunk = flat[i].reshape(EIGHTS, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, SHAPE.chunk)
        merged += (gl.convert_layout(chunk, chunks[i].type.layout, assert_trivial=True),)
    return merged, complete


@gluon.jit
def write(
    chunks: tl.tuple,
    terms: tl.tuple,
    at: Position,
    route: tl.tuple,
    product: Product,
    staging: tl.tensor,
    outbox: Outbox,
    schedule: Schedule,
    work: Work,
    ROLE: gl.constexpr,
    SHAPE: gl.constexpr,
) -> tl.tuple:
    """Finish a role's share of a tile. Return its place in the ring, and its outbox."""
    if SHAPE.in_planes:
        chunks = _settle(chunks, product, schedule, work, ROLE, SHAPE)
    complete = True
    if schedule.split is not None:
        chunks, complete = _merge(chunks, schedule, work, ROLE, SHAPE)
    if SHAPE.swap:
        chunks = [gl.permute(chunk, (1, 0)) for chunk in chunks]
    if complete:
        at, outbox = _write(chunks, terms, at, route, product, staging, outbox, schedule, work, ROLE, SHAPE)
    return at, outbox
