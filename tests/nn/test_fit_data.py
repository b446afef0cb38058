"""What `fit` makes of lists and dtypes, and what it refuses before it trains."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import scanengine as se
from scanengine import nn

SGD = functools.partial(nn.optim.sgd, lr=0.1)
fit = functools.partial(nn.fit, loss=nn.mse_loss, optimizer=SGD, epochs=1, verbose=False)


class Largest(nn.Module):
    def __init__(self):
        self.offset = se.shared(0.0)

    def forward(self, x, lengths):
        return x.max(1).astype("float32") + self.offset


class Each(Largest):
    def forward(self, x, lengths=None):
        return x + self.offset


def test_fit_does_not_narrow_sequences_to_the_dtype_of_the_first(device):
    sequences, largest = [np.int8([1, 2]), np.int64([300, 5, 6])], np.float32([2, 300])
    assert fit(Largest(), sequences, largest)["loss"] == [0]


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize(
    "sequences",
    [
        [np.float16([1, 2]), np.float32([70_000.5]), np.float32([3])],
        [np.uint8([1, 2]), np.int8([-3]), np.float64([0.1])],
        [np.array([]), np.ones((2, 3), "float32"), np.ones((1, 3), "int8")],
        [[1, 2], np.int8([3]), (300,)],
    ],
)
def test_every_sequence_keeps_its_values_as_an_input_and_as_a_target(sequences, batch_size):
    wide = [np.asarray(each, "float64") for each in sequences]
    for x, y in [(sequences, wide), (wide, sequences)]:
        assert fit(Each(), x, y, batch_size=batch_size)["loss"] == [0]


def test_fit_takes_lists_of_tokens_that_happen_to_have_one_length(device):
    validation = [[4, 5], [7, 6]], np.float32([5, 7])
    history = fit(Largest(), [[1, 2], [3]], np.float32([2, 3]), validation_data=validation)
    assert history["val_loss"] == [0]


EVEN, UNEVEN = [[4, 5], [7, 6]], [[1, 2], [3]]


@pytest.mark.parametrize("training", [EVEN, UNEVEN])
@pytest.mark.parametrize("validation", [EVEN, UNEVEN, [[8]], None])
@pytest.mark.parametrize("per_step", [False, True])
def test_lists_mean_the_same_whatever_lengths_they_have(training, validation, per_step):
    class Steps(Largest):
        def forward(self, x, lengths):
            return x + self.offset

    def rows(found, wanted):
        assert found.ndim == 1
        return nn.mse_loss(found, wanted)

    def pair(x):
        return x and (x, x if per_step else [*map(max, x)])

    history = fit(
        Steps() if per_step else Largest(), *pair(training), validation_data=pair(validation), loss=rows
    )
    assert history["loss"] == history.get("val_loss", [0]) == [0]


def test_lists_of_one_length_stay_a_matrix_for_a_model_that_needs_no_lengths():
    assert fit(nn.Linear(2, 2), EVEN, EVEN, validation_data=(EVEN, EVEN)).epochs == 1


def test_a_target_for_each_sample_may_happen_to_be_as_long_as_its_sequence():
    class Ends(Largest):
        def forward(self, x, lengths):
            return x[:, :2] + self.offset

    x = [np.ones(2), np.ones(3)]
    assert fit(Ends(), x, [np.ones(2)] * 2, validation_data=(x[:1], x[:1]))["val_loss"] == [0]


def test_validation_data_may_have_a_wider_dtype():
    x, wide = np.int8([1, 2]), np.float64([300.1])
    assert fit(Each(), x, x, validation_data=(wide, wide))["val_loss"] == [0]


def test_sequences_that_are_all_empty_are_refused():
    with pytest.raises(ValueError, match="every sequence is empty"):
        fit(Each(), [np.ones(0)], [np.ones(0)])


def test_fit_refuses_bad_validation_data_before_it_trains(device):
    model, x = nn.Linear(3, 1), np.ones((8, 3), "float32")
    before = model.state_dict()
    with pytest.raises(ValueError, match="about the validation data"):
        fit(model, x, 9 * x[:, :1], validation_data=(x[:, :2], x[:, :1]))
    assert_array_equal(model.state_dict()["weight"], before["weight"])


IDS = np.arange(6) % 3
LATE = np.array([0, 1, 2, 0, 1, 3])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"validation_data": (LATE, IDS)}, IndexError),
        ({"validation_data": (IDS, LATE)}, IndexError),
        ({"validation_data": (IDS / 2, IDS)}, TypeError),
        ({"validation_data": (IDS, IDS[:, None])}, ValueError),
        ({"validation_data": (np.ma.masked_equal(IDS, 2), IDS)}, ValueError),
        ({"y": np.ma.masked_equal(IDS, 2)}, ValueError),
        ({"callback": [print]}, TypeError),
        ({"checkpoint": "."}, IsADirectoryError),
        ({"checkpoint": "x" * 300}, OSError),
    ],
)
def test_what_would_fail_after_an_epoch_fails_before_it(options, error):
    model = nn.Embedding(3, 3)
    before = model.state_dict()
    with pytest.raises(error):
        fit(model, **{"x": IDS, "y": IDS, **options}, loss=nn.cross_entropy, batch_size=2)
    assert_equal(model.state_dict(), before)


def test_a_late_sequence_of_another_width_is_refused_before_training():
    model, x = Each(), [np.ones((2, 3)), np.ones((1, 3)), np.ones((1, 4))]
    with pytest.raises(ValueError, match=r"sequence 2 of x is \(1, 4\)"):
        fit(model, x, [2 * each for each in x], batch_size=1, shuffle=False)
    assert model.offset.get_value() == 0
