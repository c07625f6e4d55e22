"""Random problems that nobody tuned for: the layers of real models, their tensor-parallel shards, and any M."""

import math
import random
from typing import NamedTuple

MOST_ROWS = 32768
MOST_WORK, MOST_RESULT = 2**39, 2**28  # Multiply-adds and elements: about a millisecond, and half a gigabyte.

# Hidden size, MLP width, and the width of the query, key and value projections together.
MODELS = {
    "BERT base": (768, 3072, 2304),
    "GPT-2 XL": (1600, 6400, 4800),
    "Llama 3.2 1B": (2048, 8192, 3072),
    "Llama 2 7B": (4096, 11008, 12288),
    "Llama 3 8B": (4096, 14336, 6144),
    "Llama 2 13B": (5120, 13824, 15360),
    "Llama 3 70B": (8192, 28672, 10240),
    "Qwen2.5 0.5B": (896, 4864, 1152),
    "Qwen2.5 7B": (3584, 18944, 4608),
    "Qwen3 4B": (2560, 9728, 6144),
    "Qwen3 32B": (5120, 25600, 10240),
    "Gemma 2 2B": (2304, 9216, 4096),
    "Gemma 3 27B": (5376, 21504, 8192),
    "Phi-3 mini": (3072, 8192, 9216),
    "Falcon 7B": (4544, 18176, 4672),
    "gpt-oss 20B": (2880, 2880, 5120),
}


class Drawn(NamedTuple):
    """`layout` names BLAS's transposes of a and b, so a linear layer is "nt"."""

    m: int
    n: int
    k: int
    layout: str = "nt"
    batch: int = 1
    half: bool = False

    def __str__(self) -> str:
        return f"{f'{self.batch} x ' * (self.batch > 1)}{self.m}, {self.n}, {self.k} {self.layout}{' fp16' * self.half}"


def _layer(rng: random.Random) -> tuple[int, int]:
    hidden, inner, attention = rng.choice(list(MODELS.values()))
    shards = rng.choice((1, 1, 2, 4, 8))
    widening = [(width // shards, hidden) for width in (attention, inner, 2 * inner)]
    return rng.choice([*widening, (hidden, inner // shards), (hidden, hidden // shards)])


def draw(seed: int, count: int, fp8: bool) -> list[Drawn]:
    """M is log-uniform. FP8 keeps to what the peers take: linear layers whose K is a multiple of 128.

    Where a is transposed, M is a multiple of 8, since cuBLAS would otherwise fall to a far slower kernel.
    """
    rng, found = random.Random(seed), list[Drawn]()
    while len(found) < count:
        problem = Drawn(round(MOST_ROWS ** rng.random()), *_layer(rng))
        if not fp8:
            layout, batch = rng.choice(("nt", "nt", "nt", "nn", "tn", "tt")), rng.choice((1,) * 12 + (2, 3, 8))
            m = problem.m + -problem.m % 8 * layout.startswith("t")
            problem = problem._replace(m=m, layout=layout, batch=batch, half=rng.random() < 0.3)
        m, n, k, _, batch, _ = problem
        fits = math.prod((batch, m, n, k)) <= MOST_WORK and batch * max(m, k) * n <= MOST_RESULT
        if fits and not (fp8 and (k % 128 or n % 16)):
            found.append(problem)
    return found
