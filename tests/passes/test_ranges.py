"""A range costs a loop only the steps that it runs."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T

CAP = 10_000_000


def test_until_over_a_long_range_that_starts_at_one(device):
    cap = T.lscalar("cap")
    hs, _ = se.scan(lambda k, h: (h + 1 / k, se.until(k >= 3)), [T.arange(1, cap)], [T.zeros((), "float64")])
    f = se.function([cap], hs)
    np.testing.assert_allclose(f(CAP), np.cumsum([1, 1 / 2, 1 / 3]), rtol=1e-6)
    assert device == "reference" or f.stats.peak_bytes < 100_000


RANGES = {
    "downwards": lambda m, cap: m.arange(cap, 0, -3),
    "narrow": lambda m, cap: m.arange(2, cap, dtype="int32"),
    "floats": lambda m, cap: m.arange(0.5, cap, 0.25, dtype="float64"),
    "elementwise": lambda m, cap: m.sqrt(1 / (m.arange(cap) + 1) + cap),
    "sliced": lambda m, cap: (2 * m.arange(1, cap)[::-2])[5:],
    "two ranges": lambda m, cap: m.arange(cap) * m.arange(cap)[::-1] + m.ones(cap, "int64"),
    "stacked": lambda m, cap: m.stack([m.arange(cap), m.arange(1, cap + 1)], 1),
    "transposed": lambda m, cap: (m.arange(cap)[None] * np.float64([[1], [2]])).T.cumsum(1).sum(1),
    "looked up": lambda m, cap: m.asarray(np.float64([[1, 2], [3, 5]]))[m.arange(cap) % 2],
    "rows": lambda m, cap: m.sin(m.arange(1, cap)[:, None] * np.float64([1, 2, 3]))[::2, :0:-1],
}


@pytest.mark.parametrize("make", RANGES.values(), ids=RANGES)
@pytest.mark.parametrize("stops", [True, False], ids=["until", "n_steps"])
def test_a_range_is_not_stored_for_the_loop_or_for_its_gradient(make, stops, compiled_device):
    def step(k, t, h, w):
        return [t + 1, h * w + k.sum()], se.until(t >= 2) if stops else {}

    @se.jit
    def f(cap, w):
        starts = [0, T.zeros((), "float64")]
        (_, hs), _ = se.scan(step, [make(T, cap)], starts, [w], n_steps=None if stops else 3)
        return hs[-1], se.grad(hs[-1], w)

    a, b, c = map(np.sum, make(np, 100_000)[:3])
    np.testing.assert_allclose(f(100_000, np.float64(2)), [4 * a + 2 * b + c, 4 * a + b])
    assert f.stats.peak_bytes < 10_000


def test_taps_and_going_backwards_read_the_right_elements_of_a_range(device):
    def pairs(cap):
        taps = {"input": T.arange(3, cap, 2), "taps": [-1, 1]}
        return se.scan(lambda a, b: (100 * a + b, se.until(a < 8)), [taps], go_backwards=True)[0]

    assert se.jit(pairs)(16).tolist() == [1115, 913, 711]


@pytest.mark.parametrize("optimizer", ["None", "fast_compile", "fast_run"])
def test_a_fold_over_a_range_stores_nothing_under_any_optimizer(optimizer):
    def total(n):
        return se.reduce(lambda k, h: h + k, [T.arange(1, n + 1)], [0])[0]

    with se.config.change(optimizer=optimizer):
        f = se.jit(total)
        assert f(100_000) == 5_000_050_000
    assert f.stats.peak_bytes < 10_000


def test_arithmetic_on_a_narrow_range_wraps_round_in_a_size_too(compiled_device):
    def starts(cap, x):
        def step(k):
            return x[k * 20_000 % 7 :][0], se.until(k > 120_000)

        return se.scan(step, [T.arange(0, cap, 10_000, dtype="int32")])[0]

    want = np.arange(0, 130_001, 10_000, dtype="int32") * 20_000 % 7
    np.testing.assert_array_equal(se.jit(starts)(CAP, np.arange(10)), want)
