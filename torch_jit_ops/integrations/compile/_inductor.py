"""The one module of the backend that uses PyTorch's private names."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import config as autograd_config
from torch._guards import detect_fake_mode
from torch._inductor import config, custom_graph_pass, ir
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.lowering import fallback_handler
from torch._inductor.pattern_matcher import stable_topological_sort
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

__all__ = ["CustomGraphPass", "V", "config", "fallback_handler", "ir", "stable_topological_sort"]

Pass = Callable[[Graph], None]


class _Chain(CustomGraphPass):
    """For PyTorch 2.11, which holds one pass for each hook. A pass without an identity turns the caches off."""

    def __init__(self, passes: Sequence[Pass]) -> None:
        self.passes = passes

    def __call__(self, graph: Graph) -> None:
        for each in self.passes:
            each(graph)

    def uuid(self) -> Hashable:
        parts = tuple(each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.passes)
        return parts if all(parts) else None


def inductor(mode: str | None, options: dict[str, Any], passes: dict[str, Pass]) -> Callable[..., Any]:
    """The stock backend, with `passes` after whatever the program has put on the same hooks."""
    compiler = torch._TorchCompileInductorWrapper(mode, options, None)
    for hook, ours in passes.items():
        theirs = compiler.config.get(hook, getattr(config, hook)) or []
        chain = [*(theirs if isinstance(theirs, list | tuple) else [theirs]), ours]
        compiler.config[hook] = chain if hasattr(custom_graph_pass, "get_custom_graph_passes") else _Chain(chain)
    return compiler


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


def recomputes_unknown_ops() -> bool:
    """Whether the partitioner is saving memory by repeating in the backward all that it does not know to be costly."""
    return bool(autograd_config.aggressive_recomputation or autograd_config.activation_memory_budget < 1)


def needs_aten_products() -> bool:
    """Whether passes are on that look for PyTorch's own products, to overlap or to chunk them."""
    return bool(config._micro_pipeline_tp or config.auto_chunker.enable)


def evaluate(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The fake result of a call on fake tensors."""
    mode: Any = detect_fake_mode((args, kwargs))
    with mode, enable_python_dispatcher():
        return target(*args, **kwargs)


def schema_of(node: Node) -> Any:
    return getattr(node.target, "_schema", None)


def layout_of(value: torch.Tensor) -> ir.FixedLayout:
    size, stride = convert_shape_to_inductor(value.shape), convert_shape_to_inductor(value.stride())
    return ir.FixedLayout(value.device, value.dtype, size, stride)


def in_stride_order(x: Any, like: torch.Tensor) -> Any:
    """As Inductor lays out the operands of its own products: a buffer whose layout is still open follows eager's."""
    if like.dim() < 2 or not torch._prims_common.is_non_overlapping_and_dense_or_false(like):
        return x
    order = ir.get_stride_order(like.stride(), V.graph.sizevars.shape_env)
    return ir.ExternKernel.require_stride_order(x, order, allow_padding=True)
