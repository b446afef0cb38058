import pytest

from scanengine.loopir import ir
from scanengine.loopir.unroll import unroll
from scanengine.lowering.views import Variable
from tests.loopir.handmade import after, buffer, copy, entry, lines, loop

A, B, N = buffer(4096), buffer(4096), Variable().size


def test_short_nested_loops_become_constant_indices():
    transpose = loop(2, lambda i: [loop(2, lambda j: [ir.Store(B, 2 * j + i, ir.Load(A, 2 * i + j))])])
    assert lines(after(unroll, entry(transpose))) == [
        "b1[0] <- b0[0]",
        "b1[2] <- b0[1]",
        "b1[1] <- b0[2]",
        "b1[3] <- b0[3]",
    ]


def test_each_copy_of_a_body_declares_its_own_variables():
    x = ir.Var(A.dtype)
    twice = loop(2, lambda at: [ir.Let(x, ir.Load(A, at)), ir.Store(B, at, x)])
    assert lines(after(unroll, entry(twice))) == ["v0 = b0[0]", "b1[0] <- v0", "v1 = b0[1]", "b1[1] <- v1"]


def test_a_loop_of_one_iteration_goes_whatever_it_holds_and_one_of_none_leaves_nothing():
    function = entry(loop(1, lambda _: [copy(A, B, 4096)]), copy(B, A, 0))
    assert lines(after(unroll, function)) == ["for i0 in 0 .. 4096:", "  b1[i0] <- b0[i0]"]


@pytest.mark.parametrize(
    "kept",
    [copy(A, B, 4096), copy(A, B, N), copy(A, B, 2, until=N), copy(A, B, 64, is_vector=True)],
    ids=["long", "of unknown length", "that may stop", "that fills vectors"],
)
def test_a_loop_stays(kept):
    assert after(unroll, entry(kept)).body == (kept,)
