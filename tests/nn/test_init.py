import numpy as np
import pytest
from scipy import stats

import scanengine as se
from scanengine import nn

SHAPE = (30, 20, 5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 2, "std": 0.1}),
        ("trunc_normal_", {"std": 3}),
        ("trunc_normal_", {"a": 1, "b": 9}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 3}),
    ],
)
def test_a_random_initialiser_has_pytorchs_distribution(torch, name, options):
    weight = se.shared(np.zeros(SHAPE, "float32"))
    assert getattr(nn.init, name)(weight, **options) is weight
    theirs = getattr(torch.nn.init, name)(torch.empty(SHAPE), **options)
    assert stats.ks_2samp(weight.get_value().ravel(), theirs.numpy().ravel()).pvalue > 1e-3


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonal_rows_or_columns(shape):
    assert np.allclose(np.linalg.svd(nn.init.orthogonal_(np.empty(shape), 2))[1], 2)


def test_fixed_values_fill_a_part_of_an_array():
    x = nn.init.eye_(np.empty((3, 4)))
    nn.init.constant_(x[1, 2:], 7), nn.init.ones_(x[0]), nn.init.zeros_(x[2])
    assert x.tolist() == [[1, 1, 1, 1], [0, 1, 7, 7], [0, 0, 0, 0]]


def test_a_seed_or_a_generator_repeats_the_values():
    def drawn(**options):
        nn.manual_seed(1)
        return nn.init.normal_(np.empty(3), **options).tolist()

    assert drawn() == drawn() != drawn(generator=np.random.default_rng(5))


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda layer: nn.init.zeros_(layer.bias[:1]), TypeError, "to fill a part"),
        (lambda layer: nn.init.xavier_normal_(layer.bias), ValueError, "at least two axes"),
        (lambda layer: nn.init.kaiming_normal_(layer.weight, mode="in"), ValueError, "'fan_in', 'fan_out'"),
        (lambda layer: nn.init.uniform_(layer.bias, 1, 0), ValueError, "b - a must be zero or more"),
        (lambda layer: nn.init.normal_(np.arange(3)), TypeError, "cannot fill an array of int64"),
        (lambda layer: nn.init.calculate_gain("gelu"), ValueError, "the choices are"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(nn.Linear(2, 2))
