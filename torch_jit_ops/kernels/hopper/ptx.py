"""Instructions that Gluon lacks, or ties to blocks whose sizes are powers of two.

Shared memory is reached by 32-bit addresses. A scalar may differ from thread to thread here, as in CUDA C++.
"""

import triton.language as tl

from ._gluon import gl, gluon


@gluon.constexpr_function
def _words(count: int) -> str:
    return ",".join(["=r"] + ["r"] * count)


@gluon.jit
def _run(TEXT: gl.constexpr, operands: tl.tuple, PURE: gl.constexpr = False) -> tl.tensor:
    """For 32-bit operands. There is always a result, $0, which most instructions leave undefined."""
    return gl.inline_asm_elementwise(TEXT, _words(len(operands)), operands, gl.int32, PURE, 1)


@gluon.jit
def thread() -> tl.tensor:
    """The thread's number in its role."""
    return _run("mov.u32 $0, %tid.x;", (), True) & 127


@gluon.jit
def uniform(value: tl.tensor) -> tl.tensor:
    """Shows ptxas that a warp's threads agree on `value`, and keeps it from working that out again and again."""
    return _run("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", (value,))


@gluon.jit
def ballot(condition: tl.tensor) -> tl.tensor:
    """A bit for each thread of the warp in which `condition` holds."""
    text: gl.constexpr = "{.reg .pred p; setp.ne.u32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1;}"
    return _run(text, (condition.to(gl.int32),))


@gluon.jit
def count_ones(bits: tl.tensor) -> tl.tensor:
    return _run("popc.b32 $0, $1;", (bits,), True)


@gluon.jit
def have_ready(values: tl.tuple) -> None:
    """No instruction. It keeps LLVM from moving the computation of `values` down to their first use."""
    _run("", values)


@gluon.jit
def pinned(value: tl.tensor) -> tl.tensor:
    """`value`, which LLVM has to compute here and cannot compute again later."""
    return _run("mov.b32 $0, $1;", (value,))


@gluon.constexpr_function
def _by_one_thread(text: str) -> str:
    """For a whole warp. In a branch of one thread, ptxas would not use its uniform registers."""
    return f"{{.reg .pred p; elect.sync _|p, -1; @p {text}}}"


@gluon.jit
def sync_warp() -> None:
    _run("bar.warp.sync -1;", ())


@gluon.jit
def sync_cluster() -> None:
    """For every thread of every role."""
    _run("barrier.cluster.arrive.relaxed; barrier.cluster.wait;", ())


@gluon.jit
def leave() -> None:
    """End the thread. Gluon's roles return to one loop, in which ptxas keeps all of their values alive at once."""
    _run("cp.async.wait_all; exit;", ())


@gluon.constexpr_function
def _turn_text(verb: str, role: int) -> str:
    return f"bar.{verb} {10 + role}, 256;"


@gluon.jit
def turn(VERB: gl.constexpr, ROLE: gl.constexpr) -> None:
    """Wait for ("sync") or grant ("arrive") a role's turn at the tensor cores."""
    _run(_turn_text(VERB, ROLE), ())


@gluon.jit
def shared_end() -> tl.tensor:
    """The end of the block's shared memory. Triton's own allocations, `global_smem`, are at its start."""
    return _run(
        "{.reg .u32 n; mov.u32 $0, global_smem; mov.u32 n, %dynamic_smem_size; add.u32 $0, $0, n;}", (), PURE=True
    )


@gluon.jit
def in_block(address: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The same place in another block of the cluster."""
    return _run("mapa.shared::cluster.u32 $0, $1, $2;", (address, rank), True)


@gluon.jit
def init_barrier(barrier: tl.tensor, arrivals: tl.tensor) -> None:
    _run(_by_one_thread("mbarrier.init.shared::cta.b64 [$1], $2;"), (barrier, arrivals))


@gluon.jit
def publish_barriers() -> None:
    _run("fence.mbarrier_init.release.cluster;", ())


@gluon.jit
def wait(barrier: tl.tensor, phase: tl.tensor) -> None:
    _run("{.reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni W;}", (barrier, phase))


@gluon.jit
def has_passed(barrier: tl.tensor, phase: tl.tensor) -> tl.tensor:
    """1 if `wait` would return at once, and otherwise 0."""
    return _run(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [$1], $2; selp.u32 $0, 1, 0, p;}", (barrier, phase)
    )


@gluon.jit
def wait_unless(passed: tl.tensor, barrier: tl.tensor, phase: tl.tensor) -> None:
    _run(
        "{.reg .pred p; setp.ne.u32 p, $1, 0; @p bra.uni D;"
        "W: mbarrier.try_wait.parity.shared::cta.b64 p, [$2], $3; @!p bra.uni W; D: }",
        (passed, barrier, phase),
    )


@gluon.jit
def arrive(barrier: tl.tensor, condition: tl.tensor) -> None:
    """The barrier may be another block's."""
    _run(
        "{.reg .pred p; setp.ne.u32 p, $2, 0; @p mbarrier.arrive.shared::cluster.b64 _, [$1];}",
        (barrier, condition.to(gl.int32)),
    )


@gluon.jit
def expect(barrier: tl.tensor, size: tl.tensor) -> None:
    """Arrive, and make the barrier wait for `size` bytes from TMA."""
    _run(_by_one_thread("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;"), (barrier, size))


@gluon.constexpr_function
def _copy_text(size: int) -> str:
    return f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1], [$2], {size}, $3;"


@gluon.jit
def copy_async(target: tl.tensor, source: tl.tensor, SIZE: gl.constexpr, read: tl.tensor) -> None:
    """Start a copy of `SIZE` bytes from global memory, or of zeros unless `read`.

    Threads without a share repeat another's copy: after a branch, ptxas may give up uniform registers in every role.
    """
    operands = (target, source.to(gl.int64), gl.where(read, SIZE, 0))
    gl.inline_asm_elementwise(_copy_text(SIZE), "=r,r,l,r", operands, gl.int32, False, 1)


@gluon.jit
def arrive_after_copies(barrier: tl.tensor) -> None:
    _run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", (barrier,))


@gluon.constexpr_function
def _access(store: bool, count: int, bits: int) -> tuple[str, str]:
    """Each run of `count` elements comes with as many addresses, of which the first is used."""
    words = count * bits // 32
    kind, values = f".v{words}.b32" if words > 1 else ".b32", ", ".join(f"${i + count * store}" for i in range(words))
    if store:
        return f"st.shared{kind} [${count + words}], {{{values}}};", ",".join(["=r"] * count + ["r"] * (words + count))
    return f"ld.shared{kind} {{{values}}}, [${words}];", ",".join(["=r"] * words + ["r"] * count)


@gluon.jit
def load(at: tl.tensor, DTYPE: gl.constexpr, RUN: gl.constexpr = 1) -> tl.tensor:
    """From shared memory. In `at`'s layout, each thread holds runs of `RUN` neighbouring elements."""
    ACCESS: gl.constexpr = _access(False, RUN, DTYPE.primitive_bitwidth)
    return gl.inline_asm_elementwise(ACCESS[0], ACCESS[1], (at,), DTYPE.value, False, RUN)


@gluon.jit
def store(at: tl.tensor, values: tl.tensor, RUN: gl.constexpr = 1) -> None:
    """Like `load`."""
    ACCESS: gl.constexpr = _access(True, RUN, values.dtype.primitive_bitwidth)
    gl.inline_asm_elementwise(ACCESS[0], ACCESS[1], (values, at), gl.int32, False, RUN)


@gluon.constexpr_function
def _map_text(index: int) -> str:
    """A map whose box the compiler does not know takes three parameters: itself, a size and a stride."""
    return f"mov.b64 $0, hopper_gemm_param_{3 * index}; cvta.param.u64 $0, $0;"


@gluon.jit
def map_address(INDEX: gl.constexpr) -> tl.tensor:
    """Of one of the tensor maps that the kernel's parameters start with."""
    return gl.inline_asm_elementwise(_map_text(INDEX), "=l", (), gl.int64, True, 1)


@gluon.jit
def prefetch_map(address: tl.tensor) -> None:
    gl.inline_asm_elementwise("prefetch.tensormap [$1];", "=r,l", (address,), gl.int32, False, 1)


@gluon.jit
def eviction_policy(streams: tl.tensor) -> tl.tensor:
    text: gl.constexpr = (
        "{.reg .pred p; setp.ne.u32 p, $1, 0; createpolicy.fractional.L2::evict_unchanged.b64 $0, 1.0;"
        "@p createpolicy.fractional.L2::evict_first.b64 $0, 1.0;}"
    )
    return gl.inline_asm_elementwise(text, "=l,r", (streams,), gl.int64, True, 1)


@gluon.constexpr_function
def _tma(verb: str, rank: int, hinted: bool) -> tuple[str, str]:
    box = f"[$1, {{{', '.join(f'${5 + rank - i}' for i in range(rank))}}}]"  # PTX lists the innermost first.
    constraints = "=r,l,r,r,l,h" + ",r" * rank
    hint, policy = ".L2::cache_hint" * hinted, ", $4" * hinted
    if verb == "prefetch":
        return _by_one_thread(f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global{hint} {box}{policy};"), constraints
    several = verb == "multicast"
    name = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    name += ".multicast::cluster" * several + hint
    return _by_one_thread(f"{name} [$2], {box}, [$3]{', $5' * several}{policy};"), constraints


@gluon.jit
def tma_box(
    VERB: gl.constexpr,
    source: tl.tensor,
    at: tl.tuple,
    target: tl.tensor,
    barrier: tl.tensor,
    policy: tl.tensor,
    blocks: tl.tensor = 0,
) -> None:
    """ "load" a box, "multicast" it to the mask of `blocks`, or "prefetch" it to L2. `policy` may be None."""
    TEXT: gl.constexpr = _tma(VERB, len(at), policy is not None)
    operands = (source, target, barrier, source if policy is None else policy, gl.to_tensor(blocks).to(gl.int16)) + at
    gl.inline_asm_elementwise(TEXT[0], TEXT[1], operands, gl.int32, False, 1)
