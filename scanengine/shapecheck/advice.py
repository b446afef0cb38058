"""Likely causes. Each rule speaks only where the mend that it suggests would make the sizes fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from scanengine.graph.sizes import Shape, Size
from scanengine.ops.leaves import Input
from scanengine.ops.scan import Scan
from scanengine.shapecheck.case import Case, CitedOperand
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.notes import is_clamped, sliced_title
from scanengine.shapecheck.wording import extent, is_name_clash

Rule = Callable[[Case], Iterator[str]]


def advice(case: Case) -> list[str]:
    """The obligation's own hint, or else what the first rule that has anything to say says."""
    if hint := case.failure.obligation.hint:
        return [hint]
    said = (next(rule(case), None) for rule, codes in _RULES if case.code in codes)
    return [text for text in said if text][:1]


def _pairs(case: Case) -> list[tuple[CitedOperand, CitedOperand]]:
    """The two operands that clash, the second first, and then the other way around."""
    match case.suspects:
        case [a, b]:
            return [(b, a), (a, b)]
    return []


def _broadcasts(a: Shape, b: Shape) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


def _array_too_short(case: Case) -> Iterator[str]:
    for operand, other in _pairs(case):
        cause = case.cause_of(operand)
        if cause and cause.is_slice and is_clamped(case, cause):
            start, stop, step = cause.bounds()[cause.axis]
            if stop is not None and step is None and case.known(stop - (start or 0)) == other.size:
                needed = extent(case.size(stop), cause.axis, cause.value.ndim)
                yield f"the sizes would agree if {sliced_title(cause)} had {needed}"


def _batch_first(case: Case) -> Iterator[str]:
    is_mapped = any(loop.is_batch for loop in case.failure.loops)
    for operand, other in [] if is_mapped else _pairs(case):
        cause = case.cause_of(operand)
        is_second_axis = cause and cause.is_scanned and cause.axis == 1 and isinstance(cause.value.op, Input)
        if cause and is_second_axis and operand.axis == 0 and case.known(cause.value.shape[0]) == other.size:
            name = cause.value.name
            yield (
                f"scan steps along axis 0; if {f'`{name}`' if name else 'the sequence'} is batch-first, "
                f"scan over `{name or 'x'}.swapaxes(0, 1)`"
            )


def _transposed(case: Case) -> Iterator[str]:
    for operand, other in _pairs(case):
        flipped = operand.shape[::-1]
        if case.code is Code.INNER_SIZES:
            fits = len(flipped) == 2 and flipped[operand.axis or 0] == other.size
        else:
            fits = len(flipped) == 2 and flipped == other.shape
        if fits:
            yield f"{operand.title} would fit if it were transposed, to {case.shape(flipped)}"


def _missing_trailing_axis(case: Case) -> Iterator[str]:
    for operand, other in _pairs(case):
        missing = len(other.shape) - len(operand.shape)
        padded = (*operand.shape, *[1] * missing)
        if missing > 0 and _broadcasts(padded, other.shape):
            key = ", ".join([":"] * len(operand.shape) + ["None"] * missing)
            yield (
                f"broadcasting lines up the last axes; to line {operand.title} up with the first, "
                f"as a mask usually is, index it with `[{key}]`"
            )


def _sized_for_one_part(case: Case) -> Iterator[str]:
    for operand, other in _pairs(case):
        cause = case.cause_of(operand)
        if (
            cause
            and cause.is_join
            and other.size in [case.known(x.shape[cause.axis]) for x in cause.value.inputs]
        ):
            yield f"{other.title} is sized for one part of the concatenation, and not for all of it"


def _off_by_one(case: Case) -> Iterator[str]:
    sliced = [
        (x, other, cause) for x, other in _pairs(case) if (cause := case.cause_of(x)) and cause.is_slice
    ]
    for operand, other, cause in sliced:
        if (gap := operand.size - other.size) in (-1, 1):
            place, length = case.line(cause.value.node.origin), "long" if gap == 1 else "short"
            fact = "the slices differ by one" if sliced[1:] else f"the slice at {place} is one too {length}"
            yield f"{fact}; is a bound off by one?"


def _state_without_batch(case: Case) -> Iterator[str]:
    before, after = (operand.shape for operand in case.operands)
    stretches = all(m in (1, n) for m, n in zip(before[::-1], after[::-1], strict=False))
    if len(before) <= len(after) and stretches:
        yield f"an initial state is not broadcast; give it the shape {case.shape(after)} with T.broadcast_to"


def _growing_state(case: Case) -> Iterator[str]:
    if any(cause and cause.is_join for cause in map(case.cause_of, case.suspects[1:])):
        yield "a state cannot grow; start it at its full size, and fill it in with T.set_subtensor"


def _update_not_reduced(case: Case) -> Iterator[str]:
    before, after = (operand.shape for operand in case.operands)
    if after[1:] == before or (after[1:] == before[1:] and before[:1] == (1,) and after):
        keep = ", keepdims=True" * (len(after) == len(before))
        yield f"if axis 0 of the update is a batch, reduce it first, as with `.mean(axis=0{keep})`"


def _one_past_the_end(case: Case) -> Iterator[str]:
    index, size = case.details[:2]
    cause = case.cause_of(case.suspects[0]) if case.suspects else None
    if size == 0 and cause and isinstance(cause.value.op, Scan):
        yield "the loop ran no step, so it has no rows; se.reduce and se.recur then give the initial state"
    elif index == size != 0 and isinstance(size, int):
        yield f"indices count from 0, so the last is {size - 1}"


def _argument_layout(case: Case) -> Iterator[str]:
    given, declared = (operand.shape for operand in case.operands)

    def fits(shape: tuple[Size, ...]) -> bool:
        pairs = zip(shape, declared, strict=False)
        return len(shape) == len(declared) and all(m == n or not isinstance(n, int) for m, n in pairs)

    if is_name_clash(case):
        earlier, later = case.operands
        if len(later.shape) > 1 and later.axis in (0, 1) and later.shape[:2] == earlier.shape[1::-1]:
            yield "their first two axes are swapped; is one batch-first, and the other time-first?"
    elif len(given) > 1 and fits((given[1], given[0], *given[2:])):
        yield "it would fit with its first two axes swapped"
    elif given and isinstance(declared[-1] if declared else None, int) and fits((1, *given)):
        yield "it lacks one axis; a single example still needs a batch axis, of length 1"


def _until_of_many(case: Case) -> Iterator[str]:
    if case.operation == "until":
        yield "the whole loop stops at once; reduce the condition with T.all or T.any"


def _pad_the_output(case: Case) -> Iterator[str]:
    yield "outputs are stacked; reduce this one, or write it into zeros of a fixed shape with T.set_subtensor"


def _one_name(case: Case) -> Iterator[str]:
    yield "if the two are meant to be equal, declare them with one name"


def _widen_the_array(case: Case) -> Iterator[str]:
    wider = "float32" if "float" in case.operation else "int64"
    yield (
        "a size or a Python integer takes the dtype of the array that it meets; "
        f"widen the array first, with `.astype('{wider}')`"
    )


def _swap_two_axes(case: Case) -> Iterator[str]:
    if case.operation == "transpose":
        yield "transpose takes the new order of all the axes; to exchange two, write `x.swapaxes(a, b)`"


_CLASHES = (Code.BROADCAST, Code.INNER_SIZES, Code.JOIN, Code.FIT, Code.NAMES_DIFFER)
_RULES: list[tuple[Rule, tuple[Code, ...]]] = [
    (_array_too_short, _CLASHES),
    (_missing_trailing_axis, (Code.BROADCAST, Code.NAMES_DIFFER)),
    (_batch_first, (Code.BROADCAST, Code.JOIN, Code.STATE, Code.NAMES_DIFFER)),
    (_sized_for_one_part, (Code.INNER_SIZES,)),
    (_transposed, (*_CLASHES, Code.UPDATE)),
    (_off_by_one, _CLASHES),
    (_growing_state, (Code.STATE,)),
    (_state_without_batch, (Code.STATE,)),
    (_update_not_reduced, (Code.UPDATE,)),
    (_one_past_the_end, (Code.INDEX,)),
    (_argument_layout, (Code.ARGUMENT,)),
    (_until_of_many, (Code.RANK,)),
    (_swap_two_axes, (Code.RANK,)),
    (_widen_the_array, (Code.OVERFLOW,)),
    (_pad_the_output, (Code.OUTPUT_VARIES,)),
    (_one_name, (Code.NAMES_DIFFER,)),
]
