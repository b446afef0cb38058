"""PyTorch's initialisers. Each fills a shared variable or a NumPy array in place, and returns it.

They draw from `generator`, which is NumPy's, or by default from the one that `manual_seed` sets.

>>> from scanengine.nn import Linear
>>> weight = orthogonal_(Linear(3, 3).weight).get_value()
>>> bool(np.allclose(weight @ weight.T, np.eye(3), atol=1e-6))
True
"""

from scanengine.nn._init import (
    calculate_gain,
    constant_,
    eye_,
    kaiming_normal_,
    kaiming_uniform_,
    normal_,
    ones_,
    orthogonal_,
    trunc_normal_,
    uniform_,
    xavier_normal_,
    xavier_uniform_,
    zeros_,
)

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]
