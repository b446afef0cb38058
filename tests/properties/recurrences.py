"""Writing loops. A step gains its sequences and states as its expressions ask for operands."""

from __future__ import annotations

from typing import NamedTuple

from tests.properties import buffers, expressions
from tests.properties.program import Loop, Output, Sequence, State, Type, plus
from tests.properties.writer import Scope, spelled

MAX_STEPS = 400
"""Of all the loops around any one step together."""
MAX_NESTING = 3
SEQUENCE_TAPS = [[-1, 0], [0, 1], [-1, 0, 2], [-2], [1], [2, -1]]
STATE_TAPS = [[-2, -1], [-3, -1], [-2], [-1, -3], [-10, -1], [-9, -4]]


class Open(NamedTuple):
    """A state whose next value is yet to be written."""

    type: Type
    past: str
    state: State | None
    """None if `past` is a shared input."""
    is_buffer: bool = False


def argument(w, type):
    """A new tap on a sequence or on a state, if the step has room for one."""
    if len(w.scope.states) < 3 and w.chance(30):
        return new_state(w, type).past
    return new_sequence(w, type) if len(w.scope.sequences) < 4 else None


def new_sequence(w, type, *, exact=False):
    if len(type.shape) >= expressions.MAX_RANK or not w.fits(*type.shape):
        return None
    scope = w.scope
    taps = w.pick(SEQUENCE_TAPS) if w.chance(25) and not scope.folds else [0]
    unread = 0 if exact or scope.folds or not w.chance(20) else 2
    rows = plus(scope.steps, (max(0, *taps) - min(0, *taps) + unread,))
    with w.outside():
        source = expressions.value(w, type.of(rows, *type.shape))
    names = {tap: w.name("s") for tap in taps}
    scope.sequences.append((Sequence(source, names), not unread))
    scope.values |= dict.fromkeys(names.values(), type)
    return names[taps[0]]


def rows_of(w, source):
    """A tap on `source`, which has one row for each step. No other expression will use it."""
    name = w.name("s")
    w.scope.sequences.append((Sequence(source, {0: name}), True))
    return name


def new_state(w, type, *, visible=True, buffer=None):
    """A state that starts from a `buffer` has parts of it written at each step."""
    if len(w.scopes) == 2 and not (buffer or w.scope.folds or w.scopes[0].blocks) and w.chance(15):
        names = [w.input(type, updated=True)]
        state = None
    else:
        has_room = len(type.shape) < expressions.MAX_RANK and not (buffer or w.scope.folds)
        taps = w.pick(STATE_TAPS) if has_room and w.chance(20) else [-1]
        whole = type if taps == [-1] else type.of((-min(taps),), *type.shape)
        with w.outside():
            initial = buffer or (expressions.leaf(w, whole) if w.chance(70) else expressions.value(w, whole))
        names = [w.name("h") for _ in taps]
        state = State(initial, dict(zip(taps, names, strict=True)))
    is_buffer = bool(buffer) or (visible and buffers.suits(type) and w.chance(15))
    w.scope.states.append(Open(type, names[0], state, is_buffer))
    if visible:
        w.scope.values |= dict.fromkeys(names, type)
    return w.scope.states[-1]


def next_value(w, type, past):
    """Floats are kept from growing faster than the number of steps."""
    form = w.pick(["squashed", "squashed", "squashed", "gated", "raw", "passed"])
    if past not in w.scope.values:
        term = expressions.value(w, type)
        return w.let(type, f"{past} {'|' if type.dtype == 'bool' else w.pick('++-')} {term}")
    if form == "passed":
        arguments = [name for name, each in w.scope.values.items() if each == type and name[0] in "hsx"]
        return w.pick(arguments)
    new = expressions.value(w, type)
    if not type.is_float:
        return new if form == "raw" else w.let(type, f"{past} {'^' if type.dtype == 'bool' else '+'} {new}")
    if form == "raw" and w.most(*(scope.steps for scope in w.scopes[1:])) <= 3:
        return new
    if form == "gated":
        gate = w.let(type, f"T.sigmoid({expressions.value(w, type)})")
        return w.let(type, f"{gate} * {past} + (1 - {gate}) * T.tanh({new})")
    return w.let(type, w.pick(["T.tanh({1} + 0.5 * {0})", "0.5 * {0} + T.sin({1})"]).format(past, new))


def stop_condition(w):
    if w.chance(50):
        return w.let(None, f"{expressions.value(w, Type(w.floats[0], ()))} > 0.9")
    return w.let(None, f"{expressions.value(w, Type('int64', ()))} % 5 == 4")


def write_loop(w, type, steps, *, stops=False, folds=False, buffer=None):
    """A loop of `steps` steps, or fewer if it `stops`, whose first output has rows of `type`."""
    depth, scope = w.depth, Scope(steps, folds)
    with w.within([*w.scopes, scope]):
        w.depth = depth // 2
        outputs, updates, until = write_step(w, type, stops, buffer)
    w.depth = depth
    is_counted = not any(is_exact for _, is_exact in scope.sequences) or w.chance(15)
    loop = Loop(
        name=w.name("step"),
        steps=steps,
        sequences=tuple(sequence for sequence, _ in scope.sequences),
        body=tuple(scope.body),
        outputs=tuple(outputs),
        updates=updates,
        until=until,
        n_steps=w.size(steps) if is_counted else None,
        backwards=w.chance(25),
        truncate=w.pick([1, 2, 4]) if w.truncates and not folds and w.chance(50) else None,
        checkpoint=w.pick([2, 1, 3, 5]) if w.chance(15) else None,
        folds=folds,
    )
    w.scope.body.append(loop)
    if not stops:
        w.scope.values |= {x.name: x.type if folds else x.type.of(steps, *x.type.shape) for x in outputs}
    return loop


def write_step(w, type, stops, buffer):
    """The outputs, the updates and the stop condition of the loop that is open."""
    scope, outputs, updates = w.scope, [], {}
    if w.chance(70):
        row = type.of(*type.shape[:-1], w.dim(type.shape[:-1])) if type.shape else type
        new_sequence(w, row, exact=True)
    wants_state = buffer or scope.folds or w.chance(80)
    if not (wants_state and new_state(w, type, visible=bool(buffer) or w.chance(85), buffer=buffer).state):
        outputs.append(Output(w.name("y"), expressions.value(w, type), type, None))
    until = stop_condition(w) if stops else None
    for each in scope.states:  # writing one may add another
        new = (buffers.rewritten if each.is_buffer else next_value)(w, each.type, each.past)
        if each.state is None:
            updates[each.past] = new
        else:
            outputs.append(Output(w.name("y"), new, each.type, each.state))
    if scope.values and w.chance(30):
        scope.shown.append(w.pick(list(scope.values)))
    if not scope.folds:
        outputs += [Output(w.name("y"), name, scope.values[name], None) for name in scope.shown]
    return outputs, updates, until


def only_if_stepped(w, type):
    """Invariant work that gives NaN in just those calls in which the loop takes no step."""
    if not type.is_float or len(w.scopes) == 1 or w.least(w.scope.steps):
        return None
    data = f"np.array(0.75 if {spelled(w.scope.steps)} else -1, '{type.dtype}')"
    invariant = f"T.{w.pick(['log', 'sqrt'])}({w.input(type.of(), data)})"
    return w.let(type, f"{expressions.value(w, type)} * {invariant}", "NaN in a loop of no steps")


def has_room(w, steps):
    around = [scope.steps for scope in w.scopes[1:]]
    return len(around) < MAX_NESTING and w.most(steps, *around) <= MAX_STEPS


def collapsed(w, output, steps):
    """An expression for one row's worth of a stacked output: the last row, the first, or the sum."""
    if w.least(steps) and w.chance(65):
        return f"{output.name}[{w.pick([-1, -1, -1, 0])}]"
    last_rows = output.name + w.pick(["", "", "[-1:]", "[-2:]"])
    return expressions.summed(last_rows, output.type.dtype, 0, w.most(steps))


def inner_steps(w, type):
    """The steps of a new loop with rows of `type`, if there is room for one."""
    steps = w.maybe_empty() if w.chance(15) else w.dim(type.shape)
    return steps if has_room(w, steps) and w.fits(steps, *type.shape) else None


def loop(w, type):
    """A whole stacked output, one that is collapsed, or a last state."""
    if len(type.shape) >= expressions.MAX_RANK:
        return None
    if type.shape and has_room(w, type.shape[0]) and w.chance(45):
        return write_loop(w, type.of(*type.shape[1:]), type.shape[0]).outputs[0].name
    if (steps := inner_steps(w, type)) is None:
        return None
    if w.chance(35):
        return write_loop(w, type, steps, folds=True).outputs[0].name
    return collapsed(w, write_loop(w, type, steps, stops=w.chance(20)).outputs[0], steps)
