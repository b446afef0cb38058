"""How much of a kernel or a product one thread takes at a time."""

from __future__ import annotations

from typing import NamedTuple

from scanengine.cpu.kernels import can_divide
from scanengine.graph.sizes import Size, at_most
from scanengine.lowering.kernel import Kernel
from scanengine.lowering.program import Loop, Pack, Product, flattened

_GRAIN = 100_000
_PRODUCT_GRAIN = 30_000
ROUND = 40_000_000
_PRODUCT_ROUND = 32 * ROUND


class Share(NamedTuple):
    """The last arguments of the executor's ``share_out``, in scalar operations."""

    work: Size
    """0 if it cannot be divided."""
    grain: int
    """The least that pays for handing it to another thread."""
    most: int
    """A longer part would keep Ctrl-C waiting."""


def share_of(statement: Kernel | Product | Pack) -> Share:
    match statement:
        case Product():
            return Share(statement.work, _PRODUCT_GRAIN, _PRODUCT_ROUND)
        case Pack():
            return Share(2 * statement.packed.count, _GRAIN, ROUND)
    return Share(statement.work if can_divide(statement) else 0, _GRAIN, ROUND)


def may_be_cut(statement: Kernel | Product | Pack, threads: int) -> bool:
    """Whether `statement` may be large enough to share among threads, or to need more than one round."""
    work, grain, most = share_of(statement)
    return not at_most(work, 2 * grain - 1 if threads > 1 else most)


def shared_work(loop: Loop, threads: int) -> list[Kernel | Product]:
    return [x for x in flattened(loop.body) if isinstance(x, Kernel | Product) and may_be_cut(x, threads)]
