"""Calls from several threads act on shared variables as if they were made one by one."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T

PATIENCE = 60


def repeat_in_threads(calls, times):
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: [call() for _ in range(times)], calls))


class Gate:
    """An argument that holds its call up, after the call has taken its turn."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __array__(self, dtype=None, copy=None):
        self.reached.set()
        assert self.opened.wait(PATIENCE)
        return np.array(1)


@contextlib.contextmanager
def held_up(f):
    gate = Gate()
    with ThreadPoolExecutor(3) as pool:
        call = pool.submit(f, gate)
        assert gate.reached.wait(PATIENCE)
        try:
            yield pool
        finally:
            gate.opened.set()
        call.result()


def test_two_functions_in_two_threads_lose_no_update(device):
    size = 8 if device == "cuda" else 400  # the simulated GPU is slow
    count, x, data = se.shared(0), T.fmatrix("x"), np.ones((size, size), "float32")
    functions = [se.function([x], T.tanh(x).sum(), updates=[(count, count + 1)]) for _ in range(2)]
    for f in functions:
        f(data)
    repeat_in_threads([lambda f=f: f(data) for f in functions], 1000)
    assert count.get_value() == 2002


def test_functions_that_update_in_opposite_orders_do_not_deadlock(device):
    a, b, c = counts = [se.shared(0) for _ in range(3)]
    functions = [se.function([], updates=[(x, x + 1), (y, y + 1)]) for x, y in [(a, b), (b, c), (c, a)]]
    repeat_in_threads(functions, 200)
    assert [count.get_value() for count in counts] == [400] * 3


def test_an_update_that_reads_another_variable_starts_from_its_latest_value(device):
    a, b = se.shared(0), se.shared(0)
    functions = [se.function([], updates={x: T.maximum(a, b) + 1}) for x in (a, b)]
    repeat_in_threads(functions, 500)
    assert max(a.get_value(), b.get_value()) == 1000


def test_two_functions_of_one_stream_never_repeat_a_draw(device):
    stream, drawn = se.RandomStream(0), []
    draw = stream.uniform(dtype="float64")
    functions = [se.function([], draw) for _ in range(2)]
    repeat_in_threads([lambda f=f: drawn.append(float(f())) for f in functions], 300)
    assert len(set(drawn)) == 600


def test_set_value_waits_for_a_call_that_would_overwrite_it():
    total, x = se.shared(0), T.lscalar("x")
    with held_up(se.function([x], updates={total: total + x})) as pool:
        assert not wait([pool.submit(total.set_value, 10)], timeout=0.1).done
    assert total.get_value() == 10


def test_only_calls_that_conflict_wait():
    weight, mine, yours, x = se.shared(2), se.shared(0), se.shared(0), T.lscalar("x")
    first, second = (se.function([x], updates={total: total + weight * x}) for total in (mine, yours))
    with held_up(first) as pool:
        pool.submit(second, 1).result(PATIENCE)
        assert pool.submit(se.function([], mine + yours)).result(PATIENCE) == 2
        assert mine.get_value() == 0
    assert mine.get_value() == 2


def test_ctrl_c_ends_a_wait_and_gives_up_the_turn():
    total, x = se.shared(0), T.lscalar("x")
    f = se.function([x], updates={total: total + x})
    with held_up(f), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        f(10)
    repeat_in_threads([lambda: f(100)], 1)
    assert total.get_value() == 101


def test_a_call_inside_a_turn_does_not_wait_for_those_that_wait_for_it():
    total, x = se.shared(0), T.lscalar("x")
    f = se.function([x], updates={total: total + x})

    class Reentrant:
        def __array__(self, dtype=None, copy=None):
            wait([pool.submit(f, 1)], timeout=0.1)
            total.set_value(10)
            return np.array(100)

    with ThreadPoolExecutor(2) as pool:
        pool.submit(f, Reentrant()).result(PATIENCE)
    assert total.get_value() == 111
