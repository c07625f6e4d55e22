"""Forward mode, `vmap` and the rest of `torch.func`."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from torch_jit_ops import dequantize, gemm, quantize

from .support.backends import DEVICE
from .support.compare import assert_near, assert_same, copied
from .support.samples import BF16, EXACT, F32, F64, LEARNING, SAMPLES, SHAPED, K, M, N, each, named, randn


def split(sample):
    """The tensors that have derivatives, and the op and its formula as functions of those."""
    tensors = sample.tensors()
    learnt = {name: tensors[name] for name in sample.learns.split()}
    return learnt, lambda given: sample(tensors | given), lambda given: sample.formula(tensors | given)


def assert_all_near(results, references, precision):
    for result, reference in zip(tree_leaves(results), tree_leaves(references), strict=True):
        assert_near(result, reference, precision)


def loss(function):
    return lambda given: function(given).double().square().sum()


def stacked(sample, names, dim, count=2):
    """`count` sets of tensors that differ in `names`, and those tensors stacked along `dim`."""
    base = sample.tensors()
    entries = [base | {name: x for name, x in sample.tensors().items() if name in names} for _ in range(count)]

    def stack(xs):  # Another layout would be more kernels for each grouped op.
        turned = sample.grouped and not xs[0].is_contiguous()
        return torch.stack([x.mT for x in xs]).mT if turned else torch.stack(xs)

    return entries, {name: stack([entry[name] for entry in entries]).movedim(0, dim) for name in names}


@each(LEARNING + EXACT)
def test_tangents_follow_the_formula(sample):
    learnt, op, formula = split(sample)
    others = split(sample)[0]
    for names in [list(learnt), *[[name] for name in learnt]]:
        primals, tangents = [{name: source[name] for name in names} for source in (learnt, others)]
        result, tangent = func.jvp(op, (primals,), (tangents,))
        if sample.keeps_its_bits_when_recorded:
            assert_same(result, op(primals))
        assert tangent.dtype == result.dtype
        wanted, precision = func.jvp(formula, (primals,), (tangents,))[1], sample.precision(sample.tensors())
        assert_near(tangent, wanted, precision)
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(primals[name], tangents[name]) for name in names}
            assert_near(forward_ad.unpack_dual(op(duals)).tangent, wanted, precision)


def test_the_results_tangent_is_not_the_residuals():
    a, b, residual, tangent = [randn(3, 3, dtype=F64) for _ in range(4)]
    before = tangent.clone()
    with forward_ad.dual_level():
        gemm(a, b, None, forward_ad.make_dual(residual, tangent)).mul_(2)
    assert_same(tangent, before)


@each(LEARNING + EXACT)
def test_func_grad_follows_the_formula(sample):
    learnt, op, formula = split(sample)
    assert_all_near(func.grad(loss(op))(learnt), func.grad(loss(formula))(learnt), sample.precision(sample.tensors()))


@each(EXACT)
@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_jacobians_follow_the_formula(sample, jacobian):
    learnt, op, formula = split(sample)
    torch.testing.assert_close(jacobian(op)(learnt), jacobian(formula)(learnt))


@each([SHAPED[0], *[sample for sample in SHAPED if sample.options != {"activation": None}]])
@pytest.mark.parametrize("outer", [func.jacrev, func.jacfwd])
@pytest.mark.parametrize("inner", [func.jacrev, func.jacfwd])
def test_hessians_follow_the_formula_in_every_order_of_modes(sample, outer, inner):
    learnt, op, formula = split(sample)
    torch.testing.assert_close(outer(inner(loss(op)))(learnt), func.hessian(loss(formula))(learnt))


@each(LEARNING)
def test_hessian_vector_products_follow_the_formula(sample):
    learnt, op, formula = split(sample)
    direction = split(sample)[0]

    def forward_over_reverse(function):
        return func.jvp(func.grad(loss(function)), (learnt,), (direction,))[1]

    def reverse_over_forward(function):
        return func.grad(lambda given: func.jvp(loss(function), (given,), (direction,))[1])(learnt)

    wanted = forward_over_reverse(formula)
    for product in (forward_over_reverse, reverse_over_forward):  # Two passes round twice as often.
        assert_all_near(product(op), wanted, 2 * sample.precision(sample.tensors()))


@each([sample for sample in SAMPLES + SHAPED if sample.op != "quantize"])
def test_vmap_over_any_argument_equals_a_loop(sample):
    names = list(sample.tensors())
    for mapped in [names, *[[name] for name in names]]:
        entries, tensors = stacked(sample, {*mapped, *sample.written}, 0)
        wanted = torch.stack([sample(copied(entry)) for entry in entries])
        result = func.vmap(lambda given, base=entries[0]: sample(base | given))(tensors)
        assert result.dtype == wanted.dtype
        assert_near(result, wanted, 2 * torch.finfo(BF16).eps if wanted.dtype != F64 else 1e-14)
        if sample.writes:
            assert_same(tensors["out"], result)


@each(SHAPED)
def test_vmap_takes_any_dimension_and_nests(sample):
    entries, tensors = stacked(sample, sample.tensors(), -1)
    wanted = torch.stack([sample(entry) for entry in entries])
    torch.testing.assert_close(func.vmap(sample, in_dims=-1)(tensors), wanted)
    first = next(iter(tensors))
    inner = func.vmap(lambda x, rest: sample(rest | {first: x}), in_dims=(-1, None))
    table = func.vmap(inner, in_dims=(None, -1))(tensors[first], tensors)
    torch.testing.assert_close(table.diagonal().movedim(-1, 0), wanted)


@pytest.mark.parametrize(
    ("shape", "block"), [((M, K), (1, 128)), ((M, K), (128, 128)), ((K,), (128, 128)), ((K,), (-1, -1))]
)
def test_vmap_quantizes_each_entry_alone(shape, block):
    x = randn(2, *shape)
    data, scale = func.vmap(lambda entry: quantize(entry, block))(x)
    for i, entry in enumerate(x):
        assert_same(dequantize(data[i], scale[i]), dequantize(*quantize(entry, block)))


@each(LEARNING)
def test_per_sample_gradients_follow_the_formula(sample):
    first = next(iter(sample.tensors()))
    entries, mapped = stacked(sample, [first], 0)
    learnt = {name: entries[0][name] for name in sample.learns.split() if name != first}

    def gradient(function, x):
        own = {first: x} if first in sample.learns.split() else {}
        return func.grad(loss(lambda given: function(entries[0] | {first: x} | given)))(learnt | own)

    found = func.vmap(lambda x: gradient(sample, x))(mapped[first])
    for i, entry in enumerate(entries):
        wanted = gradient(sample.formula, entry[first])
        assert_all_near({name: x[i] for name, x in found.items()}, wanted, sample.precision(entry))


@pytest.mark.parametrize(
    ("op", "label"),
    [
        ("gemm", "plain"),
        ("gated_linear", "bf16"),
        ("fp8_linear", "trained"),
        ("grouped_gemm", "rows"),
        ("moe", "biases"),
    ],
)
def test_vmap_obeys_autocast(op, label):
    sample = named(op, label)
    first = next(iter(sample.tensors()))
    entries, mapped = stacked(sample, [first], 0)
    function = func.vmap(lambda x: sample(entries[0] | {first: x}))
    wanted = function(mapped[first])
    with torch.autocast(DEVICE, BF16):
        assert_same(function(mapped[first].to(F32)), wanted)


@each([sample for sample in SAMPLES if sample.writes])
def test_vmap_refuses_an_out_that_all_entries_share(sample):
    for shared in sample.written:
        entries, mapped = stacked(sample, {"a", *sample.written} - {shared}, 0)
        with pytest.raises(RuntimeError, match=f"^{shared} is not mapped"):
            func.vmap(lambda given, base=entries[0]: sample(base | given))(mapped)


def test_errors_under_vmap_speak_of_one_entry():
    with pytest.raises(ValueError, match=rf"b has shape \[{N}, {N}\]; expected K = {K}, as a is \[{M}, {K}\]"):
        func.vmap(gemm)(randn(2, M, K), randn(2, N, N))
