"""The C entry point. Python holds the GIL throughout each call here, so taking it would hang."""

import ctypes
import faulthandler
import gc
import subprocess
from pathlib import Path

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.perform import Ending
from scanengine.runtime.entry import entry_point
from tests.numeric import draw


def addresses(arrays):
    return np.array([array.ctypes.data for array in arrays], "int64")


@pytest.fixture(scope="module")
def from_c(tmp_path_factory):
    """Calls an entry on one thread for each list of arguments. Gives each thread's ending and results."""
    path = tmp_path_factory.mktemp("callers") / "callers.so"
    source = Path(__file__).with_name("callers.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-pthread", source, "-o", path], check=True)
    library = ctypes.PyDLL(str(path))

    def call(entry, *threads, calls=1):
        results = [[np.full(shape, 77, dtype) for dtype, shape in entry.results] for _ in threads]
        tables = [(addresses(given), addresses(out)) for given, out in zip(threads, results, strict=True)]
        jobs = np.array([[entry.function, entry.handle, *addresses(pair), calls, 0] for pair in tables])
        faulthandler.dump_traceback_later(120, exit=True, file=2)
        library.run_at_once(ctypes.c_void_p(jobs.ctypes.data), len(threads))
        faulthandler.cancel_dump_traceback_later()
        return list(zip(jobs[:, -1], results, strict=True))

    return call


def rnn(device="cpu"):
    """Its products go to the BLAS and to packed tiles, and the pool shares them."""
    x, w, u = (
        T.tensor("x", shape=("T", "B", "H"), dtype="float64"),
        *(T.matrix(dtype="float64") for _ in "wu"),
    )
    hs = se.recur(lambda h, x_t: (T.tanh(x_t @ w / 8 + h @ u / 8),) * 2, T.zeros_like(x[0]), x)[1]
    cost = (hs * hs).sum()
    return se.function([x, w, u], [cost, hs, *se.grad(cost, [w, u])], device=device)


@pytest.mark.parametrize(("threads", "calls"), [(1, 1), (2, 60), (70, 2)])
def test_threads_that_call_at_once_each_get_their_own_results(from_c, threads, calls):
    """Sixty calls last for several of the intervals at which a call from Python looks for Ctrl-C."""
    arguments = [draw(seed, (50, 16, 64), (64, 64), (64, 64)) for seed in range(threads)]
    with se.config.change(threads=2):
        entry, oracle = entry_point(rnn(), *arguments[0]), rnn("reference")
    gc.collect()  # of the function
    for given, (ending, results) in zip(arguments, from_c(entry, *arguments, calls=calls), strict=True):
        assert ending == Ending.COMPLETED
        for got, expected in zip(results, oracle(*given), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-7, atol=1e-9)


def test_a_long_loop_never_looks_for_ctrl_c(from_c):
    n = T.scalar(dtype="int64")
    steps = se.scan(lambda h: T.cos(h), outputs_info=[np.float64(0)], n_steps=n)[0]
    count = np.array(20_000_000)
    [(ending, [root])] = from_c(entry_point(se.function([n], steps[-1]), count), [count])
    assert (ending, np.cos(root)) == (Ending.COMPLETED, pytest.approx(root))


def test_a_buffer_that_grows_keeps_its_contents(from_c):
    limit = T.scalar(dtype="float64")
    counts = se.scan(
        lambda h: (h + 1, se.until(h + 1 >= limit)), outputs_info=[np.float64(0)], n_steps=10**9
    )[0]
    entry = entry_point(se.function([limit], (counts * counts[::-1]).sum()), 1.0)
    for last in (3, 5000, 7):
        expected = np.arange(1, last + 1) @ np.arange(last, 0, -1)
        assert from_c(entry, [np.array(float(last))]) == [(Ending.COMPLETED, [expected])]


def test_a_guard_in_a_loop_writes_no_result_and_spoils_no_later_call(from_c):
    table, jumps = T.vector(dtype="float64"), T.vector(dtype="float64")
    total, _ = se.recur(lambda h, x: (h + table[(h + x).astype("int64")], ()), np.float64(0), jumps)
    f, values = se.function([table, jumps], total), np.array([1.0, 10, 100])
    good, bad = np.array([0.0, 1]), np.array([0.0, 2])
    entry = entry_point(f, values, good)
    assert from_c(entry, [values, bad]) == [(Ending.GUARD_FIRED, [77])]
    assert from_c(entry, [values, good]) == [(Ending.COMPLETED, [101])]
    with pytest.raises(se.ShapeError):
        f(values, bad)


def test_the_preflight_runs_too(from_c):
    table, places = T.vector(dtype="float64"), T.vector(dtype="int64")
    f, values = se.function([table, places], table[places].sum()), np.array([1.0, 10, 100])
    entry = entry_point(f, values, [0, 0])
    found = from_c(entry, [values, np.array([1, 3])], [values, np.array([1, 2])])
    assert found == [(Ending.GUARD_FIRED, [77]), (Ending.COMPLETED, [110])]


def test_memory_that_cannot_be_had_is_an_ending(from_c):
    n = T.scalar(dtype="int64")
    sums = T.cumsum(T.arange(n) * 1.0)
    entry = entry_point(se.function([n], (sums * sums[::-1]).sum()), 3)
    assert from_c(entry, [np.array(2**58)]) == [(Ending.OUT_OF_MEMORY, [77])]
    assert from_c(entry, [np.array(3)]) == [(Ending.COMPLETED, [1])]


def test_entries_for_two_shapes_of_one_function_do_not_mix(from_c):
    x = T.vector(dtype="float32")
    f = se.function([x], se.recur(lambda h, x_t: (h + x_t,) * 2, x.sum() * 0, x)[1])
    entries = {n: entry_point(f, np.ones(n, "f")) for n in (0, 3, 9)}
    for n, entry in entries.items():
        assert entry.arguments == entry.results == [(np.float32, (n,))]
        assert from_c(entry, [np.ones(n, "f")])[0][1][0].tolist() == list(range(1, n + 1))


def test_what_c_could_not_call_is_refused():
    n = T.scalar(dtype="int64")
    with pytest.raises(ValueError, match="the shape of result 1 depends on values"):
        entry_point(se.function([n], [n + 1, T.arange(n)]), 3)
    with pytest.raises(ValueError, match="it uses shared variables"):
        entry_point(se.function([n], n + se.shared(1)), 3)
    with pytest.raises(ValueError, match="make it with device='cpu'"):
        entry_point(se.function([n], n + 1, device="reference"), 3)
