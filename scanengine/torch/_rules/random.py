"""Draws, from the engine's own generator: PyTorch's distributions, and other numbers."""

from __future__ import annotations

from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine.torch._rules.rule import AtenRules, Promotion, Variable, typed

RULES = AtenRules(Promotion.NONE)


def _wide(dtype: Any) -> str:
    return "float64" if dtype == "float64" else "float32"


def _uniform(shape: Any, dtype: Any, stream: se.RandomStream) -> Any:
    return stream.uniform(size=tuple(shape), dtype=dtype)


def _normal(shape: Any, mean: Any, deviation: Any, dtype: Any, stream: se.RandomStream) -> Any:
    """PyTorch gives the parameters of a draw no gradient."""
    z = stream.normal(size=tuple(shape), dtype=_wide(dtype))
    return se.disconnected_grad(typed(mean, z) + typed(deviation, z) * z)


def _integers(low: Any, high: Any, shape: Any, stream: se.RandomStream) -> Any:
    return stream.integers(low, high, size=tuple(shape))


RULES.add_all(
    {
        "rand": lambda size, dtype, stream: _uniform(size, dtype, stream),
        "rand_like": lambda x, dtype, stream: _uniform(x.shape, dtype, stream),
        "randn": lambda size, dtype, stream: _normal(size, 0, 1, dtype, stream),
        "randn_like": lambda x, dtype, stream: _normal(x.shape, 0, 1, dtype, stream),
        "normal.default": lambda x, mean, std, dtype, stream: _normal(x.shape, mean, std, dtype, stream),
        "normal.float_float": lambda mean, std, size, dtype, stream: _normal(size, mean, std, dtype, stream),
        "randint.default": lambda high, size, stream: _integers(0, high, size, stream),
        "randint.low": lambda low, high, size, stream: _integers(low, high, size, stream),
        "poisson": lambda rate, stream: stream.poisson(rate),
    }
)


@RULES.add("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_of_tensors(mean: Any, deviation: Any, *, dtype: Any, stream: se.RandomStream) -> Any:
    return _normal((mean + deviation).shape, mean, deviation, dtype, stream)


@RULES.add("uniform")
def _uniform_between(x: Any, low: Any, high: Any, *, dtype: Any, stream: se.RandomStream) -> Any:
    fraction = _uniform(x.shape, dtype, stream)
    return typed(low, fraction) + typed(high - low, fraction) * fraction


@RULES.add("exponential")
def _exponential(x: Any, rate: Any, *, dtype: Any, stream: se.RandomStream) -> Any:
    return -T.log1p(-T.maximum(_uniform(x.shape, "float64", stream), 2.0**-54)) / rate


@RULES.add("bernoulli")
def _bernoulli(x: Any, p: Any = None, *, stream: se.RandomStream) -> Any:
    p, fraction = x if p is None else p, _uniform(x.shape, _wide(x.dtype), stream)
    return fraction < (typed(p, fraction) if isinstance(p, Variable) else p)


@RULES.add("native_dropout", only_if=lambda x, p, train: train is not False)
def _dropout(x: Any, p: Any, _: Any, *, stream: se.RandomStream) -> tuple[Any, Any]:
    is_kept = _bernoulli(x, 1 - p, stream=stream)
    return T.where(
        is_kept, x * T.cast(1 / T.maximum(T.asarray(1 - p, "float64"), 1e-30), _wide(x.dtype)), 0
    ), is_kept


@RULES.add("multinomial")
def _multinomial(weights: Any, count: int, replacement: bool, *, stream: se.RandomStream) -> Any:
    logits = T.log(T.cast(se.disconnected_grad(weights), _wide(weights.dtype)))
    if replacement or count == 1:
        return T.moveaxis(stream.categorical(logits, size=(count, *logits.shape[:-1])), 0, -1)
    return T.top_k(logits - T.log(_exponential(logits, 1, dtype=logits.dtype, stream=stream)), count)[1]
