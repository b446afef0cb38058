import subprocess
import sys
import textwrap

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T


def test_buffers_that_are_never_alive_together_share_memory():
    x = y = T.matrix("x")
    for _ in range(12):
        y = T.tanh(y @ x)
    f, data = se.function([x], y), np.eye(64, dtype="f")
    f(data)
    assert f.stats.peak_bytes <= 3 * data.nbytes


def test_a_result_that_is_kept_is_never_written_again(compiled_device):
    x, total = T.vector("x"), se.shared(np.zeros(3, "f"))
    f = se.function([x], [x + 1, x, total + x], updates={total: total + x})
    kept = [[result[1:] for result in f(np.full(3, n, "f"))] for n in range(6)]
    assert [[part[0] for part in results] for results in kept] == [
        [n + 1, n, n * (n + 1) / 2] for n in range(6)
    ]


def test_swapped_and_aliased_states_read_their_old_values(compiled_device):
    a, b = T.vector("a"), T.vector("b")
    (xs, ys), _ = se.scan(lambda x, y: (y[::-1], T.inc_subtensor(x[0], 1)), outputs_info=[a, b], n_steps=3)
    f = se.function([a, b], [xs[-1], ys[-1]])
    for size in (3, 100):  # in registers, and in memory
        x, y = first, second = np.arange(size, dtype="f"), -np.arange(size, dtype="f")
        for _ in range(3):
            x, y = y[::-1], x + (np.arange(size) == 0)
        np.testing.assert_array_equal(f(first, second), [x, y])


@pytest.mark.parametrize("size", [2**24, 2**31, 2**62])
def test_memory_that_cannot_be_had_names_its_origin_and_leaves_the_function_whole(size):
    n = T.scalar("n", "int64")
    f = se.function([n], T.ones((n, n)).cumsum(0)[-1, -1])
    with pytest.raises(MemoryError, match=r"test_memory\.py"):
        f(size)
    assert f(3) == 3


TOO_LARGE = {
    "arange": lambda x, n: T.arange(n),
    "eye": lambda x, n: T.eye(n),
    "tile": lambda x, n: T.tile(x, n),
    "repeat": lambda x, n: T.repeat(x, n),
    "pad": lambda x, n: T.pad(x, n),
    "broadcast": lambda x, n: T.broadcast_to(x, (n, n, 4)),
    "concatenate": lambda x, n: T.concatenate([T.ones(n)] * 4 + [x]),
}


@pytest.mark.parametrize("kind", TOO_LARGE)
@pytest.mark.parametrize("is_known", [False, True], ids=["argument", "constant"])
@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_size_that_overflows_is_a_memory_error_with_its_origin(kind, is_known, device):
    x, n = T.vector("x"), T.scalar("n", "int64")
    result = TOO_LARGE[kind](x, 2**62 if is_known else n)
    f = se.function([x, n], result, on_unused_input="ignore", device=device)
    with pytest.raises(MemoryError, match=rf"test_memory\.py:{TOO_LARGE[kind].__code__.co_firstlineno}\b"):
        f(np.ones(4, "f"), 2**62)


def test_a_history_that_is_too_long_is_refused_before_the_first_step(device):
    x, n = T.vector("x"), T.scalar("n", "int64")
    f = se.function([x, n], se.scan(lambda h: h + 1, outputs_info=[x], n_steps=n)[0])
    for steps in (2**50, 2**63 - 1):
        with pytest.raises(MemoryError, match=r"test_memory\.py"):
            f([0, 0], steps)
    assert f([0, 0], 2).tolist() == [[1, 1], [2, 2]]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_memory_cap_gives_a_memory_error_with_its_origin():
    script = """
        import resource, scanengine as se, scanengine.tensor as T
        n = T.scalar("n", "int64")
        whole = T.ones(n).cumsum()[-1]
        grown = se.scan(lambda h: (h + 1, se.until(h[0] + 1 >= n)), None, [T.zeros(9999)], n_steps=2**40)[0]
        functions = [
            se.function([n], result, device=device)
            for result in (whole, grown.cumsum(1)[:, 0].max())
            for device in ("cpu", "reference")
        ]
        for f in functions:
            f(2)
        cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (64 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for f in functions:
            try:
                f(2**30)
            except MemoryError as error:
                print(*(line for line in (4, 5) if f"--> <string>:{line}" in str(error)), end=" ")
            print(f(5))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "4 5.0\n" * 2 + "5 5.0\n" * 2, done.stderr


def test_an_array_past_two_billion_elements_is_indexed_correctly():
    data = np.zeros((2**16 + 1, 2**15), "uint8")  # its pages are never touched, so it takes no memory
    data[-1, -2:] = 7, 9
    x, at = T.matrix("x", "uint8"), T.vector("at", "int64")
    gathered, last = se.function([x, at], [x.ravel()[at], x[-1].sum()])(data, [data.size - 2, -1, 0])
    assert (gathered.tolist(), last) == ([7, 9, 0], 16)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integer_division_that_would_trap_gives_what_numpy_does(device, dtype):
    limits = np.iinfo(dtype)
    a, b = np.repeat(np.array([limits.min, limits.max, 0], dtype), 2), np.tile([0, -1], 3).astype(dtype)
    x, y = T.vector("x", dtype), T.vector("y", dtype)
    results = se.function([x, y], [x // y, x % y, x // 0, T.constant(a) // T.constant(b)])(a, b)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(results, [a // b, a % b, a // 0, a // b])


def test_a_size_that_is_divided_by_zero_is_zero(device):
    x, n = T.vector("x"), T.scalar("n", "int64")
    sums, _ = se.scan(lambda k: x[: 3 // k].sum(), [T.arange(3)])
    results = se.function([x, n], [x[: x.shape[0] // n], x[: x.shape[0] % n], sums])([1, 2, 4], 0)
    assert [each.tolist() for each in results] == [[], [], [0, 7, 1]]
