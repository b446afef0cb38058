"""`while_loop`, as a loop with a stop whose length is 0 if the condition fails at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from scanengine.graph.dtypes import BOOL
from scanengine.graph.sizes import less, select
from scanengine.loops.builder import LoopSpec, build_loop
from scanengine.loops.protocol import Returned, Updates, name_unnamed, parameter_names
from scanengine.loops.recurrence import advanced_state, as_states, loop_name
from scanengine.ops.annotations import mention
from scanengine.ops.elementwise import cast
from scanengine.ops.leaves import from_size
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import finish, to_size, to_value
from scanengine.tensor._variable import TensorVariable

_UNLIMITED = 1 << 60


def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: Any = None
) -> Any:
    """Run ``state = body(state)`` while ``cond(state)`` holds, which may be never, and return the state.

    The state is a pytree, and keeps its shapes and dtypes. The loop can be differentiated.

    Raises
    ------
    ShapeError
        If `cond` still holds after `max_steps` steps.

    Examples
    --------
    >>> int(se.while_loop(lambda n: n < 100, lambda n: n * 3, 1).eval())
    243
    """
    parameter_names(cond, 1, "while_loop passes the state to cond")
    [name] = parameter_names(body, 1, "while_loop passes the state to body")
    starts, structure = as_states(init), pytrees.flatten(init)[1]

    def holds(states: list[TensorVariable]) -> TensorVariable:
        found = cond(pytrees.unflatten(structure, states))
        if pytrees.flatten(found)[1] is not None or (value := to_value(found)).ndim:
            raise TypeError(
                f"the condition of while_loop must be a scalar, not {found!r}; use any() or all()"
            )
        return TensorVariable(cast(value, BOOL))

    def step(rows: list[TensorVariable], states: list[TensorVariable]) -> Returned:
        name_unnamed(states, [*pytrees.paths(structure, name or "state"), "cond"])
        advanced = advanced_state(init, body(pytrees.unflatten(structure, states[:-1])))
        goes_on = holds([_as_kept(new, old) for new, old in zip(advanced, states, strict=False)])
        return Returned([*advanced, goes_on], Updates(), ~goes_on)

    checks = Checks("max_steps")
    limit = _UNLIMITED if max_steps is None else to_size(checks, max_steps, "max_steps")
    checks.forbid(less(limit, 0), Code.N_STEPS, (limit,))
    with pytrees.suggesting_arrays(init):
        begins = holds([start.variable for start in starts])
        length = finish(
            checks, mention(from_size(select(begins._value.as_size(), limit, 0)), [begins._value])
        )
        spec = LoopSpec([], [*starts, *as_states(begins)], length, name=loop_name(body))
        *finals, goes_on = build_loop(step, spec).finals.values()
    checks = Checks("while_loop")
    if max_steps is not None:
        checks.forbid(checks.size_from(goes_on._value), Code.MAX_STEPS, (limit,))
    return pytrees.unflatten(structure, [finish(checks, x._value, weak=x._weak) for x in finals])


def _as_kept(new: TensorVariable, old: TensorVariable) -> TensorVariable:
    """`new` as the next step will see it, unless that is still to be settled."""
    return new.astype(old.dtype) if new._weak and not old._weak else new
