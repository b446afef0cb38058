"""Whole kinds of model are compiled, with PyMC's log-density and gradient."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.pytensorf import collect_default_updates
from pymc_extras.distributions import DiscreteMarkovChain
from pymc_extras.marginal import marginalize
from pymc_extras.statespace import BayesianSARIMAX
from pytensor.scan.utils import until

from benchmarks.pymc_models import MODELS
from scanengine.pymc import accelerate
from tests.pymc.models import assert_agree, assert_compiled_whole, noise, ops_in, point_of, scan, smoothed

pytestmark = [
    pytest.mark.filterwarnings("error:scanengine cannot translate"),
    pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning"),
]


def counts(*shape):
    return np.random.default_rng(0).poisson(3, shape)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_the_benchmark(name):
    assert_compiled_whole(MODELS[name](n=30))


@pytest.mark.parametrize("shape", [(12,), (3, 12)])
def test_a_marginalised_chain(shape):
    with pm.Model() as model:
        move, rate = pm.Dirichlet("move", 1 + np.eye(3)), pm.LogNormal("rate", np.arange(3))
        start = pm.Categorical.dist(np.ones(3) / 3)
        state = DiscreteMarkovChain("state", P=move, init_dist=start, shape=shape)
        pm.Poisson("y", rate[state], observed=counts(*shape))
    assert_compiled_whole(marginalize(model, ["state"]))


@pytest.mark.parametrize("observed", [noise(15), None], ids=["observed", "latent"])
def test_a_custom_distribution_made_from_a_scan(observed):
    def autoregression(rho, sigma, start, size):
        def step(older, newer, rho, sigma):
            x = pm.StudentT.dist(4, mu=rho[0] * newer + rho[1] * older, sigma=sigma)
            return x, collect_default_updates([x])

        return pytensor.scan(step, None, [{"initial": start, "taps": [-2, -1]}], [rho, sigma], n_steps=15)[0]

    with pm.Model() as model:
        parameters = pm.Normal("rho", shape=2), pm.HalfNormal("sigma"), pm.Normal("start", shape=2)
        pm.CustomDist("y", *parameters, dist=autoregression, observed=observed)
    assert_compiled_whole(model)


def test_a_custom_distribution_whose_scan_carries_its_generator():
    def moving_average(theta, size):
        def step(error, rng, theta):
            rng, y = pm.Normal.dist(theta * error, rng=rng, return_next_rng=True)
            return y - theta * error, rng, y

        return scan(step, None, [pt.zeros(()), pt.random.shared_rng(seed=0), None], [theta], n_steps=15)[2]

    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("theta"), dist=moving_average, observed=noise(15))
    assert_compiled_whole(model)


def test_a_hierarchical_model_of_learning_with_data_and_dims():
    with pm.Model(coords={"trial": range(10), "subject": range(3)}) as model:
        action = pm.Data("action", counts(10, 3) % 2, dims=("trial", "subject"))
        reward = pm.Data("reward", noise(10, 3), dims=("trial", "subject"))
        rate = pm.math.sigmoid(pm.Normal("mean") + pm.HalfNormal("spread") * pm.Normal("z", dims="subject"))
        subjects = pt.arange(model.dim_lengths["subject"])

        def learn(action, reward, values, rate):
            chosen = values[subjects, action]
            return chosen.inc(rate * (reward - chosen))

        values = scan(learn, [action, reward], [pt.zeros((subjects.size, 2))], [rate])
        pm.Categorical("y", logit_p=values[:-1], observed=action[1:])
    assert_compiled_whole(model)


def test_a_stationary_state_space_model_with_missing_values():
    system = BayesianSARIMAX(order=(2, 0, 1), stationary_initialization=True, verbose=False)
    y = pd.DataFrame({"y": noise(12)}, index=pd.date_range("2000", periods=12))
    y.iloc[4] = np.nan
    with pm.Model(coords=system.coords) as model:
        pm.Normal("ar_params", 0, 0.2, shape=2)
        pm.Normal("ma_params", 0, 0.2, shape=1)
        pm.HalfNormal("sigma_state")
        system.build_statespace_graph(y)
    assert_compiled_whole(model)


def test_loops_that_nest_and_stop_early():
    def root(x, h):
        newton = scan(
            lambda r: ((r + (x + h) / r) / 2, until(abs(r * r - x - h) < 1e-13)), None, [h], n_steps=50
        )
        return newton[-1]

    with pm.Model() as model:
        roots = scan(root, [pm.LogNormal("x", shape=6)], [pt.ones(())])
        pm.Normal("y", roots, observed=noise(6))
    assert_compiled_whole(model)


def test_a_loop_that_stops_early_costs_only_the_steps_that_it_runs():
    with pm.Model() as model:
        a = pm.LogNormal("a")
        pm.Potential("y", scan(lambda h: (h / 2, until(h < 1e-3)), None, [a], n_steps=10**12)[-1])
    logp = accelerate(model).compile_logp(model["y"])
    assert logp({"a_log__": 0.0}) == 2.0**-11


def test_a_missing_value_that_a_switch_drops_adds_no_nan_to_the_gradient():
    y = np.where(np.arange(10) % 3, noise(10), np.nan)
    with pm.Model() as model:
        gain, scale = pm.Beta("gain", 2, 2), pm.HalfNormal("scale")

        def step(y, level, gain, scale):
            error, is_missing = y - level, pt.isnan(y)
            return pt.switch(is_missing, level, level + gain * error), pt.switch(
                is_missing, 0, (error / scale) ** 2
            )

        pm.Potential("y", -scan(step, [pt.as_tensor(y)], [pt.zeros(()), None], [gain, scale])[1])
    point = {"gain_logodds__": np.array(0.2), "scale_log__": np.array(0.1)}
    fast, logp = accelerate(model), model.compile_logp()
    differences = [
        (logp(point | {x: at + 1e-6}) - logp(point | {x: at - 1e-6})) / 2e-6 for x, at in point.items()
    ]
    np.testing.assert_allclose(fast.compile_dlogp()(point), differences, rtol=1e-6)


def test_densities_stay_finite_where_pytensor_stabilises_them():
    with pm.Model() as model:
        logits = 900 * smoothed(noise(8), pm.Beta("decay", 2, 2))
        pm.Bernoulli("y", p=pm.math.sigmoid(logits), observed=counts(8) % 2)
        pm.Potential("tails", -pt.log(pt.exp(logits).sum()))
    fast, point = accelerate(model), point_of(model)
    assert -np.inf < fast.compile_logp()(point) == pytest.approx(model.compile_logp()(point))
    assert np.isfinite(fast.compile_dlogp()(point)).all()


def test_the_usual_likelihoods():
    with pm.Model() as model:
        h, scale = smoothed(noise(8), pm.Beta("decay", 2, 2)), pm.HalfNormal("scale")
        pm.Censored("a", pm.Normal.dist(h, scale), lower=0, upper=None, observed=np.maximum(noise(8), 0))
        pm.TruncatedNormal("b", h, scale, lower=0, observed=abs(noise(8)))
        pm.OrderedLogistic("c", h, cutpoints=[-1, 1], observed=counts(8) % 3, compute_p=False)
        pm.Mixture("d", [0.3, 0.7], [pm.Normal.dist(h, scale), pm.Laplace.dist(h, 1)], observed=noise(8))
        pm.ZeroInflatedPoisson("e", 0.7, pt.exp(h), observed=counts(8) // 2)
        pm.Gamma("f", mu=pt.exp(h), sigma=scale, observed=abs(noise(8)))
        pm.MvNormal("g", h.reshape((4, 2)), cov=pt.eye(2) + scale, observed=noise(4, 2))
    assert_compiled_whole(model)


def test_discrete_and_imputed_variables_are_arguments():
    with pm.Model() as model:
        change, decay = pm.DiscreteUniform("change", 0, 9), pm.Beta("decay", 2, 2)
        steps = [pt.arange(9), pt.as_tensor(noise(9))]
        h = scan(
            lambda t, x, h, at, a: pt.switch(t < at, a, -a) * h + x, steps, [pt.zeros(())], [change, decay]
        )
        pm.Normal("y", h, observed=np.where(np.arange(9) % 4, noise(9), np.nan))
    assert_compiled_whole(model)


def test_a_model_with_named_dims():
    pmd = pytest.importorskip("pymc.dims")
    with pm.Model(coords={"time": range(8)}) as model:
        x = pmd.Data("x", noise(8), dims="time")
        h = smoothed(x.values, pmd.Beta("decay", 2, 2).values)
        pmd.Normal("y", pmd.as_xtensor(h, dims=("time",)), 1, observed=x)
    assert_compiled_whole(model)


def test_a_large_factorisation_ahead_of_the_loop_is_left_to_lapack():
    with pm.Model() as model:
        covariance = pm.gp.cov.Matern32(1, pm.LogNormal("length"))(np.arange(20.0)[:, None])
        shocks = pt.linalg.cholesky(covariance + 1e-6 * pt.eye(20)) @ pm.Normal("z", shape=20)
        pm.Normal("y", smoothed(shocks, 0.5), observed=noise(20))
    fast = accelerate(model)
    assert ops_in(fast) == ["ValueAndGradient"] and "Cholesky" in fast.logp().dprint(file="str")
    assert_agree(fast, model)
