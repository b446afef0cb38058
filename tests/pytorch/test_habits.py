"""PyTorch's habits and files, as its users have them."""

import numpy as np
import pytest

import scanengine as se
import scanengine.tensor as T
from scanengine import nn
from scanengine.torch import wrap

torch = pytest.importorskip("torch")

_IDS = np.random.default_rng(13).integers(20, size=(6, 3))


def close(got, want, tol=1e-8):
    got, want = (v.detach().numpy() if isinstance(v, torch.Tensor) else v for v in (got, want))
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=tol, atol=tol, equal_nan=False)


def _elman(x, u):
    def step(h, x_t):
        h = T.tanh(x_t + h @ u)
        return h, h

    return se.recur(step, T.zeros_like(x[0]), x)[1]


def _plain_elman(x, u):
    h, hs = torch.zeros_like(x[0]), []
    for x_t in x:
        h = torch.tanh(x_t + h @ u)
        hs.append(h)
    return torch.stack(hs)


class _Net(torch.nn.Module):
    def __init__(self, loop):
        super().__init__()
        torch.manual_seed(2)
        self.loop, self.first = loop, torch.nn.Linear(3, 6)
        self.u = torch.nn.Parameter(torch.randn(6, 6) / 4)

    def forward(self, x):
        return self.loop(self.first(x), self.u).float().square().sum()


def test_wrapped_loop_inside_a_model_given_to_the_pytorch_compiler():
    ours, theirs = _Net(wrap(_elman)), _Net(_plain_elman)
    x = torch.randn(7, 2, 3)
    got, want = torch.compile(ours, backend="aot_eager")(x), theirs(x)
    got.backward(), want.backward()
    close(got, want, 1e-4)
    close(ours.u.grad, theirs.u.grad, 1e-4)
    close(ours.first.weight.grad, theirs.first.weight.grad, 1e-4)


def test_wrapped_loop_after_a_layer_run_under_half_precision_autocast():
    ours, theirs = _Net(wrap(_elman)), _Net(_plain_elman)
    x = torch.randn(7, 2, 3)
    with torch.autocast("cpu", dtype=torch.float16):
        got, want = ours(x), theirs(x)
    got.backward(), want.backward()
    close(got, want, 2e-2)
    close(ours.u.grad, theirs.u.grad, 2e-2)


def _language_model(layers, tied=False):
    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.words, self.rnn, self.out = (
                layers.Embedding(20, 8),
                layers.LSTM(8, 8, 2),
                layers.Linear(8, 20),
            )
            if tied:
                self.out.weight = self.words.weight

        def forward(self, ids):
            return self.out(self.rnn(self.words(ids))[0])

    return Model()


def test_bfloat16_safetensors_file_loads(tmp_path):
    import safetensors.torch

    theirs, ours = _language_model(torch.nn).bfloat16(), _language_model(nn)
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    nn.load(ours, tmp_path / "model.safetensors")
    close(ours(_IDS), theirs.float()(torch.tensor(_IDS)), 1e-5)


def test_tied_weights_load_from_a_file_that_holds_the_shared_tensor_once(tmp_path):
    import safetensors.torch

    theirs, ours = _language_model(torch.nn, tied=True), _language_model(nn, tied=True)
    safetensors.torch.save_model(theirs, tmp_path / "model.safetensors")
    nn.load(ours, tmp_path / "model.safetensors")
    close(ours(_IDS), theirs(torch.tensor(_IDS)), 1e-5)
