"""A resumed run with a patience ends with the weights of its best epoch."""

import functools
import json

import numpy as np
import pytest
import safetensors

from scanengine import nn
from scanengine.nn._files import read_checkpoint, write_checkpoint

X = np.linspace(-1, 1, 16, dtype="float32")[:, None]


@pytest.fixture
def model():
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": np.zeros((1, 1)), "bias": np.zeros(1)})
    return model


@pytest.fixture
def fit(model, tmp_path):
    """The weight rises from 0 towards 1, so the validation loss is least where it passes `slope`."""

    def run(slope, **options):
        optimizer = functools.partial(nn.optim.sgd, lr=0.1)
        options |= {"checkpoint": tmp_path / "run", "resume": True, "validation_data": (X, slope * X)}
        history = nn.fit(model, X, X, loss=nn.mse_loss, optimizer=optimizer, verbose=False, **options)
        return history, np.mean((model(X) - slope * X) ** 2)

    return run


def test_fit_resumed_with_patience_ends_with_the_best_weights(fit, device):
    fit(-1, epochs=3)
    history, loss = fit(-1, epochs=10, patience=3)
    assert loss == pytest.approx(min(history["val_loss"]), rel=1e-4)


@pytest.mark.parametrize("before", [[(2, None)], [(3, None)], [(9, None)], [(4, 5), (5, None)], [(9, 1)]])
def test_the_best_weights_outlast_any_change_of_patience(fit, before):
    for epochs, patience in before:
        history, loss = fit(0.2, epochs=epochs, patience=patience)
        assert patience or loss == pytest.approx(history["val_loss"][-1], rel=1e-3)
    history, loss = fit(0.2, epochs=10, patience=3)
    assert (history.best_epoch, loss) == (3, pytest.approx(history["val_loss"][2], rel=1e-3))


def test_a_min_delta_that_needs_weights_which_are_gone_is_refused(fit):
    fit(0.2, epochs=5, patience=9)
    with pytest.raises(ValueError, match="the best epoch would be 1"):
        fit(0.2, epochs=10, patience=9, min_delta=1)


def test_an_earlier_file_without_the_best_weights_resumes_only_without_patience(fit, tmp_path):
    fit(0.2, epochs=5)
    saved = read_checkpoint(tmp_path / "run")
    del saved.run["best_epoch"]
    write_checkpoint(tmp_path / "run", saved._replace(best={}))
    for epochs in (6, 7):
        with pytest.raises(ValueError, match="the best epoch would be 3"):
            fit(0.2, epochs=10, patience=9)
        assert fit(0.2, epochs=epochs)[0].epochs == epochs


def test_without_patience_the_latest_weights_are_not_stored_twice(fit, tmp_path):
    fit(1, epochs=2)
    with safetensors.safe_open(tmp_path / "run", "numpy") as file:
        assert sorted(file.keys()) == ["bias", "optimizer/step", "weight"]
        assert json.loads(file.metadata()["run"])["best_epoch"] == 2
