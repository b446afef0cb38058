"""Which weights load, from our files and from PyTorch's, and that none is lost on the way."""

import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import scanengine as se
from scanengine import nn

IDS = np.random.default_rng(13).integers(20, size=(6, 3))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture(params=["file", "mapping"])
def load(request, path):
    def through_a_file(module, state, **options):
        safetensors.numpy.save_file(state, path)
        return nn.load(module, path, **options)

    return through_a_file if request.param == "file" else nn.Module.load_state_dict


def holding(**attributes):
    module = nn.Module()
    vars(module).update(attributes)
    return module


def language_model(layers, tied=False):
    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.words = layers.Embedding(20, 8)
            self.rnn = layers.LSTM(8, 8, 2)
            self.out = layers.Linear(8, 20)
            if tied:
                self.out.weight = self.words.weight

        def forward(self, ids):
            return self.out(self.rnn(self.words(ids))[0])

    return Model()


def assert_same_outputs(torch, ours, theirs):
    want = theirs(torch.tensor(IDS)).detach().numpy()
    assert_allclose(ours(IDS), want, rtol=1e-5, atol=1e-5, equal_nan=False, strict=True)


def test_bfloat16_safetensors_file_loads(path, device):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    theirs, ours = language_model(torch.nn).bfloat16(), language_model(nn)
    files.save_file(theirs.state_dict(), path)
    nn.load(ours, path)
    assert_same_outputs(torch, ours, theirs.float())


def test_tied_weights_load_from_a_file_that_holds_the_shared_tensor_once(path, device):
    torch, files = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    theirs, ours = language_model(torch.nn, tied=True), language_model(nn, tied=True)
    files.save_model(theirs, path)
    assert nn.load(ours, path) == ([], [])
    assert_same_outputs(torch, ours, theirs)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("saved", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_floats_that_numpy_lacks_load_into_any_precision(load, saved, dtype):
    module = holding(w=se.shared(np.zeros(2, dtype)))
    load(module, {"w": np.array([1.5, -0.25], saved)})
    assert_array_equal(module.w.get_value(), np.array([1.5, -0.25], dtype), strict=True)


def test_the_names_of_a_plain_file_are_not_read_as_sections(load):
    load(module := holding(**{"best/w": se.shared(0.0)}), {"best/w": np.ones(())})
    assert module.state_dict() == {"best/w": 1}


def test_a_plain_file_that_is_cut_anywhere_is_refused(path):
    data = safetensors.numpy.save((model := nn.Linear(2, 2)).state_dict())
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match="it is truncated"):
            nn.load(model, path)


def test_a_tied_weight_takes_either_name_but_not_two_values(load):
    module = holding(a=(tied := se.shared(0.0)), b=tied)
    for number, name in enumerate("ab", 1):
        load(module, {name: np.array(number)})
        assert tied.get_value() == number
    with pytest.raises(ValueError, match="'b' differs from 'a', to which it is tied"):
        load(module, {"a": np.array(5), "b": np.array(6)})
    assert tied.get_value() == 2


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "spelling",
    [
        "module.{}.{}",
        "_orig_mod.{}.{}",
        "module._orig_mod.{}.{}",
        "_orig_mod.module.{}.{}",
        "{}._orig_mod.{}",
    ],
)
def test_the_names_of_pytorchs_wrappers_are_ignored(load, spelling, strict):
    saved, fresh = (holding(module=nn.Linear(2, 2), head=nn.Linear(2, 1)) for _ in range(2))
    state = {spelling.format(*name.split(".")): x for name, x in saved.state_dict().items()}
    assert load(fresh, state, strict=strict) == ([], [])
    assert_equal(fresh.state_dict(), saved.state_dict())


def test_a_module_of_ones_own_that_is_called_module_is_not_taken_for_a_wrapper(load):
    model = holding(module=holding(w=se.shared(0.0)), w=se.shared(0.0))
    load(model, {"module.module.w": np.array(1), "module.w": np.array(2)})
    assert model.state_dict() == {"module.w": 1, "w": 2}
    assert load(model, {"module.w": np.array(3)}, strict=False) == (["w"], [])
    assert model.state_dict() == {"module.w": 3, "w": 2}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {"epoch": 3, "optimizer": {"state": {0: {}}}, "model": weights},
        lambda weights: {"state_dict": {f"module.{name}": x for name, x in weights.items()}},
        lambda weights: {"step": 1, **{f"net.inner.{name}": x for name, x in weights.items()}},
    ],
)
def test_weights_that_lie_deeper_are_refused_with_a_call_that_loads_them(wrap):
    saved, module = nn.Linear(2, 2), nn.Linear(2, 2)
    state = wrap(saved.state_dict())
    with pytest.warns(match=r"use module\.load_state_dict"):
        module.load_state_dict(state, strict=False)
    with pytest.raises(ValueError) as caught:
        module.load_state_dict(state)
    exec(str(caught.value).partition(": use ")[2], {"module": module, "state": state})
    assert_equal(module.state_dict(), saved.state_dict())


def test_a_lenient_load_warns_only_if_it_loads_nothing(load):
    with pytest.warns(match="nothing was loaded into Linear.*'weight'.*'kernel'") as said:
        load(nn.Linear(1, 1), {"kernel": np.ones(1)}, strict=False)
    assert said[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        load(nn.Linear(1, 1), {"bias": np.ones(1)}, strict=False)


@pytest.mark.parametrize(
    ("dtype", "given"), [("float16", 1e6), ("float32", -1e300), ("int8", 300), ("int64", np.uint64(2**63))]
)
def test_a_value_that_does_not_fit_is_refused(load, dtype, given):
    with pytest.raises(ValueError, match=f"does not fit {dtype}"):
        load(holding(w=se.shared(np.zeros((), dtype))), {"w": np.array(given)})


def test_masked_values_are_not_loaded():
    module = holding(w=se.shared([0.0, 0.0]))
    module.load_state_dict({"w": np.ma.array([1.0, np.inf])})
    with pytest.raises(ValueError, match="masked"):
        module.load_state_dict({"w": np.ma.masked_equal([1.0, 2.0], 2.0)})


class Memory(nn.Module):
    def __init__(self, rows=2):
        self.rows = se.shared(np.zeros((rows, 3)), shape=(None, 3))


@pytest.mark.parametrize("cast", [Memory.double, Memory.half])
def test_load_takes_back_a_variable_that_has_grown(path, device, cast):
    saved, fresh, rows = Memory(), cast(Memory()), np.arange(15.0).reshape(5, 3)
    saved.rows.set_value(rows)
    nn.save(saved, path)
    nn.load(fresh, path)
    assert_array_equal(fresh.rows.get_value(), rows)


@pytest.mark.parametrize("form", [lambda updates: updates, lambda updates: [*updates.items()]])
def test_the_optimiser_of_a_variable_that_has_grown_loads_too(path, form):
    def build(rows):
        model = Memory(rows).half()
        updates = nn.optim.adam(((model.rows - 1) ** 2).sum(), model.parameters(), 0.1)
        return model, form(updates), se.function([], model.rows, updates=updates)

    (saved, updates, step), (fresh, fresh_updates, fresh_step) = build(5), build(2)
    step()
    nn.save(saved, path, optimizer=updates)
    nn.load(fresh, path, optimizer=fresh_updates)
    assert_equal([fresh_step(), fresh_step()], [step(), step()])


@pytest.mark.parametrize(
    ("declared", "given"), [((None, 2), (2, 3)), (("n", "n"), (2, 3)), ((None, 2), (2,))]
)
def test_only_the_free_dims_may_change(load, declared, given):
    module = holding(a=se.shared(0.0), b=se.shared(np.zeros((2, 2)), shape=declared))
    with pytest.raises(ValueError, match="'b' has the shape"):
        load(module, {"a": np.ones(()), "b": np.ones(given)})
    assert module.a.get_value() == 0


@pytest.mark.parametrize(
    "arrange", [lambda x, y: {"a.b": x, "a": {"b": y}}, lambda x, y: {1: x, "1": y}], ids=["dot", "number"]
)
def test_save_drops_no_parameter_whose_path_is_that_of_another(path, arrange):
    module = holding(heads=arrange(se.shared(1.0), se.shared(2.0)))
    with pytest.raises(ValueError, match=r"two variables of Module have the name 'heads\."):
        nn.save(module, path)
    assert [x.dtype for x in module.half().parameters()] == ["float16"] * 2


def test_a_module_with_no_variables_loads_its_own_file(path):
    nn.save(nn.Tanh(), path)
    assert nn.load(nn.Tanh(), path) == ([], [])
