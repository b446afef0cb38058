"""`einsum`, as diagonals, sums and matrix products."""

from __future__ import annotations

import itertools
import re
import string
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from scanengine.graph import sizes as algebra
from scanengine.graph.dtypes import BOOL, INDEX, compute_dtype
from scanengine.graph.node import Value
from scanengine.graph.sizes import Shape, Size, differ, product
from scanengine.ops.elementwise import cast, multiply
from scanengine.ops.gather import gather
from scanengine.ops.leaves import iota
from scanengine.ops.movement import move_axes, reshape, stretch, transpose
from scanengine.ops.product import matmul
from scanengine.ops.reduce import reduce
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor._convert import common_dtype, converted, finish, operand
from scanengine.tensor._variable import TensorVariable

Label = str | int
"""A letter, or for an axis under ``...`` its distance from the last of those, counted below zero."""
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Factor(NamedTuple):
    value: Value
    labels: tuple[Label, ...]

    def sizes(self, labels: Sequence[Label]) -> Shape:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def ordered(self, labels: Sequence[Label]) -> Value:
        return transpose(self.value, map(self.labels.index, labels))

    def keeping(self, wanted: Collection[Label]) -> _Factor:
        """Summed over every other label."""
        kept = tuple(label for label in self.labels if label in wanted)
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        return _Factor(reshape(reduce("sum", self.value, axes), self.sizes(kept)), kept)


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Read ``einsum(a, [0, 1], b, [1, 2], [0, 2])``."""
    letters = string.ascii_uppercase + string.ascii_lowercase

    def spelt(axes: Sequence[Any]) -> str:
        return "".join("..." if axis is ... else letters[axis] for axis in axes)

    output = "->" + spelt(arguments[-1]) if len(arguments) % 2 else ""
    return ",".join(map(spelt, arguments[1::2])) + output, arguments[:-1:2]


def _split_term(term: str) -> tuple[str, bool, str]:
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"einsum: {term!r} is not made of letters and at most one ...")
    return match[1], bool(match[2]), match[3]


def _input_labels(checks: Checks, term: str, x: Value) -> tuple[Label, ...]:
    before, has_dots, after = _split_term(term)
    unnamed = x.ndim - len(before + after)
    if unnamed < 0 or (unnamed and not has_dots):
        checks.refuse(Code.RANK)
    return (*before, *range(-unnamed, 0), *after)


def _output_labels(term: str | None, inputs: Sequence[tuple[Label, ...]]) -> tuple[Label, ...]:
    uses = Counter(label for labels in inputs for label in labels)
    unnamed = sorted(label for label in uses if isinstance(label, int))
    if term is None:
        return (*unnamed, *sorted(label for label in uses if isinstance(label, str) and uses[label] == 1))
    before, has_dots, after = _split_term(term)
    letters = before + after
    if len(set(letters)) != len(letters) or not uses.keys() >= set(letters):
        raise ValueError(f"einsum: each letter of the output {term!r} must stand once there, and in an input")
    if unnamed and not has_dots:
        raise ValueError(f"einsum: the inputs have axes under ..., so the output {term!r} needs ... too")
    return (*before, *unnamed, *after)


def _checked_sizes(checks: Checks, factors: Sequence[_Factor]) -> dict[Label, Size]:
    """The size of each label. Within one operand its axes are equal, and between operands they broadcast."""
    sizes: dict[Label, Size] = {}
    for x, labels in factors:
        for label, size in zip(labels, x.shape, strict=True):
            axes = [each.labels.index(label) if label in each.labels else None for each in factors]
            checks.equal(x.shape[labels.index(label)], size, Code.INNER_SIZES, axes)
            known = sizes.get(label, 1)
            if not algebra.covers(known, size):
                clash = differ(known, size) * differ(known, 1) * differ(size, 1)
                checks.forbid(clash, Code.BROADCAST, (known, size), axes)
            sizes[label] = algebra.broadcast(known, size)
    return sizes


def _without_repeats(factor: _Factor) -> _Factor:
    x, labels = factor
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        axes = [axis for axis, each in enumerate(labels) if each == label]
        x = gather(move_axes(x, axes, 0), 0, [iota(x.shape[axes[0]])] * len(axes))
        labels = (label, *(each for each in labels if each != label))
    return _Factor(x, labels)


def _contract(a: _Factor, b: _Factor, wanted: Collection[Label]) -> _Factor:
    """The product of two factors, summed over all labels but the `wanted`."""
    a, b = a.keeping({*wanted, *b.labels}), b.keeping({*wanted, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    inner = [label for label in a.labels if label not in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    m, k, n = product(a.sizes(rows)), product(a.sizes(inner)), product(b.sizes(columns))
    left = reshape(a.ordered(batch + rows + inner), (*a.sizes(batch), m, k))
    right = reshape(b.ordered(batch + inner + columns), (*a.sizes(batch), k, n))
    result = matmul(left, right) if inner else multiply(left, right)
    return _Factor(reshape(result, a.sizes(batch + rows) + b.sizes(columns)), (*batch, *rows, *columns))


def _contract_all(factors: list[_Factor], output: Sequence[Label]) -> _Factor:
    """Sizes may be unknown, so take first the pair whose product has the fewest axes."""

    def result_labels(pair: tuple[int, int]) -> set[Label]:
        elsewhere = (label for at, each in enumerate(factors) if at not in pair for label in each.labels)
        return {label for at in pair for label in factors[at].labels} & {*output, *elsewhere}

    while len(factors) > 1:
        pair = min(itertools.combinations(range(len(factors)), 2), key=lambda pair: len(result_labels(pair)))
        factors[pair[0]] = _contract(factors[pair[0]], factors[pair[1]], result_labels(pair))
        del factors[pair[1]]
    return factors[0].keeping(output)


def einsum(*arguments: Any, optimize: Any = None) -> TensorVariable:
    """Sum products of the operands over the indices that the output leaves out, in NumPy's notation.

    The order of the products is always chosen, so `optimize` changes nothing.

    >>> T.einsum("ii", [[1, 2], [3, 4]]).eval().tolist()
    5
    """
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and at least one operand")
    is_spelt = isinstance(arguments[0], str)
    subscripts, given = (arguments[0], arguments[1:]) if is_spelt else _from_sublists(arguments)
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms, operands = left.split(","), [operand(x) for x in given]
    if len(terms) != len(operands):
        raise ValueError(
            f"einsum: {subscripts!r} names {len(terms)} operand(s), but there are {len(operands)}"
        )
    checks = Checks(f"einsum {subscripts!r}", *(x._value for x in operands))
    dtype = common_dtype(operands)
    working = INDEX if dtype == BOOL else compute_dtype(dtype)
    factors = [
        _Factor(cast(converted(x, dtype), working), _input_labels(checks, term, x._value))
        for x, term in zip(operands, terms, strict=True)
    ]
    output = _output_labels(right if arrow else None, [factor.labels for factor in factors])
    sizes = _checked_sizes(checks, factors)
    factors = [
        _Factor(stretch(x, tuple(sizes[label] for label in labels)), labels)
        for x, labels in map(_without_repeats, factors)
    ]
    return finish(checks, cast(_contract_all(factors, output).ordered(output), dtype))
