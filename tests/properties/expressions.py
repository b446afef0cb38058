"""Writing a value of a given type, backwards from the result to the inputs.

A rule takes the writer and a type, and returns an expression or a name of that type, or None if it has
none. Every expression is valid at every call's sizes, and floats stay near 1.
`strategies.py` lists the rules.
"""

from __future__ import annotations

from tests.properties import recurrences
from tests.properties.program import ONE, Type
from tests.properties.writer import spelled, spelled_shape

MAX_DEPTH = 6
MAX_RANK = 4


def kind(type):
    return "float" if type.is_float else "bool" if type.dtype == "bool" else "int"


def value(w, type, *, scale=1.0):
    """The name of a value of `type`. If it is a new input, its spread is `scale`."""
    if w.fuel > 0 and w.depth < MAX_DEPTH and (w.depth == 0 or w.chance(85 - 10 * w.depth)):
        w.fuel -= 1
        w.depth += 1
        expression = None
        while expression is None:
            expression = w.pick(w.rules)(w, type)
        w.depth -= 1
        return expression if expression.isidentifier() else w.let(type, expression)
    return leaf(w, type, scale)


def leaf(w, type, scale=1.0):
    for scope, percent in zip(w.scopes[::-1], (70, 20, 20, 20), strict=False):
        if (known := [name for name, each in scope.values.items() if each == type]) and w.chance(percent):
            return w.pick(known)
    if len(w.scopes) == 1 or scale != 1:
        return w.input(type, scale=scale)
    if w.chance(60) and (name := recurrences.argument(w, type)):
        return name
    if w.chance(30) and (expression := from_scope(w, type)):
        return w.let(type, expression)
    with w.outside():
        return value(w, type)


def weight(w, type, inner):
    """An operand that is summed over `inner`, which is most often a new input."""
    return value(w, type) if w.chance(25) else w.input(type, scale=max(w.most(inner), 1) ** -0.5)


def broadcastable(w, shape):
    if not w.chance(40):
        return shape
    kept = shape[w.number(0, len(shape)) :] if w.chance(50) else shape
    return tuple(d if w.chance(50) else w.maybe_one(d) if w.chance(50) else ONE for d in kept)


def replaced(type, axis, *dims):
    return type.of(*type.shape[:axis], *dims, *type.shape[axis + 1 :])


def inserted(type, axis, *dims):
    return type.of(*type.shape[:axis], *dims, *type.shape[axis:])


def any_axis(w, type):
    return w.number(0, len(type.shape) - 1)


def at(axis, key):
    return f"[{':, ' * axis}{key}]"


def converted(name, old, new):
    if old == new:
        return name
    if new == "bool":
        return f"({name} > 0.1)"
    if old.startswith("float") and not new.startswith("float"):
        return f"T.where(T.isnan({name}), 0, T.sigmoid({name}) * 6.5).astype('{new}')"
    if new.startswith("float") and "int" in old:
        return f"({name} % 4).astype('{new}')"
    return f"{name}.astype('{new}')"


def summed(name, dtype, axis, terms):
    """A sum of up to `terms` terms, in the same dtype."""
    if dtype == "bool":
        return f"{name}.any({axis})"
    if not dtype.startswith("float"):
        return f"{name}.sum({axis}, dtype='{dtype}')"
    return f"{name}.sum({axis})" if terms < 10 else f"({name}.sum({axis}) * {terms**-0.75:.2g})"


def indices(w, shape, dim):
    """Integers that are in range for `dim`, which is never empty. Some are negative, and some repeat."""
    if w.chance(50):
        steps = [scope.steps for scope in w.scopes[1:2]] if len(w.scopes) == 2 else []
        whole, size = Type(w.pick(["int64", "int32"]), (*steps, *shape)), spelled(dim)
        data = f"rng.integers(-({size}), {size}, {spelled_shape(whole.shape)}).astype('{whole.dtype}')"
        name = w.input(whole, data)
        return recurrences.rows_of(w, name) if steps else name
    name, size = value(w, Type(w.pick(w.integers), shape)), w.size(dim)
    expression = w.pick(["{0}.astype('int64') % {1}", "-1 - {0}.astype('int64') % {1}"]).format(name, size)
    return w.let(Type("int64", shape), expression)


def bounds(w):
    """A slice whose length depends on values. It may be empty, or reach beyond the array."""
    low, high = (w.let(None, f"{value(w, Type('int64', ()))} % {span}") for span in ("5 - 1", "9 - 2"))
    return w.pick(
        [f"{low}:{high}", f":{high}", f"{low}:", f"{low}:{low} + 3", f"{high}:{low}:-1", f"{low}::2"]
    )


def from_scope(w, type):
    """Something of any type that the step already has, summed and broadcast to fit."""
    if not w.scope.values:
        return None
    name, known = w.pick(list(w.scope.values.items()))
    remaining, key, dropped = list(type.shape), [], []
    for axis, dim in enumerate(known.shape):
        if dim in remaining:
            key += ["None"] * remaining.index(dim) + [":"]
            remaining = remaining[remaining.index(dim) + 1 :]
        else:
            dropped.append(axis)
    part = converted(name, known.dtype, type.dtype)
    if dropped:
        part = summed(part, type.dtype, tuple(dropped), w.most(*(known.shape[axis] for axis in dropped)))
    if key:
        part += f"[{', '.join(key + ['None'] * len(remaining))}]"
    with w.within(w.scopes[:1]):
        return f"{part} {'^' if type.dtype == 'bool' else w.pick('+*')} {leaf(w, type)}"
