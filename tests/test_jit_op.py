"""Ops that users define. Without a GPU their kernels run in Triton's interpreter."""

import struct
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_jit_ops import (
    Constant,
    CudaKernel,
    Int,
    Launch,
    Target,
    TensorSpec,
    cache_info,
    compile_kernel,
    jit_op,
    register_adapter,
)
from torch_jit_ops.runtime import binaries, driver, plan

from .support.backends import DEVICE, interpret_without_gpu, needs_gpu, needs_lazy_annotations
from .support.mock_driver import mock_driver
from .support.plans import meta

H100 = Target.named("sm_90")


@pytest.fixture(autouse=True)
def _kernels_run(monkeypatch):
    interpret_without_gpu(monkeypatch, affine, scale_, shifted)


@triton.jit
def affine_kernel(x, out, n, factor, seed, NEGATE: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = tl.load(x + at, at < n) * factor
    if seed is not None:
        values += (seed >> 32).to(tl.float32)
    tl.store(out + at, -values if NEGATE else values, at < n)


def _affine(x: Tensor, factor: float = 2.0, *, seed: int | None = None, negate: bool = False) -> Tensor:
    return torch.empty_like(x)


@jit_op("user::affine", output=_affine, backward=lambda grad, factor, negate: affine(grad, factor, negate=negate))
def affine(out, x, factor, *, seed, negate):
    return [Launch(affine_kernel, triton.cdiv(x.numel(), 256), (x, out, x.numel(), factor, seed), NEGATE=negate)]


def _nothing(x: Tensor, factor: float) -> None:
    pass


@jit_op("user::scale_", output=_nothing, mutates=["x"])
def scale_(x, factor):
    return [Launch(affine_kernel, triton.cdiv(x.numel(), 256), (x, x, x.numel(), factor, None), NEGATE=False)]


@dataclass
class Shift:
    source: object
    by: float


register_adapter(Shift, lambda shift: (shift.source, shift.by))


@triton.jit
def shift_kernel(shift, out):
    at = tl.arange(0, 8)
    tl.store(out + at, tl.load(shift[0] + at) + shift[1])


def like(x: Tensor, number: float = 1.0) -> Tensor:
    return x.new_empty(x.shape)


@jit_op("user::shifted", output=like)
def shifted(out, x, number):
    return [Launch(shift_kernel, 1, (Shift(x, number), out))]


def numbers(*shape):
    return torch.randint(-9, 9, shape, device=DEVICE).float()


def define(name, planner=lambda out, *_: [], output=like, reference=lambda out, *_: None, **options):
    return jit_op(f"user::{name}", output=output, reference=reference, **options)(planner)


def test_the_schema_follows_the_annotations():
    schema = "user::affine(Tensor x, float factor=2., *, SymInt? seed=None, bool negate=False) -> Tensor"
    assert str(torch.ops.user.affine.default._schema) == schema


def test_scalars_that_change_make_no_plan_and_no_kernel():
    x = numbers(300)
    affine(x, 0.5, seed=0)
    before = cache_info()
    for i in range(-3, 4):
        assert torch.equal(affine(x, i, seed=i << 32), x * i + i)
    assert cache_info() == before
    assert torch.equal(affine(x, negate=True), -2 * x)


def test_negative_zero_is_a_constant_of_its_own():
    variants = {Launch(shift_kernel, 1, (Constant(x),), C=y).variant for x in (0.0, -0.0) for y in (0.0, -0.0)}
    assert len(variants) == 4
    kernel = CudaKernel("__global__ void k(float* out) { *out = ZERO; }", "k")
    assert len({compile_kernel(kernel, (numbers(1),), target="sm_90", ZERO=x).cubin for x in (0.0, -0.0)}) == 2


@needs_gpu
def test_negative_zero_has_a_plan_of_its_own():
    op = define(
        "signed",
        lambda out, x, number: [Launch(affine_kernel, 1, (x, out, 1, number, None), NEGATE=False)],
        static=True,
    )
    assert [op(torch.ones(1, device=DEVICE), zero).signbit().item() for zero in (0.0, -0.0)] == [False, True]


def test_each_call_writes_its_scalars_to_the_parameters():
    kernel = CudaKernel("__global__ void k(const float* x, double factor, float* out, int seed) {}", "k")
    op = define("written", lambda out, x, factor, *, seed, negate: [Launch(kernel, 1, (x, factor, out, seed))], _affine)
    args = torch.empty(4, device="meta"), 1.0, 1, False
    with (
        mock_driver() as fake,
        mock.patch.multiple(plan, cuLaunchKernelEx=fake._launch, empty_cuda=lambda *_: torch.empty(4)),
        mock.patch.object(driver, "device_target", return_value=H100),
    ):
        run = plan.bind(op.plan(args, op.allocate(args), H100), 0, 0)
        run([512, 0.1, 7])
        run([512, -3.0, -8])
        with pytest.raises(ValueError, match=r"as seed, the kernel was given 2147483648 .*32-bit integer"):
            run([512, 0.1, 2**31])
    written = [(launch.values[1], launch.values[3]) for launch in fake.launches]
    assert written == [(struct.pack("d", factor), struct.pack("i", seed)) for factor, seed in ((0.1, 7), (-3.0, -8))]


@pytest.mark.parametrize(
    "use", [lambda v: v * 2, lambda v: 1 - v, lambda v: v == 1, lambda v: v > 0, bool, float, hash, "{}".format]
)
def test_a_planner_cannot_read_a_run_time_scalar(use, monkeypatch):
    monkeypatch.setattr(shifted, "planner", lambda out, x, number: use(number))
    with pytest.raises(TypeError, match=r"number is a run-time scalar.*static=\['number'\]"):
        shifted(numbers(8), 1.0)


@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_only_a_static_scalar_can_shape_the_result(device):
    def repeated(x: Tensor, times: int) -> Tensor:
        return x.new_empty(x.numel() * times)

    x, op = torch.ones(3, device=device), define(f"sized_{device}", output=repeated, static=["times"])
    assert [op(x, times).numel() for times in (1, 4, 1)] == [3, 12, 3]
    with pytest.raises(TypeError, match="times is a run-time scalar"):
        define(f"unsized_{device}", output=repeated)(x, 4)


@pytest.mark.parametrize("view", [lambda x: x.t(), lambda x: x[:, ::2], lambda x: x[:1].expand(5, -1), lambda x: x[1:]])
def test_inputs_arrive_contiguous(view):
    x = view(numbers(6, 11))
    for _ in range(2):
        assert torch.equal(affine(x, 3), 3 * x)
    assert affine(x.to("meta").as_strided(x.shape, x.stride())).stride() == affine(x).stride()


def test_a_written_view_gets_its_values_and_nothing_beside_it_changes():
    x = numbers(6, 10)
    wanted = x.clone()
    wanted[:, ::2] *= 6
    for factor in (2, 3):
        scale_(x[:, ::2], factor)
    assert torch.equal(x, wanted)
    with pytest.raises(RuntimeError, match="more than one element"):
        scale_(x[:1].expand(3, -1), 2)


def test_an_adapter_passes_a_users_type():
    x = numbers(8)
    assert torch.equal(shifted(x, 5), x + 5)
    assert "shift_kernel" in compile_kernel(shift_kernel, (Shift(x, 1.0), x), target="sm_90").ptx
    with pytest.raises(TypeError, match=r"cannot take a str.*register_adapter"):
        Launch(shift_kernel, 1, ("text",))
    with pytest.raises(TypeError, match="cannot take already"):
        register_adapter(object, Constant)


@pytest.mark.parametrize(
    ("name", "allocate"),
    [
        ("zeros", torch.zeros_like),
        ("zeroed", lambda x: torch.empty_like(x).zero_()),
        ("multiplied", lambda x: torch.mul(x, 0, out=torch.empty_like(x))),
        ("initialized", lambda x: torch.nn.init.constant_(torch.empty_like(x), 1)),
        ("input", lambda x: x.view(-1)),
        ("elsewhere", lambda x: torch.empty_like(x, device="meta")),
    ],
)
def test_an_output_rule_that_does_more_than_allocate_is_refused(name, allocate):
    def rule(x: Tensor) -> Tensor:
        return allocate(x)

    op = define(name, output=rule)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"output rule of user::{name} returns a tensor"):
            op(numbers(4))


def test_definitions_that_cannot_work_are_refused():
    def of_list(x: Tensor, more: list[Tensor]) -> Tensor: ...
    def to_list(x: Tensor) -> list[Tensor]: ...
    def of_number(size: int) -> Tensor: ...

    for message, options in {
        "no list of tensors": {"output": of_list},
        "a tuple of several": {"output": to_list},
        "needs a Tensor": {"output": of_number},
        "static is": {"static": ["numbr"]},
        "takes 'y'": {"backward": lambda grad, y: grad},
        "cannot have a backward": {"output": _nothing, "mutates": ["x"], "backward": lambda grad: grad},
        "may_alias is": {"output": _nothing, "mutates": ["x"], "may_alias": {"y": "x"}},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            define("refused", **options)
    assert not hasattr(torch.ops.user, "refused")
    with pytest.raises(ValueError, match="expected namespace::op"):
        jit_op("plain", output=like)(lambda out, x: [])
    with pytest.raises(ValueError, match="user::affine is defined already"):
        define("affine")
    with pytest.raises(ValueError, match="names has 'y'; expected tensor arguments"):
        affine.register_autocast("y")


def test_a_reference_that_returns_its_result_is_refused():
    op = jit_op("user::returns", output=like, reference=lambda out, x, _: 2 * x)(lambda *_: [])
    with pytest.raises(ValueError, match="returns a new tensor; expected it to fill"):
        op(torch.ones(3))


def test_an_optional_list_is_part_of_the_plan():
    def shaped(x: Tensor, shape: list[int] | None = None) -> Tensor:
        return x.new_empty(shape or ())

    op = define("shaped", output=shaped)
    assert [op(numbers(1), shape).shape for shape in ([2, 3], None, [3])] == [(2, 3), (), (3,)]


def test_a_backward_keeps_only_what_it_names_and_can_be_differentiated():
    x, saved = numbers(5).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = affine(x, 3, negate=True)
    assert not saved
    (grad,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert torch.equal(grad, 18 * x)
    assert torch.equal(torch.autograd.grad(grad.sum(), x)[0], torch.full_like(x, 18))


@needs_lazy_annotations
def test_a_backward_may_be_annotated_with_names_that_only_a_type_checker_has():
    def backward(grad: Unimported, x: Unimported) -> Unimported:  # noqa: F821
        return grad * x

    x = numbers(4).requires_grad_()
    define("annotated", backward=backward)(x).sum().backward()
    assert torch.equal(x.grad, x)


def test_a_backward_gets_its_results_and_zeros_for_an_unused_one():
    def pair(x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.empty_like(x), torch.empty_like(x)

    def reference(out, x):
        out[0].copy_(x.exp()), out[1].copy_(2 * x)

    op = define("pair", output=pair, reference=reference, backward=lambda grad, out: grad[0] * out[0] + 2 * grad[1])
    x = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(op, x)


@pytest.mark.parametrize(
    ("name", "backward", "message"),
    [
        ("none", None, "has no backward"),
        ("absent", lambda grad: None, "has no gradient for x"),
        ("surplus", lambda grad: (grad, None), "gave 2 gradients"),
    ],
)
def test_a_gradient_is_never_silently_missing(name, backward, message):
    y = define(name, backward=backward)(numbers(4).requires_grad_())
    with pytest.raises((NotImplementedError, ValueError), match=message):
        y.sum().backward()


def test_a_tangent_is_never_silently_missing():
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(affine, (numbers(4),), (numbers(4),))


@needs_gpu
def test_a_graph_keeps_the_scalars_that_it_captured():
    x, graph = numbers(300), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first, second = affine(x, 2), affine(x, 3)
    affine(x, 4)
    graph.replay()
    assert torch.equal(first, 2 * x)
    assert torch.equal(second, 3 * x)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: (f,), tl.constexpr])
def test_editing_a_function_given_as_a_constant_changes_the_key(wrap):
    @triton.jit
    def kernel(F: tl.constexpr):
        pass

    @triton.jit
    def activation(x):
        return x + 1

    before = activation

    @triton.jit
    def activation(x):
        return x + 2

    assert repr(before) == repr(activation)
    first, second = (binaries.disk_key(Launch(kernel, 1, (), F=wrap(f)).variant, 90) for f in (before, activation))
    assert first != second


def test_a_parameters_annotation_is_never_silently_ignored():
    @triton.jit
    def kernel(x, stride: tl.int64, value: tl.float32):
        tl.store(x + tl.program_id(0) * stride, value)

    with pytest.raises(TypeError, match=r"stride of kernel is annotated as i64.*Int\(value, bits=64\)"):
        compile_kernel(kernel, (meta(4), 5, 1.0), target="sm_90")
    with pytest.raises(TypeError, match="value of kernel is annotated as fp32, but its argument is i32"):
        compile_kernel(kernel, (meta(4), Int(5, bits=64), 1), target="sm_90")
    assert ".u64 kernel_param_1" in compile_kernel(kernel, (meta(4), Int(5, bits=64), 1.0), target="sm_90").ptx


@pytest.mark.parametrize(("name", "read"), [("int", int), ("item", lambda x: x.item()), ("list", lambda x: x.tolist())])
def test_an_output_rule_that_reads_values_is_refused(name, read):
    def rule(count: Tensor) -> Tensor:
        return count.new_empty(read(count))

    with pytest.raises(ValueError, match="reads a tensor's values"):
        define(f"counted_{name}", output=rule)(torch.tensor(3, device=DEVICE))


def test_a_reference_gets_a_copy_of_an_input_that_it_would_overwrite():
    def rule(x: Tensor, y: Tensor) -> None: ...

    def reference(x, y):
        x.mul_(2).add_(y)

    for name, may_alias, wanted in ("copied", None, 3), ("aliased", {"y": "x"}, 4):
        op, x = define(name, output=rule, reference=reference, mutates=["x"], may_alias=may_alias), torch.ones(4)
        op(x, x)
        assert x.tolist() == [wanted] * 4
        op(x.fill_(1)[1:], x[:-1])
        assert x.tolist() == [1, 3, 3, 3]


@pytest.mark.parametrize("view", [lambda x: x.select(0, -1), lambda x: x.narrow(-1, -3, 2)])
def test_a_specs_negative_index_counts_from_the_end(view):
    x = meta(4, 6)
    found, wanted = view(TensorSpec.of(x, H100, 0)), view(x)
    assert (found.shape, found.offset) == (wanted.shape, wanted.storage_offset() * x.itemsize)


def test_a_spec_is_not_viewed_as_a_dtype_of_another_size():
    with pytest.raises(ValueError, match="same size"):
        TensorSpec.of(meta(4), H100, 0).view(torch.int64)


def test_a_grid_of_four_dimensions_is_refused():
    with pytest.raises(ValueError, match=r"grid is \(2, 2, 2, 2\)"):
        Launch(shift_kernel, (2, 2, 2, 2), ())
