"""Adam (Kingma and Ba, 2015), and its form with decoupled weight decay (Loshchilov and Hutter, 2019)."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import non_negative
from scanengine.nn.optim._base import Optimizer, Rule, Slot, build_optimizer


def adam(
    loss: T.TensorVariable | None,
    params: Iterable[se.SharedVariable],
    lr: float | T.TensorVariable = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    maximize: bool = False,
    clip_norm: float | None = None,
    grads: Iterable[Any] | None = None,
    rank_weight: Any = None,
) -> Optimizer:
    """The updates for one step of ``torch.optim.Adam``.

    Parameters
    ----------
    lr
        A number, or a scalar variable. A shared one can be changed between calls.
    clip_norm
        First scale the gradients down, if need be, to this joint Euclidean norm.
    grads
        One gradient for each parameter, to use in place of those of `loss`, which may then be None.
    rank_weight
        Among several ranks, how much this one's gradients count in their average. By default it is
        what `loss` is a mean over: see `scanengine.distributed.weight_of`.

    Examples
    --------
    >>> w = se.shared(5.0)
    >>> step = se.function([], updates=adam(w**2, [w], lr=0.5))
    >>> step()
    >>> float(w.get_value())
    4.5
    """
    rule = _rule(betas, eps, weight_decay, amsgrad=amsgrad, maximize=maximize, is_decoupled=False)
    return build_optimizer(rule, loss, params, lr, clip_norm=clip_norm, grads=grads, rank_weight=rank_weight)


def adamw(
    loss: T.TensorVariable | None,
    params: Iterable[se.SharedVariable],
    lr: float | T.TensorVariable = 1e-3,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    amsgrad: bool = False,
    maximize: bool = False,
    clip_norm: float | None = None,
    grads: Iterable[Any] | None = None,
    rank_weight: Any = None,
) -> Optimizer:
    """The updates of ``torch.optim.AdamW``: as `adam`, but weights shrink by ``1 - lr * weight_decay``."""
    rule = _rule(betas, eps, weight_decay, amsgrad=amsgrad, maximize=maximize, is_decoupled=True)
    return build_optimizer(rule, loss, params, lr, clip_norm=clip_norm, grads=grads, rank_weight=rank_weight)


def _rule(
    betas: tuple[float, float], eps: float, decay: float, *, amsgrad: bool, maximize: bool, is_decoupled: bool
) -> Rule:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 up to but not including 1, not {betas!r}")
    first, second = map(float, betas)
    eps, decay = non_negative("eps", eps), non_negative("weight_decay", decay)

    def rule(slot: Slot, rate: T.TensorVariable, step: T.TensorVariable) -> T.TensorVariable:
        gradient = slot.descent(maximize, 0 if is_decoupled else decay)
        value = slot.value * slot.narrowed(1 - rate * decay) if is_decoupled else slot.value
        mean = slot.average("exp_avg", gradient, first)
        square = slot.average("exp_avg_sq", gradient * gradient, second)
        if amsgrad:
            square = slot.accumulate("max_exp_avg_sq", lambda old: T.maximum(old, square))
        spread = T.sqrt(square) * slot.narrowed(1 / T.sqrt(1 - second**step)) + eps
        return value - slot.narrowed(rate / (1 - first**step)) * mean / spread

    return rule
