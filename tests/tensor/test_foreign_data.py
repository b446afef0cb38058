"""Masked arrays and pandas' objects, wherever an array may be given."""

import operator

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_same


def test_masked_values_are_not_read_as_data(device):
    mean = se.jit(lambda x: x.mean())
    assert mean(np.float64([1, 3])) == 2  # so that there is a trace to be found
    with pytest.raises(TypeError, match=r"argument `x` has masked elements.*filled"):
        mean(np.ma.masked_equal([1.0, -9999.0, 3.0], -9999.0))


class Stored:
    """Like a variable of a netCDF file."""

    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def as_argument(data, ndim=1):
    x = T.tensor("x", shape=(None,) * ndim, dtype="float64")
    return se.function([x], x, allow_input_downcast=True)(data)


def as_new_value(data):
    variable = se.shared(np.zeros(3))
    variable.set_value(data)
    return variable.get_value()


DOORS = {
    "argument": as_argument,
    "argument in a list": lambda m: as_argument([[m]], 3)[0, 0],
    "argument that converts": lambda m: as_argument(Stored(m)),
    "its elements": lambda m: as_argument(list(m)),
    "jit nest": lambda m: se.jit(lambda nest: nest["a"][0])({"a": [m]}),
    "jit result": lambda m: se.jit(lambda: m)(),
    "constant": lambda m: T.constant(m).eval(),
    "constant with a dtype": lambda m: T.asarray([m], "float64")[0].eval(),
    "right operand": lambda m: (T.zeros(3) + m).eval(),
    "left operand": lambda m: T.add(m, T.zeros(3)).eval(),
    "operand in a list": lambda m: (T.zeros(3) + [m])[0].eval(),  # noqa: RUF005
    "ufunc": lambda m: np.maximum(m, T.zeros(3)).eval(),
    "stack": lambda m: T.stack([m, T.zeros(3)])[0].eval(),
    "written": lambda m: T.set_subtensor(T.zeros(3)[:], m).eval(),
    "shared": lambda m: se.shared(m).get_value(),
    "shared list": lambda m: se.shared([m]).get_value()[0],
    "set_value": as_new_value,
    "sequence": lambda m: se.map(lambda x_t: x_t, [m])[0].eval(),
    "state": lambda m: se.recur(lambda h, _: (h, None), m, length=1)[0].eval(),
    "non-sequence": lambda m: se.scan(lambda w: w, non_sequences=[m], n_steps=1)[0][0].eval(),
    "index": lambda m: T.arange(3)[m].eval(),
    "index in a list": lambda m: T.arange(3)[[m]][0].eval(),
    "mask": lambda m: T.as_tensor([2, 0, 1])[m >= 0].eval(),
    "take": lambda m: T.take(T.arange(3), m).eval(),
    "size": lambda m: [T.zeros(m[at : at + 1].reshape(())).size.eval() for at in range(3)],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("door", DOORS.values(), ids=DOORS)
def test_a_masked_array_is_data_only_if_nothing_is_masked(door, device):
    for nothing in (np.ma.nomask, [False] * 3):
        assert_array_equal(door(np.ma.array([2, 0, 1], mask=nothing)), [2, 0, 1])
    with pytest.raises(TypeError, match="has masked elements"):
        door(np.ma.array([2, 0, 1], mask=[False, True, False]))


OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne".split()  # noqa: SIM905


@pytest.mark.parametrize("make", [pd.Series, pd.DataFrame])
def test_pandas_objects_are_operands_on_either_side(make, device):
    x, given = T.lvector("x"), make([3, 1, 2])
    a, b = np.int64([1, 5, 2]), np.asarray(given)
    functions = [*(getattr(operator, name) for name in OPERATORS), np.subtract, lambda *xs: divmod(*xs)[1]]
    got = se.function([x], [y for f in functions for y in (f(x, given), f(given, x))] + [x @ given])(a)
    assert_same(got, [y for f in functions for y in (f(a, b), f(b, a))] + [a @ b])


def test_a_series_cannot_leave_its_product_to_a_variable_and_the_error_says_what_to_write():
    series, x = pd.Series([1.0, 2.0]), T.as_tensor(np.float64([3, 4]))
    with pytest.raises(TypeError, match=r"T\.matmul\(series, x\)"):
        series @ x
    assert T.matmul(series, x).eval() == 11


COLUMNS = {
    "datetime64": pd.to_datetime(["2020-01-01", "2020-01-02"]),
    "Int64": pd.array([1, None], dtype="Int64"),
    "Float64": pd.array([1, 2], dtype="Float64"),
    "category": pd.Categorical(["a", "b"]),
    "bool": [True, False],
}
TAKERS = {
    "function": lambda table: as_argument(table, 2),
    "jit": lambda table: se.jit(lambda x: x)(table),
    "jit nest": lambda table: se.jit(lambda nest: nest["a"])({"a": table}),
    "operand": lambda table: (table + T.zeros(())).eval(),
    "shared": lambda table: se.shared(table).get_value(),
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
@pytest.mark.parametrize("dtype", COLUMNS)
def test_a_column_that_is_no_plain_numbers_is_named(dtype, take):
    table = pd.DataFrame({"price": [1.5, 2.5], "count": [1, 2], "odd": COLUMNS[dtype]})
    with pytest.raises(TypeError, match=f"column 'odd' is {dtype}") as caught:
        take(table)
    assert "price" not in str(caught.value)
    assert_array_equal(take(table.drop(columns="odd")), [[1.5, 1], [2.5, 2]])


def test_a_column_is_named_when_it_is_alone_or_a_dtype_is_asked_for():
    table = pd.DataFrame({"price": [1.5, 2.5], "day": COLUMNS["datetime64"]})
    for take in (
        lambda: as_argument(table["day"]),
        lambda: T.zeros(2) - table["day"],
        lambda: T.asarray(table, "float32"),
    ):
        with pytest.raises(TypeError, match="column 'day' is datetime64"):
            take()
