"""Connectionist temporal classification (Graves and others, 2006)."""

from __future__ import annotations

import functools
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import choice, count, integers, widened
from scanengine.nn._eager import Eager
from scanengine.nn._losses import REDUCTIONS

_eager = Eager()


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """The negative logarithm of the probability of all the alignments of each target with its input.

    Parameters
    ----------
    log_probs
        ``[T, B, C]``, or ``[T, C]``, as from `log_softmax`.
    targets
        Classes other than `blank`: ``[B, S]`` with any padding, or all the targets joined in a vector.
    input_lengths, target_lengths
        ``[B]`` integers.
    reduction
        ``"none"``, ``"sum"``, or ``"mean"``, which first divides each loss by its target's length.
    zero_infinity
        Give 0, and not infinity, for an input that is too short for its target. Its gradient is 0 anyway.

    Examples
    --------
    >>> round(float(ctc_loss(np.log(np.full((2, 1, 2), 0.5)), [[1]], [2], [1])), 4)  # 1-, -1 or 11
    0.2877
    """
    options = (
        count("blank", blank, at_least=0),
        choice("reduction", reduction, REDUCTIONS),
        bool(zero_infinity),
    )
    arguments = log_probs, targets, input_lengths, target_lengths
    return _eager.call(functools.partial(_ctc_loss, *options), (arguments, {}), context=options)


def _ctc_loss(
    blank: int,
    reduction: str,
    zero_infinity: bool,
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
) -> T.TensorVariable:
    given = T.as_tensor(log_probs)
    hint = "log_probs is [time, batch, classes], or [time, classes]"
    x = T.specify_shape(given[:, None] if given.ndim == 2 else given, [None] * 3, name="log_probs", hint=hint)
    steps = _lengths("input_lengths", input_lengths, x.shape[1], x.shape[0])
    targets = integers("targets", targets)
    targets = targets[None] if (given.ndim, targets.ndim) == (2, 1) else targets
    labels, lengths = _padded(targets, target_lengths, x.shape[1], blank)
    labels = T.specify_indices(labels, x, 2, name="target")
    blanks = T.specify_indices(blank, x, 2, name="blank")

    losses = -_log_likelihoods(widened(x), labels, blanks, steps, lengths)
    losses = T.where(losses == T.inf, 0, losses) if zero_infinity else losses
    if reduction == "mean":
        losses = (losses / T.maximum(lengths, 1).astype(losses.dtype)).mean()
    elif reduction == "sum" or given.ndim == 2:
        losses = losses.sum()
    return T.cast(losses, x.dtype)


def _lengths(name: str, given: Any, batch: T.TensorVariable, most: T.TensorVariable) -> T.TensorVariable:
    lengths = T.specify_shape(
        T.ravel(integers(name, given)), [batch], name=name, hint="give one for each sequence"
    )
    return T.specify_indices(lengths.astype("int64"), T.arange(most + 1), name=name.replace("_", " ")[:-1])


def _padded(
    targets: T.TensorVariable, given: Any, batch: T.TensorVariable, blank: int
) -> tuple[T.TensorVariable, T.TensorVariable]:
    """The targets as ``[B, S]``, with blanks for padding, and their lengths."""
    if targets.ndim == 1:
        lengths = _lengths("target_lengths", given, batch, targets.shape[0])
        hint = "targets in a vector are joined, with no padding"
        targets = T.specify_shape(targets, [lengths.sum()], name="the sum of target_lengths", hint=hint)
        places = T.arange(T.concatenate([lengths, [0]]).max())
        starts = (T.cumsum(lengths) - lengths)[:, None]
        targets = targets[T.where(places < lengths[:, None], starts + places, 0)]
    else:
        hint = "targets is [batch, longest target], or all the targets joined in a vector"
        targets = T.specify_shape(targets, [batch, None], name="targets", hint=hint)
        lengths = _lengths("target_lengths", given, batch, targets.shape[1])
    return T.where(T.arange(targets.shape[1]) < lengths[:, None], targets.astype("int64"), blank), lengths


def _log_likelihoods(
    x: T.TensorVariable,
    labels: T.TensorVariable,
    blank: T.TensorVariable,
    steps: T.TensorVariable,
    lengths: T.TensorVariable,
) -> T.TensorVariable:
    """The forward algorithm, over states that are the labels with a blank before, between and after them."""
    batch, longest = labels.shape
    states = T.full((batch, 2 * longest + 1), blank, "int64").at[:, 1::2].set(labels)
    may_skip = (states != blank) & (states != T.pad(states, ((0, 0), (2, 0)))[:, :-2])
    is_real = T.arange(x.shape[0])[:, None, None] < steps[:, None]
    emissions = T.where(is_real, T.take_along_axis(x, states[None], 2), 0)

    def step(alpha: T.TensorVariable, row: tuple[T.TensorVariable, ...]) -> tuple[T.TensorVariable, None]:
        emission, real = row
        shifted = T.pad(alpha, ((0, 0), (2, 0)), constant_values=-T.inf)
        arrived = _log_of_sum(alpha, shifted[:, 1:-1], T.where(may_skip, shifted[:, :-2], -T.inf))
        return T.where(real, arrived + emission, alpha), None

    position = T.arange(states.shape[1])
    start = T.where(position == 0, T.zeros(states.shape, x.dtype), -T.inf)
    alpha, _ = se.recur(step, start, (emissions, is_real))
    is_final = (position == 2 * lengths[:, None]) | (position == 2 * lengths[:, None] - 1)
    return T.logsumexp(T.where(is_final, alpha, -T.inf), 1)


def _log_of_sum(*terms: T.TensorVariable) -> T.TensorVariable:
    """`logsumexp` of arrays that are not stacked, so that it stays elementwise."""
    largest = se.disconnected_grad(functools.reduce(T.maximum, terms))
    is_empty = largest == -T.inf
    total = functools.reduce(T.add, (T.exp(x - T.where(is_empty, 0, largest)) for x in terms))
    return T.add(largest, T.log(T.where(is_empty, 1, total)))
