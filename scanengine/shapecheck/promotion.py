"""Following a dtype back through the program, to the operation that made a value too wide."""

from __future__ import annotations

import numpy as np

from scanengine.graph.dtypes import DType, category_of
from scanengine.graph.node import Node, Value
from scanengine.graph.origin import Origin
from scanengine.graph.printing import listed
from scanengine.ops.elementwise import Elementwise
from scanengine.ops.leaves import Constant
from scanengine.shapecheck.lineage import lineage
from scanengine.shapecheck.notes import file_and_line
from scanengine.shapecheck.source import Expression


def promotion_note(wide: Value, wanted: DType) -> str:
    """Lines to end a message with, which say where `wide` stopped fitting `wanted`. There may be none."""
    # The indices and sizes behind a float are left out.
    nodes = lineage([wide], lambda x: not np.can_cast(x.dtype, wanted) and x.is_float == wide.is_float)
    casts = [node for node in nodes if isinstance(node.op, Elementwise) and node.op.function == "cast"]
    widening = [node for node in casts if np.can_cast(node.inputs[0].dtype, wanted)]
    own_kind = [node for node in widening if category_of(node.inputs[0].dtype) is category_of(wanted)]
    if not (candidates := own_kind or widening or casts):
        return ""
    # Once one value is wide, all that it meets is cast too, so the first cast is the one to mend.
    # If that came before the loop it may be meant, and so the first in the step is named as well.
    in_step = max(candidates, key=lambda node: len(node.scopes))
    culprits = {node.origin: node for node in (candidates[0], in_step)}
    return "".join(_note(origin, cast, nodes) for origin, cast in culprits.items())


def _note(origin: Origin, cast: Node, nodes: list[Node]) -> str:
    expression = Expression(origin)
    maker = origin.layer or expression.quote(expression.whole) or "the operation"
    dtypes = listed([dtype.name for dtype in _operand_dtypes(cast, nodes)])
    return f"\nnote: {maker} at {file_and_line(origin)} promotes {dtypes} to {cast.outputs[0].dtype}"


def _operand_dtypes(cast: Node, nodes: list[Node]) -> list[DType]:
    """The dtypes of what the operation that made `cast` was given."""
    own = {node for node in nodes if node.origin == cast.origin and not isinstance(node.op, Constant)}
    given = (x for node in nodes if node in own for x in node.inputs if x.node not in own)
    return list(dict.fromkeys(x.dtype for x in given))
