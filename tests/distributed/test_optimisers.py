"""Ranks that each have a part of a batch get the weights that one process gets from all of it."""

import functools
import warnings

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine import distributed, nn

OPTIMISERS = {
    "sgd": functools.partial(nn.optim.sgd, lr=0.1, momentum=0.9, clip_norm=0.05),
    "adam": functools.partial(nn.optim.adam, lr=0.05),
    "adamw": functools.partial(nn.optim.adamw, lr=0.05),
    "rmsprop": functools.partial(nn.optim.rmsprop, lr=0.01, centered=True),
}
CUTS = [[4], [7], [0], [8], [1]]
"""Where each step's batch of 8 is cut between two ranks."""


def own_part(array, cuts, axis=0):
    return np.split(array, cuts, axis)[distributed.rank()] if distributed.size() > 1 else array


def assert_all_close(ranks, alone, tolerance=1e-9):
    for name, wanted in alone.items():
        np.testing.assert_allclose(ranks[0][name], wanted, rtol=tolerance, atol=tolerance, err_msg=name)
        for other in ranks[1:]:
            np.testing.assert_array_equal(other[name], ranks[0][name], err_msg=name)


def train_tagger(names):
    found = {}
    for name in names:
        nn.manual_seed(distributed.rank())  # the others must start from rank 0's weights
        lstm, head = nn.LSTM(3, 4).double(), nn.Linear(4, 5).double()
        x, tags = T.tensor("x", shape=("T", "B", 3), dtype="float64"), T.matrix("tags", "int64")
        loss = nn.cross_entropy(head(lstm(x)[0]), tags, axis=-1) + 0.01 * (head.weight**2).mean()
        step = se.function(
            [x, tags], loss, updates=OPTIMISERS[name](loss, lstm.parameters() + head.parameters())
        )
        random = np.random.default_rng(0)
        for cuts in CUTS:
            labels = np.where(random.random((6, 8)) < 0.3, -100, random.integers(5, size=(6, 8)))
            step(own_part(random.normal(size=(6, 8, 3)), cuts, 1), own_part(labels, cuts, 1))
        found |= {f"{name} {key}": value for key, value in (lstm.state_dict() | head.state_dict()).items()}
    return found


def test_even_uneven_and_empty_shards_with_ignored_labels_give_the_joined_batchs_weights(device, on_ranks):
    names = list(OPTIMISERS) if device == "reference" else ["sgd"]
    assert_all_close(on_ranks(2, train_tagger, names), train_tagger(names))


def stepwise_mean(errors):
    return se.reduce(lambda column, total: total + column.mean(), [errors.T], [np.float64(0)])[0]


LOSSES = {
    "mean": lambda errors, y: errors.mean(),
    "mean of the batch first": lambda errors, y: errors.mean(0).sum(),
    "mean of the batch last": lambda errors, y: 3 - errors.sum(1).mean() / -2,
    "divided by hand": lambda errors, y: errors.sum() / y.shape[0],
    "masked": lambda errors, y: (errors * (y > 0)).sum() / (y > 0).sum(),
    "mean of a step": lambda errors, y: se.map(lambda column: column.mean(), [errors.T])[0].mean(),
    "added up by a loop": lambda errors, y: stepwise_mean(errors),
    "root of the joined mean": lambda errors, y: T.sqrt(distributed.average(errors.mean(), y.shape[0])),
}


def train_each_loss():
    found, random = {}, np.random.default_rng(1)
    data = [own_part(random.normal(size=(9, n)), [1, 7]) for n in (3, 2)]
    for name in [*LOSSES, "weighted by hand", "two optimisers"]:
        x, y = (T.tensor(shape=each.shape, dtype="float64") for each in data)
        w, b = se.shared(np.ones((3, 2))), se.shared(np.zeros(2))
        errors = (x @ w + b - y) ** 2
        if name == "weighted by hand":
            gradients = se.grad(errors.sum() * (1 / len(data[0])), [w, b])
            updates = nn.optim.sgd(None, [w, b], 0.1, grads=gradients, rank_weight=x.shape[0])
        elif name == "two optimisers":
            updates = nn.optim.sgd(errors.mean(), [w], 0.1) | nn.optim.adam(abs(errors - 1).mean(), [b], 0.1)
        else:
            updates = nn.optim.sgd(LOSSES[name](errors, y), [w, b], 0.1)
        step = se.function([x, y], updates=updates)
        for _ in range(3):
            step(*data)
        found[name] = np.vstack([w.get_value(), b.get_value()])
    return found


def test_three_ranks_count_by_what_the_loss_is_a_mean_of(on_ranks):
    with se.config.change(device="reference"):
        assert_all_close(on_ranks(3, train_each_loss, PYTHONWARNINGS="error"), train_each_loss())


def train_in_half():
    nn.manual_seed(0)
    model, x = nn.Linear(3, 1).half(), T.matrix("x", "float16")
    loss = (model(x).astype("float32") ** 2).mean()
    step = se.function([x], updates=nn.optim.sgd(loss, model.parameters(), 0.1))
    step(own_part(np.random.default_rng(0).normal(size=(3000, 3)).astype("float16") * 9, [2000]))
    return model.state_dict()


def test_float16_gradients_are_weighted_and_summed_in_float32(on_ranks):
    assert_all_close(on_ranks(2, train_in_half), train_in_half(), tolerance=1e-2)


def step_on_a_plain_sum():
    x, w = T.vector("x"), se.shared(0.0)
    with warnings.catch_warnings(record=True) as caught:
        updates = nn.optim.sgd((w * x).sum(), [w], 1)
    se.function([x], updates=updates)([1] * (1 + 2 * distributed.rank()))
    return float(w.get_value()), [(each.filename, str(each.message)) for each in caught]


def test_a_loss_that_is_no_mean_warns_at_the_users_line_and_counts_ranks_alike(on_ranks):
    for weight, [(filename, message)] in on_ranks(2, step_on_a_plain_sum):
        assert (weight, filename) == (-2, __file__)
        assert "rank_weight" in message


def make_unlike_models():
    w = se.shared(np.zeros(2 + distributed.rank(), "float32"))
    with pytest.raises(ValueError, match="ranks differ") as caught:
        nn.optim.sgd(w.mean(), [w])
    return str(caught.value)


def test_ranks_with_different_parameters_are_refused(on_ranks):
    for message in on_ranks(2, make_unlike_models):
        assert "float32[2] on rank 0, but float32[3] on rank 1" in message


def step_on_own_gpu():
    x, w = T.vector("x"), se.shared(0.0)
    updates = nn.optim.sgd((w * x).mean(), [w], 1)
    steps = [se.function([x], updates=updates, device=device) for device in ("auto", "cuda")]
    steps[0]([distributed.rank()])
    return [step.device for step in steps], float(w.get_value()), count_gpus()


def count_gpus():
    import pycuda.driver

    return pycuda.driver.Device.count()


@pytest.mark.cuda
def test_the_ranks_of_a_machine_take_its_gpus_in_turn(on_ranks):
    for rank, (devices, weight, gpus) in enumerate(on_ranks(3, step_on_own_gpu, CUDASIM_DEVICES="2")):
        assert devices == [f"cuda:{rank % gpus}"] * 2
        assert weight == -1
