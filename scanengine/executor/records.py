"""The records that instructions point to, each checked at import against its struct in the executor.

A record lies in adjacent registers, one to a field, and the executor reads it by a cast. A list comes
last: its field holds its length, and its items follow the struct. The structs say what the fields mean.
"""

import inspect
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from scanengine.graph.sizes import Size
from scanengine.perform import LAYOUTS

_Record = TypeVar("_Record", bound=type)
_Pointer = TypeVar("_Pointer")


def _paths(record: type) -> Iterator[str]:
    """The names of the fields in order, with those of an inner record as ``outer.inner``."""
    for name, kind in inspect.get_annotations(record).items():
        yield from (f"{name}.{path}" for path in _paths(kind)) if hasattr(kind, "_fields") else [name]


def checked(record: _Record) -> _Record:
    ours, theirs = {path: at for at, path in enumerate(_paths(record))}, LAYOUTS.get(record.__name__)
    if ours != theirs:
        raise ImportError(f"the record {record.__name__} is {ours}, but the executor's struct is {theirs}")
    return record


def place_of(record: type, field: str) -> int:
    """How many registers past the record's first one `field` lies."""
    return LAYOUTS[record.__name__][field]


def words_of(record: tuple[Any, ...]) -> Iterator[Size]:
    for field in record:
        if isinstance(field, tuple):
            yield from words_of(field)
        elif isinstance(field, list):
            yield from (len(field), *field)
        else:
            yield int(field) if isinstance(field, bool) else field


# instructions.pxi


@checked
class Terms(NamedTuple):
    words: list[int]


# memory.pxi


@checked
class Request(NamedTuple):
    slot: int
    keeps: bool
    number: int


@checked
class Place(NamedTuple):
    address: Size
    mirror: Size
    offset: Size
    width: int
    kind: int


@checked
class Allreduce(NamedTuple):
    address: Size
    length: Size
    width: int


@checked
class Result(NamedTuple):
    slot: int
    offset: Size
    shape: list[Size]


# cpu/work.pxi and cpu/gemm.pxi


@checked
class Steps(NamedTuple):
    function: Size
    record: int
    steps: Size
    work: Size
    kernels: Size
    batch: Size
    least_tiles: Size
    meets_every_step: bool


@checked
class Gemm(NamedTuple, Generic[_Pointer]):
    """Compiled code passes the same fields, in this order, to the routine ``gemm``."""

    function: _Pointer
    itemsize: int
    m: Size
    n: Size
    k: Size
    a: _Pointer
    a_stride: Size
    a_is_transposed: int
    b: _Pointer
    b_stride: Size
    b_is_transposed: int
    c: _Pointer
    c_stride: Size


# gpu/work.pxi and gpu/graphs.pxi


@checked
class Launch(NamedTuple):
    function: int
    blocks: Size
    threads: int
    shared_bytes: int
    is_cooperative: bool
    is_float: bool
    microseconds: Size
    arguments: list[int]


@checked
class Ranges(NamedTuple):
    steps: Size
    range_steps: Size
    launch: int
    begin: int
    end: int
    control: Size
    control_words: int
    has_report: bool
    reported: list[int]


@checked
class Replay(NamedTuple):
    steps: Size
    clock: Size
    lag: int
    launches: list[int]


@checked
class Operand(NamedTuple):
    address: Size
    is_transposed: bool
    leading: Size
    batch_stride: Size


@checked
class Cublas(NamedTuple):
    gemm: int
    set_stream: int
    handle: int


@checked
class Blas(NamedTuple):
    library: Cublas
    m: Size
    n: Size
    k: Size
    batch: Size
    a: Operand
    b: Operand
    c: Operand
    operand_type: int
    result_type: int
    compute_type: int
    microseconds: Size
