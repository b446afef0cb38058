"""Arithmetic, activations and comparisons."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine._frontend import DTYPES
from scanengine.torch._rules.rule import AtenRules, Promotion, is_literal, scaled

RULES = AtenRules(Promotion.RESULT)


def _unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """With a signature that takes no further argument, which might mean something else to PyTorch."""
    return lambda x: function(x)


_NAMESAKES = """
    abs ceil cos cosh digamma erf erfc erfinv exp exp2 expm1 floor lgamma log log10 log1p log2 reciprocal
    relu rsqrt sigmoid sign silu sin sinh sqrt tan tanh trunc
"""
RULES.add_all({name: _unary(getattr(T, name)) for name in _NAMESAKES.split()})
RULES.add_all(
    {
        "acos": lambda x: T.arccos(x),
        "asin": lambda x: T.arcsin(x),
        "atan": lambda x: T.arctan(x),
        "acosh": lambda x: T.arccosh(x),
        "asinh": lambda x: T.arcsinh(x),
        "atanh": lambda x: T.arctanh(x),
        "atan2": lambda y, x: T.arctan2(y, x),
        "hypot": lambda x, y: T.hypot(x, y),
        "neg": lambda x: -x,
        "sgn": lambda x: T.sign(x),
        "round": lambda x, decimals=0: T.round(x, decimals),
        "special_erfcx": T.erfcx,
        "special_log_ndtr": T.log_ndtr,
        "add": lambda x, y, alpha=1: x + scaled(y, alpha),
        "sub": lambda x, y, alpha=1: x - scaled(y, alpha),
        "rsub": lambda x, y, alpha=1: y - scaled(x, alpha),
        "mul": lambda x, y: x * y,
        "floor_divide": lambda x, y: x // y,
        "remainder": lambda x, y: x % y,
        "fmod": lambda x, y: T.sign(x) * (abs(x) % abs(y)) if x.dtype[0] in "iu" else x - _whole(x / y) * y,
        "pow": lambda x, y: x**y,
        "maximum max.other": lambda x, y: T.maximum(x, y),
        "minimum min.other": lambda x, y: T.minimum(x, y),
        "fmax": lambda x, y: T.where((x >= y) | T.isnan(y), x, y),
        "fmin": lambda x, y: T.where((x <= y) | T.isnan(y), x, y),
        "logaddexp": T.logaddexp,
        "xlogy": T.xlogy,
        "special_xlog1py": T.xlog1py,
        "addcmul": lambda x, a, b, value=1: x + scaled(a * b, value),
        "addcdiv": lambda x, a, b, value=1: x + scaled(a / b, value),
        "lerp": lambda start, end, weight: start + weight * (end - start),
        "clamp": lambda x, low, high: T.clip(x, low, high),
        "clamp_min": lambda x, low: T.clip(x, low, None),
        "clamp_max": lambda x, high: T.clip(x, None, high),
        "logit": lambda x, eps: T.logit(x if eps is None else T.clip(x, eps, 1 - eps)),
        "gelu": lambda x, approximate: T.gelu(x, approximate),
        "log_sigmoid_forward": lambda x: (T.log_sigmoid(x), x),
        "leaky_relu": lambda x, slope: T.where(x > 0, x, x * slope),
        "_prelu_kernel": lambda x, slope: T.where(x > 0, x, x * slope),
        "hardtanh": lambda x, low, high: _within(x, low, high),
        "hardsigmoid": lambda x: _within(x + 3, 0, 6) / 6,
        "hardswish": lambda x: x * _within(x + 3, 0, 6) / 6,
        "threshold": lambda x, threshold, value: T.where(x <= threshold, value, x),
        "hardshrink": lambda x, limit: T.where(abs(x) <= limit, 0, x),
        "softshrink": lambda x, limit: T.where(abs(x) <= limit, 0, x - T.sign(x) * limit),
        "bitwise_and __and__": lambda x, y: x & y,
        "bitwise_or __or__": lambda x, y: x | y,
        "bitwise_xor __xor__": lambda x, y: x ^ y,
        "bitwise_not": lambda x: ~x,
        "bitwise_left_shift __lshift__": lambda x, y: x << y,
        "bitwise_right_shift __rshift__": lambda x, y: x >> y,
        # The backward of a `torch.autograd.Function` may call these.
        "tanh_backward": lambda g, y: g * (1 - y * y),
        "sigmoid_backward": lambda g, y: g * y * (1 - y),
        "threshold_backward": lambda g, x, threshold: T.where(x <= threshold, 0, g),
    }
)
RULES.add_all(
    {
        "eq": T.equal,
        "ne": T.not_equal,
        "lt": T.less,
        "le": T.less_equal,
        "gt": T.greater,
        "ge": T.greater_equal,
    },
    promotion=Promotion.COMMON,
)
RULES.add_all(
    {
        "logical_and": T.logical_and,
        "logical_or": T.logical_or,
        "logical_xor": T.logical_xor,
        "logical_not": T.logical_not,
        "isnan": T.isnan,
        "isinf": T.isinf,
        "where": lambda condition, x, y, dtype: T.where(condition, T.cast(x, dtype), T.cast(y, dtype)),
        "masked_fill": lambda x, mask, value, dtype: T.where(mask, T.asarray(value, dtype), x),
    },
    promotion=Promotion.NONE,
)


def _whole(x: Any) -> Any:
    return se.disconnected_grad(T.trunc(x))


def _within(x: Any, low: Any, high: Any) -> Any:
    """`clip`, with no gradient at the ends."""
    return T.where(x <= low, low, T.where(x >= high, high, x))


@RULES.add("div")
def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return T.sign(x) * T.sign(y) * (abs(x) // abs(y)) if x.dtype[0] in "iu" else T.trunc(x / y)
    return x // y if rounding_mode == "floor" else x / y


@RULES.add("elu")
def _elu(x: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    below = T.expm1(scaled(T.where(x > 0, 0, x), input_scale))
    return scaled(T.where(x > 0, x, scaled(below, alpha)), scale)


RULES.add("celu")(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))


@RULES.add("softplus")
def _softplus(x: Any, beta: Any, threshold: Any) -> Any:
    smooth = T.softplus(scaled(x, beta))
    return T.where(scaled(x, beta) > threshold, x, smooth if is_literal(beta, 1) else smooth / beta)


@RULES.add("nan_to_num", only_if=lambda x, *_: x.dtype.is_floating_point)
def _nan_to_num(x: Any, nan: Any, above: Any, below: Any, *, dtype: Any) -> Any:
    most = float(DTYPES[dtype].most)
    x = T.where(T.isnan(x), 0 if nan is None else nan, x)
    x = T.where(T.equal(x, math.inf), most if above is None else above, x)
    return T.where(T.equal(x, -math.inf), -most if below is None else below, x)
