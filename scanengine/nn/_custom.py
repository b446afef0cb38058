"""`Recurrent`: a layer from any cell."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import scanengine.tensor as T
from scanengine.nn._arguments import fraction, noted
from scanengine.nn._cells import Cell, MasksItself
from scanengine.nn._dropout import RandomModule, dropout_mask
from scanengine.nn._loop import real_steps, run_steps
from scanengine.nn._members import replace_members
from scanengine.nn._module import Module
from scanengine.nn._random import new_stream, streams_of
from scanengine.nn._steps import State
from scanengine.tensor import _pytrees as pytrees

AnyCell = Callable[[Any, Any], Any]


class Recurrent(RandomModule):
    """Run ``state = cell(x, state)`` along time, with the lengths and directions of `LSTM`.

    The state is an array or any pytree of them, each with the batch first. The first that the cell
    returns is the step's output. As with PyTorch's cells, ``cell(x, None)`` must work if no first
    state is given: the layer starts from zeros in the shape of that result.

    Parameters
    ----------
    bidirectional
        Also run from the end, and join the two outputs on their last axis. The state is then a
        pair, ``(forward, backward)``.
    reverse
        Run only from the end. The outputs still line up with the input.
    recurrent_dropout
        While training, the share of the state's first part that the cell does not see. Each
        sequence keeps its mask for all steps (Gal and Ghahramani, 2016).
    cell_reverse
        The backward cell of a bidirectional layer. By default a copy of `cell`, with weights of
        its own that start at the same values.

    Examples
    --------
    >>> from scanengine.nn import Linear
    >>> class Leaky(Module):
    ...     def __init__(self):
    ...         self.read = Linear(3, 8)
    ...
    ...     def forward(self, x, h=None):
    ...         new = T.tanh(self.read(x))
    ...         return new if h is None else 0.9 * h + 0.1 * new
    >>> y, h = Recurrent(Leaky())(np.ones((5, 2, 3), "float32"), lengths=[5, 2])
    >>> y.shape, bool((h[1] == y[1, 1]).all())
    ((5, 2, 8), True)
    """

    def __init__(
        self,
        cell: AnyCell,
        *,
        batch_first: bool = False,
        bidirectional: bool = False,
        reverse: bool = False,
        recurrent_dropout: float = 0.0,
        cell_reverse: AnyCell | None = None,
    ) -> None:
        if not callable(cell) or isinstance(cell, type):
            raise TypeError(f"a cell is a module or a function from (x, state) to a state, not {cell!r}")
        if bidirectional and reverse:
            raise ValueError("a bidirectional layer runs both ways, so it cannot also be reverse")
        if cell_reverse is not None and not bidirectional:
            raise ValueError("cell_reverse needs bidirectional=True")
        self.batch_first = bool(batch_first)
        self.bidirectional = bool(bidirectional)
        self.reverse = bool(reverse)
        self.recurrent_dropout = fraction("recurrent_dropout", recurrent_dropout)
        self.cell = cell
        if bidirectional:
            self.cell_reverse = _twin(cell) if cell_reverse is None else cell_reverse
        self._random = new_stream()

    def forward(self, input: Any, state: Any = None, lengths: Any = None) -> tuple[T.TensorVariable, Any]:
        """``output, state``, from ``[T, B, ...]``, or ``[B, T, ...]`` with `batch_first`."""
        x = T.as_tensor(input)
        x = _with_axes(x, max(x.ndim, 2))
        x = x.swapaxes(0, 1) if self.batch_first else x
        is_real = real_steps(x, lengths)
        if not self.bidirectional:
            y, last = self._run(self.cell, x, state, is_real, reverse=self.reverse)
        else:
            starts = (None, None) if state is None else state
            if not (isinstance(starts, tuple | list) and len(starts) == 2):
                raise TypeError("the state of a bidirectional layer is a pair (forward, backward)")
            ahead, ahead_last = self._run(self.cell, x, starts[0], is_real, reverse=False)
            back, back_last = self._run(self.cell_reverse, x, starts[1], is_real, reverse=True)
            join = T.concatenate if ahead.ndim > 2 else T.stack
            y, last = join([ahead, back], axis=-1), (ahead_last, back_last)
        return y.swapaxes(0, 1) if self.batch_first else y, last

    def _run(
        self, cell: AnyCell, x: T.TensorVariable, start: Any, is_real: Any, *, reverse: bool
    ) -> tuple[T.TensorVariable, Any]:
        if isinstance(cell, Cell):  # which would take a lone sequence's features for a batch
            x = _with_axes(x, 3)
        first = _parts(form := _first_state(cell, x, start))
        is_dropping = self.training and self.recurrent_dropout
        mask = dropout_mask(self._random, self.recurrent_dropout, first[0]) if is_dropping else None

        def step(x_t: T.TensorVariable, state: State) -> State:
            if mask is not None and isinstance(cell, MasksItself) and type(cell).forward is Cell.forward:
                return cell._step(x_t, state, mask)
            seen = state if mask is None else (state[0] * mask, *state[1:])
            return _returned(form, cell(x_t, _in_form(form, seen)))

        y, last = run_steps(step, x, first, is_real, reverse=reverse)
        return y, _in_form(form, last)


def _with_axes(x: T.TensorVariable, ndim: int) -> T.TensorVariable:
    hint = "Recurrent needs both a time axis and a batch axis"
    return T.specify_shape(x, [None] * ndim, name="the input of Recurrent", hint=hint)


def _twin(cell: AnyCell) -> AnyCell:
    if not isinstance(cell, Module):
        return cell
    twin = copy.deepcopy(cell)
    replace_members(twin, {stream: new_stream() for stream in streams_of(twin)})
    return twin


def _first_state(cell: AnyCell, x: T.TensorVariable, given: Any) -> Any:
    """`given`, or else zeros, in the dtypes that a step gives it."""
    with noted("Recurrent first calls cell(x, state), with None if it was given no state"):
        after = cell(T.zeros(x.shape[1:], x.dtype), given)
    if not _parts(after):
        raise TypeError(f"a cell returns its state, which holds at least one array, not {after!r}")
    if given is None:
        return pytrees.map_leaves(T.zeros_like, after)
    # The parts take the order in which the cell returns them, however a dict was written.
    old = _parts_like(after, given) if isinstance(after, dict) else None
    given = given if old is None else _in_form(after, old)
    return _in_form(
        given, tuple(T.cast(a, b.dtype) for a, b in zip(_parts(given), _returned(given, after), strict=True))
    )


def _returned(given: Any, new: Any) -> State:
    """The parts of what a cell returned, in the order of the state that it was `given`."""
    if (parts := _parts_like(given, new)) is None:
        raise TypeError(f"the cell was given a state of {_outline(given)}, but returned {_outline(new)}")
    return parts


def _outline(state: Any) -> str:
    count = len(_parts(state))
    return f"{count} array{'s' * (count != 1)}, {pytrees.outline(state)}"


def _parts(state: Any) -> State:
    return tuple(pytrees.flatten(state)[0])


def _parts_like(form: Any, state: Any) -> State | None:
    """A named tuple and a plain one may stand for each other."""
    form, state = (tuple(x) if isinstance(x, tuple) else x for x in (form, state))
    parts = pytrees.leaves_like(pytrees.flatten(form)[1], state)
    return None if parts is None else tuple(parts)


def _in_form(form: Any, parts: State) -> Any:
    return pytrees.unflatten(pytrees.flatten(form)[1], parts)
