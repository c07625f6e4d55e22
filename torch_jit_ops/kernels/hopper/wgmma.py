"""Tensor-core products of any width. Their sums are chunks: [64, chunk] tensors in the accumulator's layout."""

import triton.language as tl

from ._gluon import gl, gluon
from .shape import Instruction, Lane, Shape


@gluon.constexpr_function
def layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def _descriptor(name: str, lane: Lane, row: int, depth: int, base: str) -> str:
    """PTX that describes a lane from `row` and from `depth` bytes of K on. `base` is the stage's address over 16."""
    if lane.transposed:
        offset = row * lane.size // lane.run * lane.box_bytes + depth // lane.size * lane.run
    else:
        offset = depth // lane.run * lane.box_bytes + row * lane.run + depth % lane.run
    stride, swizzle = 8 * lane.run, {128: 1, 64: 2, 32: 3, 16: 0}[lane.run]
    leading = 16 if not lane.transposed else lane.box_bytes if swizzle else stride
    low, high = (lane.start + offset) >> 4 | leading >> 4 << 16, stride >> 4 | swizzle << 30
    return f"add.u32 low, {base}, {low}; mov.b64 {name}, {{low, {high}}};"


@gluon.constexpr_function
def _products(shape: Shape, role: int, instructions: tuple[Instruction, ...], depths: range, adds: bool) -> str:
    """The operands are the sums, the sums again if it `adds` to them, and the stage's address."""
    each, skipped = shape.chunk // 2, instructions[0].first
    base = f"${each * sum(x.count for x in instructions) * (1 + adds)}"
    lines = ["{.reg .b32 low; .reg .b64 left, right; wgmma.fence.sync.aligned;"]
    for depth in depths:
        for x in instructions:
            sums = ", ".join(f"${(x.first - skipped) * each + i}" for i in range(x.count * each))
            name = f"m64n{x.count * shape.chunk}k{32 // x.left.size}.f32.{x.left.element}.{x.right.element}"
            turned = f", {int(x.left.transposed)}, {int(x.right.transposed)}" * (x.left.size == 2)
            lines += [
                _descriptor("left", x.left, x.top + role * shape.share, depth, base),
                _descriptor("right", x.right, x.start, depth, base),
                f"wgmma.mma_async.sync.aligned.{name} {{{sums}}}, left, right, {int(adds or depth > depths[0])}, 1, 1"
                f"{turned};",
            ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;}"])


@gluon.constexpr_function
def _direct(shape: Shape, role: int) -> str:
    return _products(shape, role, shape.direct, range(0, 128 * shape.blocks, 32), True)


@gluon.constexpr_function
def _promoted(shape: Shape, role: int, block: int, index: int) -> str:
    return _products(shape, role, (shape.promoted[index],), range(128 * block, 128 * block + 128, 32), False)


@gluon.constexpr_function
def _constraints(chunks: int, each: int, tied: bool, addressed: bool) -> str:
    sums = range(chunks * each)
    return ",".join(["=f" for _ in sums] + [str(i) for i in sums] * tied + ["r"] * each * addressed)


@gluon.constexpr_function
def _floats(count: int) -> tuple[gl.dtype, ...]:
    return (gl.float32,) * count


@gluon.jit
def zeros(CHUNK: gl.constexpr, DTYPE: gl.constexpr) -> tl.tensor:
    return gl.zeros((64, CHUNK), DTYPE, layout(CHUNK))


@gluon.jit
def base_of(stage: tl.tensor) -> tl.tensor:
    """A stage's address as the products take it. In a cluster, an address also holds the block's rank."""
    return (stage & 0x3FFFF) >> 4


@gluon.jit
def start_direct(totals: tl.tuple, base: tl.tensor, ROLE: gl.constexpr, SHAPE: gl.constexpr) -> tl.tuple:
    """Start adding the products of the stage at `base` to all of a role's sums."""
    EACH: gl.constexpr = SHAPE.chunk // 2
    CONSTRAINTS: gl.constexpr = _constraints(len(totals), EACH, True, True)
    operands = totals + (zeros(SHAPE.chunk, gl.int32) + base,)
    return gl.inline_asm_elementwise(_direct(SHAPE, ROLE), CONSTRAINTS, operands, _floats(len(totals)), False, EACH)


@gluon.jit
def start_promoted(
    base: tl.tensor, BLOCK: gl.constexpr, INDEX: gl.constexpr, ROLE: gl.constexpr, SHAPE: gl.constexpr
) -> tl.tuple:
    """Start one instruction's product over one block of K, into new chunks."""
    EACH: gl.constexpr = SHAPE.chunk // 2
    COUNT: gl.constexpr = SHAPE.promoted[INDEX].count
    TEXT: gl.constexpr = _promoted(SHAPE, ROLE, BLOCK, INDEX)
    operands = (zeros(SHAPE.chunk, gl.int32) + base,)
    return gl.inline_asm_elementwise(
        TEXT, _constraints(COUNT, EACH, False, True), operands, _floats(COUNT), False, EACH
    )


@gluon.constexpr_function
def _wait_text(in_flight: int) -> str:
    return f"wgmma.wait_group.sync.aligned {in_flight};"


@gluon.jit
def finish(chunks: tl.tuple, IN_FLIGHT: gl.constexpr) -> tl.tuple:
    """Wait for all starts but the last `IN_FLIGHT`. The chunks pass through, so that no use of them moves up."""
    EACH: gl.constexpr = chunks[0].shape[1] // 2
    CONSTRAINTS: gl.constexpr = _constraints(len(chunks), EACH, True, False)
    return gl.inline_asm_elementwise(_wait_text(IN_FLIGHT), CONSTRAINTS, chunks, _floats(len(chunks)), False, EACH)
