import pickle
import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

import scanengine as se
import scanengine.tensor as T
from scanengine import nn
from tests.numeric import draw, run


def assert_bfloat16(got, want, units=0):
    assert got.dtype == bfloat16
    rounded = np.asarray(want).astype(bfloat16).astype("float32")
    assert_allclose(got.astype("float32"), rounded, units * 2**-8, units * 2**-8)


@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_it_converts_and_rounds_exactly_as_ml_dtypes_does(compiled_device):
    upper = np.arange(0, 2**16, 1 if compiled_device == "cpu" else 127, dtype="uint32")
    singles = (upper[:, None] << 16 | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view("float32")
    narrow, again = run(lambda x: [x.astype(bfloat16), x.astype(bfloat16).astype("float32")], singles)
    assert_bfloat16(narrow, singles)
    assert_array_equal([again, run(lambda x: x.astype("float32"), narrow)], [narrow.astype("float32")] * 2)


def test_each_operation_rounds_once_and_sums_do_not_stall(device):
    def build(x, w, at):
        written = [x.at[at].add(x[0]), x.at[1:, 0].set(0.1), T.sort(x), T.where(x > 0, x, -T.inf)]
        return [T.tanh(x) * 3 + 0.1, x @ w, T.ones(3000, x.dtype).sum(), T.cumsum(x, 1), x.max(0), *written]

    x, w = (each.astype(bfloat16) for each in draw(0, (4, 40), (40, 3)))
    wide, added, changed = x.astype("float32"), x.astype("float32"), x.copy()
    added[2], changed[1:, 0] = added[2] + 2 * wide[0], 0.1
    want = [np.tanh(x) * bfloat16(3) + bfloat16(0.1), wide @ w.astype("float32"), 3000, wide.cumsum(1)]
    want += [wide.max(0), added, changed, np.sort(wide), np.where(wide > 0, wide, -np.inf)]
    for got, wanted in zip(run(build, x, w, np.array([2, 2])), want, strict=True):
        assert_bfloat16(got, wanted)


def test_it_promotes_like_float16_and_with_that_gives_float32():
    x = T.vector(dtype="bfloat16")
    same = [x / x.shape[0], 2.5**x, T.gammaln(x), x.mean(), T.softmax(x), T.logaddexp(x, 0), T.clip(x, 0, 1)]
    assert {y.dtype for y in same} == {"bfloat16"} and x.dtype.kind == "f" and x.dtype == bfloat16
    others = ["bool", "int8", "int16", "float16", "float32", "float64"]
    assert [(x * T.vector(dtype=each)).dtype for each in others] == ["bfloat16"] * 2 + ["float32"] * 3 + [
        "float64"
    ]
    with pytest.raises(TypeError, match="declared bfloat16, and float32 does not cast"):
        se.function([x], x)(np.ones(2, "float32"))


def test_a_recurrence_and_its_gradient_follow_those_in_float32(device):
    def loss(w, xs):
        return se.recur(lambda h, x: (T.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    arrays = [x.astype(bfloat16) for x in draw(1, (16, 16), (5, 3, 16))]
    arrays[0] /= bfloat16(4)
    f = se.jit(se.value_and_grad(loss))
    for got, wanted in zip(f(*arrays), f(*(x.astype("float32") for x in arrays)), strict=True):
        assert_bfloat16(got, wanted, units=6)


def test_draws_stay_in_their_interval():
    x = se.RandomStream(0).uniform(1, 1.02, 500, "bfloat16").eval()
    assert sorted(set(x.astype("float32"))) == [1, 1 + 2**-7, 1 + 2**-6]


def test_a_model_trains_through_master_copies_and_is_saved(tmp_path):
    def model():
        return nn.Sequential(nn.Linear(4, 8), nn.RMSNorm(8), nn.GELU(), nn.Linear(8, 2)).bfloat16()

    nn.manual_seed(0)
    first, second, x = model(), model(), draw(2, (64, 4))[0].astype(bfloat16)
    history = nn.fit(
        first,
        x,
        (x[:, 0] > 0).astype(int),
        loss=nn.cross_entropy,
        epochs=20,
        verbose=False,
        optimizer=lambda *given: nn.optim.adam(*given, lr=0.03),
    )
    assert history["loss"][-1] < history["loss"][0] / 3
    nn.save(first, tmp_path / "model")
    nn.load(second, tmp_path / "model")
    assert_bfloat16(second(x), first(x))
    assert nn.LSTM(4, 3, dtype="bfloat16")(x)[0].dtype == bfloat16


def test_it_is_imported_only_when_it_is_met_even_in_a_pickle():
    x = T.vector("x")
    saved = pickle.dumps(se.function([x], x.astype("bfloat16").astype("float32"), device="reference"))
    script = f"""import pickle, sys, scanengine
assert "ml_dtypes" not in sys.modules
assert pickle.loads({saved!r})([1.001]) == 1"""
    subprocess.run([sys.executable, "-"], input=script, text=True, check=True)
