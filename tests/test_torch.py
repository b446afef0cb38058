import subprocess
import sys

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.torch import wrap


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    with se.config.change(device="reference"):
        yield torch


def elman(x, h, weights):
    def step(h, x_t):
        h = T.tanh(x_t @ weights["w"] + h @ weights["u"])
        return h, h

    last, every = se.recur(step, h, x)
    return {"last": last, "every": every}


def elman_in_pytorch(torch, x, h, weights):
    every = [h := torch.tanh(x_t @ weights["w"] + h @ weights["u"]) for x_t in x]
    return {"last": h, "every": torch.stack(every)}


def leaves(torch, *shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_a_compiled_loop_has_pytorchs_results_and_gradients_at_any_length(torch):
    wrapped = wrap(elman)
    for steps in (5, 2):
        x, h, w, u = given = leaves(torch, (steps, 2, 3), (2, 4), (4, 3), (4, 4))
        weights = {"w": w.T, "u": u}
        with se.config.change(device="cpu"):
            both = wrapped(x, h, weights=weights), elman_in_pytorch(torch, x, h, weights)
            costs = [(y["every"].sin().sum() + y["last"].sum()) for y in both]
            torch.testing.assert_close(*(torch.autograd.grad(cost, given) for cost in costs))
        torch.testing.assert_close(*both)


def test_first_and_second_derivatives_pass_pytorchs_checks(torch):
    wrapped = wrap(lambda x, h, w, u: tuple(elman(x, h, {"w": w, "u": u}).values()))
    given = leaves(torch, (2, 1, 1), (1, 2), (1, 2), (2, 2))
    assert torch.autograd.gradcheck(wrapped, given)
    assert torch.autograd.gradgradcheck(wrapped, given, fast_mode=True)


def test_nothing_is_copied_on_the_way_in_or_out(torch, monkeypatch):
    addresses, jit = [], se.jit

    def watched(fn, **options):
        compiled = jit(fn, **options)

        def call(*arrays):
            results = compiled(*arrays)
            addresses.extend(array.ctypes.data for array in (*arrays, *results))
            return results

        return call

    monkeypatch.setattr(se, "jit", watched)
    x = torch.ones(1000, requires_grad=True)
    with se.config.change(device="cpu"):
        y = wrap(T.tanh)(x)
    assert addresses == [x.data_ptr(), y.data_ptr()]


def test_numbers_arrays_integers_and_static_values_pass_through(torch):
    @wrap(static="mode")
    def pick(x, rows, scale, offset, mode="plain", nothing=None):
        chosen = x[rows] * scale + offset
        return -chosen if mode == "negated" else chosen, x.argmax(), nothing

    x = torch.tensor([1.0, 5.0, 3.0], requires_grad=True)
    chosen, largest, nothing = pick(x, torch.tensor([2, 2]), 0.5, np.float32([1, 2]), "negated", None)
    assert (chosen.tolist(), chosen.dtype, largest.item(), nothing) == ([-2.5, -3.5], torch.float32, 1, None)
    assert not largest.requires_grad
    chosen.sum().backward()
    assert x.grad.tolist() == [0, 0, -1]
    assert pick(x, torch.tensor([0]), 2, 0.0)[0].tolist() == [2]


def test_results_that_repeat_or_ignore_an_argument_have_the_right_gradient(torch):
    a, b = leaves(torch, 3, 3)
    first, second, _ = wrap(lambda a, b: (a, a, b))(a, b)
    (first + 2 * second).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([3, 3, 3], [0, 0, 0])


def test_changing_an_argument_before_the_backward_pass_is_caught(torch):
    x = torch.ones(3, requires_grad=True) * 2
    y = wrap(lambda x: x * x)(x)
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_random_draws_refuse_a_gradient(torch):
    stream = se.RandomStream(0)
    y = wrap(lambda x: x * stream.uniform(size=x.shape))(torch.ones(3, requires_grad=True))
    with pytest.raises(ValueError, match="draw them with PyTorch"):
        y.sum().backward()


def test_a_shape_error_points_at_the_users_line(torch):
    with pytest.raises(se.ShapeError) as caught:
        wrap(elman)(torch.ones(5, 2, 3), torch.ones(2, 4), {"w": torch.ones(7, 4), "u": torch.ones(4, 4)})
    assert caught.value.origin[-1].line.startswith("h = T.tanh(")


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda t: wrap(T.add)(t.ones(1), t.ones(1, device="meta")), ValueError, "cpu and meta"),
        (lambda t: wrap(T.exp)(t.ones(1, device="meta")), ValueError, "not on meta"),
        (lambda t: wrap(T.exp)(t.ones(1, dtype=t.bfloat16)), TypeError, "BFloat16"),
        (lambda t: wrap(lambda x, mode: x)(t.ones(1), "fast"), TypeError, "`mode`.*static"),
        (lambda t: wrap(elman, static="mode"), ValueError, "static names 'mode'"),
    ],
)
def test_misuse_is_named(torch, use, error, message):
    with pytest.raises(error, match=message):
        use(torch)


def test_pytorch_is_optional():
    script = (
        "import sys; sys.modules['torch'] = None; import scanengine.nn, scanengine.torch as t; t.wrap(abs)"
    )
    failure = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert failure.stderr.endswith("ImportError: scanengine.torch.wrap needs PyTorch: pip install torch\n")


def test_a_wrapped_function_follows_the_mode_of_a_module(torch):
    layer, x = se.nn.Tanh(), torch.ones(2)
    f = wrap(lambda x: {"train": x} if layer.training else {"eval": 2 * x})
    for mode in (True, False, True):
        layer.train(mode)
        assert {key: y.tolist() for key, y in f(x).items()} == (
            {"train": [1, 1]} if mode else {"eval": [2, 2]}
        )
