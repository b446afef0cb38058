"""Loop IR written by hand, and running it on arrays."""

import numpy as np

from scanengine.graph.origin import current_origin
from scanengine.loopir import ir
from scanengine.loopir.checked_memory import Pointer
from scanengine.loopir.interpret import interpret
from scanengine.loopir.partition import Target
from scanengine.loopir.printer import as_text
from scanengine.loopir.verify import verify
from scanengine.loopir.walk import functions_in, statements_in
from scanengine.lowering.views import Buffer

FLOAT = np.dtype("float64")
TARGET = Target(vector_bytes=32, threads=2, max_parts=64)


def buffer(*shape, dtype=FLOAT):
    return Buffer(np.dtype(dtype), shape, "handmade", current_origin())


def entry(*body, **fields):
    return ir.Function(ir.Convention.ENTRY, tuple(ir.Var() for _ in range(4)), body, **fields)


def loop(stop, body_at, **fields):
    """`body_at` gives the statements for a position."""
    counter = ir.Var()
    return ir.For(counter, 0, stop, tuple(body_at(counter.size)), **fields)


def copy(source, target, count, **fields):
    return loop(count, lambda at: [ir.Store(target, at, ir.Load(source, at))], **fields)


def run(function, arrays, integers=None):
    """Changes `arrays`, which are by buffer, and `integers`. Returns the status."""
    outside = {x: Pointer(array) for x, array in arrays.items()} | (integers or {})
    status = interpret(function, (0, 1, 0, 1), outside, TARGET)
    if integers:
        integers.update({x: outside[x] for x in integers})
    return status


def after(loop_pass, function):
    verify(function, "as the test wrote it")
    verify(function := loop_pass(function, TARGET), "after the pass")
    return function


def lines(function):
    """Its printed body."""
    return [line.removeprefix("  ") for line in as_text(function).splitlines()[1:]]


def every(kind, function):
    """The statements of that kind, in `function` and in all that it calls."""
    return [x for each in functions_in(function) for x in statements_in(each.body) if isinstance(x, kind)]
