"""All three ways in, inside a model that PyTorch's own compiler is given."""

import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.torch import compile, scan, wrap
from tests.pytorch.parity import torch

pytestmark = pytest.mark.usefixtures("torch")


def looped(x, u):
    h = torch.zeros_like(x[0])
    return torch.stack([h := torch.tanh(row + h @ u) for row in x])


def scanned(x, u):
    return scan(lambda h, row: (h := torch.tanh(row + h @ u), h), torch.zeros_like(x[0]), x)[1]


def in_the_engines_operations(x, u):
    return se.recur(lambda h, row: (h := T.tanh(row + h @ u), h), T.zeros_like(x[0]), x)[1]


ENTRY_POINTS = {
    "wrap": lambda: wrap(in_the_engines_operations),
    "scan": lambda: scanned,
    "compile": lambda: compile(looped),
}


class Net(torch.nn.Module):
    def __init__(self, loop):
        super().__init__()
        torch.manual_seed(0)
        self.loop, self.first = loop, torch.nn.Linear(3, 6)
        self.u = torch.nn.Parameter(torch.randn(6, 6) / 4)

    def forward(self, x):
        return self.loop(self.first(x), self.u).float().square().sum()


def step(model, x):
    return (loss := model(x)), torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_inductor_takes_it_at_changing_lengths(entry):
    torch.compiler.reset()
    ours, theirs = torch.compile(Net(ENTRY_POINTS[entry]()), fullgraph=entry == "wrap"), Net(looped)
    for steps in (7, 9):
        x = torch.randn(steps, 2, 3)
        torch.testing.assert_close(step(ours, x), step(theirs, x), rtol=1e-4, atol=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(20, 2, 3)
        torch.testing.assert_close(step(ours, x), step(theirs, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_it_follows_a_layer_under_bfloat16_autocast(entry, backend):
    torch.compiler.reset()
    ours, x = Net(ENTRY_POINTS[entry]()), torch.randn(7, 2, 3)
    ours = torch.compile(ours, backend=backend, fullgraph=entry == "wrap") if backend else ours
    with torch.autocast("cpu", dtype=torch.bfloat16), se.config.change(device="cpu"):
        got, expected = step(ours, x), step(Net(looped), x)
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.2)


def test_a_compiled_module_can_be_given_to_it():
    x = torch.randn(7, 2, 3)
    ours = torch.compile(compile(Net(looped)), backend="aot_eager")
    torch.testing.assert_close(step(ours, x), step(Net(looped), x), rtol=1e-4, atol=1e-4)


def test_wrap_widens_only_where_precisions_are_mixed():
    add, half = wrap(lambda a, b: a + b), torch.ones(2, dtype=torch.bfloat16)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        dtypes = [
            add(*pair).dtype for pair in [(half, half), (half, half.float()), (half.float(), half.float())]
        ]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
