"""`programs`: the Hypothesis strategy for whole recurrences."""

from __future__ import annotations

from dataclasses import replace

from hypothesis import strategies as st

from tests.properties import branches, buffers, calls, expressions, operations, recurrences
from tests.properties.features import features_of
from tests.properties.program import Let, Loop, Program, Type, walk
from tests.properties.writer import Writer

RULES = [
    *[operations.binary] * 4,
    *[operations.unary, operations.product, operations.reduction, expressions.from_scope] * 2,
    *[operations.lookup, operations.masked, branches.choice] * 2,
    *[recurrences.loop, recurrences.only_if_stepped] * 2,
    *(operations.gates, operations.promotion, operations.conversion, operations.comparison),
    *(operations.selection, operations.filled, operations.along_an_axis, operations.rearrangement),
    *(operations.fixed_slice, operations.varying_slice, operations.joining, operations.gather),
    *(operations.written, operations.own_view, operations.draw),
    *(branches.guarded, branches.chain, calls.gradient, calls.jitted),
]

SMALL = [2, 3, 1, 4, 5]
TAILS = [7, 8, 9, 15, 16, 17, 31, 33]
SCALES = [
    {"S": [3, 2, 1, 5], "B": SMALL, "H": SMALL, "D": SMALL},
    {"S": [4, 3, 12], "B": [*SMALL, 7, 13], "H": TAILS, "D": TAILS + SMALL},
    {"S": [2, 0, 1, 3], "B": [2, 0, 1], "H": [3, 0, 1], "D": [2, 0, 1]},
    {"S": [3, 6], "B": [32, 49, 70], "H": [48, 64, 67, 96], "D": [5, 24, 40]},
    {"S": [3, 9], "B": [1, 2], "H": [128, 130, 200], "D": [3, 64, 77]},
    {"S": [23, 70, 300], "B": [1, 3], "H": [1, 2, 9], "D": SMALL},
    {"S": [2, 3], "B": [96, 129, 200], "H": [160, 257, 300], "D": [16, 65, 130]},
    {"S": [2, 3], "B": [1030, 4099, 20011], "H": [1, 3], "D": [2, 5]},
]
"""Choices for the steps, the batch and two widths.

They are small, with vector tails, empty, large, wide, long, of many tiles, and tall.
"""

FLOATS = [["float32"], ["float64"], ["float32"], ["float32", "float64"], ["float16"], ["float32", "float16"]]
INTEGERS = ["int32", "int8", "uint8", "int16", "uint32", "uint64"]
SHAPES = ["BH", "H", "BH", "", "B", "BH", "HD", "BDH"]
_ATTEMPTS = 10_000


def _sizes_of_calls(random, work):
    """Sizes for one to three calls. Each later call may change some of them."""
    scale = random.choice([s for s in SCALES if max(s["S"]) * max(s["B"]) * max(s["H"]) <= work])
    sizes = [{name: random.choice(choices) for name, choices in scale.items()}]
    for _ in range(random.choice([0, 1, 1, 2])):
        changed = random.choice(["S", "S", "B", "SB", "H", "SBHD", ""])
        sizes.append(sizes[-1] | {name: random.choice([*scale[name], 1]) for name in changed})
    return sizes


def programs(**options):
    """The programs that `write_program` writes.

    Each comes from a seed of its own. Were each choice drawn from Hypothesis, most examples would
    be slight mutations of the one before, and each costs a compilation. `shrinking.py` shrinks them.
    """
    return st.randoms(use_true_random=True).map(lambda random: write_program(random, **options))


def write_program(random, *, having=(), without=(), **limits):
    """A program with all the features `having` and none of those `without`. See `_any_program`."""
    for _ in range(_ATTEMPTS):
        features = features_of(program := _any_program(random, **limits))
        if features.issuperset(having) and features.isdisjoint(without):
            return program
    raise ValueError(f"found no program with {list(having)} and without {list(without)}")


def _any_program(random, *, floats=FLOATS, orders=(0, 0, 1, 1, 2), work=200_000, effort=200):
    """A program with one of the lists of `floats`, which differentiates one of `orders` times.

    `work` bounds the time that it takes to run, and `effort` the time that it takes to compile.
    """
    order = random.choice(orders)
    while True:
        dtypes, integers = random.choice(floats), ["int64", random.choice(INTEGERS)]
        w = Writer(random, RULES, _sizes_of_calls(random, work), dtypes, integers, work)
        program = _write(w, order)
        if _effort(program) <= effort and all(w.most(*x.type.shape) <= 4 * work for x in w.inputs):
            return program


def _effort(program):
    def weight(statement, around):
        if isinstance(statement, Loop) or (isinstance(statement, Let) and statement.feature == "grad"):
            return 3
        return 1 if around else 0.5

    return sum(weight(*each) for each in walk(program.body)) * 1.5**program.order


def _write(w, order):
    # A derivative of a truncated gradient, or of one that is not finite, has no one right value.
    w.spoils, w.truncates = (order < 2 and w.chance(percent) for percent in (15, 15))
    results, updates = [], {}
    if w.chance(15):
        shared = w.input(kept := _any_type(w, ["DH", "BH", "H"]), updated=True)
        w.scope.values[shared] = kept
        updates[shared] = None
    for _ in range(2 if w.chance(20) else 1):
        w.fuel = w.pick([2, 4, 7, 10, 16])
        results += _loop_and_results(w, _any_type(w, SHAPES))
    if updates:
        w.fuel = 2
        rule = buffers.rewritten if buffers.suits(kept) else recurrences.next_value
        updates[shared] = rule(w, kept, shared)
        results += [(name, w.scope.values[name].dtype) for name in w.scope.shown]
    wide = "float64" if "float64" in w.floats else "float32"
    terms = ["T.sin({}).sum()", "T.sin({}).sum()", "{}.sum()"]
    program = Program(
        inputs=tuple(w.inputs),
        body=tuple(w.scope.body),
        outputs=tuple(name for name, _ in results) if order == 0 or w.chance(40) else (),
        cost=tuple(w.pick(terms).format(expressions.converted(*result, wide)) for result in results),
        order=order,
        calls=tuple(w.calls),
        precision=min(w.floats),
        updates=updates,
    )
    return replace(program, is_jitted=not program.updated and w.chance(25))


def _any_type(w, shapes):
    shape = tuple((name,) for name in w.pick(shapes))
    return Type(w.pick(w.integers) if w.chance(10) else w.floats[0], shape if w.fits(("S",), *shape) else ())


def _loop_and_results(w, type):
    """The names and dtypes of what the program makes of a new loop."""
    steps, folds = ("S",), w.chance(20)
    buffer = expressions.leaf(w, type) if buffers.suits(type) and w.chance(25) else None
    stops = not folds and w.chance(20)
    loop = recurrences.write_loop(w, type, steps, stops=stops, folds=folds, buffer=buffer)
    results = []
    for output in [loop.outputs[0], *(each for each in loop.outputs[1:] if w.chance(60))]:
        is_whole = folds or w.chance(50)
        name = output.name if is_whole else w.let(output.type, recurrences.collapsed(w, output, steps))
        results.append((name, output.type.dtype))
    if w.chance(25):
        w.fuel = 3
        results.append((expressions.value(w, type if folds else type.of(steps, *type.shape)), type.dtype))
    return results
