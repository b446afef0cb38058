"""Writes into a buffer, which a compiler wants to make in place though older versions are still read."""

from __future__ import annotations

from tests.properties import branches, expressions, recurrences
from tests.properties.program import ONE

OVERLAPS = [("1:", ":-1"), (":-1", "1:"), (":", "::-1"), ("::-1", ":"), ("2:", ":-2"), (":1", "-1:")]
"""Slices of one length to write to, and to read from."""


def suits(type):
    return bool(type.shape) and type.dtype != "bool"


def rewritten(w, type, buffer):
    """`buffer` after one to three writes. Rows of any of its versions may be read afterwards."""
    versions = [buffer]
    for _ in range(w.pick([1, 1, 2, 3])):
        versions.append(w.pick([write, write, _under_ifelse, _under_where, _in_a_loop])(w, type, versions))
    if w.least(type.shape[0]) and not w.scope.folds and w.chance(50):
        row = f"{w.pick(versions)}[{expressions.indices(w, (), type.shape[0])}]"
        w.scope.shown.append(w.let(type.of(*type.shape[1:]), row, "read of a written buffer"))
    return versions[-1]


def write(w, type, versions):
    """The last of `versions`, with a part set or added to."""
    axis, verb = 0 if w.chance(60) else expressions.any_axis(w, type), w.pick(["set", "inc"])
    if w.chance(20):
        key, source = w.pick(OVERLAPS)
        new, feature = w.pick(versions) + expressions.at(axis, source), "write of a buffer's own slice"
    else:
        part = _indexed if w.least(type.shape[axis]) and w.chance(70) else _sliced
        (key, new), feature = part(w, type, axis, versions), "write"
    if type.is_float and (verb == "inc" or feature == "write"):
        new = f"T.tanh({new})"  # so that the buffer grows no faster than the steps
    return w.let(type, f"T.{verb}_subtensor({versions[-1]}{expressions.at(axis, key)}, {new})", feature)


def _indexed(w, type, axis, versions):
    dim = type.shape[axis]
    picked = (w.dim(expressions.replaced(type, axis).shape),) if w.chance(30) else ()
    key, part = expressions.indices(w, picked, dim), expressions.replaced(type, axis, *picked)
    new = expressions.value(w, part.of(*expressions.broadcastable(w, part.shape)))
    if w.chance(50):
        read = w.pick(versions) + expressions.at(
            axis, key if w.chance(50) else expressions.indices(w, picked, dim)
        )
        new = f"{w.let(part, read, 'read of a written buffer')} + {new}"
    return key, new


def _sliced(w, type, axis, versions):
    key = expressions.bounds(w) if w.chance(50) else w.pick(["1:", ":2", "::2", "::-1", "1:-1", ":"])
    if w.chance(70):
        return key, expressions.value(w, type) + expressions.at(axis, key)
    return key, expressions.value(w, expressions.replaced(type, axis, ONE))


def _under_ifelse(w, type, versions):
    def written():
        return w.pick([write, write, write, _under_ifelse, _in_a_loop])(w, type, versions)

    otherwise = (lambda: write(w, type, versions)) if w.chance(30) else (lambda: versions[-1])
    return branches.branch(w, branches.condition(w), [type], written, otherwise)


def _under_where(w, type, versions):
    sides = [write(w, type, versions), versions[-1]][:: w.pick([1, -1])]
    return w.let(type, f"T.where({branches.condition(w)}, {', '.join(sides)})", "write under where")


def _in_a_loop(w, type, versions):
    if len(type.shape) >= expressions.MAX_RANK or (steps := recurrences.inner_steps(w, type)) is None:
        return write(w, type, versions)
    folds = not w.least(steps) or w.chance(50)
    name = recurrences.write_loop(w, type, steps, folds=folds, buffer=versions[-1]).outputs[0].name
    return name if folds else w.let(type, f"{name}[-1]")
