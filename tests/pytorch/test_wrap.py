import dataclasses
import subprocess
import sys
import weakref

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.torch import CompileError, wrap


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


def test_nothing_is_copied_on_the_way_in_or_out(torch, runs):
    x = torch.ones(1000, requires_grad=True)
    with se.config.change(device="cpu"):
        y = wrap(T.tanh)(x)
    [(arrays, results)] = runs
    assert [array.ctypes.data for array in (*arrays, results[0])] == [x.data_ptr(), y.data_ptr()]


def test_training_runs_the_forward_pass_once(torch, runs):
    x, h, w, u = given = leaves(torch, (5, 2, 3), (2, 4), (3, 4), (4, 4))
    wrapped, launches = wrap(elman), []
    for _ in range(2):  # the first step finds out that `last` is not used
        runs.clear()
        torch.autograd.grad(wrapped(x, h, {"w": w, "u": u})["every"].sum(), given)
        launches.append(len(runs))
    assert launches == [3, 2]


@pytest.mark.parametrize("retains", [False, True])
def test_what_the_forward_pass_saved_lives_as_long_as_the_saved_tensors(torch, runs, retains):
    [x] = leaves(torch, 50)
    y = wrap(lambda x: se.recur(lambda h, v: (T.tanh(h * v), None), x[0], x)[0])(x)
    residuals = [weakref.ref(array) for array in runs[0][1][1:]]
    y.backward(retain_graph=retains)
    runs.clear()
    assert residuals and all((each() is not None) == retains for each in residuals)


def test_a_result_that_is_not_used_adds_no_nan(torch):
    x = torch.zeros(2, requires_grad=True)
    wrap(lambda x: (2 * x, T.sqrt(x)))(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_a_result_may_be_changed_in_place(torch):
    [x] = leaves(torch, 4)
    with se.config.change(device="cpu"):
        [got] = torch.autograd.grad(wrap(T.exp)(x).mul_(3).sum(), x)
    torch.testing.assert_close(got, 3 * x.exp())


@pytest.mark.parametrize("loop", ["forward", "reverse", "until"])
def test_states_that_are_a_result_share_no_memory_with_what_the_gradient_reads(torch, runs, loop):
    def states(x, u):
        def step(h, row):
            return (h := row + T.sin(h) @ u), h

        if loop != "until":
            return se.recur(step, x[0], x, reverse=loop == "reverse")[1]
        return se.scan(lambda row, h: (step(h, row)[0], se.until(row.sum() > 99)), [x], [x[0]])[0]

    x, u = given = leaves(torch, (6, 2, 40), (40, 40))
    found = []
    for device in ("reference", "cpu"):
        with se.config.change(device=device):
            ys = wrap(states)(x, u / 8)
        result, *residuals = runs[-1][1]
        assert residuals and not any(np.shares_memory(result, each) for each in residuals)
        found.append((ys, torch.autograd.grad(ys.sin().sum(), given)))
    torch.testing.assert_close(*found)


def test_a_loop_that_stops_by_its_values_has_a_gradient(torch):
    def halvings(x):
        halved = se.scan(lambda h: (h / 2, se.until(h.sum() < 1)), outputs_info=[x], n_steps=50)[0]
        return se.ifelse(x[0] > 0, halved**2, T.exp(halved))

    with se.config.change(device="cpu"):
        assert torch.autograd.gradcheck(wrap(halvings), torch.tensor([3.0, 2.0]).double().requires_grad_())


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


@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant", "offloaded", "create_graph"])
def test_a_gradient_sees_the_draws_of_its_forward_pass(torch, how):
    from torch.utils.checkpoint import checkpoint

    stream, x = se.RandomStream(0), torch.ones(20, requires_grad=True)
    drop = wrap(lambda x: se.recur(lambda _, v: (None, v * stream.uniform()), None, x)[1])
    if how in ("checkpoint", "reentrant"):
        y = checkpoint(drop, x, use_reentrant=how == "reentrant")
    elif how == "offloaded":
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            y = drop(x)
    else:
        y = drop(x)
    assert not torch.equal(drop(x), y)
    got = torch.autograd.grad(y.sum(), x, create_graph=True)[0] if how == "create_graph" else None
    if got is None:
        y.sum().backward()
    torch.testing.assert_close(x.grad if got is None else got, y)


def test_a_shared_variable_may_change_before_the_backward_pass(torch):
    scale, x = se.shared(np.float32(2)), torch.ones(2, requires_grad=True)
    y = wrap(lambda x: x * x * scale)(x)
    scale.set_value(5)
    y.sum().backward()
    assert x.grad.tolist() == [4, 4]


def layer_with_a_wrapped_method(torch):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.into, self.gain = torch.nn.Linear(3, 4, bias=False), 0.5
            self.u = torch.nn.Parameter(torch.randn(4, 4) / 2)

        @wrap
        def forward(self, x):
            weights = {"w": self.into.weight.T, "u": self.u * (self.gain if self.training else 1)}
            return elman(x, T.zeros((x.shape[1], 4), self.u.dtype), weights)["every"]

        def eagerly(self, x):
            weights = {"w": self.into.weight.T, "u": self.u * (self.gain if self.training else 1)}
            return elman_in_pytorch(torch, x, torch.zeros(x.shape[1], 4), weights)["every"]

    return Layer()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_method_follows_the_tensors_and_attributes_of_its_module(torch, backend):
    layer, x = layer_with_a_wrapped_method(torch), torch.randn(5, 2, 3)
    run = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    for change in (layer.train, layer.eval, lambda: setattr(layer.train(), "gain", 0.25)):
        change()
        both = run(x), layer.eagerly(x)
        torch.testing.assert_close(*both)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.parameters()) for y in both))


def test_a_method_of_a_dataclass_tells_its_fields_from_its_arguments(torch):
    @dataclasses.dataclass
    class Shift:
        by: object

        @wrap
        def __call__(self, x):
            return x - self.by

    shift = Shift(torch.ones(1))
    assert [shift(torch.zeros(1)).item() for _ in range(2)] == [-1, -1]


def test_the_operators_pass_opcheck(torch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.extend([(op, args)] * (op.namespace == "scanengine"))
            return op(*args, **(kwargs or {}))

    calls, wrapped = [], wrap(elman)
    x, h, w, u = given = leaves(torch, (5, 2, 3), (2, 4), (3, 4), (4, 4))
    with Spy():
        torch.autograd.grad(sum(map(torch.sum, wrapped(x, h, {"w": w, "u": u}).values())), given)
    (forward, args), (backward, (name, arguments, *rest)) = calls
    torch.library.opcheck(forward, args)
    torch.library.opcheck(backward, (name, [each.detach() for each in arguments], *rest))


def test_a_shape_error_points_at_the_users_line(torch):
    with pytest.raises(se.ShapeError) as caught:
        wrap(elman)(torch.ones(5, 2, 3), torch.ones(2, 4), {"w": torch.ones(7, 4), "u": torch.ones(4, 4)})
    assert caught.value.origin[-1].line.startswith("h = T.tanh(")


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda t: wrap(T.add)(t.ones(1), t.ones(1, device="meta")), ValueError, "cpu and meta"),
        (lambda t: wrap(T.exp)(t.ones(1, device="meta")), ValueError, "not on meta"),
        (lambda t: wrap(T.exp)(t.ones(1, dtype=t.complex64)), TypeError, "complex64"),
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


def test_a_program_that_was_dropped_is_made_again(torch, monkeypatch):
    monkeypatch.setattr("scanengine.torch._wrap._MAX_PROGRAMS", 2)
    double = wrap(lambda x: 2 * x)
    for change in ({}, {"check_finite": True}, {"strict_dims": not se.config.strict_dims}, {}):
        with se.config.change(**change):
            assert double(torch.ones(1)).item() == 2


@pytest.mark.parametrize("first", [None, "no_grad", "inference_mode"])
def test_a_closed_over_weight_serves_only_calls_that_want_no_gradient(torch, first):
    w, x = torch.nn.Parameter(torch.full((2,), 3.0)), torch.ones(2)
    for fn in (lambda x: x * w, lambda x: w * x, lambda x: x * w.abs(), lambda x: x * w.numpy()):
        f = wrap(fn)
        for _ in range(3 if first else 0):
            with getattr(torch, first)():
                assert f(x).tolist() == [3, 3]
        with pytest.raises(CompileError, match=r"(?s)not an argument.*for fn in.*pass it or its module"):
            f(x)
    assert wrap(lambda x: w.detach() * x * w.detach())(x).tolist() == [9, 9]


def test_an_argument_may_change_if_a_hook_has_saved_a_copy(torch):
    [x] = leaves(torch, 3)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        y = wrap(lambda x: x * x)(argument := x.clone())
        argument.mul_(3)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * x)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_batch_of_gradients_is_refused(torch, create_graph):
    with pytest.raises(CompileError, match="vectorize=False"):
        torch.autograd.functional.jacobian(wrap(T.exp), torch.ones(2), create_graph, vectorize=True)
