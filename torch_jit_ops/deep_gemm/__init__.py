"""DeepGEMM's functions on this library's ops: `from torch_jit_ops import deep_gemm` replaces `import deep_gemm`."""

from typing import NoReturn

from .dense import *  # noqa: F403
from .k_grouped import *  # noqa: F403
from .m_grouped import *  # noqa: F403
from .utils import *  # noqa: F403


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"{__name__} has no {name}; it has DeepGEMM's dense and grouped products in bf16 and FP8, and their helpers"
    )
