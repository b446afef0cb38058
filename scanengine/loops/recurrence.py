"""`recur`: a loop over pytrees, in the manner of ``jax.lax.scan``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from scanengine.loops.builder import LoopSpec, build_loop, positive_or_none
from scanengine.loops.protocol import Returned, Tapped, Updates, name_unnamed, parameter_names, read_output
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import as_tensor
from scanengine.tensor._shapes import flip
from scanengine.tensor._variable import TensorVariable


def as_states(init: Any) -> list[Tapped]:
    starts, structure = pytrees.flatten(init)
    return [
        Tapped(as_tensor(x), (-1,), path)
        for x, path in zip(starts, pytrees.paths(structure, "init"), strict=True)
    ]


def advanced_state(init: Any, returned: Any) -> list[TensorVariable]:
    """The leaves of the state that a step has `returned`, which must have the pytree of `init`."""
    if (leaves := pytrees.leaves_like(pytrees.flatten(init)[1], returned)) is None:
        raise TypeError(
            f"the state starts as {pytrees.outline(init)}, but the step returned {pytrees.outline(returned)}"
        )
    return list(map(read_output, leaves))


def loop_name(step: Callable[..., Any]) -> str | None:
    name = getattr(step, "__name__", "")
    return name if name.isidentifier() else None


def recur(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: Any = None,
    reverse: bool = False,
    checkpoint: int | None = None,
) -> tuple[Any, Any]:
    """Run ``state, y = step(state, x)`` along `xs`, and return the last state and the stacked `y`.

    `init`, `xs` and `y` may each be an array, None, or any pytree of tuples, lists, dicts and dataclasses.

    Parameters
    ----------
    length
        The number of steps. It is needed only if there is no sequence, and must equal that of each.
    reverse
        Go from the last row to the first. The outputs still line up with `xs`.
    checkpoint
        For a gradient, keep only every so many states, and compute the others again.

    Examples
    --------
    >>> total, before = se.recur(lambda total, x: (total + x, total), 0, T.arange(1, 4))
    >>> int(total.eval()), before.eval().tolist()
    (6, [0, 1, 3])
    """
    state_name, row_name = parameter_names(step, 2, "recur passes the state and one row of xs")
    starts, of_state = pytrees.flatten(init)
    sequences, of_row = pytrees.flatten(xs)
    if not sequences and length is None:
        raise ValueError("recur needs a sequence or a length, to know how many steps to run")
    of_output = None

    def traced(rows: list[TensorVariable], states: list[TensorVariable]) -> Returned:
        nonlocal of_output
        name_unnamed(states, pytrees.paths(of_state, state_name or "state"))
        name_unnamed(rows, pytrees.paths(of_row, row_name or "x"))
        returned = step(pytrees.unflatten(of_state, states), pytrees.unflatten(of_row, rows))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(
                f"the step must return a pair (state, output), but returned {pytrees.outline(returned)}; "
                "the output may be None"
            )
        advanced = advanced_state(init, returned[0])
        outputs, of_output = pytrees.flatten(returned[1])
        return Returned([*advanced, *map(read_output, outputs)], Updates(), None)

    spec = LoopSpec(
        [Tapped(as_tensor(x), (0,)) for x in sequences],
        as_states(init),
        length,
        backwards=bool(reverse),
        equal_lengths=True,
        name=loop_name(step),
        checkpoint=positive_or_none(checkpoint, "checkpoint"),
    )
    with pytrees.suggesting_arrays((init, xs)):
        built = build_loop(traced, spec)
    stacked = [flip(rows, 0) if reverse else rows for rows in built.stacked[len(starts) :]]
    return pytrees.unflatten(of_state, built.finals.values()), pytrees.unflatten(of_output, stacked)
