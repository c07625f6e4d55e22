"""Ways to compare two runs, given their tensors by name."""

import torch


def assert_near(result, reference, precision):
    assert result.shape == reference.shape
    largest = reference.double().abs().max().item() if reference.numel() else 0
    torch.testing.assert_close(result.double(), reference.double(), rtol=0, atol=precision * largest)


def assert_same(result, reference):
    """The same dtypes, shapes and values, in a tensor or in a collection of them."""
    torch.testing.assert_close(result, reference, rtol=0, atol=0)


def gradients(result, tensors, grad=None, **options):
    """By name, for the tensors that require one. `grad` is by default the same for every result of a shape."""
    if grad is None:
        grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(result)
    leaves = {name: x for name, x in tensors.items() if x.requires_grad}
    return dict(zip(leaves, torch.autograd.grad(result, list(leaves.values()), grad, **options), strict=True))


def copied(tensors):
    """Leaves with the same values, for a second run of an op that writes."""
    return {name: x.detach().clone().requires_grad_(x.requires_grad) for name, x in tensors.items()}


def saved_by(function):
    """The result of `function()`, and the tensors with any memory that it saves for the backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = function()
    return result, [x for x in saved if x.numel() and any(x.stride())]
