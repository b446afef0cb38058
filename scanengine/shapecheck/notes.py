"""The facts of a report: where it happened, where each size came from, and what the integers were."""

from __future__ import annotations

import os
from collections.abc import Iterator

from scanengine.graph.node import Scalar
from scanengine.graph.origin import Origin
from scanengine.graph.printing import counted, listed
from scanengine.graph.sizes import Dim, Size, as_atom, leaves, less, product
from scanengine.ops.gather import Gather
from scanengine.ops.leaves import Constant, Input, Parameter
from scanengine.ops.scan import Scan
from scanengine.shapecheck.case import Case, CitedOperand, name_of
from scanengine.shapecheck.faults import Code, StepTaken
from scanengine.shapecheck.provenance import Cause, sizes_quoted
from scanengine.shapecheck.source import Expression
from scanengine.shapecheck.wording import bad_index, is_name_clash

_MAX_INTEGERS = 8
_MAX_CALLERS = 3
_FOUND = {"build": "while building", "preflight": "before launch", "runtime": "while running"}


def file_and_line(origin: Origin) -> str:
    """The place of `origin`, in a form that an editor can open from the working directory."""
    frame = origin.frame
    try:
        return f"{frame.filename.removeprefix(os.getcwd() + os.sep)}:{frame.line}"
    except OSError:
        return f"{frame.filename}:{frame.line}"


def place(case: Case) -> str:
    failure = case.failure
    parts = [file_and_line(case.origin)]
    parts += [f"in {failure.origin.layer}"] * bool(failure.origin.layer)
    for loop in failure.loops:
        of = "" if loop.length is None else f" of {loop.length}"
        step = f"every {loop.unit} of" if loop.step is None else f"{loop.unit} {loop.step}{of} in"
        parts.append(f"{step} {_title(case, loop)}")
    if case.code is Code.NOT_FINITE:
        return f"{', '.join(parts)}; in the {'backward' if failure.origin.backward else 'forward'} pass"
    return f"{', '.join(parts)}; found {_FOUND[failure.phase]}"


def _title(case: Case, loop: StepTaken) -> str:
    name, filename, line, _ = loop.title
    if loop.is_batch:
        return f"the vmap at {case.line_at(filename, line)}"
    return f"scan `{name}`" if name else f"the scan at {case.line_at(filename, line)}"


def notes(case: Case) -> Iterator[str]:
    yield from _particulars(case)
    if case.code is not Code.ARGUMENT:
        for operand in case.suspects[:3] or case.operands[:3]:
            yield from _history(case, operand)
    yield from _integers(case)
    yield from _callers(case)


def _particulars(case: Case) -> Iterator[str]:
    """What the headline and the labels leave unsaid."""
    operands = case.operands
    if case.code is Code.INDEX and len(case.details) > 2 and not operands[0].span:
        yield f"the array of indices {bad_index(case)}"
    elif case.code in (Code.STATE, Code.UPDATE) and len(operands) == 2:
        if (origin := operands[1].value.node.origin).frame != case.failure.origin.frame:
            yield f"the new value comes from {_maker(case, origin)}"
    elif case.code is Code.JOIN and len(operands) > 2 and len(case.suspects) == 2:
        first, second = (at + 1 for at, each in enumerate(operands) if each.axis is not None)
        yield f"these are arrays {first} and {second} of {len(operands)}"
    elif case.code is Code.RESHAPE:
        yield from _element_counts(case)
    elif case.code is Code.OVERFLOW:
        dims = (leaf for leaf in leaves(case.failure.details) if isinstance(leaf, Dim))
        for binder in filter(None, map(case.provenance.binder, dims)):
            yield f"it comes from {_declaration(case, binder)}"
    elif is_name_clash(case):
        earlier = operands[0]
        yield (
            f"`{case.size(case.details[1])}` was bound by axis {earlier.axis} of "
            f"{f'`{earlier.value.name}`' if earlier.value.name else 'an input'}, which is "
            f"{case.shape(earlier.shape)}, declared at {case.line(earlier.value.node.origin)}"
        )


def _element_counts(case: Case) -> Iterator[str]:
    asked = [size for size in case.details if less(size, 0) != 1]
    count, wanted = case.size(product(case.operands[0].shape)), case.size(product(asked))
    if len(case.details) > len(asked) + 1:
        yield "only one size can be left to work out, as -1"
    elif "?" not in (count, wanted):
        verb = "has" if len(asked) == len(case.details) else "needs a multiple of"
        yield f"the array has {counted(count, 'element')}, and the new shape {verb} {wanted}"


def _history(case: Case, operand: CitedOperand) -> Iterator[str]:
    direct = case.cause_of(operand)
    if direct and not (direct.is_slice and is_clamped(case, direct)) and (source := _source(case, direct)):
        size = case.size(operand.size)
        yield f"{f'the {size}' if size.isdecimal() else f'`{size}`'} comes from {source}"
    clamped = [cause for cause in operand.causes if cause.is_slice and is_clamped(case, cause)]
    for cause in clamped[:2]:
        value = cause.value
        yield (
            f"the slice at {case.line(value.node.origin)} asked for {_asked(case, cause)}, "
            f"so it was clamped to {case.shape(value.shape)}"
        )


def is_clamped(case: Case, cause: Cause) -> bool:
    """Whether a bound of the slice `cause` is known to lie beyond its array."""
    size = case.known(cause.value.inputs[1].shape[cause.axis])
    ends = [case.known(bound) for bound in cause.bounds()[cause.axis][:2] if bound is not None]
    return isinstance(size, int) and any(isinstance(end, int) and abs(end) > size for end in ends)


def sliced_title(cause: Cause) -> str:
    origin, sliced = cause.value.node.origin, cause.value.inputs[1]
    expression, name = Expression(origin), name_of(sliced)
    [span] = expression.operands("indexing", 1)
    title = expression.quote(span) or (name and f"`{name}`")
    is_indexed_too = sliced.node.origin == origin and isinstance(sliced.op, Gather)
    return "an array" if title is None else f"the indexed part of {title}" if is_indexed_too else title


def _asked(case: Case, cause: Cause) -> str:
    def spell(bounds: tuple[Size | None, ...]) -> str:
        return ":".join("" if bound is None else case.size(bound) for bound in bounds).removesuffix(":")

    key = ", ".join(map(spell, cause.bounds()))
    while key.endswith(", :"):
        key = key.removesuffix(", :")
    return f"[{key}] of {sliced_title(cause)}, which is {case.shape(cause.value.inputs[1].shape)}"


def _source(case: Case, cause: Cause) -> str | None:
    value, origin = cause.value, cause.value.node.origin
    if cause.is_slice:
        return f"the slice at {case.line(origin)}, which takes {_asked(case, cause)}"
    if cause.is_join:
        terms = [case.size(x.shape[cause.axis]) for x in value.inputs]
        return f"{_maker(case, origin)}, which joins {listed(terms)}"
    match value.op:
        case Input():
            return _declaration(case, cause)
        case Scan(is_batch=True):
            return f"the number of members of the vmap at {case.line(origin)}"
        case Scan() as loop:
            return f"the number of steps of {loop.label if loop.name else 'the scan'} at {case.line(origin)}"
        case Parameter():
            name = f"`{value.name}`" if value.name else "an argument"
            place = (origin.frame.filename, origin.frame.line)
            if any(loop.is_batch and loop.title[1:3] == place for loop in case.failure.loops):
                return f"{name}, which the vmap at {case.line(origin)} passes to each member"
            return f"{name}, which the scan at {case.line(origin)} passes to its step"
        case Constant():
            return f"a constant of shape {case.shape(value.shape)}"
    dim = as_atom(cause.size)
    if isinstance(dim, Dim) and (binder := case.provenance.binder(dim)):
        return _declaration(case, binder)
    return None if origin == case.failure.origin else _maker(case, origin)


def _declaration(case: Case, cause: Cause) -> str:
    value, origin = cause.value, cause.value.node.origin
    assert isinstance(value.op, Input)
    kind = "argument" if value.op.storage is None else "shared variable"
    title = f"{kind} `{value.name}`" if value.name else f"{'an' if kind == 'argument' else 'a'} {kind}"
    dim = as_atom(cause.size)
    named = f" (`{dim.name}`)" if isinstance(dim, Dim) and dim.name and dim in case.failure.known else ""
    by = f" by {origin.layer}" if origin.layer else ""
    return (
        f"axis {cause.axis}{named} of {title}, which is {case.shape(value.shape)}, "
        f"declared{by} at {case.line(origin)}"
    )


def _maker(case: Case, origin: Origin) -> str:
    expression = Expression(origin)
    what = origin.layer or expression.quote(expression.whole)
    return f"{what} at {case.line(origin)}" if what else case.line(origin)


def _integers(case: Case) -> Iterator[str]:
    failure = case.failure
    for loop in failure.loops:
        if loop.integers:
            of = f" of {_title(case, loop)}" if len(failure.loops) > 1 else ""
            yield f"at {loop.unit} {loop.step}{of}: {_equations(loop.integers)}"
    sizes = [size for operand in case.operands for cause in operand.causes for size in sizes_quoted(cause)]
    scalars = [leaf for leaf in leaves([*failure.details, *sizes]) if isinstance(leaf, Scalar)]
    given = [
        (leaf.value.name, failure.known[leaf])
        for leaf in scalars
        if isinstance(leaf.value.op, Input) and leaf.value.name and leaf in failure.known
    ]
    if given:
        yield f"in this call: {_equations(tuple(given))}"


def _equations(integers: tuple[tuple[str, int], ...]) -> str:
    shown = [f"{name} = {number}" for name, number in integers[:_MAX_INTEGERS]]
    return ", ".join(shown + ["..."] * (len(integers) > _MAX_INTEGERS))


def _callers(case: Case) -> Iterator[str]:
    """Which use of a helper it was. While building, Python's own traceback tells."""
    callers = case.origin.user_frames()[:-1]
    loops = {loop.title[1:3] for loop in case.failure.loops}
    places = [
        f"{os.path.basename(frame.filename)}:{frame.lineno}"
        for frame in reversed(callers)
        if (frame.filename, frame.lineno) not in loops
    ]
    if places and case.failure.phase != "build":
        yield f"reached from {', from '.join(list(dict.fromkeys(places))[:_MAX_CALLERS])}"
