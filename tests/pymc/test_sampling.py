"""Sampling, through Numba and the C entry point."""

import subprocess
import sys

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytest
from pytensor.compile import get_mode
from pytensor.graph import FunctionGraph
from pytensor.scan.utils import until

from scanengine.pymc import accelerate
from scanengine.pymc._ops import CompiledOp
from scanengine.pymc._program import Program
from tests.pymc.models import INTERPRETED, evaluate, noise, point_of, scan, smoothing_model

pytestmark = [pytest.mark.numba, pytest.mark.filterwarnings("error:.*object mode")]


@pytest.fixture(scope="module")
def posterior_means():
    """By quadrature of a density that is written out in NumPy."""
    decay, sigma = np.meshgrid(np.linspace(0, 1, 402)[1:-1], np.linspace(0.3, 4, 400))
    level, log_density = 0, np.log(decay * (1 - decay)) - sigma**2 / 2
    for x, y in zip(noise(20), noise(20, seed=1), strict=True):
        level = decay * level + x
        log_density += -np.log(sigma) - ((y - level) / sigma) ** 2 / 2
    weights = np.exp(log_density)
    return {"decay": np.average(decay, weights=weights), "sigma": np.average(sigma, weights=weights)}


@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_two_chains_find_the_posterior_and_then_predict(sampler, posterior_means):
    with accelerate(smoothing_model()):
        trace = pm.sample(600, tune=300, chains=2, cores=2, nuts_sampler=sampler, random_seed=0, quiet=True)
        pm.set_data({"x": noise(31), "y": noise(31)})
        predicted = pm.sample_posterior_predictive(trace, sample_vars=["level", "seen"], progressbar=False)
    errors = az.mcse(trace, var_names=list(posterior_means))
    for name, mean in posterior_means.items():
        assert abs(trace.posterior[name].mean() - mean) < 4 * errors[name]
    assert predicted.posterior_predictive["seen"].shape == (2, 600, 31)


def test_only_new_shapes_go_through_python(monkeypatch):
    model = smoothing_model()
    fast, point, lengths = accelerate(model), point_of(model), []
    function = fast.logp_dlogp_function(ravel_inputs=True, initial_point=point)
    call = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda self, given: lengths.append(n) or call(self, given))
    for n in (20, 9, 20, 9):
        for each in (fast, model):
            pm.set_data({"x": noise(2 * n, seed=n)[::2], "y": noise(n)}, model=each)
        found = function(np.array(list(point.values())))
        np.testing.assert_allclose(np.hstack(found), np.hstack(evaluate(model, point)))
    assert lengths == [9]


def test_a_pickled_function_runs_in_another_process(tmp_path):
    model = smoothing_model()
    point = point_of(model)
    function = accelerate(model).logp_dlogp_function(ravel_inputs=True, initial_point=point)
    (tmp_path / "saved").write_bytes(cloudpickle.dumps((function, np.array(list(point.values())))))
    script = "import pickle, sys; f, x = pickle.load(open(sys.argv[1], 'rb')); print(f(x)[0])"
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "saved"], text=True)
    assert float(printed) == pytest.approx(evaluate(model, point)[0])


def test_a_result_whose_length_depends_on_values():
    with pm.Model() as model:
        a = pm.LogNormal("a")
        pm.Potential("y", -scan(lambda h, a: (h * (1 + a), until(h > 50)), None, [a], [a], n_steps=99))
    [found], [wanted] = (
        each.compile_logp(each["y"], sum=False, mode=mode)({"a_log__": 0.0})
        for each, mode in [(accelerate(model), "NUMBA"), (model, INTERPRETED)]
    )
    np.testing.assert_allclose(found, wanted, strict=True)


def test_whoever_asks_for_jax_gets_the_plain_graph():
    model = smoothing_model()
    graph = FunctionGraph(outputs=[accelerate(model).dlogp()], clone=True)
    get_mode("JAX").optimizer.rewrite(graph)
    assert "Scan" in [type(node.op).__name__ for node in graph.apply_nodes]
    assert not any(isinstance(node.op, CompiledOp) for node in graph.apply_nodes)
