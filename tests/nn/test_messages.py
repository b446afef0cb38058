"""A layer's errors speak of what the user passed."""

import pickle

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine import nn


def ones(*shape):
    return np.ones(shape, "float32")


def labels(*shape):
    return np.zeros(shape, "int64")


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda: nn.LSTM(3, 4)(ones(5, 2, 3), (ones(2, 4), ones(2, 4))), r"state h of LSTM.*h\[None\]"),
        (
            lambda: nn.LSTM(3, 4)(ones(5, 2, 3), (ones(1, 2, 4), ones(1, 2, 5))),
            r"state c of LSTM.*state\[1\]",
        ),
        (lambda: nn.GRU(3, 4, 2)(ones(5, 2, 3), ones(1, 2, 4)), r"state h of GRU.*num_layers \* directions"),
        (lambda: nn.GRU(3, 4)(ones(5, 3), ones(1, 1, 4)), "should have 2.*no batch axis"),
        (lambda: nn.RNN(3, 4, batch_first=True)(ones(2, 5, 7)), r"\(2, 5, 7\) is 7.*input of RNN"),
        (lambda: nn.RNN(3, 4, batch_first=True)(ones(3)), "input of RNN"),
        (lambda: nn.GRU(3, 4)(ones(5, 2, 3), lengths=[5]), "one length for each sequence"),
        (lambda: nn.LSTMCell(3, 4)(ones(2, 3), (ones(1, 2, 4),) * 2), "state of LSTMCell.*no layer axis"),
        (lambda: nn.GRUCell(3, 4)(ones(5, 2, 3)), "input of GRUCell.*no time axis"),
        (lambda: nn.Recurrent(nn.GRUCell(3, 4))(ones(5, 3)), "input of Recurrent"),
        (lambda: nn.LayerNorm(3)(ones(2, 4)), "input of LayerNorm"),
        (lambda: nn.Conv1d(3, 4, 2)(ones(2, 9, 3)), "input of Conv1d.*channels come before"),
        (lambda: nn.MaxPool2d(2)(ones(4, 4)), "must have 4 axes"),
        (lambda: nn.cross_entropy(ones(5, 2, 7), labels(5, 2)), "labels of cross_entropy.*axis=-1"),
        (lambda: nn.cross_entropy(ones(5, 2, 7), labels(10)), "labels of cross_entropy.*axis=-1"),
        (lambda: nn.cross_entropy(ones(5, 7), ones(5, 1)), "probabilities"),
        (lambda: nn.cross_entropy(ones(5, 7), labels(5), ones(6)), "classes' weights"),
        (lambda: nn.mse_loss(ones(5, 1), ones(5, 2)), "target of mse_loss"),
        (lambda: nn.optim.sgd(None, [se.shared(ones(2))], grads=[ones(3)]), r"grads\[0\]"),
    ],
)
def test_a_wrong_shape_is_named_as_the_user_knows_it(slip, words):
    with pytest.raises(se.ShapeError, match=f"(?s){words}") as caught:
        slip()
    assert "specify_shape" not in str(caught.value)


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda: nn.Embedding(10, 3)([[1, -1]]), r"index -1 is out of range.*has -1 at \[0, 1\].*0 to 9"),
        (lambda: nn.Embedding(200, 3)(np.int8([-128])), "index -128 is out of range"),
        (lambda: nn.Embedding(10, 3)(np.array(-20)), "index -20 is out of range"),
        (lambda: nn.cross_entropy(ones(2, 7), [0, -1]), "label -1 is out of range.*ignore_index=-100"),
        (lambda: nn.cross_entropy(ones(2, 7), [7, 0]), "label 7 is out of range: it must be from 0 to 6"),
        (lambda: nn.GRU(3, 4)(ones(5, 2, 3), lengths=[-1, 2]), "length -1 is out of range"),
        (lambda: nn.GRU(3, 4)(ones(5, 2, 3), lengths=[6, 2]), "length 6 is .* from 0 to 5"),
    ],
)
def test_a_bad_integer_is_reported_as_it_was_given(device, slip, words):
    with pytest.raises(IndexError, match=f"(?s){words}"):
        slip()


def test_a_token_that_a_loop_computes_is_reported_at_its_step(device):
    words, x = nn.Embedding(4, 2), T.vector("x")
    rows, _ = se.map(lambda x_t: words(x_t.astype("int64")), [x])
    with pytest.raises(IndexError, match="index -1 is") as caught:
        se.function([x], rows)([0, 3, -1])
    assert caught.value.step == 2


def test_a_layer_of_ones_own_can_word_its_errors_and_a_pickle_keeps_them():
    x, at = T.vector("x"), T.lvector("at")
    pair = T.specify_shape(x, [2], name="the pair", hint="give two")
    f = se.function([x, at], [pair[T.specify_indices(at, x, name="side")], T.specify_indices(at - 1, x)])
    f = pickle.loads(pickle.dumps(f))
    assert [each.tolist() for each in f([5, 6], [1])] == [[6], [0]]
    for given, words in [
        (([5], [1]), "for the pair.*help: give two"),
        (([5, 6], [2]), "side 2 is out of range"),
        (([5, 6], [0]), "index -1 is out of range for axis 0"),
    ]:
        with pytest.raises(se.ShapeError, match=f"(?s){words}"):
            f(*given)
