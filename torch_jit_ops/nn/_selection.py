"""Which layers `convert` keeps out of FP8."""

import dis
import functools
import inspect
from collections.abc import Iterator

from torch import nn

_HEADS = ("lm_head", "embed_out", "output", "head", "classifier", "score", "qa_outputs")
_GATES = ("gate", "shared_expert_gate")  # Routers, but only beside experts.


@functools.cache
def _weights_read_by(kind: type) -> frozenset[str]:
    """Each `name` in a `name.weight` of the class's `forward`, or of a method that it reaches."""
    found, seen, waiting = set(), set(), ["forward"]
    while waiting:
        seen.add(name := waiting.pop())
        for member in [vars(base)[name] for base in kind.__mro__ if name in vars(base)]:
            function = inspect.unwrap(member.fget if isinstance(member, property) and member.fget else member)
            codes = [function.__code__] if inspect.isfunction(function) else []
            for code in codes:
                codes += filter(inspect.iscode, code.co_consts)
                waiting += set(code.co_names) - seen
                if "weight" in code.co_names:
                    words = [step.argval for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
                    for owner, word, then in zip(words, words[1:], words[2:], strict=False):
                        if word == "weight" and isinstance(owner, str) and then not in ("device", "shape"):
                            found.add(owner)
    return frozenset(found)


def _sensitive_below(module: nn.Module, is_root: bool) -> Iterator[nn.Module]:
    children = dict(module.named_children())
    kind: type = type(module)
    if hasattr(kind, "get_output_embeddings"):
        head = module.get_output_embeddings()  # type: ignore[operator]
        if isinstance(head, nn.Module):
            yield from head.modules()
    if is_root or hasattr(kind, "get_output_embeddings"):
        yield from [layer for name in _HEADS if name in children for layer in children[name].modules()]
    for name, child in children.items():
        if "router" in name.split("_") or (name in _GATES and "experts" in children):
            yield from child.modules()
    # A reader would take FP8 data for the real values. peft's wrappers read it only to merge, which raises.
    if "base_layer" not in children and (read := _weights_read_by(kind)):
        for name, part in module.named_modules():
            if name and name.removesuffix(".base_layer").rpartition(".")[2] in read:
                yield part


def sensitive_layers(model: nn.Module) -> set[nn.Module]:
    """Output heads, routers, and layers whose weight another module reads."""
    roots = [model]
    while len(children := list(roots[-1].children())) == 1:  # Such as the wrappers of `torch.compile`, DDP and peft.
        roots += children
    return {layer for module in model.modules() for layer in _sensitive_below(module, module in roots)}


def adapter_layers(model: nn.Module) -> set[nn.Module]:
    """What peft has put beside the modules that it wraps: adapters, and copies that it trains whole."""
    return {
        layer
        for wrapper in model.modules()
        if "base_layer" in wrapper._modules or "modules_to_save" in wrapper._modules
        for name, child in wrapper.named_children()
        if name not in ("base_layer", "original_module")
        for layer in child.modules()
    }
