"""What `compile` promises round the loops: signatures, state, modes, and PyTorch's other machinery."""

import copy
import functools
import pickle
import warnings
from types import SimpleNamespace

import pytest

import scanengine as se
from scanengine.runtime.variant import Variant
from scanengine.torch import compile
from tests.pytorch.parity import assert_matches_eager, randn, torch

nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.filterwarnings("error::RuntimeWarning")]


class Net(nn.Module):
    def __init__(self, drop=0.0):
        super().__init__()
        self.into, self.cell, self.out = nn.Linear(3, 6), nn.GRUCell(6, 7), nn.Linear(7, 3)
        self.drop, self.options = nn.Dropout(drop), SimpleNamespace(gain=1.5)

    def forward(self, x):
        x, hs = self.into(x), []
        h, out = x.new_zeros(len(x), 7), x.new_zeros(*x.shape[:2], 7)
        for t in range(x.shape[1]):
            h = self.cell(self.drop(x[:, t]) / x.shape[1] ** 0.5, h)
            out[:, t] = h * self.options.gain
            hs.append(h)
        return self.out(out + torch.stack(hs[::-1], 1)).flatten(0, 1) / x.shape[1]


def gradients(y, module):
    return torch.autograd.grad(y.float().sin().sum(), list(module.parameters()))


def assert_same_step(fast, model, x, **tolerances):
    both = fast(x), model(x)
    torch.testing.assert_close(*both, **tolerances)
    torch.testing.assert_close(*(gradients(y, model) for y in both), **tolerances)


def running_sum(x):
    total = torch.zeros_like(x[0])
    return torch.stack([total := 0.5 * total + row for row in x])


@pytest.fixture
def variants(monkeypatch):
    """One entry for each time that a function is specialised, which all new code begins with."""
    made, init = [], Variant.__init__
    monkeypatch.setattr(Variant, "__init__", lambda self, *args: made.append(init(self, *args)))
    return made


def test_a_new_length_generates_no_new_code(variants):
    fast = compile(model := Net())
    for steps in (10, 23, 5, 6, 14, 7, 40):
        assert_same_step(fast, model, torch.randn(2, steps, 3))
    assert len(variants) == 1


def test_equal_layers_share_their_code(variants):
    model = nn.Sequential(*(nn.Sequential(Net(), nn.Unflatten(0, (2, 9)), nn.MaxPool1d(1)) for _ in range(5)))
    assert_same_step(compile(model), model, torch.randn(2, 9, 3))
    assert len(variants) <= 2  # the first has no pooling before it


def test_it_records_once_for_each_signature_and_reads_weights_afresh():
    model, recordings, x = Net(), [], torch.randn(2, 5, 3)
    fast = compile(lambda x, scale=1: recordings.append(None) or model(x) * scale)
    changes = [
        (lambda: None, 1),
        (lambda: nn.init.normal_(model.out.weight), 0),
        (lambda: setattr(model.into, "weight", nn.Parameter(torch.ones(6, 3))), 0),
        (model.eval, 1),
        (model.train, 0),
        (lambda: setattr(model.options, "gain", 2.5), 1),
    ]
    for change, expected in changes:
        change(), recordings.clear()
        assert_same_step(fast, model, x)
        assert len(recordings) == expected
    torch.testing.assert_close(fast(x, scale=3), 3 * model(x))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not fast(x).requires_grad
            torch.testing.assert_close(fast(x), model(x))


def test_a_module_that_is_reached_in_a_roundabout_way_is_followed():
    registry = {"deep": [[Net(0.5)]]}
    fast, x, [[model]] = compile(lambda x: registry["deep"][0][0](x)), torch.randn(2, 5, 3), registry["deep"]
    assert not torch.equal(fast(x), fast(x))
    assert_same_step(fast, model.eval(), x)


def test_a_module_that_each_call_makes_and_keeps_ends_the_search_for_modules():
    made = [[]]
    fast = compile(lambda x: made[0].append(layer := nn.Tanh()) or running_sum(layer(x)))
    torch.testing.assert_close(fast(x := randn(5, 2)), running_sum(x.tanh()))


def test_an_argument_is_not_taken_for_a_global_that_it_once_was():
    start = torch.ones(5, 2)
    fast = compile(lambda x: running_sum(x + start))
    fast(start)
    torch.testing.assert_close(fast(2 * start), running_sum(3 * start))


def test_the_compiled_module_stands_for_the_original():
    fast, x = compile(model := Net()), torch.randn(2, 5, 3)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert dict(fast.named_parameters()).keys() == dict(model.named_parameters()).keys()
    nn.Sequential(fast).eval().double().load_state_dict(nn.Sequential(other := Net().double()).state_dict())
    assert not (model.training or fast.training) and fast.options is model.options
    for each in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        torch.testing.assert_close(each(x.double()), other(x.double()))


def test_a_method_can_be_decorated():
    class Decorated(Net):
        forward = compile(Net.forward)

    model, x = Decorated(), torch.randn(2, 5, 3)
    torch.testing.assert_close(gradients(model(x), model), gradients(Net.forward(model, x), model))
    assert "loop of 5 steps" in model.forward.explain(x)


def test_containers_among_the_arguments_end_as_in_eager_mode():
    def decode(x, cache, log):
        cache["h"] = running_sum(x + cache["h"])[-1]
        cache["calls"] += 1
        log.append((cache["h"], "done"))
        return {"cache": cache, "spread": torch.distributions.Normal(cache["h"], 1.0)}

    x, seen = randn(5, 2), []
    for fn in (compile(decode), decode):
        cache, log = {"h": torch.ones(2), "calls": 0}, []
        results = [fn(x, cache, log) for _ in range(2)]
        assert results[1]["cache"] is cache and log[1][0] is cache["h"]
        seen.append((cache, [h for h, _ in log], results[1]["spread"].log_prob(x)))
    torch.testing.assert_close(*seen)


def test_results_share_memory_just_where_they_do_in_eager_mode():
    def fn(x):
        y = running_sum(x)
        return y, y[-1], y.clone(), x.clone(), x[1], torch.tensor([1.0])

    fast, x = compile(fn), torch.zeros(5, 2)
    y, last, clone, copied, row, constant = fast(x)
    last += 1
    row += 2
    constant += 3
    assert [each.sum().item() for each in (y, clone, copied, x, fast(x)[-1])] == [2, 0, 0, 4, 1]


def test_a_history_that_the_function_cuts_is_not_walked_again():
    fast = compile(lambda x, h: running_sum(x + h.detach())[-1].tanh())
    x, h = randn(5, 2).requires_grad_(), randn(2)
    for _ in range(3):
        (h := fast(x, h).exp()).sum().backward()


def test_a_weight_that_no_result_uses_gets_no_gradient():
    x, used, unused = (randn(5, 2).requires_grad_() for _ in range(3))
    compile(lambda x, a, b: (running_sum(x * a), running_sum(x) * b))(x, used, unused)[0].sum().backward()
    assert used.grad is not None and unused.grad is None


def test_second_derivatives_pass_through_a_loop_and_a_function():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.exp())
            return y

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    def fn(x):
        h = x[0]
        return torch.stack([h := Exp.apply(-h * row) for row in x])

    assert torch.autograd.gradgradcheck(compile(fn), randn(4, 2).div(3).requires_grad_(), fast_mode=True)


def test_dropout_in_a_step_has_the_gradient_of_its_own_masks():
    def fn(x):
        total = x[0] * 0
        for row in x:
            total = total + F.dropout(row, 0.25)
            yield total

    fast, x = compile(lambda x: torch.stack(list(fn(x)))), torch.ones(50, 40, requires_grad=True)
    torch.manual_seed(1)
    kept = (y := fast(x)).diff(dim=0, prepend=y[:1] * 0)
    torch.testing.assert_close(torch.autograd.grad(y[-1].sum(), x)[0], kept, atol=1e-4, rtol=0)
    assert 0.7 < (kept > 0.5).float().mean() < 0.8 and len((kept > 0.5).unique(dim=0)) == 50
    assert not torch.equal(fast(x), y)
    torch.manual_seed(1)
    assert torch.equal(fast(x), y)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_the_same_draws(is_reentrant):
    from torch.utils.checkpoint import checkpoint

    fast, found = compile(model := Net(0.5)), []
    for run in (lambda x: checkpoint(fast, x, use_reentrant=is_reentrant), fast):
        torch.manual_seed(0), model.zero_grad()
        run(torch.ones(2, 5, 3, requires_grad=True)).sum().backward()
        found.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_autocast_is_followed_and_its_old_casts_are_not_kept(dtype):
    fast, x = compile(model := Net()), torch.randn(2, 5, 3)
    for _ in range(2):
        with torch.autocast("cpu", dtype=getattr(torch, dtype)):
            model(x)
            assert_same_step(fast, model, x, rtol=0.05, atol=0.05)
        nn.init.normal_(model.cell.weight_hh)
    assert_same_step(fast, model, x)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_may_lie_inside_the_function(is_reentrant):
    from torch.utils.checkpoint import checkpoint

    model, x = nn.Linear(2, 2), torch.randn(5, 2, requires_grad=True)
    found = []
    for each in (compile, lambda fn: fn):
        model.zero_grad()
        y = each(lambda x: running_sum(checkpoint(model, x, use_reentrant=is_reentrant)))(x)
        assert model.weight.grad is None
        y.sin().sum().backward()
        found.append(model.weight.grad)
    torch.testing.assert_close(*found)


def test_a_lazy_conjugate_keeps_its_gradient():
    def fn(x):
        spectrum = torch.fft.rfft(x, dim=1)
        return running_sum(torch.fft.irfft(spectrum * spectrum.conj() + spectrum.conj().imag * x[:, :3]))

    assert_matches_eager(fn, randn(5, 4))


def test_outside_the_loop_an_operator_may_depend_on_strides():
    window = torch.hann_window(4, dtype=torch.float64)

    def fn(x):
        y = running_sum(x.T.contiguous()[1:].as_strided((6, 2), (2, 1), 13)).T.contiguous()
        return torch.stft(y, 4, window=window, return_complex=True).abs()

    assert_matches_eager(fn, randn(12, 3), calls=2)


def test_a_function_outside_the_loop_still_runs_under_autocast():
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x @ x.T)

    def fn(x):
        return running_sum(Product.apply(x))

    with torch.autocast("cpu", dtype=torch.bfloat16):
        torch.testing.assert_close(compile(fn)(x := torch.randn(5, 2)), fn(x))


def test_distributed_data_parallel_averages_its_gradients(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, x = Net(), torch.randn(2, 5, 3)
        parallel = nn.parallel.DistributedDataParallel(compile(model))
        for _ in range(2):
            model.zero_grad()
            parallel(x).sin().sum().backward()
            torch.testing.assert_close(
                [weight.grad for weight in model.parameters()], gradients(model(x), model)
            )
    finally:
        torch.distributed.destroy_process_group()


def test_a_function_without_a_loop_warns():
    with pytest.warns(RuntimeWarning, match="found no loop"):
        assert_matches_eager(nn.Sequential(*(nn.Linear(3, 3) for _ in range(5))).double(), randn(2, 3))


def test_a_loop_whose_steps_all_differ_warns_and_is_right():
    def fn(x):
        h = x[0]
        for row in x:
            h = torch.cat([row, h]).sin()
        return h

    with pytest.warns(RuntimeWarning, match=r"test_compile.py:\d+ is left to PyTorch"):
        assert_matches_eager(fn, randn(40, 2))


def test_fallback_warns_once_and_runs_eagerly_with_each_effect_once():
    def fn(x):
        x += 1
        return running_sum(x) if x.sum() > 0 else -x

    fast, x = compile(fn, fallback=True), torch.full((4, 2), -2.5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [fast(x)[0, 0].item() for _ in range(3)] == [1.5, 0.5, 0.5]
    assert len(caught) == 1 and "x.sum() > 0" in str(caught[0].message)


def test_an_index_out_of_range_in_a_later_call_names_the_line():
    def fn(table, ids):
        h = table[0]
        for row in ids:
            h = h + F.embedding(row, table).sum(0)
        return h

    fast, ids = compile(fn), torch.zeros(9, 2, dtype=torch.long)
    fast(torch.ones(4, 3), ids)
    ids[6, 1] = 4
    with pytest.raises(se.ShapeError) as caught:
        fast(torch.ones(4, 3), ids)
    assert caught.value.step == 6 and "F.embedding" in caught.value.origin[-1].line


@pytest.mark.parametrize("as_given", [torch.Tensor.tolist, list], ids=["numbers", "tensors"])
def test_the_word_composition_fault_is_reported_with_its_line_and_step(as_given):
    def compose(words, lengths, reset):
        vectors = []
        for word, n in zip(words, lengths, strict=True):
            width, low = 50 * n, 50 * n * (n - 1) // 2
            flat = word[:n].reshape(-1)
            gate = torch.sigmoid(reset[:width, low : low + width] @ flat)
            vectors.append((gate * flat).view(-1, 50).sum(0))
        return torch.stack(vectors)

    lengths = torch.arange(120) % 4 + 1
    lengths[113] = 5
    with pytest.raises(se.ShapeError, match=r"\(200, 0\) x \(250,\)\n.*step 113 in the loop") as caught:
        compile(compose)(torch.ones(120, 6, 50), as_given(lengths), torch.ones(200, 500))
    assert (caught.value.code, caught.value.step, caught.value.shapes) == ("S002", 113, ((200, 0), (250,)))
    assert caught.value.origin[-1].line.startswith("gate = torch.sigmoid(")


def test_a_wrong_shape_in_nested_loops_names_both_steps():
    def fn(x):
        h = x[0]
        for i in range(5):
            h = h * 2
            for j in range(4):
                h = h + x[0, : 2 if (i, j) == (3, 2) else 3]
        return h

    with pytest.raises(se.ShapeError) as caught:
        compile(fn)(torch.ones(1, 3))
    assert (caught.value.code, caught.value.steps) == ("S001", (3, 2))


def test_a_function_as_an_argument_is_told_apart_by_its_keyword_defaults():
    fast, x = compile(lambda f, x: torch.stack([x := f(x) for _ in range(5)])), torch.zeros(1)
    assert [fast(lambda x, *, k=k: x + k, x)[-1].item() for k in (1.0, 3.0)] == [5, 15]


def test_a_closed_over_tensor_may_be_frozen_or_change_its_type():
    w, x, recordings = torch.randn(2), torch.randn(5, 2), []
    fast = compile(lambda x: recordings.append(None) or running_sum(x * w))
    for is_trained in (False, True, False, True):
        w.requires_grad_(is_trained)
        both = fast(x), running_sum(x * w)
        assert both[0].requires_grad == is_trained
        if is_trained:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in both))
    assert len(recordings) == 2
    for w.data in (torch.randn(1), randn(2)):
        torch.testing.assert_close(fast(x), running_sum(x * w))


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.gain = nn.Parameter(torch.randn(2)), 0.3

    def slope(self, y):
        return y.sin() * self.w * (self.gain if self.training else 2)


@pytest.mark.parametrize("kind", ["method", "closure", "partial"])
def test_the_module_behind_a_function_argument_is_followed(kind):
    def euler(slope, y):
        for _ in range(4):
            y = y + 0.1 * slope(y)
        return y

    field, fast, y = Field(), compile(euler), torch.randn(2)
    slope = {
        "method": field.slope,
        "closure": lambda y: field.slope(y),
        "partial": functools.partial(Field.slope, field),
    }[kind]
    for name, value in [
        ("gain", 0.3),
        ("gain", 0.7),
        ("training", False),
        ("w", nn.Parameter(torch.ones(2))),
    ]:
        setattr(field, name, value)
        both = fast(slope, y), euler(slope, y)
        torch.testing.assert_close(*both)
        torch.testing.assert_close(*(gradients(y, field) for y in both))
