"""The loop IR. Indices and bounds are sizes, so they are canonical polynomials over the counters.

float16 and bfloat16 are only storage: such a value can be loaded, stored and cast, and nothing else.

A value is a scalar, or a vector of 2, 4, 8 or 16 floats. A vector can be loaded, stored, added to, multiplied
and summed, and a scalar beside it stands for each lane. All else is vectorised by the C compiler, from loops.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from scanengine.graph.dtypes import INDEX
from scanengine.graph.node import DType
from scanengine.graph.origin import current_origin
from scanengine.graph.sizes import Atom, Size
from scanengine.lowering.views import Buffer, Literal, Variable


class Var(Variable):
    """What a `Let` or a `For` declares. An int64 one may be part of a size."""

    __slots__ = ("dtype", "lanes")

    def __init__(self, dtype: DType = INDEX, most: float = math.inf, lanes: int = 1) -> None:
        super().__init__()
        self.dtype, self.bounds, self.lanes = dtype, (0, most), lanes


@dataclass(frozen=True)
class Index:
    """A size, as a value."""

    size: Size
    dtype: DType = INDEX


@dataclass(frozen=True)
class Load:
    buffer: Buffer
    index: Size
    lanes: int = 1
    """How many adjacent elements it reads."""

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@dataclass(frozen=True)
class Apply:
    """A row of `FUNCTIONS` or of `INTRINSICS`. ``where`` evaluates only the side that it picks."""

    function: str
    dtype: DType
    operands: tuple[Expr, ...]


@dataclass(frozen=True)
class Zeros:
    dtype: DType
    lanes: int


Expr: TypeAlias = Var | Literal | Index | Load | Zeros | Apply


def lanes_of(expr: Expr) -> int:
    if isinstance(expr, Apply):
        return 1 if expr.function == "sum_of_lanes" else max(map(lanes_of, expr.operands))
    return expr.lanes if isinstance(expr, Var | Load | Zeros) else 1


@dataclass(frozen=True)
class Let:
    var: Var
    value: Expr


@dataclass(frozen=True)
class Set:
    """Change a `Var`, or one of the program's integer variables."""

    var: Atom
    value: Expr


@dataclass(frozen=True)
class Alloc:
    """Give `buffer`, whose size is known, memory on the stack until the end of the block."""

    buffer: Buffer
    is_shared: bool = False
    """Whether it is in a GPU's shared memory instead, where the threads of a block see one copy."""


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Size
    value: Expr
    adds_atomically: bool = False


class Reduction(NamedTuple):
    kind: str
    total: Var


@dataclass(frozen=True)
class For:
    """`counter` takes each value in ``[start, stop)``. The loop ends early once `until` is not 0."""

    counter: Var
    start: Size
    stop: Size
    body: Block
    is_vector: bool = False
    """Whether its iterations are independent but for `reductions`, and are to be lanes of a vector."""
    reductions: tuple[Reduction, ...] = ()
    until: Size = 0
    unroll: int = 1
    """How many iterations CUDA's compiler is to put in one pass. An array indexed by the counter can be in
    registers only if that is all of them."""
    steps: int = 0
    """How many steps of a recurrence one iteration takes. CUDA's source says so, for whoever counts."""


class Grain(NamedTuple):
    """Bounds on the work of one part of a `Parallel`, in scalar operations."""

    least: int
    """What pays for handing it to another thread."""
    most: int
    """A longer part would keep Ctrl-C waiting."""


@dataclass(frozen=True)
class Parallel:
    """Run `body` for each `part` below `parts`, in any order. The runtime picks `parts` from `work`."""

    part: Var
    parts: Var
    body: Block
    work: Size
    grain: Grain


@dataclass(frozen=True)
class If:
    condition: Size
    body: Block


@dataclass(frozen=True)
class Group:
    """The code of one kernel, which uses no scalar from outside but integers. It may be outlined."""

    body: Block


class Address(NamedTuple):
    buffer: Buffer
    offset: Size


@dataclass(frozen=True)
class Routine:
    """Code that is written by hand. Those of the runtime have no `dtype`, and Ctrl-C may end them."""

    name: str
    dtype: DType | None = None
    constants: tuple[int, ...] = ()
    """For a CUDA template."""


@dataclass(frozen=True)
class Call:
    callee: Routine | Function
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Spawn:
    """A `Parallel` whose body has become `task`."""

    task: Function
    work: Size
    grain: Grain


@dataclass(frozen=True)
class Exit:
    """Go to the function's epilogue, and return `status`."""

    status: int


Statement: TypeAlias = Let | Set | Alloc | Store | For | Parallel | If | Group | Call | Spawn | Exit
Block: TypeAlias = tuple[Statement, ...]


class Convention(Enum):
    """How a function is called: see Note [Calling compiled code] in ``cpu/work.pxi``."""

    ENTRY = auto()
    """By the executor. It is given a range of steps, and a part of their batch."""
    TASK = auto()
    """By a `Spawn`. It is given a part."""
    SUBROUTINE = auto()
    """By a `Call`."""
    KERNEL = auto()
    """By a launch on a GPU, once for each thread. It is given the numbers of its block and thread."""


@dataclass(frozen=True, eq=False)
class Function:
    """Its parameters are `given`, and whatever else it uses but does not declare: see `free_in`."""

    convention: Convention
    given: tuple[Var, ...]
    body: Block
    epilogue: Block = ()
    scratch: frozenset[Buffer] | None = None
    """If it takes steps: the buffers whose contents matter neither before nor after one."""
    private: bool = False
    """Whether calls for other parts run at the same time, each on its own batch tile."""
    flushes_subnormals: bool = False


Parameter: TypeAlias = Atom | Buffer | Routine | Function
Argument: TypeAlias = "Size | Address | Routine | Function"

REGISTERS = Buffer(INDEX, (Variable().size,), "registers", current_origin())
"""The executor's, which its routines need, and in which a guard leaves its facts."""
PARALLEL_FOR, POLL, GEMM = Routine("parallel_for"), Routine("poll"), Routine("gemm")

INTRINSICS = {
    "position": "An index as NumPy reads it, kept inside the size that is the second operand",
    "minimum_of_chain": "`minimum`, whose result comes sooner after its first operand. It is no vector code",
    "maximum_of_chain": "The same for `maximum`",
    "unfused": "A float as it is, which is not fused with the operation that reads it",
    "round_to_half": "A float32, rounded to the nearest value that float16 has",
    "vector_power": "`power` of floats, with no branch or call",
    "vector_float64": "An int64 as a float64, by instructions that every vector has",
    "sum_of_lanes": "The sum of a vector",
    "shuffle_xor": "The second operand in the lane of the warp whose number differs by the bits of the first",
}
