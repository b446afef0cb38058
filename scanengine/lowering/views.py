"""Buffers, and strided views of them. Movement ops cost nothing: they only make a new view."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from scanengine.graph.dtypes import INDEX
from scanengine.graph.node import Array, DType, TensorType
from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Atom, Shape, Size, product, terms_of, total
from scanengine.ops.slices import Span, Window


class Variable(Atom):
    """An integer that the program assigns, such as a loop counter or an address."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__((0, float("inf")))

    def __repr__(self) -> str:
        return "i"


class Role(Enum):
    TEMPORARY = auto()
    INPUT = auto()
    CONSTANT = auto()
    RESULT = auto()


@dataclass(eq=False)
class Buffer:
    """Row-major memory for one array."""

    dtype: DType
    shape: Shape
    name: str
    origin: Origin
    role: Role = Role.TEMPORARY
    contents: Array | None = None
    """For a constant."""
    address: Variable = field(default_factory=Variable)

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def whole(self) -> View:
        return View(self, 0, self.shape, row_major(self.shape))


@dataclass(frozen=True)
class Literal:
    """A source with no memory, whose every element is one number."""

    dtype: DType
    bits: bytes


@dataclass(frozen=True)
class IotaSource:
    """A source with no memory, whose element ``i`` is ``i``. Sizes and ranges are views of it."""

    dtype: DType = INDEX


Source = Buffer | Literal | IotaSource


def row_major(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """Element ``(i, j)`` is ``source[offset + i * strides[0] + j * strides[1]]``."""

    source: Source
    offset: Size
    shape: Shape
    strides: Shape
    sampled: int = 1
    """Only every so many rows exist, one after another. Such a view is good only for slicing those out."""

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.source, Buffer)
        return self.source

    @property
    def address(self) -> Size:
        return self.buffer.address.size + self.offset * self.source.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements are adjacent, in row-major order."""
        expected = row_major(self.shape)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected, strict=True))

    @property
    def is_transposed_buffer(self) -> bool:
        """Whether the view is a whole buffer, with its axes in any order."""
        if not isinstance(self.source, Buffer):
            return False
        axes = zip(self.source.shape, row_major(self.source.shape), strict=True)
        return Counter(zip(self.shape, self.strides, strict=True)) == Counter(axes)

    @property
    def is_ascending(self) -> bool:
        """Whether every stride is sure to be positive, so that no two elements share memory."""
        return all(
            size == 1 or all(k > 0 and all(a.bounds[0] >= 0 for a in atoms) for atoms, k in terms_of(stride))
            for size, stride in zip(self.shape, self.strides, strict=True)
        )

    def coincides_with(self, other: View) -> bool:
        """Whether a copy from one to the other would move nothing."""
        strides = zip(self.shape, self.strides, other.strides, strict=False)
        is_alike = len(self.strides) == len(other.strides) and all(n == 1 or a == b for n, a, b in strides)
        return (self.source, self.offset) == (other.source, other.offset) and is_alike

    def has_unit_stride(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def row(self, position: Size) -> View:
        return View(self.source, self.offset + position * self.strides[0], self.shape[1:], self.strides[1:])

    def rows(self, start: Size, length: Size) -> View:
        return replace(self, offset=self.offset + start * self.strides[0], shape=(length, *self.shape[1:]))

    def sliced(self, window: Window) -> View:
        if self.sampled > 1:
            window = (Span(0, window[0].length), *window[1:])
        pairs = list(zip(window, self.strides, strict=True))
        offset = self.offset + total(span.start * stride for span, stride in pairs)
        shape = tuple(span.length for span in window)
        return View(self.source, offset, shape, tuple(span.step * stride for span, stride in pairs))

    def transposed(self, axes: tuple[int, ...]) -> View:
        shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def repeated(self, shape: Shape, flags: Shape) -> View:
        strides = tuple(stride * (1 - flag) for stride, flag in zip(self.strides, flags, strict=True))
        return replace(self, shape=shape, strides=strides)

    def reshaped(self, shape: Shape) -> View | None:
        """None if no strides can give `shape`, or if the sizes do not show that some can."""
        if self.is_dense:
            return replace(self, shape=shape, strides=row_major(shape))
        # Match runs of old and new axes that hold equally many elements, from the last axis on.
        old = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] != 1]
        strides: list[Size] = []
        taken: Size = 1
        given: Size = 1
        unit: Size = 0
        for size in reversed(shape):
            if taken == given and size != 1:
                if not old:
                    return None
                (taken, unit), given = old.pop(), 1
            strides.append(unit * given)
            given = given * size
            while taken != given and old and old[-1][1] == unit * taken:
                taken = taken * old.pop()[0]
        return None if old or taken != given else replace(self, shape=shape, strides=tuple(strides[::-1]))


def literal(number: Array, ndim: int = 0) -> View:
    return View(Literal(number.dtype, number.tobytes()), 0, (1,) * ndim, (0,) * ndim)


def of_size(size: Size, dtype: DType = INDEX) -> View:
    return View(IotaSource(dtype), size, (), ())
