"""Comparing a compiled function with eager mode, which is the oracle."""

import copy

import pytest

from scanengine.torch import compile

torch = pytest.importorskip("torch")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def tensors_of(x):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(x) if isinstance(leaf, torch.Tensor)]


def state_of(fn):
    """The tensors in a module's attributes, with its buffers."""
    modules = list(fn.modules()) if isinstance(fn, torch.nn.Module) else []
    return tensors_of([[x for name, x in vars(each).items() if name != "_modules"] for each in modules])


def observed(fn, args):
    """The results, the arguments and the state after a call, and the gradients of all those."""
    leaves = [x.clone().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in args]
    given = [x.clone() if torch.is_tensor(x) else copy.deepcopy(x) for x in leaves]
    result, original = fn(*given), getattr(fn, "_original", fn)
    seen = tensors_of([result, given, state_of(original)])
    wanted = [x for x in (*tensors_of(leaves), *state_of(original)) if x.requires_grad and x.is_leaf]
    costs = [
        (y.double() + at).sin().sum() for at, y in enumerate(tensors_of([result, given])) if y.requires_grad
    ]
    gradients = (
        torch.autograd.grad(sum(costs), wanted, allow_unused=True, materialize_grads=True) if costs else ()
    )
    return [y.detach().clone() for y in seen], [y.requires_grad for y in tensors_of(result)], gradients


def assert_matches_eager(fn, *args, calls=1, tolerance=1e-9):
    """Returns the compiled function. Each later call has other data."""
    fast = compile(copy.deepcopy(fn))
    for call in range(calls):
        args = [x * 0.9 if call and torch.is_tensor(x) and x.is_floating_point() else x for x in args]
        got, expected = observed(fast, args), observed(fn, args)
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return fast


def loops_in(fast, *args):
    """The number of steps of each loop, outer ones first."""
    args = [
        x.clone().requires_grad_(x.is_floating_point()).clone() if torch.is_tensor(x) else x for x in args
    ]
    return [int(line.split()[2]) for line in fast.explain(*args).splitlines() if "loop of" in line]
