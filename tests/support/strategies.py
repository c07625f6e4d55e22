"""Hypothesis strategies, and ways to lay a tensor out in memory that is otherwise all NaN."""

from typing import NamedTuple

import torch
from cuda.bindings import driver as cuda
from hypothesis import Phase, register_random, settings
from hypothesis import strategies as st

from torch_jit_ops.runtime import driver

from .accuracy import ACTIVATIONS, GATED
from .backends import HAS_GPU

HALF = (torch.bfloat16, torch.float16)
FLOATS = (*HALF, torch.float32)
E4M3, E5M2 = FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

ALIGNED_LAYOUTS = ("padded", "padded_transposed")  # TMA reads these whatever the extents.
LAYOUTS = (*ALIGNED_LAYOUTS, "contiguous", "transposed", "padded_permuted", "padded_offset", "stepped", "expanded")
WRITABLE_LAYOUTS = LAYOUTS[:-1]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _TorchRandom:
    """Lets Hypothesis seed PyTorch's generator for each example, so that a failure can be replayed."""

    seed = staticmethod(torch.default_generator.manual_seed)
    getstate = staticmethod(torch.get_rng_state)
    setstate = staticmethod(torch.set_rng_state)


_TORCH_RANDOM = _TorchRandom()
register_random(_TORCH_RANDOM)


def examples(cpu, gpu):
    """How many examples a property gets. On a GPU most of them compile a kernel, and so would shrinking."""
    return (
        settings(max_examples=gpu, phases=[Phase.explicit, Phase.generate]) if HAS_GPU else settings(max_examples=cpu)
    )


def bits(x):
    return x.view(_INTEGERS[x.dtype.itemsize])


def same_bits(x, y):
    return x.dtype == y.dtype and torch.equal(bits(x), bits(y))


def nans(shape, dtype, device):
    """All ones is a NaN in every float format."""
    return torch.full(shape, -1, dtype=_INTEGERS[dtype.itemsize], device=device).view(dtype)


def normal(shape, dtype, device, deviation=1.0):
    """Drawn on the CPU, so that every backend sees the same numbers."""
    return (torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32)) * deviation).to(dtype).to(device)


def integers(shape, dtype, device):
    return torch.randint(-3, 4, shape).float().to(dtype).to(device)


def laid_out(x, layout):
    """A copy of `x` in one of `LAYOUTS`. "expanded" repeats the first entry, and the others keep the values."""
    if layout == "expanded":
        return x[:1].expand(x.shape) if x.dim() else x
    order = list(range(x.dim()))
    if "transposed" in layout:
        order[-2:] = reversed(order[-2:])
    if "permuted" in layout:
        order[:-1] = reversed(order[:-1])
    strides, size = [0] * x.dim(), 2 if layout == "stepped" else 1
    for dim in reversed(order):
        strides[dim], size = size, size * max(x.shape[dim], 1)
        if "padded" in layout and dim == order[-1]:
            size += 16 + -size % 16
    offset = 17 if "offset" in layout else 16
    view = nans((offset + size + 16,), x.dtype, x.device).as_strided(x.shape, strides, offset)
    bits(view).copy_(bits(x))
    return view


def padding_is_intact(view):
    """Whether all of a `laid_out` tensor's memory outside the tensor still holds its NaNs."""
    memory = bits(view).as_strided((view.untyped_storage().nbytes() // view.dtype.itemsize,), (1,), 0).clone()
    memory.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(-1)
    return bool((memory == -1).all())


def poison_free_memory(device):
    """Fill what PyTorch's allocator will hand out next with NaN, so that a stale result cannot pass for a new one."""
    if torch.device(device).type != "cuda":
        return
    spare = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (2**20, 2**20, 2**25)]
    del spare
    index, stream = torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream
    driver.activate(index)
    for segment in torch.cuda.memory_snapshot():
        if (segment["device"], segment["stream"], *segment["segment_pool_id"]) == (index, stream, 0, 0):
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "inactive":
                    driver.check(cuda.cuMemsetD8Async(address, 255, block["size"], stream))
                address += block["size"]


def extents(largest):
    """Sizes at the edges of tiles and vectors, and any others."""
    edges = (40, 1, 2, 7, 8, 16, 17, 33, 64, 65, 127, 128, 129, 192, 256, 264)
    return st.sampled_from([size for size in edges if size <= largest]) | st.integers(1, largest)


layouts = st.sampled_from(ALIGNED_LAYOUTS) | st.sampled_from(LAYOUTS)
batches = st.lists(st.sampled_from((2, 3, 1)), max_size=2).map(tuple)


@st.composite
def broadcasting_to(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from((size, size, 1))) for size in kept)


@st.composite
def matmul_shapes(draw, largest=140):
    """The shapes of `a` and `b`: matrices, vectors, and batches that broadcast."""
    batch, size = draw(batches), extents(largest)
    m, n, k = draw(size), draw(size), draw(extents(2 * largest))
    a, b = (*draw(broadcasting_to(batch)), m, k), (*draw(broadcasting_to(batch)), k, n)
    return draw(st.sampled_from([(a, b)] * 6 + [((k,), b), (a, (k,)), ((k,), (k,))]))


class Epilogue(NamedTuple):
    """The dtype of each term that is present, and the activation."""

    bias: torch.dtype | None = None
    residual: torch.dtype | None = None
    activation: str | None = None

    def widened(self, cols):
        """How many columns a product needs for a result of `cols`."""
        return cols * 2 if self.activation in GATED else cols

    def terms(self, shape, device):
        """The keyword arguments for a result of `shape`."""
        bias = self.bias and normal((self.widened(shape[-1]),), self.bias, device)
        residual = self.residual and normal(shape, self.residual, device)
        return {"bias": bias, "residual": residual, "activation": self.activation}


def epilogues(dtype, activations=ACTIVATIONS):
    terms = st.sampled_from((dtype, None, torch.float32))
    return st.builds(Epilogue, terms, terms, st.sampled_from(activations))
