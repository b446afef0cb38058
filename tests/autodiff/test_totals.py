"""What a gradient adds up over the steps: accurately, and only in the rows that were read."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from tests.numeric import check_gradient, draw

TERMS = {
    "a scalar": lambda x_t, i, w: x_t * w[0],
    "a vector": lambda x_t, i, w: (x_t * w).sum(),
    "a lookup": lambda x_t, i, w: x_t * w[i],
    "a branch": lambda x_t, i, w: se.ifelse(i == 0, x_t * w[0], x_t),
    "an inner loop": lambda x_t, i, w: se.reduce(lambda j, h: h + x_t * w[j], [T.stack([i])], [0 * x_t])[0],
}


@pytest.mark.parametrize("checkpoint", [None, 2])
@pytest.mark.parametrize("term", TERMS)
def test_a_gradient_summed_over_many_float32_steps_is_as_accurate_as_a_sum(term, checkpoint):
    x, ids, w = T.fvector("x"), T.lvector("ids"), T.fvector("w")
    ys, _ = se.scan(TERMS[term], [x, ids], non_sequences=[w], checkpoint=checkpoint)
    data = np.full(1_000_000, 0.1, "float32")
    got = se.function([x, ids, w], se.grad(ys.sum(), w), device="cpu")(
        data, np.zeros(len(data), int), [1, 1, 1]
    )
    assert got.dtype == "float32"
    assert got[0] == pytest.approx(data.sum(dtype="float64"), rel=1e-4)


def test_terms_too_small_to_change_a_float32_total_still_count(device):
    x, w = T.fvector("x"), T.fscalar("w")
    hs, _ = se.scan(lambda x_t, h: h + x_t * w, [x], [T.zeros((), "float32")])
    data = np.float32([*[1] * 64, 2**24])
    assert se.function([x, w], se.grad(hs[-1], w))(data, 1.0) == 2**24 + 64


def test_the_gradient_of_an_array_plus_its_reverse(device):
    x, a = T.dvector("x"), np.float64([0.1, 0.2, 0.4])
    got = se.function([x], se.grad(T.tanh(x + x[::-1]).sum(), x))(a)
    np.testing.assert_allclose(got, 2 * (1 - np.tanh(a + a[::-1]) ** 2))


def in_an_inner_loop(table, ids, h, **options):
    return se.scan(lambda i, h: h + table[i], [ids], [h], **options)[0][-1]


LOOKUPS = {
    "plain": lambda table, i, h: h + table[i[0]],
    "of a slice": lambda table, i, h: h + table[i[0] : i[0] + 1].sum(0),
    "of several": lambda table, i, h: h + table[i].sum(0),
    "in a branch": lambda table, i, h: se.ifelse(i[0] >= 0, h + table[i[0]], h),
    "in both branches": lambda table, i, h: h + se.ifelse(i[0] > 3, table[i[0]], table[i].sum(0)),
    "in an inner loop": in_an_inner_loop,
    "in an inner loop with checkpoints": lambda table, i, h: in_an_inner_loop(table, i, h, checkpoint=2),
    "in a loop in a branch": lambda table, i, h: se.ifelse(i[0] >= 0, in_an_inner_loop(table, i, h), h),
}


@pytest.mark.parametrize(
    ("dtype", "checkpoint"), [("float64", None), ("float64", 4), ("float32", None), ("float16", None)]
)
@pytest.mark.parametrize("lookup", LOOKUPS)
def test_the_gradient_of_a_lookup_touches_only_its_rows(lookup, dtype, checkpoint, device):
    table, ids = T.tensor("table", shape=("V", 8), dtype=dtype), T.lmatrix("ids")
    hs, _ = se.scan(
        lambda i, h: LOOKUPS[lookup](table, i, h), [ids], [T.zeros(8, dtype)], checkpoint=checkpoint
    )
    f = se.function([table, ids], se.grad(hs[-1].sum(), table))
    rows, tokens = np.zeros((50_000, 8), dtype), np.arange(40).reshape(40, 1) % 7
    np.testing.assert_array_equal(f(rows, tokens)[:, 0], np.bincount(tokens[:, 0], minlength=len(rows)))
    assert device == "reference" or f.stats.peak_bytes < 1.9 * rows.size * max(rows.itemsize, 4)


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_lookups_have_second_derivatives(lookup):
    def build(table):
        def step(i, h):
            return T.tanh(LOOKUPS[lookup](table, i, h))

        return se.scan(step, [np.int64([[4, 1], [0, 0], [2, 4]])], [table[0] * table.sum()])[0]

    check_gradient(build, *draw(0, (5, 2)))


def test_the_gradient_of_one_lookup_of_many_indices_is_as_accurate_as_a_sum(device):
    table, ids = T.fvector("table"), T.lvector("ids")
    f = se.function([table, ids], se.grad((table[ids] * np.float32(0.1)).sum(), table))
    for count in (10, 100_000):
        np.testing.assert_allclose(f([1, 1], np.zeros(count, int)), [count / 10, 0], rtol=1e-6)
