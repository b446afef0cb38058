import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scanengine as se
import scanengine.tensor as T
from scanengine import nn

LENGTHS = [2, 5, 0, 4]


@pytest.fixture
def x(rng):
    return rng.normal(size=(5, 4, 3)).astype("float32")


@pytest.mark.parametrize("batch", [(), (4,)])
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"bias": bias}) for kind in ("LSTMCell", "GRUCell", "RNNCell") for bias in (True, False)),
        ("RNNCell", {"nonlinearity": "relu"}),
    ],
    ids=str,
)
def test_cells_match_pytorch(torch, rng, assert_like_pytorch, kind, options, has_state, batch):
    ours, theirs = (getattr(library, kind)(3, 5, **options) for library in (nn, torch.nn))
    state = [rng.normal(size=(*batch, 5)) for _ in range(has_state * (1 + (kind == "LSTMCell")))]

    def calling(cell):
        return lambda x, *state: cell(x, state[0] if len(state) == 1 else state or None)

    given = rng.normal(size=(*batch, 3))
    assert_like_pytorch(ours, theirs, given, *state, call_ours=calling(ours), call_theirs=calling(theirs))


def peephole_in_pytorch(torch):
    cell = torch.nn.LSTMCell(3, 5)
    for gate in "ifo":
        setattr(cell, f"weight_c{gate}", torch.nn.Parameter(torch.randn(5)))

    def step(x, h, c):
        i, f, g, o = (x @ cell.weight_ih.T + cell.bias_ih + h @ cell.weight_hh.T + cell.bias_hh).chunk(4, -1)
        c = (f + cell.weight_cf * c).sigmoid() * c + (i + cell.weight_ci * c).sigmoid() * g.tanh()
        return (o + cell.weight_co * c).sigmoid() * c.tanh(), c

    return nn.PeepholeLSTMCell(3, 5), cell, step


def layer_norm_in_pytorch(torch):
    cell = torch.nn.LSTMCell(3, 5)
    cell.norm_ih, cell.norm_hh = torch.nn.LayerNorm(20, bias=False), torch.nn.LayerNorm(20, bias=False)
    cell.norm_c = torch.nn.LayerNorm(5)
    for parameter in cell.parameters():
        torch.nn.init.normal_(parameter)

    def step(x, h, c):
        gates = cell.norm_ih(x @ cell.weight_ih.T) + cell.norm_hh(h @ cell.weight_hh.T)
        i, f, g, o = (gates + cell.bias_ih + cell.bias_hh).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.norm_c(c).tanh(), c

    return nn.LayerNormLSTMCell(3, 5), cell, step


def assert_runs_like_a_pytorch_loop(torch, rng, assert_like_pytorch, build):
    ours, theirs, step = build(torch)

    def loop(x, *state):
        outputs = [(state := step(x_t, *state))[0] for x_t in x]
        return torch.stack(outputs), state

    given = [rng.normal(size=shape) for shape in [(4, 2, 3), (2, 5), (2, 5)]]
    layer = nn.Recurrent(ours)
    assert_like_pytorch(ours, theirs, *given, call_ours=lambda x, *state: layer(x, state), call_theirs=loop)


def test_the_peephole_cell_follows_its_equations(torch, rng, assert_like_pytorch):
    assert_runs_like_a_pytorch_loop(torch, rng, assert_like_pytorch, peephole_in_pytorch)


def test_the_layer_norm_cell_follows_its_equations(torch, rng, assert_like_pytorch, device):
    assert_runs_like_a_pytorch_loop(torch, rng, assert_like_pytorch, layer_norm_in_pytorch)


@pytest.mark.parametrize("batch_first", [False, True])
def test_recurrent_makes_an_lstm_of_its_cell(x, batch_first):
    lstm = nn.LSTM(3, 6, bidirectional=True, batch_first=batch_first)
    layer = nn.Recurrent(nn.LSTMCell(3, 6), bidirectional=True, batch_first=batch_first)
    layer.load_state_dict(dict(zip(layer.state_dict(), lstm.state_dict().values(), strict=True)))
    x = x.swapaxes(0, 1) if batch_first else x
    (y, state), (expected, expected_state) = layer(x, lengths=LENGTHS), lstm(x, lengths=LENGTHS)
    assert_allclose(y, expected, atol=1e-6, strict=True)
    assert_allclose(np.swapaxes(state, 0, 1), expected_state, atol=1e-6)
    assert_allclose(layer(x, state)[0], lstm(x, expected_state)[0], atol=1e-6)


class Totals(NamedTuple):
    largest: object
    grid: object


def test_a_function_with_a_state_of_any_ranks_is_a_cell(x):
    def cell(x_t, state):
        grid = x_t[:, :, None] * x_t[:, None] + (0 if state is None else state.grid)
        return Totals(grid.max((1, 2)), grid)

    y, last = nn.Recurrent(cell, reverse=True)(x, lengths=LENGTHS)
    for row, length in enumerate(LENGTHS):
        real = x[:length, row]
        assert_allclose(last.grid[row], real.T @ real, atol=1e-5)
        assert_allclose(y[0, row], (real.T @ real).max(), atol=1e-5)
        assert not y[length:, row].any()


def test_a_first_state_takes_the_dtype_of_the_steps(x):
    assert (
        nn.Recurrent(nn.GRUCell(3, 2))(x.astype("float64"), np.ones((4, 2), "float32"))[1].dtype == "float64"
    )


def test_recurrent_dropout_keeps_one_mask_for_a_sequence():
    layer = nn.Recurrent(lambda x, h: x if h is None else x + h, recurrent_dropout=0.5)
    ones = np.ones((4, 50, 20), "float32")
    y = layer(ones)[0].reshape(4, -1)
    assert set(map(tuple, y.T.tolist())) == {(1, 1, 1, 1), (1, 3, 7, 15)}
    assert np.mean(y[-1] == 1) == pytest.approx(0.5, abs=0.06)
    assert not np.array_equal(layer(ones)[0].reshape(4, -1), y)
    assert_array_equal(layer.eval()(ones)[0], ones.cumsum(0))


def test_recurrent_dropout_leaves_a_gru_bounded(rng):
    layer = nn.Recurrent(nn.GRUCell(3, 8), recurrent_dropout=0.8)
    x = rng.normal(size=(40, 4, 3)).astype("float32")
    y, _ = layer(x)
    assert abs(y).max() < 1
    assert not np.allclose(y, layer.eval()(x)[0], atol=1e-3)


def test_recurrent_dropout_keeps_the_forward_of_a_subclass():
    class Raised(nn.GRUCell):
        def forward(self, x, h=None):
            return T.tanh(super().forward(x, h)) + 5

    y, _ = nn.Recurrent(Raised(3, 8), recurrent_dropout=0.5)(np.ones((2, 4, 3), "float32"))
    assert y.min() >= 4


def test_the_backward_cell_has_weights_of_its_own():
    other = nn.GRUCell(3, 2)
    assert len(nn.Recurrent(nn.GRUCell(3, 4), bidirectional=True).parameters()) == 8
    layer = nn.Recurrent(nn.GRUCell(3, 4), bidirectional=True, cell_reverse=other)
    assert layer.parameters()[4:] == other.parameters()
    assert layer(np.ones((5, 2, 3), "float32"))[0].shape == (5, 2, 6)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda x: nn.Recurrent(nn.GRUCell), TypeError, "a cell is a module"),
        (lambda x: nn.Recurrent(lambda x, h: x + h)(x), TypeError, "None if it was given no state"),
        (lambda x: nn.Recurrent(lambda x, h: (x, x))(x, x[0]), TypeError, "returned 2"),
        (lambda x: nn.Recurrent(nn.GRUCell(3, 3), bidirectional=True)(x, x[0]), TypeError, "a pair"),
        (lambda x: nn.Recurrent(nn.GRUCell(3, 3))(x[0]), se.ShapeError, "a batch axis"),
        (lambda x: nn.GRUCell(3, 3)(x), se.ShapeError, None),
        (lambda x: nn.GRUCell(3, 3)(x[0], x[0, :1]), se.ShapeError, None),
    ],
)
def test_misuse_is_named(use, error, message):
    with pytest.raises(error, match=message):
        use(T.tensor("x", shape=(5, 2, 3)))


@dataclasses.dataclass
class Memory:
    sums: tuple
    rate: float = dataclasses.field(default=0.5, metadata={"static": True})


def test_a_state_may_be_any_nest(rng):
    def cell(x, state):
        state = state or {"h": 0 * x, "memory": Memory((0 * x, None))}
        total = state["memory"].sums[0] + x
        return {"h": state["memory"].rate * state["h"] + total, "memory": Memory((total, None))}

    layer, x = nn.Recurrent(cell), rng.normal(size=(5, 2, 3))
    y, last = layer(x, lengths=[5, 2])
    _, half_way = layer(x[:2])
    rest, _ = layer(x[2:], dict(reversed(half_way.items())))
    expected = [sum(0.5 ** (t - s) * x.cumsum(0)[s] for s in range(t + 1)) for t in range(5)]
    np.testing.assert_allclose([y[2:, 0], rest[:, 0]], [np.array(expected)[2:, 0]] * 2)
    np.testing.assert_allclose(last["memory"].sums[0], [x[:, 0].sum(0), x[:2, 1].sum(0)])
    with pytest.raises(TypeError, match=r"state of 1 array, \{'c': \*\}, but returned 1 array, \{'h': \*\}"):
        nn.Recurrent(lambda x, state: {"h": x})(x, {"c": x[0]})
