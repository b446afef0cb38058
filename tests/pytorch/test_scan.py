import collections
import copy
import dataclasses
import math
import os
import types
import typing

import numpy as np
import pytest

import scanengine as se
from scanengine.torch import CompileError, compile, scan
from tests.pytorch.parity import observed, randn, torch

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.usefixtures("torch")


def python_scan(step, state, xs=None, *, length=None, reverse=False, checkpoint=None):
    trees, ys = torch.utils._pytree, []
    order = range(len(trees.tree_leaves(xs)[0]) if length is None else length)
    for t in reversed(order) if reverse else order:
        state, y = step(state, xs is not None and trees.tree_map(lambda x, t=t: x[t], xs))
        ys.append(trees.tree_map_only(torch.Tensor, torch.clone, y))
    ys = ys[::-1] if reverse else ys
    return state, trees.tree_map(lambda *rows: None if rows[0] is None else torch.stack(rows), *ys)


class Scanning(nn.Module):
    def __init__(self, step, options, **children):
        super().__init__()
        self.step, self.options, self.loop = step, options, python_scan
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, h, x):
        return self.loop(lambda h, x: self.step(self, h, x), h, x, **self.options)


def assert_equals_a_python_loop(step, options=(), **children):
    eager = Scanning(step, dict(options), **children).double()
    ours = copy.deepcopy(eager)
    ours.loop = scan
    for steps in (6, 4, 1):
        args = randn(2, 3), randn(steps, 2, 3)
        torch.testing.assert_close(observed(ours, args), observed(eager, args))


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoint": 2}])
def test_a_cell_has_the_results_and_gradients_of_a_python_loop(options):
    def step(self, h, x):
        h = self.cell(x, h)
        return h, {"h": h, "both": (x, h.argmax(-1)), "nothing": None}

    assert_equals_a_python_loop(step, options, cell=nn.GRUCell(3, 3))


@pytest.mark.parametrize("options", [{}, {"reverse": True}])
def test_what_a_step_leaves_in_its_module_ends_as_in_a_python_loop(options):
    def step(self, h, x):
        self.trace = x.detach() if self.trace is None else 0.5 * self.trace + h.detach()
        self.pair[0], self.pair[1] = self.pair[1], self.pair[0] + 1
        return (h := self.norm(h + x * self.trace) * self.pair[0]), h

    assert_equals_a_python_loop(step, options, norm=nn.BatchNorm1d(3), trace=None, pair=[torch.ones(())] * 2)


@pytest.mark.parametrize("keeps_it", [True, False])
def test_writes_to_the_state_and_to_the_rows_end_as_in_a_python_loop(keeps_it):
    def step(self, h, x):
        h *= 0.5
        h += x
        x[0] = 7
        return h if keeps_it else h + 1, h

    assert_equals_a_python_loop(step)


def test_a_step_may_have_loops_and_scans_of_its_own():
    def step(self, h, x):
        for k in range(30):
            h = h + torch.sin(x + k / 7) * h.cos() / 30
        return self.loop(lambda total, row: (total * row, None), h, x)[0], h

    assert_equals_a_python_loop(step)


def test_the_step_is_followed_from_call_to_call():
    """Later calls only compare the step with its recording, and must notice every change."""
    x, a, b = randn(5, 3), randn(3).requires_grad_(), randn(3).requires_grad_()
    now = {}

    def step(h, row):
        with torch.set_grad_enabled(now["grad"]):
            drive = now["f"](row * now["w"][0] * now["k"], now["w"][1] if now["w"][1] is not None else h)
        return h + drive, None

    changes = {"w": [b, a], "k": 0.7, "f": torch.mul, "grad": False}
    for change in [
        {},
        {},
        *({name: value} for name, value in changes.items()),
        {"w": [a, a]},
        {"w": [a, None]},
    ]:
        now.update({"w": [a, b], "k": 0.3, "f": torch.add, "grad": True} | change)
        both = [loop(step, a * b, x)[0] for loop in (scan, python_scan)]
        torch.testing.assert_close(*both)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [a, b]) for y in both))
        now.update({"w": [a, b], "k": 0.3, "f": torch.add, "grad": True})
        scan(step, a * b, x)


def test_a_function_that_takes_the_place_of_no_grad_is_noticed():
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, g: g)

    def without_gradient(x):
        with torch.no_grad():
            return x.round()

    x, now = randn(5, 3).requires_grad_(), {}

    def step(h, row):
        return h + row * now["round"](row), None

    for now["round"] in (without_gradient, without_gradient, Rounded.apply):
        both = [loop(step, x[0], x)[0].sum() for loop in (scan, python_scan)]
        torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in both))


Settings = collections.namedtuple("Settings", "gain weights")
PLAIN_STEP = """
def activated(x, slope=0.5, *, shift=0.25):
    return torch.tanh(x * slope + shift) * math.sqrt(SCALE)

def step(h, row):
    h = activated(h * settings.weights[0] + row * settings.weights[1] * settings.gain + table["bias"])
    return h, h
"""
CHANGES = [
    "pass",
    "SCALE = 3",
    "settings = Settings(-0.5, settings.weights)",
    "settings.weights.reverse()",
    "settings.weights[1] = a",
    "settings.weights[1] = b.detach()",
    "settings.weights[1] = b[:1]",
    "table['bias'] = 2.0",
    "table['bias'] = b * 2",
    "activated.__defaults__ = (0.75,)",
    "activated.__kwdefaults__['shift'] = 1.0",
    "activated.__code__ = (lambda x, slope, *, shift: x * slope).__code__",
    "activated = torch.sin",
    "patch(torch, 'tanh', torch.sigmoid)",
    "patch(math, 'sqrt', math.log)",
    "h = a",
    "x = x[1:]",
    "options['reverse'] = True",
]


@pytest.fixture
def follows(monkeypatch):
    """An entry for each time that a step's Python runs against a script."""
    from scanengine.torch._record.script import Script

    seen, follow = [], Script.follow
    monkeypatch.setattr(Script, "follow", lambda *args: seen.append(None) or follow(*args))
    return seen


@pytest.mark.parametrize("change", CHANGES)
def test_a_plain_step_is_not_run_again_until_something_that_it_reads_changes(change, follows, monkeypatch):
    a, b, c, h, x = leaves = [randn(*shape).requires_grad_() for shape in [(3,)] * 4 + [(5, 3)]]
    scope = {"torch": torch, "math": math, "Settings": Settings, "patch": monkeypatch.setattr, "options": {}}
    scope |= {"SCALE": 2, "settings": Settings(0.5, [a, b]), "table": {"bias": c}}
    scope |= {"a": a, "b": b, "h": h, "x": x}
    exec(PLAIN_STEP, scope)

    def observe(loop):
        ys = loop(scope["step"], scope["h"], scope["x"], **scope["options"])[1]
        return ys, torch.autograd.grad(ys.sin().sum(), leaves, retain_graph=True, materialize_grads=True)

    for _ in range(2):
        observe(scan)
    follows.clear()
    torch.testing.assert_close(observe(scan), observe(python_scan))
    assert not follows
    exec(change, scope)
    for _ in range(3):
        torch.testing.assert_close(observe(scan), observe(python_scan))


class Tunable(typing.NamedTuple):
    unused: int

    def __getitem__(self, _):
        return float(os.environ["GAIN"])


@pytest.mark.parametrize(
    "gain",
    [
        "float(os.environ['GAIN'])",
        "float(torch.os.environ['GAIN'])",
        "float(__import__('os').environ['GAIN'])",
        "holder.gain",
        "function.gain",
        "tensor.gain",
        "getattr(tensor, 'gain')",
        "array[0].item()",
        "tunable[0]",
        "peek(0)",
        "counts.append(0) or len(counts) // 5",
    ],
)
def test_a_step_that_reads_what_no_snapshot_shows_is_run_at_every_call(gain, monkeypatch):
    hidden, x = [0.0], torch.ones(4, 2)
    scope = {"os": os, "torch": torch, "holder": types.SimpleNamespace(), "function": lambda: None}
    scope |= {"tensor": torch.ones(1), "array": np.zeros(1), "tunable": Tunable(0), "counts": []}
    scope |= {"peek": hidden.__getitem__}
    step = eval(f"lambda h, row: (h + row * ({gain}), None)", scope)
    for call in range(5):
        value = hidden[0] = scope["array"][0] = float(call >= 3)
        scope["holder"].gain = scope["function"].gain = scope["tensor"].gain = value
        monkeypatch.setenv("GAIN", str(value))
        assert scan(step, torch.zeros(2), x)[0].tolist() == [4 * value] * 2


@pytest.mark.parametrize("through", ["", "data"])
def test_a_write_to_the_stacked_states_leaves_their_gradient_alone(through):
    x, u = leaves = randn(6, 2, 40).requires_grad_(), (randn(40, 40) / 8).requires_grad_()
    gradients = []
    for loop in (python_scan, scan, scan):
        with se.config.change(device="cpu"):
            ys = loop(lambda h, row: (h := row + h.sin() @ u, h), torch.zeros_like(x[0]), x)[1]
        (ys.data if through else ys).mul_(3)
        gradients.append(torch.autograd.grad(ys.sum(), leaves))
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)


@pytest.mark.parametrize("inside", ["a cell", "a compiled cell", "a scan"])
def test_a_new_length_records_nothing(monkeypatch, inside):
    from scanengine.torch import _scan

    recordings, record, cell = [], _scan.record, nn.LSTMCell(3, 4)
    monkeypatch.setattr(
        _scan, "record", lambda *args, **kwargs: recordings.append(None) or record(*args, **kwargs)
    )
    fast = compile(cell)
    step = {
        "a cell": lambda state, x: (cell(x, state), None),
        "a compiled cell": lambda state, x: (fast(x, state), None),
        "a scan": lambda state, x: scan(lambda state, x: (cell(x, state), None), state, x.expand(3, 2, 3)),
    }[inside]
    for steps in (5, 4, 30):
        scan(step, (torch.zeros(2, 4),) * 2, torch.randn(steps, 2, 3))
    assert len(recordings) == 1


def test_numbers_dataclasses_a_length_and_no_steps():
    @dataclasses.dataclass
    class State:
        total: object
        count: object

    def step(state, _):
        return State(state.total + torch.ones(2), state.count + 1), state.total + torch.zeros(2)

    final, ys = scan(step, State(0, torch.tensor(0)), length=4)
    assert (final.total.tolist(), final.count.item(), ys[:, 0].tolist()) == ([4, 4], 4, [0, 1, 2, 3])
    h = torch.ones(2)
    final, ys = scan(lambda h, x: (h + x, h.double()), h, torch.ones(0, 2))
    assert final is h and (ys.shape, ys.dtype) == ((0, 2), torch.float64)


def test_an_index_that_is_a_row_reads_and_writes_a_table():
    table = randn(5, 3).requires_grad_()

    def step(out, t):
        out = out.clone()
        out[4 - t] = table[t] + out[t]
        return out, None

    both = [loop(step, torch.zeros_like(table), torch.arange(5))[0] for loop in (scan, python_scan)]
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), table) for y in both))


DRAWS = {
    "F.dropout(x, 0.25)": (1, 3**-0.5),
    "torch.native_dropout(x, 0.25, True)[0]": (1, 3**-0.5),
    "torch.rand_like(x) + torch.rand(50)": (1, 6**-0.5),
    "torch.randn_like(x) + torch.randn(50)": (0, 2**0.5),
    "torch.normal(x, 2.0) + torch.normal(1.0, 1.5, (50,))": (2, 2.5),
    "torch.empty(50).normal_(3, 2)": (3, 2),
    "torch.empty(50).uniform_(1, 4)": (2.5, 0.75**0.5),
    "torch.empty(50).exponential_(2)": (0.5, 0.5),
    "torch.bernoulli(x / 5)": (0.2, 0.4),
    "torch.poisson(4 * x)": (4, 2),
    "torch.randint(2, 5, (50,)) + torch.randint(1, (50,))": (3, (2 / 3) ** 0.5),
    "torch.multinomial(torch.stack([x, 4 * x], 1), 1)[:, 0]": (0.8, 0.4),
    "torch.multinomial(torch.stack([x, 4 * x], 1), 2)[:, 1]": (0.2, 0.4),
    "F.gumbel_softmax(torch.stack([x, 4 * x], 1).log(), hard=True)[:, 1]": (0.8, 0.4),
    "torch.distributions.Normal(x, 2 * x).rsample()": (1, 2),
    "torch.distributions.Categorical(torch.stack([x, 4 * x], 1)).sample()": (0.8, 0.4),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_has_pytorchs_distribution(draw):
    _, ys = scan(eval(f"lambda _, x: (None, {draw})"), None, torch.ones(80, 50))
    mean, deviation = DRAWS[draw]
    assert abs(ys.double().mean() - mean) < 0.07 * deviation and abs(ys.double().std() / deviation - 1) < 0.07
    assert not torch.equal(ys[0], ys[1])


def test_dropout_has_the_gradient_of_its_own_masks():
    x = torch.ones(20, 30, requires_grad=True)
    total, kept = scan(lambda total, row: (total + (kept := F.dropout(row)), kept), torch.zeros(30), x)
    torch.testing.assert_close(torch.autograd.grad(total.sum(), x)[0], kept)


def test_under_autocast_the_state_takes_the_dtype_that_the_step_gives_it():
    layer, x = nn.Linear(3, 3), torch.randn(6, 2, 3)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        both = [loop(lambda h, x: (h := layer(h + x), h), x[0], x) for loop in (scan, python_scan)]
    torch.testing.assert_close(*both, rtol=0.03, atol=0.03)
    gradients = (torch.autograd.grad(ys.sum(), layer.weight) for _, ys in both)
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.1)


def test_scan_inside_a_compiled_function_is_one_more_loop():
    fast = compile(lambda x: scan(lambda h, x: (h := h * x, h), x[0], x)[1])
    torch.testing.assert_close(fast(x := randn(5, 2)), x.cumprod(0) * x[0])
    assert "loop of 5 steps" in fast.explain(x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: scan(lambda h, x: h, x[0], x), TypeError, "must return a pair"),
        (lambda x: scan(lambda h, x: ((h, h), h), x[0], x), TypeError, "the state starts as"),
        (lambda x: scan(lambda h, x: (h, h), x[0]), ValueError, "a sequence or a length"),
        (lambda x: scan(lambda h, x: (h, h), x[0], [1, 2]), TypeError, "pytree of tensors"),
        (lambda x: scan(lambda h, x: (h, h), x[0], x, checkpoint=0), ValueError, "checkpoint"),
        (lambda x: scan(lambda h, x: (h, h), x[0], (x, x[1:])), se.ShapeError, "S017.*5 and 4"),
        (lambda x: scan(lambda h, x: (h[1:], h), x[0], x), se.ShapeError, r"S007.*\(3,\).*\(2,\)"),
        (lambda x: scan(lambda h, x: (h @ torch.eye(2), h), x[0], x), se.ShapeError, r"\(3,\) x \(2, 2\)"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(5, 3))


def test_a_step_that_collects_in_its_module_is_refused():
    module = nn.Module()
    module.seen = []
    with pytest.raises(CompileError, match="return what it collects"):
        scan(lambda h, x: (module.seen.append(h + x) or h, None), torch.ones(3), torch.ones(9, 3))


def test_a_length_or_a_direction_in_a_tensor_is_read_at_every_call():
    def step(h, _):
        return h + 1, h

    for length, reverse in [(3, False)] * 3 + [(5, False), (5, True)]:
        _, ys = scan(step, torch.zeros(()), length=torch.tensor(length), reverse=torch.tensor(reverse))
        assert ys.tolist() == sorted(range(length), reverse=reverse)


def test_a_list_is_compared_as_it_was_when_pytorch_read_it(follows):
    def step(h, row):
        gains, features = [now.gain], [h]
        features.append(torch.stack(features).sum(0) + row * torch.tensor(gains))
        gains[0] = 0.0
        return features[-1], None

    now = types.SimpleNamespace()
    for now.gain in (5.0, 5.0, 0.0):
        assert scan(step, torch.zeros(1), torch.ones(4, 1))[0].item() == 4 * now.gain
    assert len(follows) == 2


@pytest.mark.parametrize(
    "body",
    [
        "global t; t += 1; y = x * t",
        "y = x * clock.t; clock.t += 1",
        "y = x * holder.t * holder.w; holder.t += 1",
        "y = x * flags['first']; flags['first'] = False",
        "y = x + history[-1]; history.append(y)",
    ],
)
def test_a_step_that_hands_something_on_through_python_is_refused(body):
    scope = {"t": 0, "flags": {"first": True}, "history": [torch.ones(2)]}
    scope |= {"clock": types.SimpleNamespace(t=0), "holder": types.SimpleNamespace(t=0, w=torch.ones(2))}
    exec(f"def step(h, x): {body}; return h + y, None", scope)
    with pytest.raises(CompileError, match="keep what changes in the state"):
        scan(scope["step"], torch.zeros(2), torch.ones(9, 2))


def test_a_step_may_count_its_runs_and_fill_a_cache():
    runs, cache, log, norm = 0, {}, [], nn.BatchNorm1d(2)

    def counting(h, x):
        nonlocal runs
        runs += 1
        return h + norm(x), None

    def caching(h, x):
        if "gain" not in cache:
            cache["gain"] = torch.full((2,), 2.0)
        return h + x * cache["gain"], None

    def logging(h, x):
        log.append(f"{h}")
        return h + x, None

    x = torch.randn(5, 3, 2)
    for step in (counting, caching, logging):
        torch.testing.assert_close(scan(step, x[0], x), python_scan(step, x[0], x))
    assert norm.num_batches_tracked == 10
