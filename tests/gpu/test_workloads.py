"""The race's recurrences, none of which the GPU's code knows, at small sizes."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from benchmarks.workloads import FIELD, make
from benchmarks.workloads.workload import Module

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

SCALES = {"dtw": 0.05, "biquads": 0.001, "seir-grad": 0.02, "kalman-grad": 0.4, "kalman-small-grad": 1}
SCALES |= {"attention-train": 0.15, "ets-grad": 0.04}


@pytest.mark.parametrize("name", FIELD)
def test_a_workload_matches_the_reference_with_as_many_launches_however_long(name):
    model, arguments, wrt = make(name, SCALES.get(name, 0.1))["scanengine"].args

    def run(*arguments):
        out = model(Module(T, scan=se.recur), *arguments)
        return [out, *se.grad(out, [arguments[at] for at in wrt])] if wrt else [out]

    f, reference, launches = se.jit(run, device="cuda"), se.jit(run, device="reference"), []
    for steps in (12, 48):
        length = len(arguments[0])
        cut = [np.resize(x, (steps, *x.shape[1:])) if len(x) == length else x for x in arguments]
        for found, expected in zip(f(*cut), reference(*cut), strict=True):
            tolerance = 2e-4 if expected.dtype == np.float32 else 1e-9
            np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * abs(expected).max())
        launches.append(f.stats.launches)
    assert launches[0] == launches[1]
