import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import scanengine as se
import scanengine.tensor as T
from scanengine import nn
from tests.numeric import breadth_device  # noqa: F401


@pytest.fixture(autouse=True)
def _seeded():
    nn.manual_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def torch():
    """PyTorch, with both libraries in float64 so that results can be compared closely."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    with se.config.change(floatX="float64"):
        yield torch
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def assert_like_pytorch(torch, rng):
    """Compares two modules with the same weights: results, and the gradients of arguments and parameters."""

    def compare(ours, theirs, *given, call_ours=None, call_theirs=None, declared=False):
        ours.load_state_dict(theirs.state_dict())
        assert [name for name, _ in ours.named_parameters()] == [
            name for name, _ in theirs.named_parameters()
        ]

        leaves = [torch.tensor(array, requires_grad=True) for array in given]
        expected = _flat((call_theirs or theirs)(*leaves))
        weights = [rng.normal(size=y.shape) * y.is_floating_point() for y in expected]
        cost = sum((y * torch.tensor(w)).sum() for y, w in zip(expected, weights, strict=True))
        expected += torch.autograd.grad(cost, [*leaves, *theirs.parameters()])

        inputs = [T.tensor(shape=array.shape if declared else (None,) * array.ndim) for array in given]
        found = _flat((call_ours or ours)(*inputs))
        cost = sum((y * w).sum() for y, w in zip(found, weights, strict=True))
        found = se.function(inputs, [*found, *se.grad(cost, [*inputs, *ours.parameters()])])(*given)
        for actual, desired in zip(found, expected, strict=True):
            assert_allclose(actual, desired.detach().numpy(), atol=1e-11, strict=True)

    return compare


def _flat(nest):
    return [leaf for item in nest for leaf in _flat(item)] if isinstance(nest, tuple | list) else [nest]


@pytest.fixture
def example():
    """Imports a script of ``examples/`` by name."""
    return lambda name: SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    )
