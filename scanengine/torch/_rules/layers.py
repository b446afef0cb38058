"""The operators of `torch.nn`'s layers."""

from __future__ import annotations

import itertools
import math
from typing import Any

import scanengine.tensor as T
from scanengine.torch._rules.movement import window
from scanengine.torch._rules.rule import Promotion, Rules

RULES = Rules(Promotion.RESULT)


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
    rank, groups = x.ndim - 2, geometry[-1]
    strides, padding, dilations = (each * rank if len(each) == 1 else each for each in geometry[:3])
    x = T.pad(x, [(0, 0), (0, 0), *((n, n) for n in padding)]) if any(padding) else x
    kernel, (batch, channels, *sizes) = [int(n) for n in weight.shape[2:]], x.shape
    axes = list(zip(sizes, kernel, strides, dilations, strict=True))
    lengths = [(size - dilation * (width - 1) - 1) // stride + 1 for size, width, stride, dilation in axes]
    shifted = []
    for position in itertools.product(*map(range, kernel)):
        part = x
        for axis, at in enumerate(position):
            part = window(part, 2 + axis, at * dilations[axis], lengths[axis], strides[axis])
        shifted.append(part)
    depth = channels // groups * len(shifted)
    columns = T.stack(shifted, 2).reshape((batch, groups, depth, math.prod(lengths)))
    y = (weight.reshape((groups, -1, depth)) @ columns).reshape((batch, weight.shape[0], *lengths))
    return y if bias is None else y + bias.reshape((-1, *(1,) * rank))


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
