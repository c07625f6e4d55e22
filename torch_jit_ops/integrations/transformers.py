"""transformers on the ops. Importing this registers `experts_implementation="dgjit"`."""

from typing import Any

from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from ..nn._foreign_experts import run_experts
from .transformers_fp8 import FP8Quantizer, check_block_size

__all__ = ["enable_fp8"]


def _run_fp8_experts(module: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    check_block_size(module.block_size)
    return run_experts(module, *args, **kwargs)


ALL_EXPERTS_FUNCTIONS.register("dgjit", run_experts)
ALL_FP8_EXPERTS_FUNCTIONS.register("dgjit", _run_fp8_experts)


def enable_fp8(enabled: bool = True) -> None:
    """Make `from_pretrained` load block-FP8 checkpoints into the layers of `torch_jit_ops.nn`, on any device.

    It holds for the whole process. `enable_fp8(False)` restores the stock loader, and changes no loaded model.
    """
    # `register_quantizer` refuses a name that is taken.
    AUTO_QUANTIZER_MAPPING["fp8"] = FP8Quantizer if enabled else FineGrainedFP8HfQuantizer
