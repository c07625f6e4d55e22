"""Runs the compile backend, with or without Inductor's code generation."""

import collections
import contextlib
import functools
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, config

from torch_jit_ops.integrations.compile import Report, report

from .backends import HAS_GPU
from .processes import QUICK_INDUCTOR

FORCED = {} if HAS_GPU else {"dgjit.force": True}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"}


@dataclass
class Compiled:
    """The decisions, and the graphs as Inductor would get them, each forward before its backward."""

    report: Report
    graphs: list = field(default_factory=list)

    def calls(self, index=None):
        """Counts the products: PyTorch's as `aten.mm`, ours as `gemm+bias+gelu+residual`, and siblings each alone."""
        graphs = self.graphs if index is None else [self.graphs[index]]
        return dict(collections.Counter(name for graph in graphs for node in graph.nodes for name in _names(node)))

    def families(self):
        """How many layers each call of siblings has in the first graph."""
        return [len(names) for names in map(_names, self.graphs[0].nodes) if len(names) > 1]

    def reasons(self):
        return [each.outcome for each in self.report.decisions if each.action == "left"]


def _names(node):
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    namespace, name, _ = str(node.target).split(".")
    if namespace != "dgjit":
        return [f"aten.{name}"] * (name in PRODUCTS)
    given = dict(zip([each.name for each in node.target._schema.arguments], node.args, strict=False)) | node.kwargs
    if name == "_sibling_linears":
        name = "fp8_linear" if given["scale0"] else "gemm"
        return [name + "+bias" * bool(given.get(f"bias{i}")) for i in range(3) if given.get(f"w{i}")]
    parts = [name, given.get("bias") and "bias", given.get("activation"), given.get("residual") and "residual"]
    return ["+".join(filter(None, parts))]


@contextlib.contextmanager
def without_codegen():
    """Inside, the graphs go through the backend's passes and then run node by node."""

    def interpret(module, inputs, **_):
        passes = config.post_grad_custom_pre_pass or []
        for each in passes if isinstance(passes, list) else [passes]:
            each(module.graph)
        module.graph.lint()
        module.recompile()
        found.graphs.append(module.graph)

        def run(args):
            return module(*args)

        run._boxed_call = True
        return run

    torch.compiler.reset()
    with (
        report() as decisions,
        config.patch(QUICK_INDUCTOR | {"pattern_matcher": False}),
        autograd_config.patch(enable_autograd_cache=False),
        mock.patch.object(compile_fx, "compile_fx", functools.partial(compile_fx.compile_fx, inner_compile=interpret)),
    ):
        yield (found := Compiled(decisions))


def compiled(function, options=None, **how):
    return torch.compile(function, backend="dgjit", options=FORCED | (options or {}), **{"fullgraph": True} | how)
