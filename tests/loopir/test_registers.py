import numpy as np
import pytest

from scanengine.loopir import ir
from scanengine.loopir.builder import call, number
from scanengine.loopir.registers import keep_in_registers, strips_of
from tests.loopir.handmade import FLOAT, after, buffer, copy, entry, every, loop, run


def test_strips_are_whole_vectors_and_then_narrower_ones():
    assert strips_of(23, 8) == [(0, 8), (8, 8), (16, 4), (20, 2), (22, 1)]
    assert strips_of(3, 8) == [(0, 2), (2, 1)]


@pytest.mark.parametrize(
    ("dtype", "count", "widths"),
    [("float64", 4, {4}), ("float64", 13, {4, 1}), ("float32", 7, {4, 1}), ("float32", 102, {8, 4, 1})],
)
def test_a_sum_of_known_length_is_kept_in_vector_variables(dtype, count, widths):
    source, result, total = buffer(count, dtype=dtype), buffer(1, dtype=dtype), ir.Var(np.dtype(dtype))
    terms = loop(
        count,
        lambda at: [ir.Set(total, call("add", total, ir.Load(source, at)))],
        is_vector=True,
        reductions=(ir.Reduction("sum", total),),
    )
    function = after(
        keep_in_registers, entry(ir.Let(total, ir.Load(result, 0)), terms, ir.Store(result, 0, total))
    )
    assert all(not each.reductions for each in every(ir.For, function))
    assert {each.var.lanes for each in every(ir.Set, function)} == widths | {1}
    run(function, arrays := {source: np.arange(count, dtype=dtype), result: np.ones(1, dtype)})
    assert arrays[result][0] == 1 + sum(range(count))


def columns_combined(function_name, rows, columns, *, also=lambda tile, row: []):
    """Combines the rows of a ramp in a tile. Returns the result, and whether each row stores the tile."""
    source, result, tile = buffer(rows, columns), buffer(columns), buffer(columns)

    def one_row(row):
        def one_column(at):
            term = ir.Load(source, row * columns + at)
            return [ir.Store(tile, at, call(function_name, ir.Load(tile, at), term))]

        return [*also(tile, row), loop(columns, one_column, is_vector=True)]

    clearing = loop(columns, lambda at: [ir.Store(tile, at, number(0, FLOAT))], is_vector=True)
    written = entry(ir.Alloc(tile), clearing, loop(rows, one_row), copy(tile, result, columns))
    function = after(keep_in_registers, written)
    run(function, arrays := {source: np.arange(float(rows * columns)), result: np.empty(columns)})
    [steps] = [each for each in function.body if isinstance(each, ir.For) and each.stop == rows]
    is_stored = any(each.buffer is tile for each in every(ir.Store, entry(steps)))
    return arrays[result], is_stored


@pytest.mark.parametrize("columns", [2, 4, 7, 12])
def test_a_tile_of_sums_is_stored_only_after_its_last_term(columns):
    got, is_stored_in_the_loop = columns_combined("add", 9, columns)
    np.testing.assert_array_equal(got, np.arange(9 * columns).reshape(9, columns).sum(0))
    assert not is_stored_in_the_loop


def test_a_tile_that_the_loop_also_uses_otherwise_stays_in_memory():
    def restart(tile, row):
        return [ir.Store(tile, 0, number(0, FLOAT))]

    got, is_stored_in_the_loop = columns_combined("add", 9, 4, also=restart)
    np.testing.assert_array_equal(got, [32, *np.arange(36).reshape(9, 4).sum(0)[1:]])
    assert is_stored_in_the_loop


def test_a_tile_of_maxima_is_not_taken_for_sums():
    np.testing.assert_array_equal(columns_combined("maximum", 9, 7)[0], np.arange(56, 63))
