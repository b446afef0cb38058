import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.node import watermark
from scanengine.passes import simplify
from scanengine.passes.pipeline import PIPELINES, optimise
from scanengine.passes.rewrite import PassTarget
from scanengine.shapecheck.guards import with_guards


def long_step_and_gradient(layers):
    x, w = T.tensor("x", shape=("T", 2, 16)), se.shared(np.eye(16, dtype="f"))

    def step(x_t, h):
        for _ in range(layers):
            h = T.tanh(T.concatenate([h[:, 8:], h[:, :8]], axis=1) @ w + x_t @ w) * h
        return h

    return se.grad(se.scan(step, [x], [x[0]])[0].sum(), w)._value


def test_the_nodes_that_the_passes_make_grow_linearly():
    made = []
    for layers in (10, 20, 40):
        _, roots = with_guards([long_step_and_gradient(layers)], [], "runtime", values={}, atoms={})
        before = watermark()
        optimise(roots, PIPELINES["fast_run"], PassTarget(8))
        made.append(watermark() - before)
    assert made[2] - made[1] <= 2.2 * (made[1] - made[0])


@pytest.mark.filterwarnings("ignore:a Python loop has unrolled")
def test_a_chain_ten_thousand_deep_needs_no_recursion():
    x = y = T.tensor("x", shape=(2,), dtype="int64")
    for _ in range(5_000):
        y = (y + x)[::-1]
    assert se.function([x], y, device="reference")([1, 1]).tolist() == [5001, 5001]


def test_a_deep_chain_compiles():
    x = y = T.scalar("x", "float64")
    for _ in range(1_500):
        y = y + x
    assert se.function([x], [y, se.grad(y, x)])(2) == [3002, 1501]


def test_a_pass_that_fails_names_itself_and_the_users_line(monkeypatch):
    monkeypatch.setattr(
        simplify, "simplify_arithmetic", lambda value: 1 / (value.op.label != "tanh") and None
    )
    x = T.vector("x")
    with pytest.raises(RuntimeError, match=r"`simplify` failed on tanh at test_pipeline.py:\d+"):
        se.function([x], T.tanh(x))([1])
