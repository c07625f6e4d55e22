"""Zeroed device counters for each stream, and for each stream of each graph capture.

They live outside PyTorch's allocator, because CUDA-graph trees reject memory that outlives a call.
"""

import ctypes
import functools
import threading
from collections.abc import Callable

from cuda.bindings import driver as cuda

from .arguments import Counters
from .driver import check

BLOCK_BYTES = 4 * Counters.SIZE
BLOCKS_PER_SLAB = 64
_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


class _Pool:
    """One device's blocks of counters. A capture's block comes back when its graph is destroyed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.free: list[int] = []
        self.lent: dict[tuple[int, int | None], int] = {}  # By stream and capture.
        self.released: dict[tuple[int, int | None], ctypes.c_void_p] = {}

    def block(self, stream_id: int, capture: int | None = None, graph: object = None) -> int:
        owner = stream_id, capture
        with self.lock:
            if owner not in self.lent:
                if not self.free:
                    self.free = self._reclaim() or _new_slab()
                self.lent[owner] = self.free.pop()
                if capture is not None:
                    self.released[owner] = _posted_when_destroyed(graph)
            return self.lent[owner]

    def _reclaim(self) -> list[int]:
        gone = [owner for owner, semaphore in self.released.items() if _libc.sem_trywait(semaphore) == 0]
        for owner in gone:
            _libc.free(self.released.pop(owner))
        return [self.lent.pop(owner) for owner in gone]


def _new_slab() -> list[int]:
    """Allocate and zero blocks beside any running capture, and without waiting for the caller's stream."""
    mode = check(cuda.cuThreadExchangeStreamCaptureMode(cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        size = BLOCKS_PER_SLAB * BLOCK_BYTES
        slab = int(check(cuda.cuMemAlloc(size)))
        side = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        check(cuda.cuMemsetD8Async(slab, 0, size, side))
        check(cuda.cuStreamSynchronize(side))
        check(cuda.cuStreamDestroy(side))
    finally:
        check(cuda.cuThreadExchangeStreamCaptureMode(mode))
    return list(range(slab, slab + size, BLOCK_BYTES))


def _posted_when_destroyed(graph: object) -> ctypes.c_void_p:
    """A semaphore that CUDA posts once `graph` and its instances are gone.

    CUDA calls back from its own thread, even after Python has shut down, so the callback is libc's.
    """
    semaphore = ctypes.c_void_p(_libc.malloc(64))
    _libc.sem_init(semaphore, 0, 0)
    post = cuda.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
    flags = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    token = check(cuda.cuUserObjectCreate(semaphore.value, post, 1, flags))
    check(cuda.cuGraphRetainUserObject(graph, token, 1, cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE))
    return semaphore


@functools.cache
def _pool(device: int) -> _Pool:
    return _Pool()


def finder(device: int, stream: int) -> Callable[[], int]:
    """Return a function that gives the address of the counters for the next launch on `stream`."""
    pool = _pool(device)
    if not stream:  # The default stream cannot be captured.
        block = pool.block(0)
        return lambda: block
    eager = None

    def find() -> int:
        nonlocal eager
        info = cuda.cuStreamGetCaptureInfo(stream)
        if check(info):
            return pool.block(stream, int(info[2]), info[3])
        if eager is None:  # The id, unlike the handle, tells the per-thread default streams apart.
            eager = pool.block(int(check(cuda.cuStreamGetId(stream))) + 1)
        return eager

    return find
