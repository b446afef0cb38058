"""The dropout of a layer's copies."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import scanengine as se
from scanengine import nn

X = np.ones((3, 8, 4), "float32")
LAYERS = {
    "Dropout": nn.Dropout,
    "Sequential": lambda: nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Dropout())),
    "GRU": lambda: nn.GRU(4, 4, num_layers=2, dropout=0.5),
    "Recurrent": lambda: nn.Recurrent(nn.RNNCell(4, 4), recurrent_dropout=0.5),
}


def output(layer):
    result = layer(X)
    return (result[0] if isinstance(result, tuple) else result).tobytes()


def test_deep_copies_of_a_dropout_layer_draw_their_own_masks(device):
    layer = nn.Dropout(0.5)
    y = nn.Sequential(*(copy.deepcopy(layer) for _ in range(4)))(np.ones(40_000, "float32"))
    assert (y != 0).mean() == pytest.approx(0.5**4, abs=0.01)  # as in PyTorch
    assert y.mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("kind", LAYERS)
def test_copies_and_their_copies_differ_in_masks_alone_and_repeatably(kind):
    def family():
        nn.manual_seed(0)
        first, second = copy.deepcopy(layer := LAYERS[kind]()), copy.deepcopy(layer)
        return [layer, first, second, copy.deepcopy(first)]

    layers = family()
    outputs = [*map(output, layers)]
    assert len(set(outputs)) == 4
    assert outputs == [*map(output, family())]
    assert_equal(layers[0].state_dict(), layers[3].state_dict())
    assert set(layers[0].parameters()).isdisjoint(layers[3].parameters())


def test_copying_changes_neither_the_originals_masks_nor_later_weights():
    def run(copies):
        nn.manual_seed(0)
        layer = nn.Dropout()
        for _ in range(copies):
            copy.deepcopy(layer)
        return output(layer), output(nn.Linear(4, 4))

    assert run(0) == run(2)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_pickle_continues_the_same_masks(kind):
    layer = LAYERS[kind]()
    assert output(pickle.loads(pickle.dumps(layer))) == output(layer)


def test_a_copy_keeps_its_cycles_and_the_draws_of_a_stream_of_the_users():
    model = nn.Module()
    model.drop, model.noise = nn.Dropout(), se.RandomStream(0)
    model.again, model.drop.parent, model.drop.itself = model.drop, model, model.drop
    twin = copy.deepcopy(model)
    assert twin.again is twin.drop is twin.drop.itself is not model.drop
    assert twin.drop.parent is twin
    assert_array_equal(twin.noise.normal(size=3).eval(), model.noise.normal(size=3).eval())
