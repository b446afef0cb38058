"""Rules that call ``grad`` and ``jit`` in the middle of a program."""

from __future__ import annotations

from tests.properties import expressions
from tests.properties.program import Call


def _may_differentiate(w, type):
    """Gradients that are truncated or not finite have no one right value to compute on with."""
    return type.is_float and not (w.spoils or w.truncates)


def _gradient(w, type, wrt, other):
    terms = expressions.converted(f"T.sin({wrt} * {other})", type.dtype, max(type.dtype, "float32"))
    return w.let(type, f"se.grad({terms}.sum(), {wrt}, disconnected_inputs='ignore')", "grad")


def gradient(w, type):
    if not _may_differentiate(w, type):
        return None
    arguments = [name for name, each in w.scope.values.items() if each == type and name[0] in "hs"]
    if arguments and w.chance(50):
        wrt = w.pick(arguments)
    else:  # equal expressions may be one variable, so this one is unlike any other
        wrt = w.let(type, f"{expressions.value(w, type)} * 0.9{w.name('')}1")
    return f"T.tanh({_gradient(w, type, wrt, expressions.value(w, type))})"


def jitted(w, type):
    """The second argument is often the first, or is made from it: inside, they are independent."""
    if type.dtype == "bool":
        return None
    first = expressions.value(w, type)
    second = w.pick(
        [lambda: first, lambda: w.let(type, f"2 * {first}"), lambda: expressions.value(w, type)]
    )()
    p, q = w.name("p"), w.name("p")

    def body():
        other = w.let(type, f"{q} + {expressions.value(w, type)}")
        if _may_differentiate(w, type) and w.chance(50):
            return w.let(type, f"T.tanh({_gradient(w, type, p, other)})")
        return w.let(type, f"{p} - {other}")

    block = w.block(body, {p: type, q: type})
    return w.add(Call(w.name("v"), w.name("inner"), {p: first, q: second}, block), type)
