"""The warm path of a call, generated for each op: a loop over the arguments would cost microseconds.

For `scale(x: Tensor, factor: float, up: bool)` the CUDA kernel reads, less the prefixes:

    def call(x, factor, up):
        device = current_device()
        x_at = x.data_ptr()
        key = (options, device, current_stream(device), x.shape, x.stride(), x.dtype, x.get_device(), x_at & 15, up)
        run = local.plans.get(key)
        if run is None:
            return miss(key, (x, factor, up))
        return run([x_at, factor])
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch

from . import _torch, settings
from .signature import Signature
from .spec import ALIGNMENT

MAX_PLANS = 2048  # For each op and thread; a plan takes a few kilobytes.


class PlanCache(threading.local):
    """Bound plans by key. Each thread has its own, as a bound plan holds a parameter buffer and needs a context."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Callable[..., Any]] = {}

    def keep(self, key: Hashable, run: Callable[..., Any]) -> None:
        if len(self.plans) >= MAX_PLANS:
            del self.plans[next(iter(self.plans))]
        self.plans[key] = run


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
"""

_LAUNCH = """_jit_device = _jit_current_device()
    try:
        {read_addresses}
    except AttributeError:  # A tensor is None. Unlike a test, a handler takes no time.
        _jit_check_devices({arguments})
        raise
    _jit_key = (_jit_settings.current, _jit_device, _jit_current_stream(_jit_device), {key})
    _jit_run = _jit_local.plans.get(_jit_key)
    if _jit_run is None:
        return _jit_miss(_jit_key, {arguments})
    return _jit_run({run_arguments})"""


def generate(
    signature: Signature, cache: PlanCache, depends_on: Callable[..., Hashable] | None, **slow_paths: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the op's kernels for the CUDA key and for the Autograd key.

    `slow_paths` are `miss(key, args)`, `record(keys, args)` and `redispatch(keys, args)`.
    """
    tensors = [signature.names[i] for i in signature.tensors]

    def of(name: str, value: str, absent: str) -> str:
        return f"({absent} if {name} is None else ({value}))" if name in signature.optional else value

    layout = "{0}.shape, {0}.stride(), {0}.dtype, {0}.get_device(), _jit_at_{0} & " + str(ALIGNMENT - 1)
    key = [of(name, layout.format(name), "None") for name in tensors]
    scalars = [scalar.name for scalar in signature.scalars.values()]
    for name in signature.names:
        if name in signature.lists:
            key.append(of(name, f"(*{name},)", "None"))
        elif name not in tensors + scalars:
            key.append(f"({name} or _jit_repr({name}))" if name in signature.floats else name)  # 0.0 is not -0.0.
    key += [f"{name} is None" for name in scalars if name in signature.optional]
    arguments = f"({', '.join(signature.names)},)"
    addresses = f"[{', '.join([f'_jit_at_{name}' for name in tensors] + scalars)}]"
    launch = _LAUNCH.format(
        read_addresses="; ".join(f"_jit_at_{name} = " + of(name, f"{name}.data_ptr()", "0") for name in tensors),
        key=", ".join(key + [f"_jit_depends_on({', '.join(signature.names)})"] * bool(depends_on)),
        arguments=arguments,
        run_arguments=f"{addresses}, {arguments}" if signature.mutated else addresses,
    )
    source = _TEMPLATE.format(
        parameters=", ".join(f"{name}=_jit_defaults.get({name!r})" for name in signature.names),
        requires_grad=" or ".join(of(name, f"{name}.requires_grad", "False") for name in tensors),
        tangents_active=_torch.TANGENTS_ACTIVE,
        arguments=arguments,
        launch=launch,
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
    return _torch.hidden_from_dynamo(namespace["call"]), _torch.hidden_from_dynamo(namespace["entry"])
