"""What `Op.problems` is written in. Each function yields what is wrong, for the verifier to report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from scanengine.graph.dtypes import STORAGE_ONLY, DType
from scanengine.graph.node import Node, TensorType, Value
from scanengine.graph.sizes import Shape, Size

Problems = Iterator[str]


class SizesDisagree(str):
    """A problem that the user's program may have too, if a guard stops it first."""


def disagree(a: Size, b: Size) -> bool:
    """Whether two sizes are sure to differ. Other spellings are trusted to agree."""
    return isinstance(difference := a - b, int) and difference != 0


def same_shape(what: str, found: Shape, wanted: Shape) -> Problems:
    if len(found) != len(wanted):
        yield f"{what} has rank {len(found)}, not {len(wanted)}"
    if any(map(disagree, found, wanted)):
        yield SizesDisagree(f"{what} has the shape {list(found)}, not {list(wanted)}")


def same_dtype(what: str, found: DType, wanted: DType) -> Problems:
    if found != wanted:
        yield f"{what} is {found}, not {wanted}"


def same_type(what: str, found: TensorType, wanted: TensorType) -> Problems:
    yield from same_dtype(what, found.dtype, wanted.dtype)
    yield from same_shape(what, found.shape, wanted.shape)


def takes(node: Node, inputs: int, sizes: int = 0) -> Problems:
    if (len(node.inputs), len(node.sizes)) != (inputs, sizes):
        yield f"it has {len(node.inputs)} inputs and {len(node.sizes)} sizes, not {inputs} and {sizes}"


def distinct_axes(axes: Sequence[int], x: Value) -> Problems:
    if len(set(axes)) != len(axes) or not all(0 <= axis < x.ndim for axis in axes):
        yield f"{list(axes)} are not distinct axes of {x!r}"


def in_compute_dtype(x: Value) -> Problems:
    if x.dtype in STORAGE_ONLY:
        yield f"it would accumulate in {x.dtype}, which is only for storage"
