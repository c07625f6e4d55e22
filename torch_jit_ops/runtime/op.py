"""`jit_op`: from an output rule and a planner to a PyTorch op."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from . import _torch, aliasing, autograd, binaries, dispatch, via_triton
from .autograd import Args, Gradient
from .backward import gradient_of
from .fingerprint import fingerprint
from .launch import Launch
from .output_rule import check_filled, checked_allocation
from .plan import Plan, bind
from .signature import Signature
from .spec import ALIGNMENT, TensorSpec
from .target import Target, device_target

Planner = Callable[..., Sequence[Launch]]

_AUTOCAST_DEVICES = ("cpu", "cuda")
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# The code that shapes a compiled graph. It is one list, as one op's gradient may call any other op.
_traced: list[Callable[..., Any]] = [autograd.recorder]

OPS: dict[str, "JitOp"] = {}  # By qualified name.


def _as_tuple(results: Any) -> Sequence[torch.Tensor]:
    return (results,) if isinstance(results, torch.Tensor) else results or ()


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    """Strides of extents of 1 are moot, and compilers choose their own."""
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return x.shape, strides, x.dtype, x.device, x.data_ptr() % ALIGNMENT


class JitOp:
    """An op whose kernels compile on its first real call. Made by `jit_op`.

    `into(out, *args)` is for compiled graphs. It takes every argument by position, skips the dispatcher and
    autograd, and writes the result, or a tuple of them, into memory that overlaps no argument.
    """

    def __init__(
        self,
        name: str,
        planner: Planner,
        output: Callable[..., Any],
        reference: Callable[..., None] | None,
        mutates: Sequence[str],
        may_alias: Mapping[str, str],
        depends_on: Callable[..., Hashable] | None,
        backward: Callable[..., Any] | None,
        static: Sequence[str] | bool,
        strided: bool,
    ) -> None:
        namespace, _, self._short_name = name.partition("::")
        if not (namespace.isidentifier() and self._short_name.isidentifier()):
            raise ValueError(f"name is {name!r}; expected namespace::op")
        if name in OPS:
            raise ValueError(f"{name} is defined already; choose another name, or restart Python to change it")
        if backward and mutates:
            raise ValueError(f"{name} writes to an argument, so it cannot have a backward")
        self.name, self.planner, self.output, self.reference = name, planner, output, reference
        self.signature = Signature(output, mutates, static)
        tensors = [self.signature.names[i] for i in self.signature.tensors]
        if not (set(may_alias) <= set(tensors) and set(may_alias.values()) <= set(mutates)):
            raise ValueError(f"may_alias is {may_alias}; expected it to map tensor arguments to those in mutates")
        self._may_alias, self._strided, self._rule_is_checked = may_alias, strided, False
        self._autocasts: list[int] = []
        self._cache = dispatch.PlanCache()
        self._call, entry, self.into = dispatch.generate(
            self.signature,
            self._cache,
            depends_on,
            look_up=self._look_up,
            copy_into=self._copy_into,
            record=self._record,
            redispatch=self._pass_on,
        )
        _traced.append(output)
        self._node = autograd.recorder(name, autograd.missing_gradient(name), self._call, self._redispatch)
        if backward:
            self.register_gradient(gradient_of(name, backward, self.signature))
            _traced.append(backward)

        self.library = library = torch.library.Library(namespace, "FRAGMENT")
        library.define(
            self._short_name + self.signature.schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides]
        )
        self.packet = getattr(getattr(torch.ops, namespace), self._short_name)
        self.op = self.packet.default
        library.impl(self._short_name, self._call, "CUDA")
        library.impl(self._short_name, self._on_cpu, "CPU")
        library.impl(self._short_name, entry, "Autograd", with_keyset=True)
        torch.library.register_fake(name, self._fake, lib=library)
        OPS[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)

    def register_gradient(self, gradient: Gradient | None, instead: Callable[..., Any] | None = None) -> None:
        """Make the op differentiable.

        While a gradient is being recorded, `instead(*args)` is asked first. It may compute the result
        through other ops, such as one that also returns what the backward needs, or return None
        to leave the call to `gradient`.
        """
        gradient = gradient or autograd.missing_gradient(self.name)
        self._node = autograd.recorder(self.name, gradient, self._call, self._redispatch, instead)
        _traced.extend(filter(None, (gradient.save, gradient.backward, gradient.jvp, instead)))

    def register_constant(self) -> None:
        """Declare that the op's results are constants to autograd, like those of `argmax`."""
        self._node = self._redispatch

    def register_autocast(self, *names: str) -> None:
        """Under autocast, cast these arguments to its dtype where they are fp32, fp16 or bf16, and none is fp64."""
        if unknown := set(names) - {self.signature.names[i] for i in self.signature.tensors}:
            raise ValueError(f"names has {min(unknown)!r}; expected tensor arguments of {self.name}")
        self._autocasts = sorted(map(self.signature.names.index, names))

        @_torch.hidden_from_dynamo
        def cast(device_type: str, *args: Any, **kwargs: Any) -> Any:
            with _torch.without_autocast(device_type):
                return self.signature.call(self.op, self._autocast(device_type, self.signature.join(args, kwargs)))

        for device_type in _AUTOCAST_DEVICES:
            self.library.impl(self._short_name, functools.partial(cast, device_type), f"Autocast{device_type.upper()}")

    def register_vmap(self, rule: Callable[..., Any]) -> None:
        """As `torch.library.register_vmap`, but `rule` gets every argument and a dim for each positional one."""

        @_torch.hidden_from_dynamo
        def complete(info: Any, dims: Sequence[int | None], *args: Any, **kwargs: Any) -> Any:
            dims = (*dims, *[None] * (self.signature.positional - len(dims)))
            args = self.signature.join(args, kwargs)
            device_type = next(x for x in args if isinstance(x, torch.Tensor)).device.type
            if device_type in _AUTOCAST_DEVICES and torch.is_autocast_enabled(device_type):  # It comes after vmap.
                args = self._autocast(device_type, args)
            return self.signature.call(rule, args, info, dims)

        torch.library.register_vmap(self.name, complete, lib=self.library)
        _traced.append(rule)

    def register_subclasses(self, rule_for: Callable[[type], Callable[["JitOp", Args], Any] | None]) -> None:
        """Hand calls with a tensor subclass to `rule_for(subclass)`, unless that is None. It runs above autograd.

        Call this after `register_gradient`. The subclass need not be imported yet.
        """
        node, tensors = self._node, self.signature.tensors

        def record(keys: Any, args: Args) -> Any:
            if _torch.has_subclass(keys):
                for i in tensors:
                    if rule := rule_for(type(args[i])):
                        return rule(self, args)
            return node(keys, args)

        def below_autograd(kind: type) -> Callable[..., Any] | None:
            if rule := rule_for(kind):
                return lambda _, __, ___, args, kwargs: rule(self, self.signature.join(args, kwargs))
            return None

        self._node = record
        _torch.extend_dispatch_rules(self.name, below_autograd)

    def allocate(self, args: Args) -> Any:
        """Check the arguments and allocate the result."""
        self.signature.check_devices(args)
        return self.signature.call(self.output, self._as_planned(args))

    def plan(self, args: Args, result: Any, target: Target) -> Plan:
        """Plan a call from its tensors' metadata. `result` is what `allocate` gave for it."""
        specs, has_scalars = [*self._as_planned(args)], bool(self.signature.scalars)
        inputs: list[TensorSpec | None] = []
        for i in self.signature.tensors:
            if specs[i] is not None:
                specs[i] = TensorSpec.of(specs[i], target, len(inputs))
            inputs.append(specs[i])
        if isinstance(result, torch.Tensor):
            out = TensorSpec.of(result, target, len(inputs))
            return Plan(inputs, [out], self.signature.call(self.planner, specs, out), has_scalars)
        outputs = tuple(TensorSpec.of(x, target, slot) for slot, x in enumerate(result or (), len(inputs)))
        return Plan(inputs, outputs, self.signature.call(self.planner, specs, *[outputs] * bool(outputs)), has_scalars)

    def _as_planned(self, args: Args) -> Args:
        """What the output rule and the planner may see of a call."""
        args = args if self._strided else self._contiguous(args)
        return self.signature.with_placeholders(args) if self.signature.scalars else args

    def _contiguous(self, args: Args) -> Args:
        return tuple(x.contiguous() if isinstance(x, torch.Tensor) else x for x in args)

    def _needs_copies(self, args: Args) -> bool:
        return not self._strided and any(isinstance(x, torch.Tensor) and not x.is_contiguous() for x in args)

    def _on_copies(self, call: Callable[..., Any], args: Args) -> Any:
        """Run on contiguous copies, and copy back what the op wrote."""
        self.signature.check_devices(args)
        aliasing.check_written_apart(self.signature, args)
        copies = self._contiguous(args)
        result = call(*copies)
        for i in self.signature.mutated:
            if copies[i] is not args[i]:
                args[i].copy_(copies[i])
        return result

    def _allocate_real(self, args: Args) -> Any:
        """`allocate`, which is watched on the op's first call."""
        if self._rule_is_checked:
            return self.allocate(args)
        result = checked_allocation(self.name, lambda: self.allocate(args), self.signature.check_devices(args))
        self._rule_is_checked = True
        return result

    def _autocast(self, device_type: str, args: Args) -> Args:
        dtype, cast = torch.get_autocast_dtype(device_type), list(args)
        for i in self._autocasts:
            given = None if args[i] is None else args[i].dtype
            if given is torch.float64:
                return args
            if given is not dtype and given in _AUTOCAST_DTYPES:
                cast[i] = args[i].to(dtype)
        return tuple(cast)

    def _look_up(self, key: tuple[Any, ...], args: Args, addresses: list[Any], out: Any = None) -> Any:
        """A call that has no shortcut. Its plan gets one on its second use."""
        brief = key[0]
        if run := self._cache.plans.get(key):
            self._cache.shorten(brief, [*[args[i] for i in self.signature.required], *_as_tuple(out)], run)
        elif bound := self._bind(args, out, brief[1], brief[2]):
            run, out = bound
            self._cache.keep(key, run)
        elif out is not None:
            return self._copy_into(out, args)
        elif self._needs_copies(args):
            return self._on_copies(self._call, args)
        else:
            with torch.cuda.device(self.signature.check_devices(args)):
                return self._call(*args)
        return run(addresses, args if self.signature.mutated else out)

    def _bind(self, args: Args, out: Any, device: int, stream: int) -> tuple[dispatch.Run, Any] | None:
        """The bound plan and any result for it to fill, unless the call needs another device or copies."""
        if args[self.signature.required[0]].get_device() != device or self._needs_copies(args):
            return None
        result = self._allocate_real(args)
        if out is not None and list(map(_layout, _as_tuple(out))) != list(map(_layout, _as_tuple(result))):
            return None
        target = device_target(device)
        plan = self.plan(args, result, target)
        run: Callable[..., Any] = (via_triton.bind if target.gfx else bind)(plan, device, stream)
        binaries.counts.plans += 1
        if self.signature.mutated:
            run = aliasing.guard(run, self._call, self.signature, plan.inputs, self._may_alias)
        return run, result if out is None and _torch.is_plain(result) else out

    def _copy_into(self, out: Any, args: Args) -> None:
        for target, result in zip(_as_tuple(out), _as_tuple(self.signature.call(self.op, args)), strict=True):
            target.copy_(result)

    @_torch.hidden_from_dynamo
    def _on_cpu(self, *args: Any, **kwargs: Any) -> Any:
        if self.reference is None:
            raise NotImplementedError(f"{self.name} has no CPU reference; move its tensors to a GPU")
        args = self.signature.join(args, kwargs)
        if self._needs_copies(args):
            return self._on_copies(self._on_cpu, args)
        result = self._allocate_real(args)
        aliasing.check_written_apart(self.signature, args)
        args = aliasing.with_inputs_apart(self.signature, args, self._may_alias)
        _torch.increment_version([args[i] for i in self.signature.mutated if args[i] is not None])
        with _torch.without_autocast("cpu"):
            returned = self.signature.call(self.reference, args, *([] if result is None else [result]))
        if returned is not None:
            check_filled(self.name, returned, [*_as_tuple(result), *[args[i] for i in self.signature.mutated]])
        return result

    @_torch.hidden_from_dynamo
    def _fake(self, *args: Any, **kwargs: Any) -> Any:
        args = self.signature.join(args, kwargs)
        _torch.key_compile_caches(__name__, lambda: fingerprint(_traced))
        _torch.notice_dual_level()
        for name, value in zip(self.signature.names, args, strict=True):
            if isinstance(value, torch.dtype) and _torch.compiling_corrupts_dtypes():
                raise NotImplementedError(
                    f"{name} is {value}, and AOTInductor of PyTorch {torch.__version__} would pass another dtype; "
                    f"leave {name} out, or use PyTorch 2.12 or newer"
                )
        return self.allocate(args)

    def _redispatch(self, keys: Any, args: Args) -> Any:
        return self.signature.call(_torch.below_autograd, args, self.op, keys)

    def _pass_on(self, keys: Any, args: Args) -> Any:
        """For a call that is not a plain one on a GPU. The warm path's test for tangents misses those of a graph."""
        return self._record(keys, args) if _torch.tangents_active() else self._redispatch(keys, args)

    def _record(self, keys: Any, args: Args) -> Any:
        if self.signature.mutated:
            for i in self.signature.tensors:
                if args[i] is not None and autograd.is_differentiated(args[i]):
                    raise RuntimeError(
                        f"{self.signature.names[i]} is being differentiated, but {self.name} writes to an argument "
                        "and has no gradient; detach it, or use torch.no_grad()"
                    )
            return self._redispatch(keys, args)
        try:
            return self._node(keys, args)
        except AttributeError:
            self.signature.check_devices(args)  # Perhaps a tensor was None. Asking beforehand would take time.
            raise


def jit_op(
    name: str,
    *,
    output: Callable[..., Any],
    reference: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    static: Sequence[str] | bool = (),
    strided: bool = False,
    mutates: Sequence[str] = (),
    may_alias: Mapping[str, str] | None = None,
    depends_on: Callable[..., Hashable] | None = None,
) -> Callable[[Planner], JitOp]:
    """Define the op `name` ("namespace::op") from a planner, `planner(out, *args) -> launches`.

    The planner runs once for each layout of the arguments, and sees tensors as `TensorSpec`s. `out` is
    the result or a tuple of results, and is left out for an op that returns nothing.

    Args:
        output: Checks the arguments and allocates the result, for real and for fake tensors alike. Its
            annotations give the schema.
        reference: Takes what the planner takes, as CPU tensors, and fills `out` in plain PyTorch.
        backward: Takes the result's gradient, then by name any of the arguments or `out`, and returns a
            gradient for each tensor argument.
        static: The `int` and `float` arguments whose values `output` or the planner reads, or True for all.
            Each value makes a new plan. The others are placeholders that can only be passed to kernels.
        strided: The kernels handle any strides. Otherwise tensors are made contiguous first.
        mutates: The arguments that the op writes. Inputs that overlap them are copied first,
        may_alias: except that each of these inputs may be the very tensor that it maps to.
        depends_on: From all arguments, in order, to any global setting that the planner reads.
    """
    return lambda planner: JitOp(
        name, planner, output, reference, mutates, may_alias or {}, depends_on, backward, static, strided
    )
