"""How often nested steps are traced, and that saving traces changes no dtype."""

import itertools
from unittest import mock

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.loops import settling


def test_nested_loops_that_start_from_a_number_are_not_traced_exponentially_often(device):
    x, depth, calls = T.dvector("x"), 7, []

    def level(e, left):
        calls.append(left)
        return se.scan(lambda x_t, h: h + level(e * x_t, left - 1), [x], [0.0])[0][-1] if left else e

    assert se.function([x], level(x[0], depth))([1.0, 2.0]) == 3.0**depth
    assert len(calls) <= (depth + 1) ** 2


LOOPS = {
    "reduce": lambda step, x, start: se.reduce(step, [x], [start])[0],
    "recur": lambda step, x, start: se.recur(lambda h, x_t: (step(x_t, h), None), start, x)[0],
    "beside a count": lambda step, x, start: se.reduce(
        lambda x_t, h, count: [step(x_t, h), count + 1], [x], [start, 0]
    )[0][0],
    "through a map": lambda step, x, start: se.map(lambda _: se.reduce(step, [x], [start])[0], [x])[0][0],
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize(("dtype", "start"), [("float32", 0.0), ("float32", 0), ("float64", 0), ("int8", 0)])
def test_traces_are_few_for_any_loop_and_dtype_when_steps_read_the_outer_states(loop, dtype, start):
    x, depth, calls = T.vector("x", dtype), 7, []

    def level(e, left):
        calls.append(left)
        return loop(lambda x_t, h: h + level(e * x_t + h, left - 1), x, start) if left else e

    assert level(x[0], depth).dtype == dtype
    assert len(calls) <= (depth + 1) ** 2


READS = {
    "nothing": lambda h, x_t: x_t,
    "the outer state": lambda h, x_t: h,
    "an array of it": lambda h, x_t: T.stack([h, h]).sum(),
    "its dtype": lambda h, x_t: T.ones((), h.dtype),
    "it with integers": lambda h, x_t: h + x_t.astype("int8"),
}


@pytest.mark.slow
@pytest.mark.parametrize("read", READS.values(), ids=READS)
@pytest.mark.parametrize("start", [0, 0.0])
def test_inner_states_get_the_dtypes_that_a_fresh_trace_gives_them(read, start):
    def dtypes(*given):
        outer, middle, inner = (T.vector(dtype=dtype) for dtype in given)
        found = {}

        def outer_step(x_t, h):
            def middle_step(y_t, g):
                found["inner"] = se.reduce(lambda z_t, k: k + read(g, z_t) + read(h, z_t), inner, start)[0]
                found["strong"] = se.reduce(lambda _, k: k + y_t, inner, g)[0]
                return g + y_t * read(h, y_t)

            found["middle"] = se.reduce(middle_step, middle, start)[0]
            return h + x_t

        found["outer"] = se.reduce(outer_step, outer, start)[0]
        return {name: (x.dtype, x._weak) for name, x in found.items()}

    for given in itertools.product(["int8", "float32", "float64"], repeat=3):
        with mock.patch.object(settling, "_from_guess", return_value=None):
            afresh = dtypes(*given)
        assert dtypes(*given) == afresh, given


def test_a_fault_of_an_inner_step_that_shows_only_in_the_settled_dtype_is_raised():
    x = T.vector("x", "float32")

    def step(x_t, h):
        return h + x_t + se.reduce(lambda _, k: k + (h & 1), x, 0)[0]

    with pytest.raises(TypeError):
        se.scan(step, x, 0)


def test_loops_made_at_one_line_keep_their_own_dtypes():
    xs, found = [np.ones(2, dtype) for dtype in ("float64", "int8", "float32")], []

    def step(x_t, h):
        found[:] = [se.reduce(T.add, [x], [0])[0].dtype for x in xs]
        return h + x_t

    se.scan(step, [xs[0]], [0])
    assert found == [x.dtype for x in xs]
