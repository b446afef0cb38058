"""jit follows the modules that a function reads."""

import dataclasses
import functools
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scanengine as se
from scanengine import nn
from tests.numeric import breadth_device  # noqa: F401

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)


class Net(nn.Module):
    def __init__(self):
        self.first = nn.Linear(3, 3)
        self.blocks = [nn.Sequential(nn.Linear(3, 3), nn.Tanh())]
        self.heads = {"main": nn.Linear(3, 2)}
        self.options = types.SimpleNamespace(shift=0.0)
        self.scale = 1

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.heads["main"](x) * self.scale + self.options.shift


def built_afresh(model):
    return model(se.tensor.constant(X)).eval()


def test_jit_over_a_module_notices_eval(device):
    model, x = nn.Sequential(nn.Dropout(0.5)), np.ones(100, "float32")
    predict = se.jit(lambda x: model(x))
    predict(x)
    model.eval()
    assert_array_equal(predict(x), x)


@pytest.mark.parametrize(
    "jitted",
    [
        se.jit,
        lambda model: se.jit(model.forward),
        lambda model: lambda x, f=se.jit(lambda model, x: model(x)): f(model, x),  # noqa: B008
        lambda model: se.jit(lambda x, inner=se.jit(model): inner(x)),  # noqa: B008
        lambda model: se.jit(lambda x: se.map(model, x[None])[0][0]),
    ],
    ids=["module", "method", "argument", "inner jit", "step"],
)
def test_each_mode_is_traced_once(jitted):
    modes = []

    class Noting(nn.Dropout):
        def forward(self, x):
            modes.append(self.training)
            return super().forward(x)

    model, x = nn.Sequential(Noting()), np.ones(100, "float32")
    f = jitted(model)
    for mode in (True, False) * 2:
        model.train(mode)
        assert (f(x) == 0).any() == mode
    assert modes == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.first, "weight", se.shared(np.eye(3, dtype="float32"))),
        lambda model: setattr(model.first, "bias", None),
        lambda model: setattr(model, "first", nn.Linear(3, 3)),
        lambda model: setattr(model, "scale", 3),
        lambda model: setattr(model, "forward", lambda x: x[:, :2]),
        lambda model: setattr(model.options, "shift", 1.0),
        lambda model: model.blocks.append(nn.Linear(3, 3)),
        lambda model: model.blocks.clear(),
        lambda model: model.blocks[0].append(nn.Sigmoid()),
        lambda model: model.blocks[0].__setitem__(1, nn.Sigmoid()),
        lambda model: model.heads.update(main=nn.Linear(3, 2)),
        lambda model: model.double().load_state_dict(Net().state_dict()),
    ],
)
def test_a_change_to_a_module_is_noticed(change):
    model = Net()
    f = se.jit(lambda x: model(x))
    before = f(X), f(X), model(X), model(X)
    change(model)
    want = built_afresh(model)
    assert not np.allclose(want, before[0])
    assert_allclose([f(X), model(X)], [want, want], atol=1e-6)


def test_weights_that_are_read_without_a_call_are_followed():
    model = Net()
    one, every = se.jit(lambda: model.first.bias.sum()), se.jit(lambda: [*model.parameters()])
    one(), every(), every()
    model.first.bias = se.shared(np.ones(3, "float32"))
    model.extra = nn.Linear(1, 1)
    assert (one(), len(every())) == (3, len(model.parameters()))


def test_new_values_and_attributes_that_were_not_read_need_no_trace():
    model = Net()
    f = se.jit(model)
    for epoch in range(3):
        model.epoch, model.scale = epoch, int("1")
        model.load_state_dict(Net().state_dict())
        assert_allclose(f(X), built_afresh(model), atol=1e-6)
    assert f.stats.compiles == 1


def test_an_attribute_that_keeps_changing_is_named():
    class Schedule(se.Watched):
        rate = 0

    schedule = Schedule()
    f = se.jit(lambda: schedule.rate, device="reference")
    with pytest.warns(match=r"Schedule\.rate keeps changing.*se\.shared") as said:
        for schedule.rate in range(20):
            assert f() == schedule.rate
    assert len(said) == 1


def test_a_cached_property_is_followed():
    class Scale(nn.Module):
        factor = functools.cached_property(lambda self: 3)

        def forward(self, x):
            return x * self.factor

    layer = Scale()
    assert_array_equal(layer(X), 3 * X)
    layer.factor = 4
    assert_array_equal(layer(X), 4 * X)


@pytest.mark.parametrize("unsafe_hash", [False, True])
def test_modules_that_compare_equal_keep_their_own_weights(unsafe_hash):
    @dataclasses.dataclass(unsafe_hash=unsafe_hash)
    class Layer(nn.Module):
        width: int

        def __post_init__(self):
            self.linear = nn.Linear(3, self.width)

    f = se.jit(lambda layer, x: layer.linear(x))
    for layer in (Layer(2), Layer(2)):
        assert_allclose(f(layer, X), layer.linear(X), atol=1e-6)
