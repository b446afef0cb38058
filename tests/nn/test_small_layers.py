"""Activations, `LayerNorm`, `Dropout`, `Flatten`, `Sequential` and `mse_loss`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scanengine as se
import scanengine.tensor as T
from scanengine import nn


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        *((kind, ()) for kind in ("ReLU", "LeakyReLU", "Sigmoid", "Tanh", "Flatten")),
        ("LeakyReLU", (0.2,)),
        ("Flatten", (0, -2)),
        ("Flatten", (-1,)),
        ("Dropout", (0.0,)),
        ("LayerNorm", (4,)),
        ("LayerNorm", ([3, 4], 0.1)),
        ("LayerNorm", (4, 1e-5, False)),
        ("LayerNorm", (4, 1e-5, True, False)),
    ],
    ids=str,
)
def test_layers_match_pytorch(torch, rng, assert_like_pytorch, kind, arguments):
    ours, theirs = (getattr(library, kind)(*arguments) for library in (nn, torch.nn))
    np.testing.assert_equal(ours.state_dict(), {name: x.numpy() for name, x in theirs.state_dict().items()})
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    x = rng.normal(size=(2, 3, 4))
    x[0, 0, 0] = 0  # where ReLU has a corner
    assert_like_pytorch(ours, theirs, x)


def test_layer_norm_squares_float16_without_overflow():
    found = nn.LayerNorm(2).half()(np.float16([[-1000, 1000]]))
    assert_array_equal(found, np.float16([[-1, 1]]), strict=True)


def test_layer_norm_does_not_broadcast_its_input():
    with pytest.raises(se.ShapeError):
        nn.LayerNorm(3)(np.ones((2, 1), "float32"))


def test_dropout_zeroes_its_share_and_the_gradient_sees_the_same_mask(device):
    x = T.vector("x")
    y = nn.Dropout(0.25)(x)
    found, gradient = se.function([x], [y, se.grad(y.sum(), x)])(np.ones(4000, "float32"))
    assert np.mean(found == 0) == pytest.approx(0.25, abs=0.03)
    assert_allclose(found[found != 0], 4 / 3, rtol=1e-6)
    assert_array_equal(gradient, found, strict=True)


def test_dropout_is_off_in_eval_and_total_at_one():
    ones = np.ones(9, "float16")
    assert_array_equal(nn.Dropout().eval()(ones), ones, strict=True)
    assert_array_equal(nn.Dropout(1)(ones), 0 * ones, strict=True)


def test_sequential_is_a_list_of_layers():
    first, second, third = nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)
    model = nn.Sequential(first, nn.ReLU()).extend([third])
    x = np.float32([[1, -2]])
    model(x)
    model[1] = second
    assert (list(model), len(model), model[-1]) == ([first, second, third], 3, third)
    assert_allclose(model(x), third(np.tanh(first(x))), atol=1e-6)
    assert list(model[1:].append(first).state_dict()) == ["2.weight", "2.bias", "3.weight", "3.bias"]
    assert list(nn.Sequential({"head": third}).state_dict()) == ["head.weight", "head.bias"]
    with pytest.raises(TypeError, match="holds modules"):
        nn.Sequential(nn.ReLU)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse_loss_matches_pytorch(torch, rng, assert_like_pytorch, reduction):
    assert_like_pytorch(
        nn.Module(),
        torch.nn.MSELoss(reduction=reduction),
        *rng.normal(size=(2, 3, 4)),
        call_ours=lambda a, b: nn.mse_loss(a, b, reduction=reduction),
    )


def test_mse_loss_does_not_broadcast():
    with pytest.raises(se.ShapeError):
        nn.mse_loss(np.ones((3, 1)), np.ones(3))


def test_integers_neither_wrap_round_nor_widen_a_square():
    assert_array_equal(nn.mse_loss(np.uint8([1]), np.uint8([31])), np.float32(900), strict=True)
    assert nn.mse_loss(np.float32([1]), np.int64([1])).dtype == "float32"


def test_a_float16_mean_square_does_not_overflow():
    errors = np.float16([400, 0, 0, 0])
    assert_array_equal(nn.mse_loss(errors, 0 * errors), np.float16(40000), strict=True)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("SiLU", ()), ("GELU", ()), ("GELU", ("tanh",)), ("RMSNorm", (4,)), ("RMSNorm", ((3, 4), 0.1, False))],
)
def test_activations_and_rms_norm_match_pytorch(torch, rng, assert_like_pytorch, name, arguments):
    theirs = getattr(torch.nn, name)(*arguments)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    assert_like_pytorch(getattr(nn, name)(*arguments), theirs, 3 * rng.normal(size=(2, 3, 4)))
