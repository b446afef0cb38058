"""What the tests share. PyTensor is the oracle, and is interpreted, which starts far sooner than Numba."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile import Mode
from pytensor.graph import ancestors
from pytensor.scan.op import Scan

from scanengine.pymc import accelerate
from scanengine.pymc._ops import CompiledOp

INTERPRETED = Mode("py", "fast_run").excluding("fusion", "scan", "inplace")


def scan(*args, **kwargs):
    return pytensor.scan(*args, return_updates=False, **kwargs)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def smoothed(xs, decay):
    return scan(lambda x, h, decay: decay * h + x, [pt.as_tensor(xs)], [pt.zeros(())], [pt.as_tensor(decay)])


def smoothing_model(n=20, **options):
    with pm.Model(**options) as model:
        x, y = pm.Data("x", noise(n)), pm.Data("y", noise(n, seed=1))
        level = pm.Deterministic("level", smoothed(x, pm.Beta("decay", 2, 2)))
        pm.Normal("seen", level, pm.HalfNormal("sigma"), observed=y, shape=x.shape)
    return model


def ops_in(model):
    """The names of the loops and of the compiled ops in its log-density."""
    nodes = {x.owner for x in ancestors([model.logp()]) if x.owner}
    return sorted(type(node.op).__name__ for node in nodes if isinstance(node.op, Scan | CompiledOp))


def point_of(model):
    """Off the initial point, whose symmetries would hide faults."""
    with pytensor.config.change_flags(mode=INTERPRETED):
        point = model.initial_point(0)
    pairs = enumerate(point.items())
    return {name: x + noise(*x.shape, seed=at) / 10 if x.dtype.kind == "f" else x for at, (name, x) in pairs}


def evaluate(model, point, mode=INTERPRETED):
    """The log-density and its gradient, from the function that PyMC's NUTS calls."""
    with model:
        function = model.logp_dlogp_function(ravel_inputs=True, initial_point=point, mode=mode)
    return function(np.concatenate([np.ravel(point[x.name]) for x in model.continuous_value_vars]))


def assert_agree(fast, model, mode=INTERPRETED):
    point = point_of(model)
    for found, wanted in zip(evaluate(fast, point, mode), evaluate(model, point), strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-9)


def assert_compiled_whole(model):
    fast = accelerate(model)
    assert ops_in(fast) == ["ValueAndGradient"]
    assert_agree(fast, model)
