"""What a newcomer from PyTorch or JAX writes first either works, or is told what to write."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine import nn


class Tagger(nn.Module):
    def __init__(self):
        self.embedding = nn.Embedding(4, 4)

    def forward(self, words, lengths):
        return self.embedding(words)


def test_fit_takes_lists_of_different_lengths_as_it_takes_arrays():
    def losses(words):
        nn.manual_seed(0)
        options = {"loss": nn.cross_entropy, "optimizer": nn.optim.adam, "epochs": 2, "verbose": False}
        return nn.fit(Tagger(), words, words, device="reference", **options)["loss"]

    words = [[1, 2, 3], [], [0, 2]]
    assert losses(words) == losses([np.array(each, "int64") for each in words])


def fit(model, loss):
    nn.fit(model, np.ones((2, 1)), np.ones((2, 1)), loss=loss, optimizer=nn.optim.sgd, epochs=1)


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        (lambda: se.jit(lambda v: [*v])(np.ones(2)), "T.specify_shape"),
        (lambda: nn.optim.adam(np.float32(1), nn.Linear(1, 1).parameters()), "compute it from variables"),
        (lambda: nn.optim.adam(nn.Linear(1, 1).parameters(), 0.1), "takes the loss and then"),
        (lambda: se.function([], se.map(T.exp, T.ones(2))), "scan returns a pair"),
        (lambda: nn.Sequential(nn.GRU(1, 3), nn.Linear(3, 1))(T.ones((5, 2, 1))), "layer 0 returned a tuple"),
        (lambda: fit(nn.Linear, loss=nn.mse_loss), "an instance of nn.Module"),
        (lambda: fit(nn.Linear(1, 1), loss="mse"), "a function such as nn.mse_loss"),
        (lambda: T.specify_shape(T.ones(2), (2, 1)), r"\(2,\) should have 2"),
        (lambda: T.tensor(np.ones(2), shape=(2,)), "use T.as_tensor"),
        (lambda: nn.GRU(1, 3)(np.ones((5, 2, 1)), np.ones((2, 3))), r"num_layers \* directions"),
    ],
)
def test_a_slip_comes_with_advice(slip, advice):
    with pytest.raises((TypeError, se.ShapeError), match=advice):
        slip()
