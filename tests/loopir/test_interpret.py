import numpy as np
import pytest

import scanengine as se
from scanengine.graph.dtypes import BOOL
from scanengine.graph.sizes import less
from scanengine.loopir import ir
from scanengine.loopir.builder import call, number
from scanengine.loopir.checked_memory import OutOfBounds
from scanengine.lowering.views import Variable
from tests.loopir.handmade import FLOAT, buffer, copy, entry, every, loop, run
from tests.loopir.interpreted import interpreting

A, B = buffer(4), buffer(4)


def arrays():
    return {A: np.arange(4.0), B: np.zeros(4), ir.REGISTERS: np.zeros(1, int)}


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (ir.Store(B, 0, ir.Load(A, 4)), "read of element 4 of an array of 4"),
        (ir.Store(B, 0, ir.Load(A, -1)), "read of element -1"),
        (ir.Store(B, 4, ir.Load(A, 0)), "write of element 4"),
        (ir.Store(B, -1, ir.Load(A, 0)), "write of element -1"),
    ],
)
def test_an_access_out_of_bounds_is_refused(statement, message):
    with pytest.raises(OutOfBounds, match=message):
        run(entry(statement), arrays())


@pytest.mark.parametrize(("a_offset", "c_offset", "message"), [(1, 0, "read"), (0, 1, "write")])
def test_a_routine_stays_in_bounds_too(a_offset, c_offset, message):
    head = (ir.Address(ir.REGISTERS, 0), ir.Routine("blas", FLOAT), 8, 2, 2, 2)
    matrices = (ir.Address(A, a_offset), 2, 0, ir.Address(A, 0), 2, 1, ir.Address(B, c_offset), 2)
    with pytest.raises(OutOfBounds, match=f"{message} of element 4"):
        run(entry(ir.Call(ir.GEMM, (*head, *matrices))), arrays())


def test_where_reads_only_the_side_that_it_picks():
    def guarded(at):
        return [
            ir.Store(B, at, call("where", ir.Index(less(at, 2), BOOL), ir.Load(A, at + 2), number(7, FLOAT)))
        ]

    run(entry(loop(4, guarded)), given := arrays())
    assert given[B].tolist() == [2, 3, 7, 7]


def test_a_read_of_what_was_never_written_gives_nan():
    local = buffer(4)
    run(entry(ir.Alloc(local), copy(A, local, 3), copy(local, B, 4)), given := arrays())
    np.testing.assert_array_equal(given[B], [0, 1, 2, np.nan])


@pytest.mark.parametrize(("is_vector", "result"), [(False, [0, 0, 0, 0]), (True, [0, 0, 1, 2])])
def test_a_vector_loop_whose_iterations_depend_on_each_other_shows_it(is_vector, result):
    shift = loop(3, lambda at: [ir.Store(A, at + 1, ir.Load(A, at))], is_vector=is_vector)
    run(entry(shift), given := arrays())
    assert given[A].tolist() == result


def test_an_exit_runs_the_epilogue_and_hands_back_the_variables():
    count = Variable()
    steps = loop(9, lambda at: [ir.Set(count, ir.Index(at + 1)), ir.If(less(1, at), (ir.Exit(5),))])
    status = run(entry(steps, epilogue=(copy(A, B, 4),)), given := arrays(), integers := {count: 0})
    assert (status, integers[count], given[B].tolist()) == (5, 3, [0, 1, 2, 3])


@pytest.mark.parametrize("threads", [1, 3])
def test_the_routines_multiply_as_numpy_does(threads):
    def model(h, u):
        return se.recur(lambda h, _: (h @ u.T, None), h @ u, length=2)[0]

    h, u = (np.random.default_rng(0).integers(-2, 3, (rows, 70)).astype("float64") for rows in (16, 70))
    with interpreting() as entries, se.config.change(threads=threads):
        np.testing.assert_array_equal(se.jit(model)(h, u), h @ u @ u.T @ u.T)
    calls = (call for function in entries for call in every(ir.Call, function))
    assert {"pack", "product"} <= {x.callee.name for x in calls if isinstance(x.callee, ir.Routine)}


def test_a_guard_in_a_loop_reports_its_facts():
    def model(table, x):
        return se.recur(lambda h, _: (h + table[h.astype("int64")], None), x, length=9)[0]

    with interpreting(), pytest.raises(se.ShapeError, match="index 6"):
        se.jit(model)(np.full(5, 2.0), np.zeros(()))
