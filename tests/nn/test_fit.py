import functools
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import scanengine as se
import scanengine.tensor as T
from scanengine import nn

X = np.random.default_rng(0).normal(size=(23, 3)).astype("float32")
Y = X @ np.float32([[1], [-2], [0.5]])
LENGTHS = [3, 1, 5, 2, 4]
SEQUENCES = np.split(X[:15], np.cumsum(LENGTHS)[:-1])


def fit(model, x=X, y=Y, *, lr=0.05, **options):
    optimizer = functools.partial(nn.optim.adam, lr=lr)
    defaults = {"loss": nn.mse_loss, "optimizer": optimizer, "epochs": 2, "batch_size": 5, "verbose": False}
    return nn.fit(model, x, y, **{**defaults, **options})


def with_dropout():
    nn.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 1))


class Recorder(nn.Module):
    """Takes the numbers of samples, and notes the order in which it is trained on them."""

    def __init__(self):
        self.weight = se.shared(0.0)
        self.order = se.shared(np.zeros(0, int), shape=(None,))

    def forward(self, numbers):
        self.batch = numbers
        return self.weight + numbers.astype("float32")

    def optimizer(self, loss, params):
        return [(self.order, T.concatenate([self.order, self.batch]))]


class Tagger(nn.Module):
    def __init__(self, batch_first=True):
        self.gru = nn.GRU(3, 2, batch_first=batch_first, bidirectional=True)

    def forward(self, x, lengths):
        return self.gru(x, lengths=lengths)[0]


class Classifier(Tagger):
    def forward(self, x, lengths):
        return self.gru(x, lengths=lengths)[1].sum(0)


def test_fit_learns(device):
    model = nn.Linear(3, 1)
    history = fit(model, lr=0.2, epochs=25, batch_size=6, validation_split=0.22)
    assert list(history) == ["loss", "val_loss", "seconds"]
    assert history["val_loss"][-1] < 0.01 < history["val_loss"][0]
    assert_allclose(model.weight.get_value(), [[1, -2, 0.5]], atol=0.1)


def test_each_epoch_shuffles_the_same_training_samples_and_the_rest_validate():
    model, numbers = Recorder(), np.arange(23)
    options = {"loss": lambda found, _: found.mean(), "optimizer": model.optimizer}
    history = fit(model, numbers, numbers, validation_split=0.3, **options)
    first, second = model.order.get_value().reshape(2, 16)
    assert sorted(first) == sorted(second) == sorted(set(first))
    assert first.tolist() != second.tolist()
    assert_allclose(history["loss"], first.mean(), rtol=1e-6)
    assert_allclose(history["val_loss"], np.setdiff1d(numbers, first).mean(), rtol=1e-6)

    model.order.set_value(np.zeros(0, int))
    fit(model, numbers, numbers, shuffle=False, epochs=1, **options)
    assert_array_equal(model.order.get_value(), numbers)


def test_validation_has_no_dropout_and_the_model_keeps_its_mode():
    model = with_dropout().eval()
    metrics = {"error": lambda found, wanted: abs(found - wanted).mean()}
    history = fit(model, lr=0, validation_data=(X, Y), metrics=metrics)
    assert not any(module.training for module in model.modules())
    assert_allclose(history["val_error"], abs(model(X) - Y).mean(), rtol=1e-5)
    assert len({*history["error"], history["val_error"][0]}) == 3


@pytest.mark.parametrize("time_major", [False, True])
def test_only_real_steps_count_in_a_loss_for_each_step(time_major):
    model, targets = Tagger(not time_major), [np.full((n, 4), n, "float32") for n in LENGTHS]
    history = fit(model, SEQUENCES, targets, lr=0, batch_size=2, batch_axis=int(time_major))
    alone = np.concatenate([model.gru(x)[0] for x in SEQUENCES])
    assert_allclose(history["loss"], np.mean((alone - np.concatenate(targets)) ** 2), rtol=1e-5)


def test_a_padded_array_with_lengths_trains_as_the_list_does():
    padded = np.full((5, 5, 3), np.nan, "float32")
    for at, sequence in enumerate(SEQUENCES):
        padded[: len(sequence), at] = sequence
    runs = []
    for x, options in [(SEQUENCES, {}), (padded, {"lengths": LENGTHS})]:
        nn.manual_seed(0)
        options |= {"loss": nn.cross_entropy, "batch_size": 2, "batch_axis": (1, 0)}
        runs.append(fit(Classifier(batch_first=False), x, [0, 1, 1, 0, 1], **options)["loss"])
    assert_allclose(*runs, rtol=1e-5)


def test_a_tuple_is_several_arguments():
    class Sum(nn.Linear):
        def forward(self, a, b):
            return super().forward(a) + b

    model = Sum(3, 1)
    assert_allclose(fit(model, (X, Y), lr=0)["loss"], np.mean(model(X, 0 * Y) ** 2), rtol=1e-5)


def test_early_stopping_ends_with_the_best_weights():
    model, weights = nn.Linear(3, 1), []
    options = {"validation_data": (X, -Y), "callback": lambda _: weights.append(model.state_dict())}
    history = fit(model, epochs=50, patience=3, **options)
    assert (history.epochs, history.best_epoch) == (4, 1)
    assert_equal(model.state_dict(), weights[0])
    assert fit(model, epochs=50, patience=2, min_delta=100).epochs == 3


def by_hand(loss, params):
    speeds = [se.shared(0 * each.get_value()) for each in params]
    new = [0.9 * speed - 0.01 * slope for speed, slope in zip(speeds, se.grad(loss, params), strict=True)]
    return [*zip(speeds, new, strict=True), *((p, p + v) for p, v in zip(params, new, strict=True))]


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": by_hand}, {"patience": 3, "validation_data": (X, -Y), "validation_split": 0}],
    ids=["adam", "by hand", "early stopping"],
)
def test_an_interrupted_run_resumes_exactly(tmp_path, options):
    def interrupt(history):
        if history.epochs == 2:
            raise KeyboardInterrupt

    options = {"epochs": 5, "validation_split": 0.2, **options}
    whole = with_dropout()
    expected = fit(whole, **options)
    options |= {"checkpoint": tmp_path / "run.safetensors", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        fit(with_dropout(), callback=interrupt, **options)

    resumed = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    resumed(X)  # which draws from the dropout's stream
    history = fit(resumed, **options)
    assert (history["loss"], history["val_loss"]) == (expected["loss"], expected["val_loss"])
    assert_equal(resumed.state_dict(), whole.state_dict())


def test_a_float16_run_resumes_exactly_when_compiled(tmp_path):
    options = {"x": X[:20].astype("float16"), "y": Y[:20].astype("float16"), "lr": 1e-3, "device": "cpu"}
    whole, resumed = with_dropout().half(), with_dropout().half()
    fit(whole, epochs=3, seed=5, **options)
    fit(with_dropout().half(), epochs=1, seed=5, checkpoint=tmp_path / "run", **options)
    fit(resumed, epochs=3, checkpoint=tmp_path / "run", resume=True, **options)
    assert_equal(resumed.state_dict(), whole.state_dict())


def test_another_run_is_not_resumed(tmp_path):
    path, model = tmp_path / "run.safetensors", nn.Linear(3, 1)
    fit(model, checkpoint=path)
    with pytest.raises(ValueError, match="batch_size=5, not 6"):
        fit(model, checkpoint=path, resume=True, batch_size=6)
    nn.save(model, path)
    with pytest.raises(ValueError, match="weights and no run"):
        fit(model, checkpoint=path, resume=True)


def test_the_table_goes_to_stdout_and_the_bar_to_stderr(capsys):
    history = fit(nn.Linear(3, 1), verbose=True)
    printed = capsys.readouterr()
    assert printed.out == f"{history}\n"
    assert printed.err.count(f"compiling for {se.config.device}") == 1
    assert "epoch 2/2" in printed.err
    fit(nn.Linear(3, 1))
    assert capsys.readouterr() == ("", "")


def test_a_history_plots_a_panel_for_each_measure(tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    history = nn.History(loss=[3, 2], error=[1, 0], val_loss=[4, 5], seconds=[1, 1])
    panels = history.plot(tmp_path / "history.png").axes
    drawn = {panel.get_ylabel(): [list(line.get_ydata()) for line in panel.lines] for panel in panels}
    assert drawn == {"loss": [[3, 2], [4, 5]], "error": [[1, 0]]}
    assert (tmp_path / "history.png").read_bytes().startswith(b"\x89PNG")


def test_plotting_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        nn.History().plot()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"y": Y[:5]}, ValueError, "y has 5 samples where 23"),
        ({"x": X[:0], "y": Y[:0]}, ValueError, "no samples"),
        ({"x": SEQUENCES, "y": SEQUENCES[::-1]}, ValueError, "not those of x"),
        ({"lengths": [1]}, ValueError, "lengths has the shape"),
        ({"validation_split": 0.001}, ValueError, "holds out 0 of 23"),
        ({"validation_split": 0.5, "validation_data": (X, Y)}, ValueError, "not both"),
        ({"validation_data": (X, Y, [1] * 23)}, ValueError, "form of the training data"),
        ({"loss": lambda found, wanted: found - wanted}, TypeError, "loss must be a scalar"),
        ({"metrics": {"loss": nn.mse_loss}}, ValueError, "cannot be named"),
        ({"optimizer": "adam"}, TypeError, "such as nn.optim.adam"),
        ({"x": list(X)}, TypeError, "as x holds sequences"),
        ({"y": Y[:, 0]}, se.ShapeError, "must have the same shape"),
        ({"resume": True}, ValueError, "needs a checkpoint"),
        ({"checkpoint": "no/such/folder"}, FileNotFoundError, "does not exist"),
    ],
)
def test_misuse_is_named(options, error, message):
    with pytest.raises(error, match=message):
        fit(nn.Linear(3, 1), **options)
