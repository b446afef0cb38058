"""Values that meet a dtype which cannot hold them."""

import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import scanengine as se
import scanengine.tensor as T
from tests.numeric import assert_same

pytestmark = pytest.mark.filterwarnings("error")

CODES = np.uint8([1, 200, 255])


def test_size_that_does_not_fit_a_narrow_integer_does_not_wrap(device):
    lookup = se.jit(lambda codes, table: table[T.minimum(codes, table.shape[0] - 1)])
    assert_array_equal(lookup(CODES, np.arange(256.0)), [1, 200, 255])
    with pytest.raises(OverflowError, match="299 does not fit uint8") as caught:
        lookup(CODES, np.arange(300.0))
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, se.ShapeError)
    assert (error.code, error.phase) == ("S020", "preflight")
    assert "T.minimum(codes" in error.origin[-1].line


def written(x, key, new):
    x = x.copy()
    x[key] = new
    return x


MEETINGS = {
    "add": lambda m, x, n: x + n,
    "reflected": lambda m, x, n: n - x,
    "remainder": lambda m, x, n: x % n,
    "bits": lambda m, x, n: x & n,
    "maximum": lambda m, x, n: m.maximum(x, n),
    "where": lambda m, x, n: m.where(x > 1, x, n),
    "lower bound": lambda m, x, n: m.clip(x, n, None),
    "full": lambda m, x, n: m.full(2, n, x.dtype),
    "full of a list": lambda m, x, n: m.full(2, [n, 1], x.dtype),
    "full_like": lambda m, x, n: m.full_like(x, n),
    "asarray": lambda m, x, n: m.asarray([[n, 1]], x.dtype),
    "pad": lambda m, x, n: m.pad(x, 1, constant_values=n),
    "arange": lambda m, x, n: m.arange(n, n + 2, dtype=x.dtype),
    "set": lambda m, x, n: written(x, 0, n) if m is np else T.set_subtensor(x[0], n),
    "set a list": lambda m, x, n: written(x, slice(2), [n, 1]) if m is np else T.set_subtensor(x[:2], [n, 1]),
    "inc": lambda m, x, n: x + n if m is np else T.inc_subtensor(x[:], n),
    "ifelse": lambda m, x, n: x.dtype.type(n) if m is np else se.ifelse(x[0] > 1, x[0], n),
    "first state": lambda m, x, n: (
        n + x.sum(dtype=x.dtype) if m is np else se.recur(lambda h, x_t: (h + x_t, None), n, x)[0]
    ),
    "next state": lambda m, x, n: (
        x.dtype.type(n) if m is np else se.recur(lambda h, x_t: (n, None), x[0], x)[0]
    ),
}


@pytest.mark.parametrize("meet", MEETINGS.values(), ids=MEETINGS)
def test_python_integer_argument_has_numpys_value_or_is_refused_at_its_line(meet, device):
    f, x = se.jit(lambda x, n: meet(T, x, n)), np.int8([1, 2, 3])
    assert_same(f(x, 100), meet(np, x, 100))
    with pytest.raises(se.ShapeError, match="128 does not fit int8") as caught:
        f(x, 128)
    assert caught.value.origin[-1].filename == __file__


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_the_ends_of_a_dtype_fit_and_their_neighbours_do_not(dtype, device):
    f, zero, (low, high) = se.jit(T.add), np.zeros(1, dtype), (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for n in (low, min(high, 2**63 - 1)):
        assert_same(f(zero, n), zero + n)
    for n in [low - 1, high + 1][: 1 + (dtype != "uint64")]:
        with pytest.raises(OverflowError, match=f"{n} does not fit {dtype}"):
            f(zero, n)


def test_a_declared_size_or_a_number_that_does_not_fit_is_refused_while_building():
    x = T.tensor("x", shape=(300,), dtype="int8")
    for build in (
        lambda: x * x.shape[0],
        lambda: x * x.size,
        lambda: T.as_tensor(x.shape, dtype="int8"),
        lambda: T.set_subtensor(x[:2], [1, 300]),
        lambda: T.set_subtensor(x[0], np.int64(300)),
        lambda: T.full(1, x.shape, "int8"),
        lambda: T.full_like(x[:2], [1, 300], "uint8"),
    ):
        with pytest.raises(OverflowError, match="300"):
            build()


def test_a_numpy_integer_keeps_its_value_where_numpy_takes_it():
    assert T.inc_subtensor(T.as_tensor(np.int8([-100]))[0], np.int64(200)).eval() == 100
    assert_same(T.full(2, np.int64(-1), "uint8").eval(), np.full(2, np.int64(-1), "uint8"))
    assert T.var(np.arange(300.0), ddof=np.uint8(1)).eval() == pytest.approx(np.arange(300.0).var(ddof=1))


def test_a_counter_that_outgrows_a_dtype_is_refused_at_that_step(device):
    f = se.jit(lambda x: se.recur(lambda count, x_t: (count + 1, x_t + count), 0, x)[1])
    assert_array_equal(f(np.zeros(128, "int8")), np.arange(128))
    with pytest.raises(se.ShapeError, match="128 does not fit int8") as caught:
        f(np.zeros(200, "int8"))
    assert caught.value.step == 128


def test_an_update_by_a_size_that_does_not_fit_changes_nothing(device):
    seen, x = se.shared(np.int8(0)), T.dvector("x")
    f = se.function([x], updates={seen: x.shape[0]})
    f(np.zeros(5))
    with pytest.raises(OverflowError):
        f(np.zeros(300))
    assert seen.get_value() == 5


def test_a_number_that_is_replaced_must_fit_where_it_is_used(device):
    n, x, m = T.constant(1), T.as_tensor(CODES), T.lscalar("m")
    for f in (se.function([n], x // n), se.function([m], x // n, givens={n: m})):
        assert_array_equal(f(100), CODES // 100)
        with pytest.raises(OverflowError, match="300 does not fit uint8"):
            f(300)


def test_an_integer_that_is_never_reached_need_not_fit(device):
    f = se.jit(lambda x, n: se.map(lambda x_t: se.ifelse(n < 256, x_t // n, x_t), [x])[0])
    assert_array_equal(f(CODES, 300), CODES)
    assert se.jit(lambda x, n: se.map(lambda x_t: x_t + n, [x])[0])(CODES[:0], 300).shape == (0,)


@pytest.mark.parametrize("n", [300, 2**40])
def test_comparing_clipping_dividing_and_casting_take_any_integer(n, device):
    def results(x, n):
        return [x < n, x == n, x >= -n, x / n, T.clip(x, -n, n), T.clip(x, 2, 300), T.cast(n, "uint8")]

    wide = CODES.astype("int64")
    want = [wide < n, wide == n, wide >= -n, wide / n, CODES, np.uint8([2, 200, 255]), np.uint8(n % 256)]
    assert_same(se.jit(results)(CODES, n), want)


def test_a_choice_of_small_numbers_needs_no_guard():
    f = se.jit(lambda count, loss: count + T.where(loss > 0, 1, 0))
    assert "0 on integers, 0 by guards" in f.explain(np.int8(1), 0.5)


def test_a_size_that_is_infinite_in_float16_is_refused_in_arithmetic(device):
    mean = se.jit(lambda x: x.sum() / x.shape[0])
    assert mean(np.full(4096, 0.5, "float16")) == 0.5
    with pytest.raises(OverflowError, match="70000 does not fit float16"):
        mean(np.full(70_000, 0.5, "float16"))
    x = np.float16([1, 60_000])
    assert_same(se.jit(lambda x, n: [x < n, T.minimum(x, n), T.clip(x, 0, n)])(x, 70_000), [x > 0, x, x])
    with pytest.warns(RuntimeWarning, match="70000 is an infinity in float16"):
        T.as_tensor(x) / 70_000


def test_float64_written_into_zeros_of_the_default_dtype_is_not_rounded_in_silence(device):
    with pytest.warns(RuntimeWarning, match="rounds float64 values to float32") as said:
        got = se.jit(lambda a, y: T.set_subtensor(T.zeros((1, 1))[0, 0], a) @ y)(np.float64(0.1), np.ones(1))
    assert said[0].filename == __file__
    assert got[0] == np.float32(0.1)


DEFAULTED = {
    "ones": lambda: T.ones(2),
    "full": lambda: T.full(2, 0.5),
    "broadcast": lambda: T.broadcast_to(0.5, (2,)),
    "tile": lambda: T.tile(0.5, 2),
    "eye": lambda: T.eye(2)[0],
    "arange": lambda: T.arange(2.0),
    "list": lambda: T.as_tensor([0.0, 1.0]),
    "shared": lambda: se.shared([0.0, 1.0]),
    "derived": lambda: T.zeros_like(T.concatenate([T.zeros(1), T.ones(1)]).reshape(2) * 2),
    "final state": lambda: se.recur(lambda h, _: (h + 1, None), T.zeros(2), length=2)[0],
}
WRITES = {
    "set": lambda x, a: T.set_subtensor(x[0], a),
    "inc": lambda x, a: T.inc_subtensor(x[[0, 0]], a),
    "full_like": T.full_like,
    "pad": lambda x, a: T.pad(x, 1, constant_values=a),
    "array": lambda x, a: T.set_subtensor(x[:], np.float64([0.1, 0.2])),
    "list": lambda x, a: T.set_subtensor(x[:], [a, 1]),
    "row of a sequence": lambda x, a: se.map(lambda row: T.set_subtensor(row[0], a), [x[None]]),
    "nested loops": lambda x, a: se.scan(
        lambda h: se.reduce(lambda t, h: T.set_subtensor(h[t], a), [T.arange(2)], [h])[0],
        None,
        [x],
        n_steps=2,
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("make", DEFAULTED.values(), ids=DEFAULTED)
def test_any_write_of_float64_into_an_array_of_the_default_dtype_warns(make, write):
    with pytest.warns(RuntimeWarning, match="float32, which the array has only by default"):
        write(make(), T.dscalar("a"))


def test_rounding_that_was_asked_for_or_that_changes_nothing_does_not_warn():
    a = T.dscalar("a")
    with warnings.catch_warnings(record=True, action="always") as said:
        for write in WRITES.values():
            write(T.zeros(2, "float32"), a)
            write(T.fvector("x") * 2.0, a)
        for new in (0.1, [0.1, 0.2], np.float64([1, 2]), a.astype("float32"), T.lscalar()):
            T.set_subtensor(T.zeros(2)[:], new)
    assert said == []


@pytest.mark.parametrize("take", [T.as_tensor, se.shared])
def test_a_list_of_float64_arrays_is_not_rounded_in_silence(take):
    assert take([0.1, 0.2]).dtype == take([np.ones(2)]).dtype == "float32"
    with pytest.warns(RuntimeWarning, match="float64 values are rounded to float32"):
        take([np.full(2, 0.1)])
