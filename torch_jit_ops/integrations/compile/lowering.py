"""How Inductor calls an op: `JitOp.into`, on buffers that Inductor allocates and reuses, without the dispatcher."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from ...registrations.checks import known
from ...runtime import JitOp
from . import _inductor
from ._inductor import V, ir


class _LaterResult(ir.InputsKernel):
    """A result after the first, which is the call's own buffer. Inductor takes only a kernel's buffer as computed."""

    def __init__(self, call: "_DirectCall", like: Tensor) -> None:
        super().__init__(name=None, layout=_inductor.layout_of(like), inputs=[])
        self.call = call
        self.name = V.graph.register_buffer(self)

    def get_defining_op(self) -> "_DirectCall":
        return self.call

    def get_operation_name(self) -> str:
        return self.call.get_operation_name()

    def should_allocate(self) -> bool:
        return True


class _DirectCall(ir.ExternKernelOut):
    def __init__(self, op: JitOp, args: Sequence[Any], results: Sequence[Tensor]) -> None:
        self.op_name, self.later = op.name, list[_LaterResult]()
        self.is_input = [isinstance(x, ir.IRNode) for x in args]
        super().__init__(
            _inductor.layout_of(results[0]),
            [self.realize_input(x) for x in args if isinstance(x, ir.IRNode)],
            [x for x in args if not isinstance(x, ir.IRNode)],
            python_kernel_name=op.name.replace("::", "_"),
        )
        self.later = [_LaterResult(self, like) for like in results[1:]]

    def get_outputs(self) -> list[ir.Buffer]:
        return [self, *self.later]

    def codegen(self, wrapper: Any) -> None:
        module = wrapper
        while hasattr(module, "parent_wrapper"):  # A subgraph is a function in its parent's module.
            module = module.parent_wrapper
        module.add_import_once(f"from {JitOp.__module__} import OPS as dgjit_ops")
        module.add_import_once(f"{self.python_kernel_name} = dgjit_ops[{self.op_name!r}].into")
        unread = [x for x in self.get_outputs() if x.get_name() in V.graph.removed_buffers]
        for buffer in unread:  # The op writes them all the same.
            wrapper.writeline(wrapper.make_buffer_allocation(buffer))
        out = ", ".join(x.get_name() for x in self.get_outputs())
        inputs, constants = iter(self.inputs), iter(self.constant_args)
        args = [wrapper.val_to_arg_str(next(inputs if is_input else constants)) for is_input in self.is_input]
        self.codegen_comment(wrapper)
        wrapper.writeline(f"{self.python_kernel_name}({f'({out})' if self.later else out}, {', '.join(args)})")
        for buffer in unread:
            wrapper.writeline(f"del {buffer.get_name()}")


def _can_call_directly(op: JitOp, node: Node) -> bool:
    if V.graph.cpp_wrapper or V.graph.fx_wrapper or V.graph.aot_mode:  # Only a Python wrapper can call `into`.
        return False
    if node.target is not op.op or "val" not in node.meta:  # Inductor is lowering a pattern.
        return False
    results = node.meta["val"]
    # An expanded result is no buffer to write to, or to reuse.
    return isinstance(results, Tensor) or not any(known(stride == 0) for x in results for stride in x.stride())


def lower(op: JitOp, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not _can_call_directly(op, node := V.graph.current_node):
        return _inductor.fallback_handler(op.op, add_to_fallback_set=False)(*args, **kwargs)
    args, results = op.signature.join(args, kwargs), node.meta["val"]
    if "eager_input_vals" not in node.meta:  # Otherwise Inductor has restored the strides that were traced.
        nodes = op.signature.join(node.args, node.kwargs)
        args = [
            _inductor.in_stride_order(x, source.meta["val"]) if isinstance(x, ir.IRNode) else x
            for x, source in zip(args, nodes, strict=True)
        ]
    if isinstance(results, Tensor):
        return ir.TensorBox.create(_DirectCall(op, args, [results]))
    return tuple(map(ir.TensorBox.create, _DirectCall(op, args, results).get_outputs()))
