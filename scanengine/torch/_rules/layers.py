"""The operators of `torch.nn`'s layers."""

from __future__ import annotations

import math
from typing import Any

import scanengine.tensor as T
from scanengine._frontend import GradientRule
from scanengine.torch._rules.movement import window
from scanengine.torch._rules.rule import AtenRules, Promotion

RULES = AtenRules(Promotion.RESULT)


@RULES.add("native_layer_norm")
def _layer_norm(x: Any, shape: list[int], weight: Any, bias: Any, eps: Any) -> tuple[Any, Any, Any]:
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    centred = x - (mean := x.mean(axes, keepdims=True))
    y = centred * (scale := T.rsqrt((centred * centred).mean(axes, keepdims=True) + eps))
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


@RULES.add("native_group_norm")
def _group_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> tuple[Any, Any, Any]:
    *_, groups, eps = rest
    y, mean, scale = _layer_norm(x.reshape((x.shape[0], groups, -1)), [-1], None, None, eps)
    y, by_channel = y.reshape(x.shape), (-1, *(1,) * (x.ndim - 2))
    y = y if weight is None else y * weight.reshape(by_channel)
    return y if bias is None else y + bias.reshape(by_channel), mean[..., 0], scale[..., 0]


@RULES.add("_fused_rms_norm", only_if=lambda x, shape, weight, eps: eps is not None)
def _rms_norm(x: Any, shape: list[int], weight: Any, eps: Any) -> tuple[Any, Any]:
    scale = T.rsqrt((x * x).mean(tuple(range(x.ndim - len(shape), x.ndim)), keepdims=True) + eps)
    return x * scale if weight is None else x * scale * weight, scale


def _is_forward(*args: Any) -> bool:
    return not args[6]


@RULES.add("convolution", only_if=_is_forward, is_slower=True)
def _convolution(x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    """One product, of the weights with a shifted copy of the input for each position in the kernel."""
    (batch, channels, *_), groups = x.shape, geometry[-1]
    shifted = _shifted(x, [int(n) for n in weight.shape[2:]], *geometry[:3])
    depth, lengths = channels // groups * len(shifted), shifted[0].shape[2:]
    columns = T.stack(shifted, 2).reshape((batch, groups, depth, math.prod(lengths)))
    y = (weight.reshape((groups, -1, depth)) @ columns).reshape((batch, weight.shape[0], *lengths))
    return y if bias is None else y + bias.reshape((-1, *(1,) * len(lengths)))


def _shifted(x: Any, kernel: list[int], *geometry: list[int], fill: float = 0) -> list[Any]:
    """For each position in a kernel over the last axes, the elements of `x` that it meets."""
    strides, padding, dilations = (each * len(kernel) if len(each) == 1 else each for each in geometry)
    first = x.ndim - len(kernel)
    if any(padding):
        x = T.pad(x, [*[(0, 0)] * first, *((n, n) for n in padding)], constant_values=fill)
    parts = [x]
    for axis, width, stride, dilation in zip(range(first, x.ndim), kernel, strides, dilations, strict=True):
        length = (x.shape[axis] - dilation * (width - 1) - 1) // stride + 1
        parts = [window(part, axis, at * dilation, length, stride) for part in parts for at in range(width)]
    return parts


def _pooled(x: Any, kernel: list[int], stride: list[int], *geometry: list[int], fill: float = 0) -> list[Any]:
    return _shifted(x, kernel * 2 if len(kernel) == 1 else kernel, stride or kernel, *geometry, fill=fill)


@RULES.add("max_pool2d_with_indices", only_if=lambda *args: not args[-1], is_slower=True)
def _max_pool(x: Any, *geometry: Any) -> tuple[Any, Any]:
    """The first of a tie has the gradient."""
    positions = T.arange(x.shape[-2] * x.shape[-1]).reshape(x.shape[-2:])
    values, places = _pooled(x, *geometry[:-1], fill=-math.inf), _pooled(positions, *geometry[:-1])
    best, where = values[0], places[0]
    for value, place in zip(values[1:], places[1:], strict=True):
        wins = (value > best) | T.isnan(value)
        best, where = T.where(wins, value, best), T.where(wins, place, where)
    return best, T.broadcast_to(where, best.shape)


@RULES.add("avg_pool2d", only_if=lambda *args: not args[4] and (args[5] or not any(args[3])), is_slower=True)
def _average_pool(x: Any, kernel: Any, stride: Any, padding: Any, *options: Any) -> Any:
    parts = _pooled(x, kernel, stride, padding, [1])
    return sum(parts[1:], parts[0]) / (options[-1] or len(parts))


@RULES.add("binary_cross_entropy")
def _binary_cross_entropy(p: Any, target: Any, weight: Any, reduction: int) -> Any:
    """PyTorch clamps each logarithm at -100, and separately the gradient's denominator at 1e-12."""
    rule = GradientRule([(target - 1) * T.maximum(T.log1p(-p), -100) - target * T.maximum(T.log(p), -100)])
    [g] = rule.cotangents
    [loss] = rule.attach([p, target], [g * (p - target) / T.maximum(p * (1 - p), 1e-12), -g * T.logit(p)])
    loss = loss if weight is None else loss * weight
    return loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()


# On a GPU, the cells of `torch.nn` reach these. The last result of each is for PyTorch's own backward pass.


def _biased(gates: Any, bias: Any) -> Any:
    return gates if bias is None else gates + bias


@RULES.add("_thnn_fused_lstm_cell")
def _lstm_cell(from_input: Any, from_state: Any, c: Any, input_bias: Any, state_bias: Any) -> tuple[Any, ...]:
    i, f, g, o = T.split(gates := _biased(from_input, input_bias) + _biased(from_state, state_bias), 4, 1)
    c = T.sigmoid(f) * c + T.sigmoid(i) * T.tanh(g)
    return T.sigmoid(o) * T.tanh(c), c, gates


@RULES.add("_thnn_fused_gru_cell")
def _gru_cell(from_input: Any, from_state: Any, h: Any, input_bias: Any, state_bias: Any) -> tuple[Any, Any]:
    x, s = T.split(_biased(from_input, input_bias), 3, 1), T.split(_biased(from_state, state_bias), 3, 1)
    new = T.tanh(x[2] + T.sigmoid(x[0] + s[0]) * s[2])
    return new + T.sigmoid(x[1] + s[1]) * (h - new), T.tile(h, (1, 5))
