"""The one module that uses PyTorch's private names."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch._guards import TracingContext
from torch.autograd import forward_ad

_C: Any = torch._C

# A CPU-only build of PyTorch has neither, and never needs them.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
empty_cuda: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
increment_version: Callable[[Sequence[torch.Tensor]], None] = _C._increment_version

_plain = _C.DispatchKeySet(_C.DispatchKey.CUDA) | _C.DispatchKeySet(_C.DispatchKey.AutogradCUDA)
# Key sets of calls on CUDA tensors that no mode, subclass or transform wants to see. See `notice_dual_level`.
PLAIN_CUDA = {_plain.raw_repr(), (_plain | _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)).raw_repr()}
_probing = threading.Lock()  # Dual levels belong to the process: one thread's probe would look like one to another's.

# For generated code, which cannot afford the call.
TANGENTS_ACTIVE = "_jit_forward_ad._current_level >= 0"


def eager_tangents_active() -> bool:
    return forward_ad._current_level >= 0


def tangents_active() -> bool:
    """Whether forward-mode differentiation is under way. A graph from Dynamo starts it without telling Python."""
    if forward_ad._current_level >= 0:
        return True
    if PLAIN_CUDA and TracingContext.try_get() is None:
        stack = _C._functorch.get_interpreter_stack()
        return stack is not None and any(level.key() == _C._functorch.TransformType.Jvp for level in stack)
    try:
        with _probing:
            _C._exit_dual_level(level=_C._enter_dual_level())
    except RuntimeError:  # Levels do not nest.
        return True
    return False


def notice_dual_level() -> None:
    """For fakes. A graph that Dynamo traces in a dual level may run as it is, where only a probe finds that level.

    From then on no call of this process counts as plain, and each one probes. Other processes pay nothing.
    """
    if eager_tangents_active() and TracingContext.try_get() is not None:
        PLAIN_CUDA.clear()


def layout_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test of other tensors for these shapes, strides, dtypes and devices. It may also say no for other reasons."""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def is_plain(result: object) -> bool:
    """Whether `result` is one tensor of which autograd knows nothing, like those from `empty_cuda`."""
    return type(result) is torch.Tensor and result._base is None and not result.requires_grad


def fp32_matmul_precision() -> str:
    """`torch.backends.cuda.matmul.fp32_precision`, without its microsecond of Python."""
    return str(_C._get_fp32_precision_getter("cuda", "matmul"))


def below_autograd(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _C._after_autograd_keyset, *args, **kwargs)


def without_autocast(device_type: str) -> Any:
    return _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(getattr(_C.DispatchKey, f"Autocast{device_type.upper()}")))


def single_level_apply(name: str, methods: dict[str, Any]) -> Callable[..., Any]:
    """The `apply` of a new autograd function for one level; the dispatcher walks `torch.func`'s other levels."""
    methods = methods | {"_compiled_autograd_key": vars(torch.autograd.Function)["_compiled_autograd_key"]}
    function: Any = type(name, (torch.autograd.function._SingleLevelFunction,), methods)
    return function.apply


single_level = enable_single_level_autograd_function


def grad_modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), _C._is_fwd_grad_enabled()


@contextmanager
def restored_grad_modes(modes: tuple[bool, bool]) -> Iterator[None]:
    with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
        yield


def tangents_enabled() -> Any:
    return forward_ad._set_fwd_grad_enabled(True)


def hidden_from_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """Keep Dynamo from compiling `function` and what it calls, when it runs between the graphs of compiled code.

    Unlike `torch.compiler.disable`, this neither wraps the function nor imports Dynamo.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_subclass(keys: Any) -> bool:
    """Whether a tensor subclass or a dispatch mode wants to see the call."""
    return keys.raw_repr() not in PLAIN_CUDA and keys.has(_C.DispatchKey.Python)


def extend_dispatch_rules(name: str, rule_for: Callable[[type], Callable[..., Any] | None]) -> None:
    """`torch.library.register_torch_dispatch` for classes that may not be imported yet."""
    rules: Any = torch._library.simple_registry.singleton.find(name).torch_dispatch_rules
    registered = rules.find
    rules.find = lambda kind: registered(kind) or rule_for(kind)


def is_tracing() -> bool:
    return TracingContext.try_get() is not None or _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def version_link(whole: Any, shard: torch.Tensor) -> Callable[[], None]:
    """A function that marks `shard` as changed if the DTensor `whole` has changed since. It keeps neither's memory."""
    whole, shard, version = whole.detach(), shard.detach(), whole._version
    whole._local_tensor = shard.data = shard.new_empty(0)
    return lambda: increment_version([shard] if whole._version != version else [])


def replicates_implicitly() -> bool:
    """Whether DTensor takes plain tensors for replicated ones."""
    return _C._get_dtensor_allow_implicit_replication()


def key_compile_caches(name: str, fingerprint: Callable[[], str]) -> None:
    """Make `torch.compile`'s caches, which ignore an op's Python code, depend on `fingerprint`."""
    if config := sys.modules.get("torch._inductor.config"):
        config.unsafe_marked_cacheable_functions[name] = fingerprint()


def compiling_corrupts_dtypes() -> bool:
    """Whether AOTInductor is compiling, in a release where it hands an op another dtype than it was given.

    Up to 2.11 its proxy executor reads the export format's number for a dtype as c10's (pytorch/pytorch#173562).
    """
    inductor = sys.modules.get("torch._inductor.virtualized")
    return bool(inductor and inductor.V.aot_compilation and torch.__version__ < "2.12")
