"""Finding the operation that made a value wider than its place allows."""

from __future__ import annotations

import numpy as np

from scanengine.graph.node import DType, Node, Value
from scanengine.graph.printing import listed
from scanengine.graph.walk import ancestors
from scanengine.ops.elementwise import Elementwise
from scanengine.shapecheck.notes import file_and_line
from scanengine.shapecheck.source import Expression


def promotion_note(wide: Value, wanted: DType) -> str:
    """A line to end a message with, which says where `wide` stopped fitting `wanted`. It may be empty."""
    nodes = ancestors([wide], lambda value: not np.can_cast(value.dtype, wanted) and _is_like(value, wide))
    casts = [node for node in nodes if isinstance(node.op, Elementwise) and node.op.function == "cast"]
    widening = [node for node in casts if np.can_cast(node.inputs[0].dtype, wanted)]
    # Once one value is wide, all that it meets is cast too, so the first cast is the one to mend.
    own_kind = [node for node in widening if node.inputs[0].dtype.kind == wanted.kind]
    if not (candidates := own_kind or widening or casts):
        return ""
    culprit = min(candidates, key=lambda node: (-len(node.scopes), node.serial))
    origin, expression = culprit.origin, Expression(culprit.origin)
    maker = origin.layer or expression.quote(expression.whole) or "the operation"
    dtypes = listed([dtype.name for dtype in _operand_dtypes(culprit, nodes)])
    return f"\nnote: {maker} at {file_and_line(origin)} promotes {dtypes} to {culprit.outputs[0].dtype}"


def _is_like(value: Value, wide: Value) -> bool:
    """Leaves out the indices and sizes behind a float."""
    return value.is_float == wide.is_float


def _operand_dtypes(cast: Node, nodes: list[Node]) -> list[DType]:
    """The dtypes of what the operation that made `cast` was given."""
    own = {node for node in nodes if node.origin == cast.origin}
    given = (x for node in nodes if node in own for x in node.inputs if x.node not in own)
    return list(dict.fromkeys(x.dtype for x in given))
