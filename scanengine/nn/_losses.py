"""Losses. Like modules, they give symbolic results or arrays, as their arguments are."""

from __future__ import annotations

import functools
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import choice, fraction, integers, is_float, is_half, widened
from scanengine.nn._eager import Eager

REDUCTIONS = ("mean", "sum", "none")
_LABELS = "the labels of cross_entropy"
_eager = Eager()


def cross_entropy(
    logits: Any,
    labels: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Any:
    """The negative log-likelihood of `labels` under ``softmax(logits)``, in nats.

    Parameters
    ----------
    logits
        ``[C]``, ``[N, C]`` or ``[N, C, ...]``.
    labels
        Integers in the shape of `logits` without the classes, or probabilities in the shape of `logits`.
    weight
        ``[C]``: how much each class counts.
    ignore_index
        A label that adds nothing, and is not counted in the mean.
    reduction
        ``"mean"``, ``"sum"`` or ``"none"``.
    label_smoothing
        The share of each label that is spread evenly over all classes.
    axis
        Where the classes are, if not as above: -1 suits ``[T, B, C]``.

    Examples
    --------
    >>> round(float(cross_entropy([[0.0, 0.0], [9.0, 9.0]], [0, 1])), 4)
    0.6931
    """
    choice("reduction", reduction, REDUCTIONS)
    options = (int(ignore_index), reduction, fraction("label_smoothing", label_smoothing), axis)
    loss = functools.partial(_cross_entropy, *options)
    return _eager.call(loss, ((logits, labels, weight), {}), context=("cross_entropy", *options))


def _cross_entropy(
    ignore_index: int,
    reduction: str,
    smoothing: float,
    axis: int | None,
    logits: Any,
    labels: Any,
    weight: Any,
) -> T.TensorVariable:
    logits, labels = T.as_tensor(logits), T.as_tensor(labels)
    axis = int(logits.ndim > 1) if axis is None else axis
    surprise = -T.log_softmax(T.moveaxis(logits, axis, -1))
    *positions, classes = surprise.shape
    layout = _layout(logits.ndim, axis)
    if weight is not None:
        weight = T.specify_shape(weight, [classes], name="the classes' weights", hint=layout).astype(
            surprise.dtype
        )
        surprise = surprise * weight

    if is_float(labels) and labels.ndim == logits.ndim:
        hint = "labels that are floats are probabilities, in the shape of the logits"
        labels = T.specify_shape(labels, logits.shape, name=_LABELS, hint=hint)
        losses = (T.moveaxis(labels, axis, -1) * surprise).sum(-1)
        counted = shares = T.ones(positions, "bool")
    else:
        hint = f"the labels have the shape of the logits without the classes; {layout}"
        labels = T.specify_shape(
            integers("labels that name classes", labels), positions, name=_LABELS, hint=hint
        )
        counted = labels != ignore_index
        hint = f"the label that is left out is ignore_index={ignore_index}; {layout}"
        chosen = T.specify_indices(T.where(counted, labels, 0), logits, axis, name="label", hint=hint)
        losses = T.take_along_axis(surprise, chosen[..., None], -1)[..., 0]
        shares = counted if weight is None else T.where(counted, weight[chosen], 0)
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * surprise.mean(-1)
    losses = T.where(counted, losses, 0)

    if reduction == "none":
        return losses
    # A float16 total overflows long before its mean does.
    wide = "float32" if is_half(losses) else losses.dtype
    total = losses.sum(dtype=wide)
    return (total / shares.sum(dtype=wide) if reduction == "mean" else total).astype(losses.dtype)


def _layout(ndim: int, axis: int) -> str:
    cure = "" if axis % ndim == ndim - 1 else ", so pass axis=-1 if they are last, as in [T, B, C]"
    return f"the classes are on axis {axis} of the logits{cure}"


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Any:
    """``(input - target) ** 2``, and of that the ``"mean"``, the ``"sum"`` or ``"none"``.

    Raises
    ------
    ShapeError
        If the shapes differ. Broadcasting ``[N, 1]`` against ``[N]`` would compare every pair.

    Examples
    --------
    >>> float(mse_loss([1.0, 2.0], [1.0, 0.0]))
    2.0
    """
    loss = functools.partial(_mse_loss, choice("reduction", reduction, REDUCTIONS))
    return _eager.call(loss, ((input, target), {}), context=("mse_loss", reduction))


def _mse_loss(reduction: str, input: Any, target: Any) -> T.TensorVariable:
    input = T.as_tensor(input)
    input = input if is_float(input) else input.astype(se.config.floatX)
    hint = "the input and the target of mse_loss must have the same shape"
    target = T.specify_shape(target, input.shape, name="the target of mse_loss", hint=hint)
    wide = widened(input)
    error: T.TensorVariable = wide - (target if is_float(target) else target.astype(wide.dtype))
    losses = error * error
    loss = losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()
    return loss.astype(input.dtype) if input.dtype == target.dtype and is_half(input) else loss
