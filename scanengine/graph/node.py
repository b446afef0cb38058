"""Values, the nodes that make them, and what an op must say about itself.

Note [Open bodies]
    A loop's body is not a graph apart. Its parameters belong to a `Scope`, each node records
    the scopes that it depends on, and a body is simply the nodes that depend on its scope.
    Whatever else it reads lies outside. So work that a rewrite makes invariant has left the
    loop at once, and a size means the same thing on both sides of the boundary.

Note [Rules]
    An op keeps its rules together: `infer`, `problems`, `evaluate`, `vjp`, `jvp`, `batch`, `source_axes`
    and `saved_as`. None has a quiet default. Control flow is the exception: the derivatives and the
    batching of a loop or a branch transform other nodes, so they lie with the transformations.

Note [Trusting ops]
    Primitives assume that sizes agree and check nothing. The functions of ``scanengine.tensor``
    state their demands as `Require` nodes, because only they know the operands as written.
    Gradient rules and passes build primitives directly, and so add no checks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from numpy.typing import NDArray

from scanengine.graph.dtypes import FLOATS, integer_range
from scanengine.graph.dtypes import DType as DType
from scanengine.graph.origin import current_origin
from scanengine.graph.sizes import Atom, Bounds, Shape, Size, leaves

if TYPE_CHECKING:
    from scanengine.graph.rebuild import Rebuilder
    from scanengine.graph.saving import SavedAs

Array: TypeAlias = NDArray[Any]

_serials = itertools.count()
_NO_SCOPES: frozenset[Scope] = frozenset()


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape


class Scope:
    """The identity of one loop's body: see Note [Open bodies]. An inner loop's has the higher serial."""

    __slots__ = ("serial",)

    def __init__(self) -> None:
        self.serial = next(_serials)


class Op:
    """What a node computes. Ops that compare equal give equal results from equal operands."""

    saved_as: ClassVar[SavedAs]
    """Its tag and fields in a pickle. They are not inherited."""

    def infer(self, sizes: Shape, *inputs: Value) -> TensorType | list[TensorType]:
        """The type of the result, or a list of them."""
        raise NotImplementedError(type(self).__name__)

    def problems(self, node: Node) -> Iterator[str]:
        """For the verifier: how `node` breaks what this op assumes of its operands.

        The verifier stops at the first, so a later check may rely on the earlier ones.
        """
        yield "its op has no rule for its operands"

    def evaluate(self, sizes: tuple[int, ...], *inputs: Array) -> Array | list[Array]:
        """The result in NumPy, or a list of them. Inputs and control flow are the interpreter's business."""
        raise NotImplementedError(type(self).__name__)

    def vjp(self, cotangent: Value, result: Value) -> Sequence[Value | None]:
        """A cotangent for each input of `result`, or None where nothing flows back."""
        raise NotImplementedError(type(self).__name__)

    def joint_vjp(self, node: Node, cotangents: Mapping[Value, Value]) -> Sequence[Value | None]:
        """`vjp`, given the cotangents of some results. An op with several float results defines it."""
        [(result, cotangent)] = cotangents.items()
        return self.vjp(cotangent, result)

    def jvp(self, result: Value, *tangents: Value | None) -> Value | None:
        """The tangent of a float `result`, from those of the inputs. None is zero, and not all are."""
        raise NotImplementedError(type(self).__name__)

    def batch(self, count: Size, sizes: Shape, *inputs: Value) -> Value | Sequence[Value]:
        """The results for `count` members at once, along a new first axis.

        Each input has that axis too: of length `count`, or of a literal 1 if the members share it.
        """
        raise NotImplementedError(type(self).__name__)

    def source_axes(self, result: Value, axis: int) -> dict[int, int] | None:
        """The inverse of `batch`: by position, the inputs that run along `axis` of `result`, and their axes.

        None unless each position along it is made from that same position of theirs alone.
        """
        raise NotImplementedError(type(self).__name__)

    def differentiable_inputs(self, node: Node) -> Sequence[Value]:
        """The inputs whose contents the result depends on."""
        return node.inputs

    def as_size(self, sizes: Shape, *inputs: Value) -> Size | None:
        """The result, an integer scalar, in the language of sizes, if that can express it."""
        return None

    def scopes(self, inherited: frozenset[Scope]) -> frozenset[Scope]:
        """The scopes that the result depends on, given those of the operands."""
        return inherited

    def body(self) -> Sequence[Value]:
        """The values inside a loop that its results are made of."""
        return ()

    def finish(self, node: Node) -> None:
        """Complete the types of a new node, where they mention the node's own results."""
        return None

    def rebuild(self, node: Node, rebuilder: Rebuilder) -> Node:
        """`node` on the rebuilt operands."""
        inputs, sizes = rebuilder.values(node.inputs), node.sizes and rebuilder.sizes(node.sizes)
        return node if inputs == node.inputs and sizes == node.sizes else Node(self, inputs, sizes)

    @property
    def label(self) -> str:
        """A word or two for printed graphs."""
        return type(self).__name__.lower()


class Node:
    """One application of an op. Nodes never change, and `serial` orders them topologically."""

    __slots__ = ("inputs", "op", "operands", "origin", "outputs", "scopes", "serial", "sizes")

    def __init__(self, op: Op, inputs: Iterable[Value] = (), sizes: Iterable[Size] = ()) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.sizes = tuple(sizes)
        self.operands: tuple[Value, ...] = self.inputs + scalars_in(self.sizes) if self.sizes else self.inputs
        self.scopes: frozenset[Scope] = op.scopes(_merge_scopes(self.operands))
        self.origin = current_origin()
        self.serial = next(_serials)
        inferred = op.infer(self.sizes, *self.inputs)
        self.outputs: tuple[Value, ...] = (
            tuple(Value(self, index, *each) for index, each in enumerate(inferred))
            if isinstance(inferred, list)
            else (Value(self, 0, *inferred),)
        )
        op.finish(self)

    def __repr__(self) -> str:
        return f"<{self.op.label} node>"


def _merge_scopes(values: Iterable[Value]) -> frozenset[Scope]:
    merged = _NO_SCOPES
    for value in values:
        if not value.node.scopes <= merged:
            merged = merged | value.node.scopes if merged else value.node.scopes
    return merged


class Value:
    """One result of a node. Values compare by identity."""

    __slots__ = (
        "__weakref__",
        "_size",
        "dtype",
        "index",
        "inputs",
        "is_float",
        "name",
        "node",
        "op",
        "shape",
        "shown",
    )
    __match_args__ = ("op", "inputs")

    def __init__(self, node: Node, index: int, dtype: DType, shape: Shape) -> None:
        self.node = node
        self.op = node.op
        self.inputs = node.inputs
        self.index = index
        self.dtype = dtype
        self.shape = shape
        self.name: str | None = None
        self.shown = False
        """Whether a user's variable stands for this value."""
        self.is_float = dtype in FLOATS
        is_integer_scalar = not (shape or self.is_float)
        self._size = node.op.as_size(node.sizes, *node.inputs) if is_integer_scalar else None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def as_size(self) -> Size:
        """This integer or boolean scalar, as a size."""
        if self._size is None:
            self._size = Scalar(self, integer_range(self.dtype)).size
        return self._size

    def declare_range(self, low: float, high: float) -> None:
        """Tell the algebra of sizes what this new integer scalar can be."""
        self._size = Scalar(self, (low, high)).size

    def __repr__(self) -> str:
        return f"<{self.name or self.op.label}: {self.dtype}{list(self.shape)}>"


class Scalar(Atom):
    """A size that is read from an integer value of the graph."""

    __slots__ = ("value",)

    def __init__(self, value: Value, bounds: Bounds) -> None:
        super().__init__(bounds)
        self.value = value

    def __repr__(self) -> str:
        return self.value.name or f"#{self.value.node.serial}"


def scalars_in(sizes: Iterable[Size]) -> tuple[Value, ...]:
    """The values that must be computed before `sizes` are known."""
    found = leaves(sizes)
    return tuple([leaf.value for leaf in found if isinstance(leaf, Scalar)]) if found else ()


def varies(sizes: Iterable[Size], scope: Scope) -> bool:
    """Whether any of `sizes` may change from one step of a loop to the next."""
    return any(scope in value.node.scopes for value in scalars_in(sizes))


def apply(op: Op, inputs: Iterable[Value] = (), sizes: Iterable[Size] = ()) -> Value:
    """The result of a new node that has just one."""
    return Node(op, inputs, sizes).outputs[0]


def watermark() -> int:
    """A serial above that of every node so far, and below that of every node to come."""
    return next(_serials)
