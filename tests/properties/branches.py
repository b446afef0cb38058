"""Rules that write ``ifelse``."""

from __future__ import annotations

from tests.properties import expressions
from tests.properties.program import Choice, Let, Type

HAZARDS = ["T.log({})", "T.sqrt({})", "T.tanh(1 / T.relu({}))"]
"""Of a negative number, each is NaN or has a derivative that is."""


def scalar(w, dtype):
    """A scalar for a condition. It is often invariant in some of the loops around it."""
    with w.within(w.scopes[: w.number(1, len(w.scopes))] if w.chance(45) else w.scopes):
        return expressions.value(w, Type(dtype, ()))


def condition(w):
    return w.pick([lambda: scalar(w, "bool"), lambda: f"{scalar(w, w.floats[0])} > 0.1"])()


def branch(w, test, types, *arms):
    """Each of the two `arms` writes its block, and returns a name for each of `types`."""
    blocks = [w.block(arm) for arm in arms]
    if w.chance(30):
        test, blocks = f"~({test})", blocks[::-1]
    return w.add(Choice(tuple(w.name("v") for _ in types), test, *blocks), *types)


def choice(w, type):
    if len(type.shape) < expressions.MAX_RANK and w.chance(20):
        return _row_if_there(w, type)
    types = [type] * w.pick([1, 1, 1, 2])

    def arm():
        return [expressions.value(w, each) for each in types]

    first = branch(w, condition(w), types, arm, arm)
    if len(types) == 1:
        return first
    return (" ^ " if type.dtype == "bool" else " - ").join(w.scope.body[-1].names)


def _row_if_there(w, type):
    """The row may not exist, and must then not be read."""
    rows = expressions.value(w, expressions.inserted(type, 0, w.dim(type.shape)))
    # A constant index beyond a declared size would be refused where it is written.
    unknown = w.input(Type("int64", ()))
    row = w.let(None, f"({scalar(w, 'int64')} ^ {unknown}) % 6")
    arms = lambda: w.let(type, f"{rows}[{row}]"), lambda: expressions.value(w, type)
    return branch(w, f"{row} < {rows}.shape[0]", [type], *arms)


def guarded(w, type):
    """One or two branches, each of which keeps the same hazard from running."""
    if not type.is_float:
        return None
    s, hazard = scalar(w, type.dtype), w.name("v")
    w.scope.body.append(
        Let(hazard, None, w.pick(HAZARDS).format(s), "NaN in an untaken branch", is_lazy=True)
    )
    result = expressions.value(w, type)
    for limit in w.pick([[0.2], [0.2], [0.2, 0.6]]):
        arms = lambda x=result: w.let(type, f"{x} * {hazard}"), lambda x=result: w.let(type, f"{x} * {s}")
        result = branch(w, f"{s} > {limit}", [type], *arms)
    return result


def chain(w, type):
    """Cases of one integer, whose arms share a value."""
    if type.dtype == "bool":
        return None
    count, shared, result = w.number(2, 4), expressions.value(w, type), expressions.value(w, type)
    case = w.let(None, f"{scalar(w, 'int64')} % {count + 1}", "chain of branches")
    for each in range(count):
        form = w.pick([f"{shared} * {each + 2}", f"{shared} + {result}"])
        form = f"T.tanh({form})" if type.is_float else form
        arms = lambda form=form: w.let(type, form), lambda result=result: result
        result = branch(w, f"{case} {w.pick(['==', '==', '<='])} {each}", [type], *arms)
    return result
