"""What each kind of fault is called, and how the source under it is labelled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from scanengine.graph.printing import counted, listed
from scanengine.graph.sizes import Size
from scanengine.shapecheck.case import Case, CitedOperand
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.render import Mark


def headline(case: Case) -> str:
    """One line that stands alone: the operation, the shapes and the numbers that clash."""
    operation, numbers = case.operation, [case.size(size) for size in case.details]
    shapes = [case.shape(operand.shape) for operand in case.operands]
    every = listed(shapes)
    axis = case.suspects[0].axis if case.suspects else None
    match case.code, shapes, numbers:
        case Code.BROADCAST, _, _:
            return f"shapes do not broadcast in {operation}: {every}"
        case Code.INNER_SIZES, _, _:
            return f"dimension mismatch in {operation}: {' x '.join(shapes) if len(shapes) == 2 else every}"
        case Code.RANK, _, [wanted]:
            return f"wrong number of axes for {operation}: {every} should have {wanted}"
        case Code.RANK, _, _:
            return f"wrong number of axes for {operation}: {every}"
        case Code.INDEX, _, [index, *_] if operation != "indexing":
            return (
                f"{operation} {index} is out of range: it must be from 0 to {case.size(case.details[1] - 1)}"
            )
        case Code.INDEX, [shape, *_], [index, *_]:
            return f"index {index} is out of range for axis {axis or 0} of an array of shape {shape}"
        case Code.RESHAPE, [shape, *_], _ if operation == "reshape":
            return f"cannot reshape {shape} to {case.shape(case.details)}"
        case Code.JOIN, _, _:
            return f"cannot {operation} {listed([case.shape(x.shape) for x in _unlike(case)])}"
        case Code.STATE, [before, after], _:
            return f"{operation} has shape {before}, but the step returns {after} for it{_growth(case)}"
        case Code.TAPS, [shape], [_, needed]:
            return f"the taps of {operation} need {counted(needed, 'initial row')}, but it starts as {shape}"
        case Code.N_STEPS, _, [steps]:
            return f"{operation} cannot be negative, but is {steps}"
        case Code.N_STEPS, [shape], [steps, allowed]:
            return (
                f"{operation} is {steps}, but a sequence of shape {shape} allows {counted(allowed, 'step')}"
            )
        case Code.ARGUMENT, _, _:
            return _argument(case, *shapes)
        case Code.UPDATE, [before, after], _:
            return f"{operation} has shape {before}, but its update has shape {after}"
        case Code.EMPTY_REDUCTION, [shape], _:
            return f"{operation} of no elements: axis {axis} of {shape} is empty"
        case Code.BAD_SIZE, [shape, *_], _ if axis is not None:
            return f"{operation} cannot extend axis {axis} of {shape}, which is empty"
        case Code.BAD_SIZE, _, [number]:
            return f"{operation} cannot take steps of 0" if number == "0" else f"a size cannot be {number}"
        case Code.SPECIFIED, [shape], [found, demanded] if axis is not None:
            return f"axis {axis} of {shape} is {found}, but must be {demanded} for {operation}"
        case Code.SPECIFIED, [given, _], _ if operation.endswith(("variable", "`")):
            return f"{operation} has shape {case.shape(_demanded(case))}, but is replaced by {given}"
        case Code.SPECIFIED, [], []:
            return f"a check has failed: {operation}"
        case Code.OUTPUT_VARIES, _, []:
            return f"{operation} is a history whose length differs between members, so it cannot be stacked"
        case Code.OUTPUT_VARIES, [shape], [_, first] if operation.endswith("vmap"):
            return f"{operation} differs in shape between members: axis {axis} of {shape} began as {first}"
        case Code.OUTPUT_VARIES, [shape], [_, first]:
            return f"{operation} of the step changes shape: axis {axis} of {shape} began as {first}"
        case Code.FIT, [target, given], _ if operation.endswith(("_subtensor", ".set", ".add")):
            return f"{operation} cannot broadcast {given} into a part of shape {target}"
        case Code.FIT, _, [size, wanted]:
            return f"{operation} cannot stretch an axis of {size} to {wanted}" + f": {every}" * bool(shapes)
        case Code.FIT, [given, *_], []:
            return f"{operation} cannot broadcast {given} to a shape with fewer axes"
        case Code.SEQUENCE_LENGTHS, _, [first, second]:
            return f"sequences of unequal length in {operation}: {first} steps and {second}"
        case Code.NAMES_DIFFER, _, [first, second]:
            return (
                f"{operation} equates the dims `{first}` and `{second}`, which strict_dims forbids: {every}"
            )
        case Code.TOO_MANY_INDICES, [shape, *_], _:
            return f"too many indices for an array of shape {shape}"
        case Code.OVERFLOW, _, [number, low, high]:
            return f"the integer {number} does not fit {operation}, which takes {low} to {high}"
        case Code.DRAW, _, _:
            return f"cannot draw from {operation}"
        case Code.MEMBERS, _, [first, second]:
            return f"mapped axes of unequal length in {operation}: {first} members and {second}"
        case Code.MAX_STEPS, _, [limit]:
            return f"{operation} has run its max_steps of {limit}, and its condition still holds"
        case Code.TOO_FEW, [shape], [wanted, _] if axis is not None:
            return f"{operation} cannot take {wanted} of the elements along axis {axis} of {shape}"
        case Code.TOO_FEW, _, [wanted, count]:
            return f"{operation} cannot take {wanted} of {count} elements"
        case Code.NOT_FINITE, [shape], [level]:
            return _not_finite(case, "an infinity" if level == "1" else "a NaN", shape)
    against = f": {numbers[0]} against {numbers[1]}" if len(numbers) == 2 else ""
    return f"sizes do not agree in {operation}{against}" + (f", for {every}" if shapes else "")


def _unlike(case: Case) -> Sequence[CitedOperand]:
    """Of many arrays to join, the first and one that does not fit it."""
    first, *others = case.operands
    return case.suspects or [first, *[x for x in others if x.value.ndim != first.value.ndim][:1]]


def _growth(case: Case) -> str:
    """How a state changes, where its sizes are not numbers yet."""
    if len(case.details) != 2 or all(isinstance(size, int) for size in case.details):
        return ""
    change = case.details[1] - case.details[0]
    if not isinstance(change, int):
        return ""
    return f": axis {case.suspects[0].axis} {'grows' if change > 0 else 'shrinks'} by {abs(change)}"


def _demanded(case: Case) -> list[Size]:
    old = case.operands[1]
    return [case.details[1] if axis == old.axis else size for axis, size in enumerate(old.shape)]


def _argument(case: Case, first: str, second: str) -> str:
    if is_name_clash(case):
        earlier, later = case.operands
        return (
            f"{case.operation} has shape {second}, which makes `{case.size(case.details[1])}` {later.size}, "
            f"but it is {earlier.size} already"
        )
    return f"{case.operation} has shape {first}, but was declared {second}"


def _not_finite(case: Case, number: str, shape: str) -> str:
    origin = case.origin
    maker = origin.layer or case.expression.quote(case.expression.whole) or "an operation"
    within = "" if shape == "()" else f" in an array of shape {shape}"
    return f"{'the gradient of ' * origin.backward}{maker} made {number}{within}"


def is_name_clash(case: Case) -> bool:
    return case.code is Code.ARGUMENT and not all(isinstance(size, int) for size in case.details)


def marks(case: Case) -> list[Mark]:
    """The operands at fault, or the whole expression where they cannot be told apart in the source."""
    operands = _unlike(case) if case.code is Code.JOIN else case.suspects or case.operands
    found = [Mark(each.span, _label(case, each)) for each in operands if each.span]
    if case.code is Code.INDEX and found and (span := case.expression.index(operands[0].axis or 0)):
        return [Mark(span, bad_index(case)), *found]
    whole = case.expression.whole
    return found or ([Mark(whole)] if whole else [])


def _label(case: Case, operand: CitedOperand) -> str:
    shape, ndim = case.shape(operand.shape), operand.value.ndim
    if operand.axis is None:
        is_about_rank = case.code in (Code.RANK, Code.TOO_MANY_INDICES, Code.JOIN, Code.FIT)
        return f"{shape}: {counted(ndim, 'axis', 'axes')}" if is_about_rank else shape
    return f"{shape}: {extent(case.size(operand.size), operand.axis, ndim)}"


def extent(size: object, axis: int, ndim: int) -> str:
    """``3 rows``, or ``3 along axis 2``."""
    noun = {(0, 1): "element", (0, 2): "row", (1, 2): "column"}.get((axis, ndim))
    return counted(size, noun) if noun else f"{size} along axis {axis}"


def bad_index(case: Case) -> str:
    """The index, and where it stands in its array."""
    index, _, *place = case.details
    numbers = [size for size in place if isinstance(size, int)]
    if len(numbers) < max(len(place), 2):
        return f"is {case.size(index)}"
    return f"has {index} at {[int(at) for at in np.unravel_index(numbers[0], numbers[1:])]}"
