import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from scanengine.graph import sizes
from scanengine.graph.sizes import Atom, Substitution, bounds, dim

ATOMS = [dim(None), dim(None), Atom((-9, 9))]
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.floor_divide, lambda a, b: a // b if b else 0),
    (sizes.less, operator.lt),
    (sizes.differ, operator.ne),
    (sizes.stretched, lambda a, b: a == 1 and b != 1),
    (lambda a, b: sizes.select(a, b, a - 2), lambda a, b: b if a else a - 2),
    (lambda a, b: sizes.shorten(a, 2) + b, lambda a, b: max(a - 2, 0) + b),
]
trees = st.recursive(
    st.integers(-3, 4) | st.sampled_from(ATOMS),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)


def fold(tree, which, leaf):
    if isinstance(tree, tuple):
        return tree[0][which](fold(tree[1], which, leaf), fold(tree[2], which, leaf))
    return tree if isinstance(tree, int) else leaf(tree)


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(trees, st.tuples(st.integers(0, 5), st.integers(0, 5), st.integers(-9, 9)))
def test_simplified_sizes_keep_their_values_and_lie_within_their_bounds(tree, numbers):
    values = dict(zip(ATOMS, numbers, strict=True))
    size, expected = fold(tree, 0, lambda atom: atom.size), fold(tree, 1, values.get)
    assert Substitution(values)(size) == expected
    assert bounds(size)[0] <= expected <= bounds(size)[1]


def test_a_formula_that_back_ends_do_not_know_equals_its_definition():
    dims = [dim(None) for _ in range(3)]
    a, b, c = (each.size for each in dims)
    for size in (sizes.stretched(a, b), sizes.broadcast(a, b, c)):
        simpler = sizes.definition(sizes.as_atom(size))
        assert all(sizes.definition(each) is None for each in sizes.formulas_in([simpler]))
        for numbers in itertools.product([0, 1, 5], repeat=3):
            known = Substitution(dict(zip(dims, numbers, strict=True)))
            assert len({*numbers} - {1}) > 1 or known(simpler) == known(size)


def test_equal_polynomials_are_equal_sizes():
    a, b = dim("a").size, dim("b").size
    assert (a + b) * (a - b) == a * a - b * b
    assert a + 1 - dim("a").size == 1
    assert sizes.divide_exactly(6 * a * b, 2 * b) == 3 * a


def test_repeated_slicing_and_broadcasting_do_not_deepen_a_size():
    a, b = dim(None).size, dim(None).size
    assert sizes.shorten(sizes.shorten(a, 1), 2) == sizes.shorten(a, 3)
    assert sizes.broadcast(sizes.broadcast(a, b), b, 1) == sizes.broadcast(b, a)


def test_a_size_nested_thousands_deep_is_evaluated_without_recursion():
    atom = dim(None)
    size = atom.size
    for _ in range(3000):
        size = sizes.floor_divide(size * 3 + 1, 4)
    assert Substitution({atom: 1})(size) == 1
