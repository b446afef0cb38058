"""However a loss is spelt, the weight that is read from it is exact, or there is none."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine import distributed, nn

RANDOM = np.random.default_rng(0)
BATCH = [RANDOM.normal(size=(7, 5, 3)), RANDOM.normal(size=(7, 5))]
BATCH.append(1.0 * (np.arange(5) < np.array([[5], [5], [1], [2], [1], [3], [1]])))
ZERO = np.float64(0)

x, y, mask = T.tensor("x", shape=(None,) * 3, dtype="float64"), T.dmatrix("y"), T.dmatrix("mask")
w, scale = se.shared(RANDOM.normal(size=(3, 3))), se.shared(np.float64(0.7))
logits, n = x @ w, x.shape[0]
guess = logits[..., 0]
errors = (guess - y) ** 2
masked, penalty = errors * mask, (w * w).sum()
labels = T.where(mask > 0, (y > 0).astype("int64"), -100)


def over_time(step, start=ZERO):
    return se.recur(step, start, (errors.T, mask.T))


def scalar_recurrence(row):
    def step(variance, error):
        return 0.1 + 0.5 * variance + error, T.log(variance) + error / variance

    return se.recur(step, np.float64(1), row)[1].mean()


MEANS = {
    "plain": lambda: errors.mean(),
    "axis by axis": lambda: errors.mean(0).mean(),
    "scaled and shifted": lambda: 3 - errors.sum(1).mean() / -2,
    "by a reciprocal": lambda: 1 / (2 * n) * errors.sum(),
    "divided before the sum": lambda: (errors / n).sum(),
    "masked": lambda: masked.sum() / mask.sum(),
    "masked, as a product": lambda: errors.flatten() @ mask.flatten() * (1 / mask.sum()),
    "masked, with an epsilon": lambda: masked.sum() / (mask.sum() + 1e-12),
    "masked, with a floor": lambda: masked.sum() / T.maximum(mask.sum(), 1),
    "masked, in a branch": lambda: se.ifelse(mask.sum() > 0, masked.sum() / mask.sum(), ZERO) + penalty,
    "masked, as two means": lambda: masked.mean() / mask.mean(),
    "masked, and rescaled": lambda: masked.mean() * (mask.size / mask.sum()),
    "by a normalised mask": lambda: (errors * (mask / mask.mean())).mean(),
    "by a boolean index": lambda: errors[mask > 0].mean(),
    "twice by one mask": lambda: masked.sum() / mask.sum() + (abs(guess) * mask).sum() / mask.sum(),
    "of each sequence's own mean": lambda: (masked.sum(1) / mask.sum(1)).mean(),
    "of weighted columns": lambda: errors.mean(0) @ np.arange(5.0),
    "stacked": lambda: T.stack([errors.mean(), abs(guess).mean()]).mean(),
    "added by Python": lambda: sum(errors[:, t].mean() for t in range(5)),
    "after a penalty": lambda: (w * w).mean() + errors.mean(),
    "with a learnt scale": lambda: errors.mean() / (2 * scale**2) + T.log(scale),
    "of a pooled model": lambda: T.tanh(logits.mean(1)).mean(),
    "added up by a loop": lambda: over_time(lambda total, t: (total + t[0].mean(), None))[0],
    "stacked by a loop": lambda: over_time(lambda state, t: (state, t[0].mean()))[1].mean(),
    "of a loop's totals": lambda: T.divide(
        *over_time(lambda sums, t: ((sums[0] + t[0] @ t[1], sums[1] + t[1].sum()), None), (ZERO, ZERO))[0]
    ),
    "of scalar recurrences": lambda: se.map(scalar_recurrence, [errors])[0].mean(),
    "cross entropy": lambda: nn.cross_entropy(logits, labels, [1.0, 3, 2], axis=-1, label_smoothing=0.1),
}
NO_MEANS = {
    "a sum": lambda: errors.sum(),
    "half a sum": lambda: errors.sum() / 2,
    "a sum and a mean penalty": lambda: errors.sum() + (w * w).mean(),
    "a root": lambda: T.sqrt(errors.mean()),
    "a variance": lambda: (guess - y).var(),
    "a share of a variance": lambda: errors.mean() / y.var(),
    "a ratio of the model's sums": lambda: (guess * mask).sum() / (guess * guess).sum(),
    "a product of means": lambda: errors.mean() * guess.mean(),
    "a penalty for each sample": lambda: errors.mean() + penalty / n,
    "a penalty inside the sum": lambda: (errors.sum() + penalty) / n,
    "means with unlike counts": lambda: masked.sum() / mask.sum() + errors.mean(),
    "means of two batches": lambda: guess.mean() + T.dvector("other").mean(),
    "a step's own divisor": lambda: over_time(lambda state, t: (state, t[0].sum() / t[1].sum()))[1].mean(),
    "a sum by all ranks' count": lambda: errors.sum() / distributed.all_sum(n),
}


@pytest.mark.parametrize("name", MEANS)
def test_weighted_gradients_of_the_parts_give_that_of_the_whole(name):
    loss = MEANS[name]()
    outputs = [se.grad(loss, w), distributed.weight_of(loss)]
    f = se.function([x, y, mask], outputs, device="reference", on_unused_input="ignore")
    parts = [f(*(each[rows] for each in BATCH)) for rows in (slice(2), slice(2, None))]
    gradients, weights = zip(*parts, strict=True)
    np.testing.assert_allclose(np.average(gradients, 0, weights), f(*BATCH)[0], rtol=1e-9)
    assert f(*(each[:0] for each in BATCH))[1] == 0


@pytest.mark.parametrize("name", NO_MEANS)
def test_a_loss_that_no_weight_suits_has_none(name):
    assert distributed.weight_of(NO_MEANS[name]()) is None


def test_a_loss_that_is_all_ranks_already_has_the_weight_1():
    assert distributed.weight_of(T.sqrt(distributed.average(errors.mean(), n)) + penalty) == 1


def test_params_tell_the_model_from_data_that_is_shared():
    data = se.shared(np.ones((7, 3)))
    assert distributed.weight_of((w * w).mean() + (data @ w).sum(1).mean(), [w]).eval() == 7
