import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.walk import ancestors
from scanengine.ops.slices import Concat
from scanengine.passes.pipeline import PIPELINES, optimise
from scanengine.passes.rewrite import PassTarget
from scanengine.shapecheck.guards import with_guards

REDUCTIONS = [T.sum, T.prod, T.max, T.min, T.logsumexp]


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_reduction_over_a_short_stack_is_elementwise_and_keeps_nan(reduction, axis, compiled_device):
    x = T.tensor("x", shape=(4, 9), dtype="float64")
    y = reduction(2 * T.stack([x, T.sin(x), x[::-1]], axis), axis=axis)
    _, roots = with_guards([y._value], [], "runtime", values={}, atoms={})
    nodes = ancestors(optimise(roots, PIPELINES["fast_run"], PassTarget(None)))
    assert not any(isinstance(node.op, Concat) for node in nodes)

    data = np.random.default_rng(0).normal(size=(4, 9))
    data[0, :3] = np.nan, np.inf, -np.inf
    np.testing.assert_allclose(se.function([x], y)(data), se.function([x], y, device="reference")(data))
