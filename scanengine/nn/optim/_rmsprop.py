"""RMSprop (Tieleman and Hinton, 2012)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import fraction, non_negative
from scanengine.nn.optim._base import Optimizer, Slot, build_optimizer


def rmsprop(
    loss: T.TensorVariable | None,
    params: Iterable[se.SharedVariable],
    lr: float | T.TensorVariable = 1e-2,
    *,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    centered: bool = False,
    maximize: bool = False,
    clip_norm: float | None = None,
    grads: Iterable[Any] | None = None,
    rank_weight: Any = None,
) -> Optimizer:
    """The updates for one step of ``torch.optim.RMSprop``. For the options that all share, see `adam`.

    ::

        square = alpha * square + (1 - alpha) * gradient**2     # if centered, less the squared mean
        velocity = momentum * velocity + gradient / (sqrt(square) + eps)
        value -= lr * velocity
    """
    alpha, eps = fraction("alpha", alpha), non_negative("eps", eps)
    momentum, weight_decay = non_negative("momentum", momentum), non_negative("weight_decay", weight_decay)

    def rule(slot: Slot, rate: T.TensorVariable, step: T.TensorVariable) -> T.TensorVariable:
        gradient = slot.descent(maximize, weight_decay)
        square = slot.average("square_avg", gradient * gradient, alpha)
        if centered:
            square = square - slot.average("grad_avg", gradient, alpha) ** 2
        direction = scaled = gradient / (T.sqrt(square) + eps)
        if momentum:
            direction = slot.accumulate("momentum_buffer", lambda old: momentum * old + scaled)
        return slot.value - slot.narrowed(rate) * direction

    return build_optimizer(rule, loss, params, lr, clip_norm=clip_norm, grads=grads, rank_weight=rank_weight)
