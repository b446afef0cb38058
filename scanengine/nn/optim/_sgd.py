"""Stochastic gradient descent, with plain or Nesterov momentum."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import non_negative
from scanengine.nn.optim._base import Optimizer, Slot, build_optimizer


def sgd(
    loss: T.TensorVariable | None,
    params: Iterable[se.SharedVariable],
    lr: float | T.TensorVariable = 1e-3,
    *,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    clip_norm: float | None = None,
    grads: Iterable[Any] | None = None,
    rank_weight: Any = None,
) -> Optimizer:
    """The updates for one step of ``torch.optim.SGD``. For the options that all share, see `adam`.

    ::

        velocity = momentum * velocity + (1 - dampening) * gradient     # at first, the gradient
        value -= lr * (gradient + momentum * velocity if nesterov else velocity)

    Examples
    --------
    >>> w = se.shared(5.0)
    >>> se.function([], updates=sgd(w**2, [w], lr=0.25))()
    >>> float(w.get_value())
    2.5
    """
    momentum, weight_decay = non_negative("momentum", momentum), non_negative("weight_decay", weight_decay)
    if nesterov and (dampening or not momentum):
        raise ValueError("nesterov needs a momentum, and no dampening")

    def rule(slot: Slot, rate: T.TensorVariable, step: T.TensorVariable) -> T.TensorVariable:
        direction = gradient = slot.descent(maximize, weight_decay)
        if momentum:
            push = T.where(step > 1, (1 - float(dampening)) * gradient, gradient) if dampening else gradient
            velocity = slot.accumulate("momentum_buffer", lambda old: momentum * old + push)
            direction = gradient + momentum * velocity if nesterov else velocity
        return slot.value - slot.narrowed(rate) * direction

    return build_optimizer(rule, loss, params, lr, clip_norm=clip_norm, grads=grads, rank_weight=rank_weight)
