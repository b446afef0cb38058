from dataclasses import replace

import numpy as np

from scanengine.graph.sizes import less
from scanengine.loopir import ir
from scanengine.loopir.builder import call
from scanengine.loopir.promote import promote
from scanengine.loopir.walk import free_in
from scanengine.lowering.views import Variable
from tests.loopir.handmade import after, buffer, entry, every, loop, run

STATE, RATE, SCRATCH, SEQUENCE = buffer(1), buffer(1), buffer(1), buffer(100_000)


def smoothing(last=lambda at: [], **fields):
    """``state = state * rate + sequence[t]``, by way of a scratch array."""

    def step(at):
        yield ir.Store(SCRATCH, 0, call("multiply", ir.Load(STATE, 0), ir.Load(RATE, 0)))
        yield ir.Store(STATE, 0, call("add", ir.Load(SCRATCH, 0), ir.Load(SEQUENCE, at)))
        yield from last(at)

    return entry(loop(20, step), scratch=frozenset([SCRATCH]), **fields)


def final_state(function):
    arrays = {STATE: np.ones(1), RATE: np.full(1, 2.0), SEQUENCE: np.ones(100_000)}
    run(function, arrays)
    return arrays[STATE][0]


def test_the_steps_touch_no_memory_outside_but_the_sequence():
    promoted = after(promote, smoothing())
    [steps] = [each for each in every(ir.For, promoted) if each.stop == 20]
    assert set(free_in(entry(steps))) & set(free_in(promoted)) == {SEQUENCE}
    assert final_state(promoted) == 2**21 - 1


def test_scratch_is_never_copied_and_only_what_is_written_is_copied_out():
    promoted = after(promote, smoothing())
    assert set(free_in(promoted)) == {STATE, RATE, SEQUENCE}
    assert [store.buffer for store in every(ir.Store, entry(*promoted.epilogue))] == [STATE]


def test_the_state_is_copied_out_after_an_early_exit():
    promoted = after(promote, smoothing(lambda at: [ir.If(less(1, at), (ir.Exit(0),))]))
    assert final_state(promoted) == 2**4 - 1


def test_a_thread_does_not_copy_out_all_of_a_state_that_other_threads_write():
    state = buffer(2)
    function = entry(scratch=frozenset(), private=True)
    own = ir.Store(state, function.given[2].size, ir.Load(SEQUENCE, 0))
    promoted = after(promote, replace(function, body=(own,)))
    assert every(ir.Store, entry(*promoted.body, *promoted.epilogue)) == [own]


def test_scratch_that_is_large_or_of_unknown_size_stays_off_the_stack():
    large, unknown = buffer(1_000_000), buffer(Variable().size)
    function = entry(ir.Store(large, 0, ir.Load(unknown, 0)), scratch=frozenset([large, unknown]))
    assert every(ir.Alloc, after(promote, function)) == []
