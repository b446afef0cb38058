import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_same, run


def test_every_public_name_exists():
    for module in (se, T, T.linalg):
        assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_variables_work_in_lists_and_dicts_whatever_their_shapes():
    a, b = T.tensor(shape=(2,)), T.tensor(shape=(3,))
    assert [a, b].index(b) == 1
    assert a not in [b, None, "a"]
    assert {a: 1, b: 2}[b] == 2


def test_equality_is_elementwise():
    assert_same(
        run(lambda a, b: [a == b, a != b, a == 1], [1, 2], [1, 3]),
        [[True, False], [False, True], [True, False]],
    )


def test_a_shape_is_a_tuple_and_a_vector():
    def build(x, axis):
        n, _, d = x.shape
        return [
            n * d,
            x.shape[1:].prod(),
            np.prod(x.shape[:2]),
            x.shape[axis],
            T.zeros((1, *x.shape[1:])).shape,
        ]

    assert_same(run(build, np.zeros((2, 3, 4)), -1), [8, 12, 6, 4, [1, 3, 4]])


def test_declared_sizes_are_python_integers():
    x = T.tensor("x", shape=(2, "n"))
    assert (len(x), int(x.shape[0]), len(list(x))) == (2, 2, 2)
    assert T.zeros((3, 4)).shape == (3, 4)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (bool, "T.where"),
        (lambda x: 1 if x.sum() > 0 else 0, "T.where"),
        (lambda x: max(x[0], x[1]), "T.where"),
        (len, "x.shape"),
        (list, "scan"),
        (lambda x: range(x.shape[0]), "scan"),
        (lambda x: np.arange(3)[x.argmax()], "as_tensor|NumPy array"),
        (lambda x: float(x[0]), "symbolic value"),
        (np.asarray, "scanengine.tensor"),
        (np.add.reduce, "scanengine.tensor"),
        (np.median, "scanengine.tensor"),
    ],
)
def test_using_a_variable_as_a_value_says_what_to_do(misuse, words):
    with pytest.raises(TypeError, match=words):
        misuse(T.vector("x"))


def test_numpy_functions_that_have_a_namesake_build_graphs():
    def expression(x):
        return [np.tanh(x), np.sum(x, axis=0), np.concatenate([x, x]), np.ones(2) - x, np.ones(2) < x]

    assert_same(run(expression, np.eye(2)), expression(np.eye(2)))


def test_a_constant_is_a_copy():
    array = np.arange(3)
    x = T.constant(array)
    array[0] = 9
    assert x.eval().tolist() == [0, 1, 2]


def test_a_shared_variable_owns_its_value():
    array = np.zeros(2)
    w = se.shared(array)
    array[0] = w.get_value()[1] = 1
    assert w.get_value().tolist() == [0, 0]


def test_an_update_may_resize_a_dim_that_was_freed(device):
    log, row = se.shared(np.zeros((0, 2), "int64"), shape=(None, 2)), T.lvector()
    append = se.function([row], updates={log: T.concatenate([log, row[None]])})
    for at in range(3):
        append([at, -at])
    assert log.get_value().tolist() == [[0, 0], [1, -1], [2, -2]]
    with pytest.raises(se.ShapeError):
        se.function([], updates={log: log[:, :1]})


def test_a_shared_variable_keeps_its_dtype_and_declared_shape():
    assert [se.shared(x).dtype for x in (1, 0.5, [0.5], np.float64(0.5))] == [
        "int64",
        "float32",
        "float32",
        "float64",
    ]
    w = se.shared(np.zeros((2, 3), "float32"), "w", shape=(None, 3))
    w.set_value(np.ones((5, 3), "float32"))
    assert w.sum().eval() == 15
    with pytest.raises(se.ShapeError):
        w.set_value(np.ones((2, 4), "float32"))
    with pytest.raises(TypeError, match="float64"):
        w.set_value(np.ones((2, 3)))


def test_an_input_of_fixed_rank_may_declare_its_dims():
    assert repr(T.matrix("m", shape=("T", 3))) == "<m: float32, shape ('T', 3)>"
    with pytest.raises(ValueError, match="the shape of a vector has 1 dim"):
        T.vector(shape=(2, 3))


def test_a_range_serves_as_a_list_of_axes():
    x = T.tensor(shape=(2, 3))
    assert x.dimshuffle(range(1, -1, -1)).shape == (3, 2)
    assert x.transpose(range(1, -1, -1)).shape == (3, 2)
