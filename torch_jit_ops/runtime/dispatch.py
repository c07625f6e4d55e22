"""The warm path of a call, generated for each op: a loop over the arguments would cost microseconds.

For `scale(x: Tensor, factor: float, up: bool)` the CUDA kernel reads, less the prefixes:

    def call(x, factor, up):
        device = current_device()
        x_at = x.data_ptr()
        brief = (options, device, current_stream(device), x.numel(), x_at & 15, up)
        for matches, run in local.shortcuts.get(brief, ()):
            if matches(x):
                return run([x_at, factor])
        return look_up((brief, x.shape, x.stride(), x.dtype, x.get_device()), (x, factor, up), [x_at, factor])

`matches` compares shapes, strides, dtypes and devices in C++, in half the time that a key of them would take.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from . import _torch, settings
from .signature import Signature
from .spec import ALIGNMENT

MAX_PLANS = 2048  # For each op and thread; a plan takes a few kilobytes.
_MAX_SHORTCUTS = 6  # For each brief key, since they are tried in turn.

Run = Callable[..., Any]


class PlanCache(threading.local):
    """Bound plans by key. Each thread has its own, as a bound plan holds a parameter buffer and needs a context."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Run] = {}
        self.shortcuts: dict[Hashable, list[tuple[Callable[..., bool], Run]]] = {}

    def keep(self, key: Hashable, run: Run) -> None:
        if len(self.plans) >= MAX_PLANS:
            oldest: Any = next(iter(self.plans))
            del self.plans[oldest]
            self.shortcuts.pop(oldest[0], None)
        self.plans[key] = run

    def shorten(self, brief: Hashable, tensors: Sequence[torch.Tensor], run: Run) -> None:
        """Let the warm path find `run` for tensors that are laid out like these."""
        known = self.shortcuts.setdefault(brief, [])
        if len(known) < _MAX_SHORTCUTS:
            known.append((_torch.layout_test(tensors), run))

    def clear(self) -> None:
        self.plans.clear()
        self.shortcuts.clear()


_TEMPLATE = """
def call({parameters}):
    {launch}

def entry(_jit_keys, {parameters}):
    try:
        if _jit_grad_enabled() and ({requires_grad}) or {tangents_active}:
            return _jit_record(_jit_keys, {arguments})
    except AttributeError:  # Perhaps a tensor is None.
        _jit_check_devices({arguments})
        raise
    if _jit_keys.raw_repr() not in _jit_plain:
        return _jit_redispatch(_jit_keys, {arguments})
    {launch}

def into(_jit_out, {parameters}):
    if not {first}.is_cuda:
        return _jit_copy_into(_jit_out, {arguments})
    {launch_into}
"""

_LAUNCH = """_jit_device = _jit_current_device()
    try:
        {read_addresses}
    except AttributeError:  # A tensor is None. Unlike a test, a handler takes no time.
        _jit_check_devices({arguments})
        raise
    _jit_brief = (_jit_settings.current, _jit_device, _jit_current_stream(_jit_device), {brief})
    for _jit_matches, _jit_run in _jit_local.shortcuts.get(_jit_brief, ()):
        if _jit_matches({matched}):
            return _jit_run({addresses}{extra})
    return _jit_look_up((_jit_brief, {layouts}), {arguments}, {addresses}{out})"""


def generate(
    signature: Signature, cache: PlanCache, depends_on: Callable[..., Hashable] | None, **slow_paths: Callable[..., Any]
) -> list[Callable[..., Any]]:
    """Return the op's kernels for the CUDA key and for the Autograd key, and `JitOp.into`.

    `slow_paths` are `look_up(key, args, addresses, out)`, `copy_into(out, args)`, `record(keys, args)` and
    `redispatch(keys, args)`.
    """
    tensors = [signature.names[i] for i in signature.tensors]

    def of(name: str, value: str, absent: str) -> str:
        return f"({absent} if {name} is None else ({value}))" if name in signature.optional else value

    required = [signature.names[i] for i in signature.required]
    key = [f"{name}.numel(), _jit_at_{name} & {ALIGNMENT - 1}" for name in required]
    layout = "{0}.shape, {0}.stride(), {0}.dtype, {0}.get_device()".format
    key += [of(x, f"{layout(x)}, _jit_at_{x} & {ALIGNMENT - 1}", "None") for x in tensors if x not in required]
    scalars = [scalar.name for scalar in signature.scalars.values()]
    for name in signature.names:
        if name in signature.lists:
            key.append(of(name, f"(*{name},)", "None"))
        elif name not in tensors + scalars:
            key.append(f"({name} or _jit_repr({name}))" if name in signature.floats else name)  # 0.0 is not -0.0.
    key += [f"{name} is None" for name in scalars if name in signature.optional]
    key += [f"_jit_depends_on({', '.join(signature.names)})"] * bool(depends_on)
    arguments = f"({', '.join(signature.names)},)"
    outs = ["_jit_out"] if signature.results == 1 else [f"_jit_out[{i}]" for i in range(signature.results)]

    def launch(outs: list[str]) -> str:
        out = ", _jit_out" * bool(outs)
        return _LAUNCH.format(
            read_addresses="; ".join(f"_jit_at_{name} = " + of(name, f"{name}.data_ptr()", "0") for name in tensors),
            brief=", ".join(key + [f"{name}.data_ptr() & {ALIGNMENT - 1}" for name in outs]),
            matched=", ".join(required + outs),
            layouts=", ".join(map(layout, required + outs)),
            addresses=f"[{', '.join([f'_jit_at_{name}' for name in tensors] + scalars)}]",
            arguments=arguments,
            extra=f", {arguments}" if signature.mutated else out,
            out=out,
        )

    source = _TEMPLATE.format(
        parameters=", ".join(f"{name}=_jit_defaults.get({name!r})" for name in signature.names),
        requires_grad=" or ".join(of(name, f"{name}.requires_grad", "False") for name in tensors),
        tangents_active=_torch.TANGENTS_ACTIVE,
        arguments=arguments,
        first=required[0],
        launch=launch([]),
        launch_into=f"_jit_copy_into(_jit_out, {arguments})" if signature.mutated else launch(outs),
    )
    scope = {
        "defaults": signature.defaults,
        "grad_enabled": torch.is_grad_enabled,
        "forward_ad": torch.autograd.forward_ad,
        "plain": _torch.PLAIN_CUDA,
        "current_device": _torch.current_device,
        "current_stream": _torch.current_stream,
        "repr": repr,
        "settings": settings,
        "local": cache,
        "check_devices": signature.check_devices,
        "depends_on": depends_on,
        **slow_paths,
    }
    namespace: dict[str, Any] = {f"_jit_{name}": value for name, value in scope.items()}
    exec(compile(source, "<torch_jit_ops dispatch>", "exec"), namespace)
    return [_torch.hidden_from_dynamo(namespace[name]) for name in ("call", "entry", "into")]
