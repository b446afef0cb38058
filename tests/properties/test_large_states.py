"""States so large that they are tiled, fused and rematerialised, which the generator seldom makes."""

import random

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T

# A state is [*batch, n, m]. `left` is [*batch, n], `right` is [*batch, m], and `w` is [n, m].
UPDATES = [
    lambda s, left, right, w: s * T.sigmoid(left)[..., None],
    lambda s, left, right, w: 0.8 * s + left[..., None] * right[..., None, :],
    lambda s, left, right, w: T.tanh(s + w),
    lambda s, left, right, w: s - 0.5 * s.mean(-1, keepdims=True),
    lambda s, left, right, w: s - 0.5 * s.mean(-2, keepdims=True),
    lambda s, left, right, w: s / (1 + (s * s).mean((-1, -2), keepdims=True)),
    lambda s, left, right, w: T.concatenate([s[..., 1:], left[..., None]], -1),
    lambda s, left, right, w: 0.5 * (s + s[..., ::-1, :]),
    lambda s, left, right, w: 0.5 * (s + s[::-1]),
    lambda s, left, right, w: T.set_subtensor(s[..., 0, :], right),
    lambda s, left, right, w: T.where(right[..., None, :] > 0, s, 0.5 * s + w),
    lambda s, left, right, w: s + 0.1 * T.einsum("...nm,...m->...n", s, right)[..., None] * w,
]
OUTPUTS = [
    lambda s, left, right: T.einsum("...n,...nm->...m", left, s),
    lambda s, left, right: T.einsum("...nm,...m->...n", s, right),
    lambda s, left, right: (s * s).mean((-1, -2)),
    lambda s, left, right: s.max(-1),
    lambda s, left, right: s.mean(0),
]
BATCHES = [(1, 3), (2, 3), (5,), (2, 1, 2), (1,), (37,)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_large_state_and_its_gradient_equal_numpy(seed):
    source, rng = random.Random(seed), np.random.default_rng(seed)
    updates, outputs = source.choices(UPDATES, k=source.randint(1, 3)), source.choices(OUTPUTS, k=2)
    reverse, checkpoint, dtype = (
        source.random() < 0.3,
        source.choice([None, None, None, 5]),
        source.choice("fdd"),
    )

    def model(start, lefts, rights, w):
        def step(old, row):
            new = old
            for update in updates:
                new = update(new, *row, w)
            return new, [outputs[0](new, *row), outputs[1](old, *row)]

        last, ys = se.recur(step, start, (lefts, rights), reverse=reverse, checkpoint=checkpoint)
        cost = sum(T.sin(y).sum() for y in (last, *ys))
        return [last, *ys, *se.grad(cost, [start, lefts, rights, w], disconnected_inputs="ignore")]

    batch, n, m = source.choice(BATCHES), source.choice([16, 33, 64]), source.choice([16, 51, 64, 102])
    with se.config.change(threads=source.choice([1, 2, 3])):
        f, oracle = (se.jit(model, device=device) for device in ("cpu", "reference"))
        for steps, width in [(37, m), (source.choice([0, 1, 16]), m), (3, m + 1)]:
            shapes = (*batch, n, width), (steps, *batch, n), (steps, *batch, width), (n, width)
            arrays = [(rng.normal(size=shape) / 4).astype(dtype) for shape in shapes]
            for got, wanted in zip(f(*arrays), oracle(*arrays), strict=True):
                error = (2e-3 if dtype == "f" else 1e-9) * (1 + abs(wanted).max(initial=0))
                np.testing.assert_allclose(got, wanted, rtol=0, atol=error)
