import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.loops.test_vmap import loops_in
from tests.numeric import assert_close, assert_same, draw, run


@pytest.mark.parametrize("length", [0, 1, 2, 300])
@pytest.mark.parametrize("axis", [0, -1])
def test_sums_along_any_axis_of_any_length(length, axis):
    x = np.moveaxis(np.arange(2 * length).reshape(length, 2), 0, axis)
    assert_same(run(lambda x: se.associative_scan(T.add, x, axis=axis), x), x.cumsum(axis))


def test_under_vmap():
    [x] = draw(0, (3, 270))
    assert_close([run(se.vmap(lambda x: se.associative_scan(T.add, x)), x)], [x.cumsum(1)])


@pytest.mark.parametrize(("shape", "lengths"), [((6400,), [99, 63]), ((6400, 64), [6399])])
def test_the_axis_is_divided_only_where_the_others_leave_lanes_idle(shape, lengths):
    loops = loops_in(lambda x: [se.associative_scan(T.add, x)], np.ones(shape))
    assert [loop.length for loop in loops if loop.length != 0] == lengths


@pytest.mark.parametrize(
    ("fn", "elems", "error", "words"),
    [
        (lambda a, b: a, (np.ones(2), np.ones(3)), se.ShapeError, "unequal length in associative_scan"),
        (lambda a, b: a[0], (np.ones(2), np.ones(2)), TypeError, r"elements are \(\*, \*\)"),
        (lambda a, b: (a + b).sum(), np.ones(2), se.ShapeError, "`elems` has shape"),
        (lambda a, b: a / b, np.ones(2, "int32"), TypeError, "`elems` is int32"),
        (T.add, [1.0, 2.0], se.ShapeError, "np.asarray"),
    ],
)
def test_misuse(fn, elems, error, words):
    with pytest.raises(error, match=words):
        se.associative_scan(fn, elems)
