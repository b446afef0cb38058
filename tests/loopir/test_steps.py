"""What becomes of a step's kernels: batch tiles, fused sweeps, register tiles and short chains."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.loopir import ir
from scanengine.loopir.chains import shorten_chains
from scanengine.loopir.printer import as_text
from tests.loopir.handmade import FLOAT, after, buffer, entry, every, loop
from tests.loopir.interpreted import interpreting
from tests.numeric import draw


def step_function(model, *arrays):
    """The function of the model's one loop. Both it and its C give what NumPy does."""
    wanted = se.jit(model, device="reference")(*arrays)
    with se.config.change(threads=2):
        np.testing.assert_allclose(se.jit(model)(*arrays), wanted, rtol=1e-9)
        with interpreting() as entries:
            np.testing.assert_allclose(se.jit(model)(*arrays), wanted, rtol=1e-9)
    [function] = [each for each in entries if each.scratch is not None]
    return function


def steps_of(function):
    [steps] = [each for each in every(ir.For, function) if each.start == function.given[0].size]
    return steps


def test_each_head_of_a_large_state_goes_through_the_steps_alone_and_is_swept_once():
    def model(start, xs):
        def step(s, x):
            s = s * x[..., None]
            return s, s.sum(-1) + (s * s).sum(-2) + s.sum((-1, -2))[..., None]

        return se.recur(step, start, xs)[1]

    function = step_function(model, *draw(0, (2, 2, 48, 48), (2, 2, 2, 48)))
    [tiles] = [each for each in function.body if isinstance(each, ir.For)]
    assert function.private and steps_of(function) in tiles.body
    # With narrow vectors, a row's strips are a loop inside the sweep.
    [sweep] = [each for each in steps_of(function).body if isinstance(each, ir.For) and not each.is_vector]
    assert (sweep.start, sweep.stop) == (0, 48)


def test_threads_do_not_split_a_batch_that_lies_in_one_cache_line():
    def model(start, xs):
        return se.recur(lambda h, x: (0.5 * h + x,) * 2, start, xs)[1]

    assert not step_function(model, *draw(0, 2, (5, 2))).private
    assert step_function(model, *draw(0, 37, (5, 37))).private


@pytest.mark.parametrize(("m", "k", "n"), [(12, 12, 12), (5, 12, 7), (7, 3, 23), (3, 9, 70)])
def test_a_small_product_in_a_step_calls_nothing(m, k, n):
    def model(start, xs):
        return se.recur(lambda h, x: (T.sin(h @ x @ x.T),) * 2, start, xs)[1]

    assert not every(ir.Call, step_function(model, *draw(0, (m, k), (3, k, n))))


def test_only_a_minimum_that_the_next_iteration_waits_for_is_made_short():
    state, source = buffer(1), buffer(9)
    old, a, b, early, late = (ir.Var(FLOAT) for _ in range(5))

    def body(at):
        loads = (
            ir.Let(old, ir.Load(state, 0)),
            ir.Let(a, ir.Load(source, at)),
            ir.Let(b, ir.Load(source, at + 1)),
        )
        minima = (
            ir.Let(early, ir.Apply("minimum", FLOAT, (a, b))),
            ir.Let(late, ir.Apply("minimum", FLOAT, (early, old))),
        )
        return [*loads, *minima, ir.Store(state, 0, late)]

    function = after(shorten_chains, entry(loop(8, body), scratch=frozenset()))
    assert ir.Let(late, ir.Apply("minimum_of_chain", FLOAT, (old, early))) in every(ir.Let, function)
    assert as_text(function).count("minimum_of_chain") == 1


@pytest.mark.parametrize("extremum", [T.minimum, T.maximum])
@pytest.mark.parametrize("spoiled", [0, 1, 4])
def test_a_short_chain_passes_on_nan_from_either_side(extremum, spoiled):
    def model(xs):
        return se.recur(lambda h, x: (extremum(x, h) + x * x,) * 2, xs[0], xs[1:])[1]

    [xs] = draw(0, 7)
    xs[spoiled] = np.nan
    assert "_of_chain" in as_text(step_function(model, xs))


def test_a_lookup_alone_is_scalar_code_and_a_lookup_of_whole_rows_is_not():
    def vector_loops(look_up):
        def model(start, xs):
            return se.recur(lambda h, _: (look_up(h, np.arange(20) * 7 % 20),) * 2, start, xs)[1]

        return [x for x in every(ir.For, step_function(model, *draw(0, (20, 20), 3))) if x.is_vector]

    assert not vector_loops(lambda h, order: h[:, order])
    assert vector_loops(lambda h, order: h[order])
