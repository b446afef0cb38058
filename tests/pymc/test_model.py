"""What `accelerate` promises of the model that it returns."""

import importlib.metadata
import warnings

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.model.transform.optimization import freeze_model
from pytensor.graph.basic import equal_computations
from pytensor.raise_op import Assert

import scanengine as se
from scanengine.pymc import accelerate
from tests.pymc.models import assert_agree, evaluate, noise, ops_in, point_of, scan, smoothed, smoothing_model


def names(variables):
    return [x.name for x in variables]


def test_the_copy_has_the_same_variables_in_order_and_the_same_options():
    with pm.Model("outer", coords={"time": range(5)}, check_bounds=False) as model:
        late = pm.Normal("z", dims="time", initval=np.ones(5))
        early = pm.Beta("a", 2, 2)
        pm.Potential("p", -pm.Deterministic("d", smoothed(late, early), dims="time").sum())
        pm.Normal("y", early, observed=pm.Data("data", noise(5), dims="time"), dims="time")
    fast = accelerate(model)
    assert isinstance(fast, pm.Model) and (fast.name, fast.check_bounds) == ("outer", False)
    for kind in ("free_RVs", "value_vars", "observed_RVs", "deterministics", "potentials", "data_vars"):
        assert names(getattr(fast, kind)) == names(getattr(model, kind))
    assert (
        list(fast.named_vars) == list(model.named_vars)
        and fast.named_vars_to_dims == model.named_vars_to_dims
    )
    assert fast["a"] is early and fast.z is fast["z"] and fast.str_repr() == model.str_repr()
    assert fast.initial_point()["outer::z"].tolist() == [1] * 5
    assert_agree(fast, model)


def test_the_original_is_untouched():
    model = smoothing_model()
    before = evaluate(model, point_of(model))
    with accelerate(model) as fast:
        pm.set_data({"x": noise(7), "y": noise(7)})
        pm.Normal("another")
        evaluate(fast, point_of(fast))
    assert type(model) is pm.Model and "another" not in model and ops_in(model) == ["Scan"]
    np.testing.assert_equal(evaluate(model, point_of(model)), before)


def test_a_compiled_function_follows_data_of_a_new_length():
    model = smoothing_model()
    fast, point = accelerate(model), point_of(model)
    functions = [each.compile_dlogp() for each in (fast, model)]
    for n in (20, 33, 1, 20):
        for each in (fast, model):
            pm.set_data({"x": noise(n, seed=n), "y": noise(n)}, model=each)
        np.testing.assert_allclose(*(f(point) for f in functions))


def test_a_density_that_closes_over_data_reads_those_of_the_copy():
    with pm.Model() as model:
        x = pm.Data("x", noise(5))
        pm.CustomDist("a", logp=lambda value: -(smoothed(x, value) ** 2).sum())
    fast = accelerate(model)
    pm.set_data({"x": np.zeros(3)}, model=fast)
    assert fast.compile_logp()({"a": 0.5}) == 0 != model.compile_logp()({"a": 0.5})


def test_a_model_with_no_scan_keeps_its_graph_and_does_not_warn():
    with pm.Model() as model:
        pm.VonMises("y", pm.Normal("mu"), pm.HalfNormal("kappa"), observed=noise(5) / 3)
    with warnings.catch_warnings(action="error"):
        fast = accelerate(model)
    assert equal_computations([fast.logp()], [model.logp()])


@pytest.mark.parametrize(
    ("place", "ops"),
    [
        ("before", ["ValueAndGradient"]),
        ("inside", ["Scan"]),
        ("after", ["Values"]),
        ("between", ["ValueAndGradient", "Values"]),
        ("beside", ["Scan", "ValueAndGradient"]),
    ],
)
def test_an_op_that_is_lacking_stays_in_pytensor_with_one_warning(place, ops):
    with pm.Model() as model:
        x, decay = pt.as_tensor(noise(9)), pm.Beta("decay", 2, 2)
        with_bessel = scan(lambda x, h, decay: pt.i0(h * decay) / 3 + x, [x], [pt.zeros(())], [decay])
        mean = {
            "before": smoothed(x, pt.i0(decay) / 2),
            "inside": with_bessel,
            "after": pt.i0(smoothed(x, decay)),
            "between": smoothed(pt.i0(smoothed(x, decay)), decay),
            "beside": with_bessel + smoothed(x, decay),
        }[place]
        pm.Normal("y", mean, observed=noise(9))
    with warnings.catch_warnings(record=True, action="always") as caught:
        fast = accelerate(model)
        assert ops_in(fast) == ops
        assert_agree(fast, model)
        fast.point_logps()
    [warning] = [each for each in caught if "scanengine" in str(each.message)]
    assert "cannot translate I0." in str(warning.message) and warning.filename == __file__


@pytest.mark.parametrize("check_bounds", [True, False])
@pytest.mark.parametrize("in_step", [True, False])
def test_invalid_parameters_give_what_they_give_in_pymc(check_bounds, in_step):
    with pm.Model(check_bounds=check_bounds) as model:
        p = pm.Normal("p")

        def density(x, p):
            return pm.logp(pm.Bernoulli.dist(p * x), 1)

        x = pt.ones(4)
        pm.Potential("y", scan(density, [x], None, [p]) if in_step else density(smoothed(x, 0), p))
    found, wanted = (each.compile_logp()({"p": 1.5}) for each in (accelerate(model), model))
    assert found == pytest.approx(wanted) and (found == -np.inf) == check_bounds


def test_an_assertion_is_checked():
    with pm.Model() as model:
        a = pm.Normal("a")
        pm.Potential(
            "y", scan(lambda h, a: Assert("it has exploded")(h * a, h < 10), None, [a], [a], n_steps=9)
        )
    logp = accelerate(model).compile_logp()
    assert logp({"a": 0.5}) == pytest.approx(model.compile_logp()({"a": 0.5}))
    with pytest.raises(se.ShapeError, match=r"AssertionError: it has exploded\n.*step 3 of 9"):
        logp({"a": 2.0})


def test_the_parts_of_the_density_agree():
    model = smoothing_model()
    fast, point = accelerate(model), point_of(model)
    assert fast.point_logps(point) == model.point_logps(point)
    for ask in (
        lambda m: m.logp(sum=False),
        lambda m: [m.logp(m["seen"], jacobian=False), m.varlogp, m.datalogp, m.dlogp([m["sigma"]])],
        lambda m: [pt.grad(m.logp(m["seen"], sum=False)[0][::2].sum(), m.value_vars[0])],
        lambda m: [m.d2logp(negate_output=False)],
    ):
        found, wanted = (
            m.compile_fn(ask(m), inputs=m.value_vars, on_unused_input="ignore") for m in (fast, model)
        )
        for pair in zip(found(point), wanted(point), strict=True):
            np.testing.assert_allclose(*pair)


def test_a_function_that_asks_for_no_gradient_computes_none():
    compiled = accelerate(smoothing_model()).compile_logp().f
    assert [str(node.op) for node in compiled.maker.fgraph.apply_nodes if "Scan" in str(node.op)] == [
        "ScanengineValues"
    ]


def test_a_deterministic_that_holds_a_scan_is_compiled_too():
    model = smoothing_model()
    fast, point = accelerate(model), point_of(model)
    assert names(fast.unobserved_value_vars) == names(model.unobserved_value_vars)
    found, wanted = (m.compile_fn(m.unobserved_value_vars, inputs=m.value_vars) for m in (fast, model))
    assert "ScanengineValues" in map(str, (node.op for node in found.f.maker.fgraph.apply_nodes))
    np.testing.assert_allclose(np.hstack(found(point)), np.hstack(wanted(point)))


def test_an_op_that_is_lacking_away_from_any_scan_is_not_mentioned():
    with smoothing_model() as model:
        pm.VonMises("angle", 0, model["sigma"])
    with warnings.catch_warnings(action="error"):
        fast = accelerate(model)
    assert ops_in(fast) == ["ValueAndGradient"]
    assert_agree(fast, model)


def test_a_term_that_leads_to_a_loop_through_a_lacking_op():
    with pm.Model() as model:
        term = pm.Potential("p", -(pm.Normal("a") ** 2))
        pm.Normal("y", smoothed(noise(5), pt.i0(term) / 2), observed=noise(5))
    with pytest.warns(UserWarning, match="I0"):
        assert accelerate(model).point_logps({"a": 0.5}) == model.point_logps({"a": 0.5})


def test_find_map_and_predictive_sampling_agree():
    model = smoothing_model()
    fast = accelerate(model)
    found, wanted = (pm.find_MAP(model=each, progressbar=False) for each in (fast, model))
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], rtol=1e-5)
    found, wanted = (pm.sample_prior_predictive(5, each, random_seed=0) for each in (fast, model))
    np.testing.assert_allclose(found.prior_predictive["seen"], wanted.prior_predictive["seen"])


@pytest.mark.parametrize(
    "again",
    [lambda m: m.copy(), accelerate, lambda m: cloudpickle.loads(cloudpickle.dumps(m))],
    ids=["copy", "accelerate", "pickle"],
)
def test_a_copy_is_accelerated_too(again):
    model = smoothing_model()
    fast = again(accelerate(model))
    assert ops_in(fast) == ["ValueAndGradient"]
    assert_agree(fast, model)


def test_a_subclass_and_a_frozen_model_keep_their_classes():
    class Smoother(pm.Model):
        def __init__(self):
            super().__init__()
            self.level = smoothed(pm.Data("x", noise(5)), pm.Beta("decay", 2, 2))
            pm.Normal("y", self.level, observed=noise(5))

    for model in (Smoother(), freeze_model(smoothing_model())):
        fast = accelerate(model)
        assert isinstance(fast, type(model)) and ops_in(fast) == ["ValueAndGradient"]
        assert_agree(fast, model)


def test_what_is_no_whole_model_is_refused():
    with pytest.raises(TypeError, match=r"takes a pm\.Model, not None"):
        accelerate(None)
    with pm.Model(), pytest.raises(ValueError, match="accelerate the outermost one"):
        accelerate(pm.Model("part"))


def test_a_version_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"pymc": "6.3.2", "pytensor": "3.3.0"}.get)
    with pytest.raises(ImportError, match=r"pytensor 3\.3\.8 to \S+ \(found: 3\.3\.0\)"):
        accelerate(smoothing_model())
