"""Long work is done in rounds, between which signals are handled. benchmarks/interrupts.py times them."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine.loopir import ir
from scanengine.loopir.printer import as_text
from tests.loopir.handmade import every
from tests.loopir.interpreted import interpreting


@contextmanager
def ctrl_c_at_the_third_look():
    """Signals that arrive during one uninterrupted stretch of work are handled only once."""
    looks = []

    def handle(*_):
        if len(looks) == 3:
            return
        looks.append(None)
        if len(looks) == 3:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, handle)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def repeated(step, start, steps):
    return se.recur(lambda h, _: (step(h), None), start, length=steps)[0]


def square(n):
    return T.ones((n, n)) / n.astype("float32")


def pairs(n):
    x = T.arange(n, dtype="float32")
    return T.cos(x[:, None] - x).max()


def pairs_in_rows(h):
    return h + 0 * T.cos(h[:, :, None] - h[:, None, :]).max(2)


def few_rows(n):
    return T.ones((n // 10**5 + 1, 1)) * T.arange(1, n + 1, dtype="float32")


def late_branch(n, steps):
    def step(state):
        count, h = state
        return count + 1, se.ifelse(count < 10**7, h, T.cos(T.arange(10**5, dtype="float32") + h).max())

    return repeated(step, (0, T.ones(())), n * n)[1]


def long_inner_loop(n, steps, start=None):
    return repeated(lambda h: repeated(T.sign, h, n), T.ones(()) if start is None else start, steps)


WORK = {
    "steps": (lambda n, steps: repeated(T.sign, T.ones(()), n), 2**60),
    "nested steps": (lambda n, steps: repeated(lambda h: repeated(T.sign, h, 3), T.ones(()), n), 2**60),
    "one step's inner loop": (long_inner_loop, 2**60),
    "one step's inner loop of inner loops": (
        lambda n, steps: repeated(lambda h: long_inner_loop(n, n, h), T.ones(()), steps),
        2**30,
    ),
    "a branch that turns costly": (late_branch, 4000),
    "growing steps": (lambda n, steps: se.reduce(lambda t, _: pairs(t + 1), T.arange(n), 0.0)[0], 4000),
    "one kernel": (lambda n, steps: pairs(n), 200_000),
    "one kernel of few rows": (lambda n, steps: pairs_in_rows(few_rows(n)).min(), 100_000),
    "one step of few rows": (
        lambda n, steps: repeated(pairs_in_rows, T.ones((n // 999 + 1, n)), steps).min(),
        11_000,
    ),
    "one product": (lambda n, steps: (square(n) @ square(n))[0].sum(), 6000),
    "one step of rows": (lambda n, steps: repeated(lambda h: h @ square(n), square(n), steps)[0].sum(), 6000),
    "one step whose rows meet": (
        lambda n, steps: repeated(lambda h: (h @ square(n)).T, square(n), steps)[0].sum(),
        6000,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kind", WORK)
def test_ctrl_c_stops_long_work_changes_nothing_and_the_function_goes_on(kind, threads):
    work, long = WORK[kind]
    n, steps, total = T.scalar("n", "int64"), T.scalar("steps", "int64"), se.shared(0.0)
    with se.config.change(threads=threads):
        f = se.function([n, steps], updates={total: total + work(n, steps)}, on_unused_input="ignore")
    f(4, 1)
    with ctrl_c_at_the_third_look():
        f(long, 1)
    assert total.get_value() == 1
    f(512, 1)
    assert total.get_value() == 2


def test_an_inner_loop_of_unknown_length_is_in_the_outer_loops_function_and_polls():
    with interpreting() as entries:
        se.jit(long_inner_loop)(np.int64(4), np.int64(2))
    [function] = [each for each in entries if "sign(" in as_text(each)]
    assert function.scratch is not None
    assert ir.POLL in [call.callee for call in every(ir.Call, function)]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_tall_and_narrow_product_in_a_step_is_cut_by_rows(threads):
    f = se.jit(lambda h, u: repeated(lambda h: h @ u - h.max(), h, 2))
    h, u = (np.random.default_rng(0).integers(-2, 3, size).astype("float32") for size in [(9001, 5), (5, 5)])
    once = h @ u - h.max()
    with se.config.change(threads=threads):
        np.testing.assert_array_equal(f(h, u), once @ u - once.max())


@pytest.mark.parametrize("threads", [1, 3])
def test_work_in_rounds_gives_the_right_results(threads):
    @se.jit
    def f(x, tall, deep):
        outer = x[:, None] * x
        states = repeated(lambda h: h @ deep[:700], tall[:, :700], 1 + 0 * x.shape[0])
        halves = T.stack([x, -x])[:, :, None] * x
        many = (tall[:9, :1, None] * x[:, None] * x[:5000]).max(2)
        return (
            many,
            outer.sum(),
            outer.max(1),
            halves.max(2),
            states,
            tall @ deep,
            deep.T @ tall.T,
            tall.T @ tall,
        )

    random = np.random.default_rng(0)
    x = random.integers(-9, 9, size=9001).astype("float64")
    tall, deep = (random.integers(-2, 2, size).astype("float32") for size in [(9001, 901), (901, 700)])
    largest = np.maximum(x * x.max(), x * x.min())
    halves = [largest, np.maximum(-x * x.max(), -x * x.min())]
    product = tall @ deep
    scaled = tall[:9, :1] * x
    many = np.maximum(scaled * x[:5000].max(), scaled * x[:5000].min())
    wanted = (
        many,
        x.sum() ** 2,
        largest,
        halves,
        tall[:, :700] @ deep[:700],
        product,
        product.T,
        tall.T @ tall,
    )
    with se.config.change(threads=threads):
        for got, expected in zip(f(x, tall, deep), wanted, strict=True):
            np.testing.assert_array_equal(got, expected)


def test_a_kernel_whose_first_axis_turns_out_short_is_divided_along_the_next():
    x = T.tensor("x", shape=(None, None, None), dtype="float64")
    flat = x[:, :, 0]
    outputs = [2 * x, x.sum(), x.max(2), x.sum(1), x.cumsum(1), x.cumsum(2), 3 * flat, (flat * flat).sum()]
    with se.config.change(threads=3):
        f, wanted = (se.function([x], outputs, device=device) for device in ("cpu", "reference"))
        for shape in [(3, 4, 5), (4, 5, 6), (5, 6, 7), (1, 701, 703), (2, 50, 9001), (2, 200_003, 2)]:
            given = np.random.default_rng(0).integers(-9, 9, shape).astype("float64")
            for got, expected in zip(f(given), wanted(given), strict=True):
                np.testing.assert_array_equal(got, expected)
