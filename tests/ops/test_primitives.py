"""Every primitive and scalar function has a meaning, a gradient, and code for each device."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.graph.walk import ancestors
from scanengine.ops.catalogue import all_ops
from scanengine.ops.control import Guard
from scanengine.ops.elementwise import elementwise
from scanengine.ops.scalar_functions import FUNCTIONS

INTEGER_ONLY = {"and", "or", "xor", "invert", "left_shift", "right_shift"}
ALSO_FOR_INTEGERS = """add subtract multiply negative floor_divide remainder power absolute sign
maximum minimum floor ceil trunc equal not_equal less less_equal"""
FLOATS = [0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3, 1e-3, 7, 100, -100, np.inf, -np.inf, np.nan]


def test_one_program_with_every_primitive_and_its_gradient_matches_the_reference(compiled_device):
    x, at = T.matrix("x", "float64"), T.vector("at", "int64")
    y = T.concatenate([x @ np.arange(6.0).reshape(3, 2), x.T.reshape((-1, 3))[::-1]], axis=1)
    y = T.set_subtensor(T.inc_subtensor(y[at], y[at] ** 2)[1:, 0], T.arange(x.shape[0] - 1))
    y = T.set_subtensor(y[at], T.cos(y[at]))
    y = se.grad_clip(y, -9, 9).cumsum(0) * se.disconnected_grad(y) + x.shape[0] + T.ones_like(y)
    y, square = se.associative_scan(T.add, y), x.T @ x
    y = (
        se.distributed.all_sum(y)
        + T.linalg.inv(T.linalg.cholesky(square)).sum()
        + T.linalg.slogdet(square)[1]
    )
    y = y + T.searchsorted(T.sort(x[0]), T.top_k(y, 1).values)
    states, _ = se.scan(lambda row, h: se.ifelse(row[0] > 0, T.sin(h), h) + row, [y], [y[y[0].argmax() % 2]])
    outputs = [states, se.grad(se.distributed.joined(T.tanh(states / 100).sum(), [x]), x)]
    used = {type(node.op) for node in ancestors([each._value for each in outputs], bodies=True)}
    assert set(all_ops()) - used == {Guard}  # which the index from argmax brings in later

    arguments = np.random.default_rng(0).normal(size=(4, 3)), [1, 1, -1]
    expected = se.function([x, at], outputs, device="reference")(*arguments)
    for got, wanted in zip(se.function([x, at], outputs)(*arguments), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-10)


def rows_for(dtype):
    kind = np.dtype(dtype).kind
    for name, row in FUNCTIONS.items():
        is_integral = name in INTEGER_ONLY or name in ALSO_FOR_INTEGERS.split()
        if name not in ("cast", "where") and (name not in INTEGER_ONLY if kind == "f" else is_integral):
            yield name, row.arity


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "uint16", "int32", "int64", "uint64"]
)
def test_every_scalar_function_matches_numpy_at_the_edges(compiled_device, dtype):
    if dtype.startswith("float"):
        numbers = np.array(FLOATS, dtype)
    else:
        limits = np.iinfo(dtype)
        ordinary = np.array([0, 1, 2, 3, 7, 64, -1, -2, -7]).astype(dtype)
        numbers = np.concatenate([ordinary, np.array([limits.min, limits.max], dtype)])
    inputs = [T.vector(dtype=dtype), T.vector(dtype=dtype)]
    a, b = inputs[0], T.specify_shape(inputs[1], inputs[0].shape)
    rows = dict(rows_for(dtype))
    outputs = [
        T.TensorVariable(elementwise(name, *[a._value, b._value][:arity])) for name, arity in rows.items()
    ]
    arguments = [grid.ravel() for grid in np.meshgrid(numbers, numbers)]
    expected = se.function(inputs, outputs, device="reference")(*arguments)
    for name, got, wanted in zip(rows, se.function(inputs, outputs)(*arguments), expected, strict=True):
        if wanted.dtype.kind == "f":
            precision = np.finfo(dtype)
            np.testing.assert_allclose(got, wanted, rtol=6 * precision.eps, atol=precision.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)
