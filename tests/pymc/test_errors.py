"""A shape fault names the user's line, and in a loop the step."""

import numpy as np
import pymc as pm
import pytensor
import pytest

import scanengine as se
from scanengine.pymc import accelerate
from tests.pymc.models import noise, smoothing_model


def mismatched():
    with pm.Model() as model:
        x, w = pm.Data("x", noise(6, 3)), pm.Normal("w", shape=4)
        hs = pytensor.scan(lambda row, w: row @ w, [x], None, [w], name="filter", return_updates=False)
        pm.Normal("y", hs, observed=noise(6))
    return model


def ragged():
    with pm.Model() as model:
        sizes, w = pm.Data("sizes", np.array([3, 3, 2, 3])), pm.Normal("w", shape=3)
        pm.Potential("y", pytensor.scan(lambda n, w: w[:n] @ w, [sizes], None, [w], return_updates=False))
    return model


def error_of(action):
    with pytest.raises(se.ShapeError) as caught:
        action()
    return caught.value


def test_a_mismatch_at_every_step():
    error = error_of(lambda: accelerate(mismatched()).compile_logp()({"w": np.ones(4)}))
    assert error.code == "S002" and "every step of scan `filter`" in str(error)
    assert error.origin[-1].filename == __file__ and error.origin[-1].line.startswith("hs = pytensor.scan(")


@pytest.mark.parametrize("linker", ["py", pytest.param("numba", marks=pytest.mark.numba)])
def test_a_mismatch_at_one_step(linker):
    fast = accelerate(ragged())
    pm.set_data({"sizes": np.array([3, 3])}, model=fast)
    logp = fast.compile_logp()
    logp({"w": np.ones(3)})
    pm.set_data({"sizes": np.array([3, 2])}, model=fast)
    error = error_of(lambda: logp({"w": np.ones(3)}))
    assert error.step == 1 and "step 1 of 2" in str(error) and "w[:n] @ w" in error.origin[-1].line


def test_a_mismatch_that_pymc_makes_is_blamed_on_the_variable():
    fast = accelerate(smoothing_model())
    pm.set_data({"x": noise(7)}, model=fast)
    error = error_of(lambda: fast.compile_logp()(fast.initial_point()))
    assert error.code == "S001" and error.origin[-1].line.startswith('pm.Normal("seen"')


def test_a_mismatch_after_the_loop_names_its_own_line():
    with pm.Model() as model:
        hs = pytensor.scan(lambda h: h / 2, None, [pm.Normal("h")], n_steps=5, return_updates=False)
        weighted = hs * pm.Data("weights", noise(4))
        pm.Potential("y", weighted.sum())
    error = error_of(lambda: accelerate(model).compile_logp()({"h": 1.0}))
    assert error.origin[-1].line.startswith("weighted = hs *")


@pytest.mark.numba
def test_nutpie_does_not_hide_the_fault():
    with accelerate(ragged()):
        assert error_of(lambda: pm.sample(nuts_sampler="nutpie", progressbar=False)).step == 2
