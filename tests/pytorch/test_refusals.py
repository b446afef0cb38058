"""What cannot be compiled faithfully is an error at the user's line, which gives the way out."""

import functools
import inspect
import random

import numpy as np
import pytest

from scanengine.torch import CompileError, compile, scan
from tests.pytorch.parity import assert_matches_eager, randn, torch

nn = torch.nn
pytestmark = pytest.mark.usefixtures("torch")
STEPS = {}


def refused(reason):
    """A step of `h`, whose last line is at fault."""
    return lambda step: STEPS.setdefault(step.__name__, (step, reason))[0]


@refused("a branch on a tensor's value")
def branch(h):
    return h if h.sum() > 0 else -h


@refused(r"a number read from a tensor \(`.item\(\)`\)")
def item(h):
    return h * h.mean().item()


@refused("a number read from a tensor")
def as_a_list(h):
    return h * h.tolist()[0]


@refused("a number that is read from one")
def as_a_bound(h):
    return h + h[: (h > -9).sum()].sum()


@refused("`tensor` of tensors")
def rebuilt(h):
    return torch.tensor([h[1].detach(), h[0].detach()], dtype=h.dtype)


@refused("`tensor` of tensors")
def rebuilt_by_keyword(h):
    return torch.tensor(data=[h[1].detach(), h[0].detach()], dtype=h.dtype)


@refused("`__getitem__` of tensors")
def picked_by_a_long_list(h):
    return h + h[[h.argmax()] * 32].sum()


@refused("`tensor_split` of tensors")
def split_by_keyword(h):
    return h + h.tensor_split(tensor_indices_or_sections=h.argmax()[None])[1].sum()


@refused("NumPy array")
def through_numpy(h):
    return h + torch.from_numpy(np.sin(h.detach().numpy()))


@refused("`index`, whose shape depends")
def masked(h):
    return h + h[h > 0].sum()


@refused("the operation `aten.special_i0e.default` in a loop")
def unknown(h):
    return torch.special.i0e(h)


SPARSE = torch.eye(2, dtype=torch.float64).to_sparse()


@refused("a sparse tensor in a loop")
def sparse(h):
    return (SPARSE.T @ h[:, None])[:, 0]


@refused("complex numbers")
def rotating(h):
    return (h * 1j).sqrt().imag


@refused("a hook on a tensor")
def hooked(h):
    h = h * 2
    return h.register_hook(lambda g: g.clamp(-1, 1)) and h


@refused("a backward pass inside")
def differentiating(h):
    return h - torch.autograd.grad(h.sin().sum(), h)[0]


@refused("a draw from Python's or NumPy's generator")
def python_noise(h):
    return h * random.random()


@refused("a draw from Python's or NumPy's generator")
def numpy_noise(h):
    return h * np.random.rand()


@refused("a draw from a torch.Generator")
def own_generator(h):
    return h + torch.rand(2, generator=torch.Generator())


@refused("seeds PyTorch's generator")
def seeding(h):
    return h + (torch.manual_seed(7) and torch.rand(2))


@refused("a write through `.data`")
def unseen_write(h):
    h = h.tanh()
    return h.data.round_() + h


@refused("an assignment to `.data`")
def new_data(h):
    h = h.tanh()
    return setattr(h, "data", h.round()) or h


@refused("nn.Parameter")
def new_parameter(h):
    h = h.detach() * 2
    return nn.Parameter(h) + 1


@refused("as_strided")
def strided(h):
    return h.as_strided((2,), (0,)) + 1


@refused("a tensor's address")
def addressed(h):
    return h + (h.data_ptr() > 0)


@refused("written behind PyTorch's back")
def by_an_extension(h):
    out = torch.empty_like(h)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        out.copy_(h)
    return out + 1


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return g * float(g.abs().max())


def looping(step):
    def loop(x):
        h = x[0]
        for row in x:
            h = step(h + row)
        return h

    return loop


ENTRY_POINTS = {
    "compile": lambda step, x: compile(looping(step))(x),
    "scan": lambda step, x: scan(lambda h, row: (step(h + row), None), x[0], x),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_refused_at_its_line(name, entry):
    step, reason = STEPS[name]
    lines, first = inspect.getsourcelines(step)
    with pytest.raises(CompileError, match=reason) as caught:
        ENTRY_POINTS[entry](step, randn(5, 2).requires_grad_())
    assert f"test_refusals.py:{first + len(lines) - 1}\n" in str(caught.value)
    assert "\nhelp: " in str(caught.value)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_backward_that_reads_a_number_is_refused_in_a_loop(entry):
    with pytest.raises(CompileError, match=r"float\(g.abs"):
        ENTRY_POINTS[entry](Opaque.apply, randn(5, 2).requires_grad_())


def test_outside_a_loop_pytorch_applies_any_function():
    assert_matches_eager(lambda x: Opaque.apply(looping(torch.tanh)(Opaque.apply(x))), randn(5, 2), calls=2)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, h):
        self.calls += 1
        return h.tanh()


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_change_to_a_plain_attribute_is_refused_and_undone(entry):
    module = Counting()
    with pytest.raises(CompileError, match=r"(?s)attribute `calls`.*self.calls \+= 1.*register_buffer"):
        ENTRY_POINTS[entry](module, randn(5, 2))
    assert module.calls == 0


def test_a_hook_on_a_module_is_refused_also_if_it_comes_later():
    fast = compile(looping(layer := nn.Tanh()))
    fast(randn(5, 2))
    layer.register_forward_hook(lambda module, x, y: 2 * y)
    with pytest.raises(CompileError, match=r"(?s)a Tanh with a hook.*test_refusals.py"):
        fast(randn(5, 2))


def test_a_layer_that_the_first_call_makes_is_refused():
    class Lazy(nn.Module):
        def forward(self, h):
            self.layer = getattr(self, "layer", None) or nn.Linear(2, 2)
            return self.layer(h)

    with pytest.raises(CompileError):
        compile(looping(Lazy()))(torch.ones(5, 2))


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("start", [0, torch.zeros(2)])
def test_a_state_in_a_nonlocal_variable_is_refused(entry, start):
    last = start

    def step(h):
        nonlocal last
        last = last + h
        return last

    with pytest.raises(CompileError, match=r"(?s)nonlocal.*last = last \+ h"):
        ENTRY_POINTS[entry](step, randn(5, 2))


@pytest.mark.parametrize(
    "hide", [lambda h: lambda: h, lambda h: iter([h]), lambda h: functools.partial(abs, h)]
)
def test_a_result_that_hides_a_tensor_is_refused(hide):
    with pytest.raises(CompileError, match="tensors inside a"):
        compile(lambda x: hide(looping(torch.tanh)(x)))(randn(5, 2))


def test_a_write_to_overlapping_arguments_is_refused_also_if_they_overlap_later():
    fast, x = compile(lambda x, y: looping(torch.tanh)(x.add_(1) + y)), randn(6, 2)
    fast(x[1:], x[:-1].clone())
    before = x.clone()
    with pytest.raises(CompileError, match="shares its memory"):
        fast(x[1:], x[:-1])
    assert torch.equal(x, before)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_compiled_right_or_refused():
    unit = torch.jit.CompilationUnit("def cell(h):\n    return torch.tanh(h * 2 + 1) * h\n")
    for _ in range(4):  # it is optimised after a few calls
        try:
            assert_matches_eager(looping(unit.cell), randn(5, 2))
        except CompileError as error:
            assert "TorchScript" in str(error)


def test_a_draw_is_blamed_on_its_own_line_although_a_finaliser_runs_first():
    from scanengine.torch._record.python_state import Generators, first_line_after_which  # needs PyTorch

    class Temporary:
        def __del__(self):
            pass

    def draws():
        Temporary(), np.random.rand()

    origin = first_line_after_which(Generators([]).have_drawn, draws)
    assert origin.calls[-1].text.strip() == "Temporary(), np.random.rand()"
