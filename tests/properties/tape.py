"""NumPy arrays that remember how they were computed, and reverse-mode differentiation of any order.

Cotangents are float64 and are themselves on the tape. Nothing here comes from scanengine.
"""

from __future__ import annotations

import itertools
import math
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np


@dataclass
class Arithmetic:
    """How operations round, and what they have met."""

    error: float = 0.0
    """If not 0, each rounded result is off at random by about this share, as on some other machine."""
    rng: np.random.Generator | None = None
    is_finite: bool = True
    """Whether no operation so far has computed with NaN or infinity."""
    work: int = 0
    """The elements of float arithmetic so far. Moving numbers about counts for nothing."""


ARITHMETIC: ContextVar[Arithmetic] = ContextVar("arithmetic")
_serials = itertools.count()


class Taped:
    """An array. `plain_tensor.py` gives it NumPy's operators and methods."""

    __array_ufunc__ = None

    def __init__(self, array, parents=()):
        """`parents` pairs each operand with a function from the result's cotangent to the operand's."""
        self.array = array = np.asarray(array)
        self.dtype, self.shape, self.ndim = array.dtype, array.shape, array.ndim
        self.serial = next(_serials)
        self.parents = [(x, vjp) for x, vjp in parents if vjp and is_float(x)] if is_float(self) else []

    def __index__(self):
        return int(self.array)

    def __bool__(self):
        return bool(self.array)


def is_float(x):
    return isinstance(x, Taped) and x.dtype.kind == "f"


def raw(x):
    """`x` without its tape. Python numbers stay as they are, and so stay weak."""
    return tuple(map(raw, x)) if isinstance(x, tuple) else x.array if isinstance(x, Taped) else x


def alias(x):
    """A new variable with the value of `x`, so that a gradient can tell the two apart."""
    return Taped(x.array, [(x, lambda g: g)])


def rounded(result, operands, magnitude=None):
    """The `result` of inexact arithmetic. Where terms may cancel, its error scales with `magnitude()`."""
    arithmetic, result = ARITHMETIC.get(), np.asarray(result)
    if result.dtype.kind != "f":
        return result
    arithmetic.work += max(np.size(x) for x in (result, *operands))
    if arithmetic.is_finite:
        arithmetic.is_finite = all(np.isfinite(x).all() for x in (result, *operands))
    if not arithmetic.error:
        return result
    scale = np.where(np.isfinite(result), result if magnitude is None else magnitude(), 0)
    return (result + scale * arithmetic.rng.normal(0, arithmetic.error, result.shape)).astype(result.dtype)


def wide(array):
    """Floats in float64, for sums whose order should not matter."""
    return array.astype("float64") if array.dtype.kind == "f" else array


def unbroadcast(g, shape):
    """The cotangent of an array of `shape`, from that of its broadcast."""
    if g.shape == shape:
        return g
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return g.sum(axes).reshape(shape)


def _ancestors(cost, oldest):
    found, pending = {cost.serial: cost}, [cost]
    while pending:
        for x, _ in pending.pop().parents:
            if x.serial >= oldest and x.serial not in found:
                found[x.serial] = x
                pending.append(x)
    return [found[serial] for serial in sorted(found)]


def grad(cost, wrt):
    """The gradient of the scalar `cost` for each variable of `wrt`. It is 0 for one that is not used."""
    nodes = _ancestors(cost, min((x.serial for x in wrt), default=math.inf))
    active = {x.serial for x in wrt}
    for node in nodes:
        if any(x.serial in active for x, _ in node.parents):
            active.add(node.serial)
    cotangents = {cost.serial: Taped(1.0)}
    for node in reversed(nodes):
        for x, vjp in node.parents:
            if node.serial in cotangents and x.serial in active:
                term = vjp(cotangents[node.serial])
                cotangents[x.serial] = cotangents[x.serial] + term if x.serial in cotangents else term
                if np.isinf(cotangents[x.serial].array.astype(x.dtype)).any():
                    ARITHMETIC.get().is_finite = False  # in the program's own precision, it has overflowed
    return [cotangents.get(x.serial, Taped(np.zeros(x.shape))).astype(x.dtype) for x in wrt]
