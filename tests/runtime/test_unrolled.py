"""Long graphs that a Python loop made."""

import gc
import warnings
from unittest import mock

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.cpu import kernel_cache


def unrolled(xs, w, steps):
    h = xs[0]
    for t in range(steps):
        h = T.tanh(h @ w + xs[t])
    return [h.sum(), se.grad(h.sum(), w)]


def test_a_long_unrolled_loop_gets_one_warning_that_names_its_line_and_scan():
    f = se.jit(lambda xs, w: unrolled(xs, w, 260), device="reference")
    line = unrolled.__code__.co_firstlineno + 3
    with pytest.warns(RuntimeWarning, match=rf"test_unrolled.py:{line} .* se\.scan") as caught:
        for _ in range(2):
            f(np.ones((260, 2)), np.eye(2))
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    "build",
    [
        lambda xs, w: unrolled(xs, w, 40),
        lambda xs, w: [T.tanh(T.tanh(w + at) * w) for at in range(300)],
        lambda xs, w: sum((w * at).sum() for at in range(300)),
    ],
    ids=["a short loop", "independent work", "a sum of independent work"],
)
def test_no_warning_for(build):
    xs, w = T.matrix(), T.matrix()
    with warnings.catch_warnings(record=True, action="always") as caught:
        se.function([xs, w], build(xs, w), on_unused_input="ignore")
    assert caught == []


def test_more_steps_lower_no_more_kernels():
    def lowered(steps):
        rng = np.random.default_rng(0)
        arguments = rng.normal(size=(steps, 8, 16)), rng.normal(size=(16, 16)) / 8
        with mock.patch.object(kernel_cache, "work_function", wraps=kernel_cache.work_function) as lower:
            found = se.jit(lambda xs, w: unrolled(xs, w, steps))(*arguments)
        wanted = se.jit(lambda xs, w: unrolled(xs, w, steps), device="reference")(*arguments)
        for got, expected in zip(found, wanted, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-12)
        return lower.call_count

    assert 0 < lowered(24) <= lowered(8) + 4


def test_full_collections_wait_while_a_function_is_traced_and_resume_after_an_error():
    def failing(x):
        se.function([], T.ones(2))()
        raise KeyError(gc.get_threshold())

    before = gc.get_threshold()
    with pytest.raises(KeyError) as caught:
        se.jit(failing)(1.0)
    [during] = caught.value.args
    assert during[:2] == before[:2]
    assert during[2] > before[2] + 10**6
    assert gc.get_threshold() == before
