import numpy as np

from scanengine.cpu.printer import as_c
from scanengine.loopir import ir
from scanengine.loopir.builder import Builder, call
from scanengine.loopir.outline import outline
from scanengine.loopir.walk import free_in
from tests.loopir.handmade import after, buffer, copy, entry, every, lines, run

ROWS, WIDTH = 60, 4
A, B = buffer(ROWS, WIDTH), buffer(ROWS, WIDTH)


def sines(row, depth):
    """A kernel on one row."""
    out = Builder()
    with out.group(), out.loop(0, WIDTH, is_vector=True) as at:
        value = ir.Load(A, WIDTH * row + at)
        for _ in range(depth):
            value = out.let(call("sin", value))
        out.emit(ir.Store(B, WIDTH * row + at, value))
    return out.finish()[0]


def test_a_short_function_keeps_its_kernels_inline():
    assert lines(after(outline, entry(ir.Group((copy(A, B, 9),))))) == [
        "for i0 in 0 .. 9:",
        "  b1[i0] <- b0[i0]",
    ]


def test_a_long_function_calls_its_costly_kernels_and_equal_ones_print_alike():
    outlined = after(outline, entry(sines(0, 0), *(sines(row, 30) for row in range(1, ROWS))))
    calls = every(ir.Call, outlined)
    assert isinstance(outlined.body[0], ir.For)
    assert len(calls) > ROWS // 2
    assert len({as_c(each.callee) for each in calls}) == 1

    wanted = np.linspace(0, 1, ROWS * WIDTH)
    run(outlined, arrays := {A: wanted.copy(), B: np.zeros(ROWS * WIDTH)})
    for _ in range(30):
        wanted[WIDTH:] = np.sin(wanted[WIDTH:])
    np.testing.assert_allclose(arrays[B], wanted)


def test_what_threads_run_becomes_a_task_that_is_handed_what_it_uses():
    out = Builder()
    offset = out.let(ir.Index(5))
    with out.parallel(10**6, ir.Grain(1, 10**9)) as (part, _):
        out.emit(ir.Store(B, part, ir.Load(A, part + offset.size)))
    outlined = after(outline, entry(*out.finish()))
    [spawn] = every(ir.Spawn, outlined)
    assert every(ir.Parallel, outlined) == []
    assert set(free_in(spawn.task)) == {A, B, offset}

    run(outlined, arrays := {A: np.arange(9.0), B: np.zeros(3), ir.REGISTERS: np.zeros(0, int)})
    assert arrays[B].tolist() == [5, 6, 0]
