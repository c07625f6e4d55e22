"""The backend itself: Inductor with three passes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ...runtime.fingerprint import fingerprint
from . import _inductor, policy, reporting
from .activations import fuse_activations
from .gate_gradients import fuse_gate_gradients
from .products import replace_products
from .siblings import join_siblings
from .sums import fuse_biases, fuse_residuals


def _fuses() -> bool:
    return not _inductor.config.emulate_precision_casts  # That asks for each of eager's roundings.


def _before_patterns(graph: Graph, force: bool) -> None:
    """Before Inductor pads unaligned products. Batched ones wait, as its patterns may turn them into attention."""
    if not _inductor.recomputes_unknown_ops():
        replace_products(graph, force, batched=False, last=False)


def _before_partition(graph: Graph, force: bool) -> None:
    """Forward and backward are still one graph, so the backward can take a pre-activation from a fused call."""
    if not _inductor.recomputes_unknown_ops():
        replace_products(graph, force, last=False)
        if _fuses():
            fuse_biases(graph)
            fuse_activations(graph, may_save=True)


def _after_partition(graph: Graph, force: bool) -> None:
    """Residuals come last, so that they have no say in what is saved for the backward."""
    replace_products(graph, force)
    if _fuses():
        if _inductor.recomputes_unknown_ops():
            fuse_biases(graph)
            fuse_activations(graph, may_save=False)
        fuse_gate_gradients(graph)
        fuse_residuals(graph)
    join_siblings(graph)


STEPS = {
    "joint_custom_pre_pass": _before_patterns,
    "joint_custom_post_pass": _before_partition,
    "post_grad_custom_pre_pass": _after_partition,
}


@dataclass(frozen=True)
class _Pass(_inductor.CustomGraphPass):
    step: Callable[[Graph, bool], None]
    force: bool

    def __call__(self, graph: Graph) -> None:
        self.step(graph, self.force)

    def uuid(self) -> Hashable:
        """Covers every file of this package. A report needs the passes to run, so then there is none."""
        return None if reporting.OPEN else f"{fingerprint([self.step, policy.objection])} {self.force}"


class _Backend:
    __name__ = "dgjit"

    def __init__(self) -> None:
        self._has_cuda_graphs = False

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        force, others = policy.split_options(options or {})
        compiler: Any = _inductor.inductor(mode, others, {hook: _Pass(step, force) for hook, step in STEPS.items()})
        self._has_cuda_graphs |= compiler.config.get("triton.cudagraphs", _inductor.config.triton.cudagraphs)
        # Tracing an op puts the ops' code in the caches' keys. That must not depend on whether an earlier graph hit.
        torch.ops.dgjit.gemm(*[torch.empty(1, 1, device="meta")] * 2)
        return compiler(module, inputs)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if self._has_cuda_graphs:
            _inductor.reset_cuda_graphs()


backend = _Backend()
