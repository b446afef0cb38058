"""A program as text, for ``f.explain``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from scanengine.graph.origin import Origin
from scanengine.graph.sizes import Shape, Substitution
from scanengine.lowering.backend import BufferRecord
from scanengine.lowering.kernel import Apply, Kernel, PrefixStore, ReduceStore, Store, Write
from scanengine.lowering.program import AllreduceCall, Fail, If, Loop, MatmulCall, Pack, Statement

_MAX_BUFFERS = 12


def describe_statements(
    statements: Sequence[Statement], known: Substitution, strategy: Callable[[Loop], str], indent: str = ""
) -> Iterator[str]:
    def shape(sizes: Shape) -> str:
        return "[" + ", ".join(str(n) if isinstance(n, int) else "?" for n in known.shape(sizes)) + "]"

    for statement in statements:
        match statement:
            case Kernel():
                grid = shape(statement.shape)
                yield f"{indent}{_contents(statement)} over {grid}  ({_lines(statement.origins)})"
            case MatmulCall(a, _, result, origin, is_packed, is_hoisted):
                kind = (
                    "packed product" if is_packed else "inline product" if statement.is_inline else "product"
                )
                moved = ", hoisted out of the steps" if is_hoisted else ""
                yield f"{indent}{kind} {shape(a.shape)} -> {shape(result.shape)}  ({_lines([origin])}{moved})"
            case Pack(matrix):
                yield f"{indent}pack weights {shape(matrix.shape)}"
            case AllreduceCall(view, origin):
                yield f"{indent}sum over ranks {shape(view.shape)}  ({_lines([origin])})"
            case If(_, [*_, Fail()]):
                yield f"{indent}guard"
            case If(condition, body) if isinstance(holds := known(condition), int):
                yield from describe_statements(body if holds else [], known, strategy, indent)
            case If(_, body):
                yield f"{indent}if the branch is taken:"
                yield from describe_statements(body, known, strategy, indent + "  ")
            case Loop():
                count, where = shape((statement.count,))[1:-1], statement.origin.where()
                yield f"{indent}{statement.title}, {count} steps ({where}): {strategy(statement)}"
                yield from describe_statements(statement.body, known, strategy, indent + "  ")


def _contents(kernel: Kernel) -> str:
    counts = Counter(each.function for each in kernel.instructions if isinstance(each, Apply))
    counts.update(_name_of(store) for store in kernel.stores if not isinstance(store, Write))
    if any(access.lookups for access in kernel.accesses()):
        counts["indexing"] = 1
    names = ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.items())
    return f"fused kernel of {names}" if counts.total() > 1 else f"kernel of {names}" if names else "copy"


def _name_of(store: Store) -> str:
    if isinstance(store, ReduceStore):
        return store.kind
    return "cumsum" if isinstance(store, PrefixStore) else "add"


def _lines(origins: Sequence[Origin]) -> str:
    places = list(dict.fromkeys(origin.where() for origin in dict.fromkeys(origins)))
    return ", ".join(places[:3]) + (", ..." if len(places) > 3 else "")


def describe_buffers(records: Mapping[int, Sequence[BufferRecord]]) -> Iterator[str]:
    """`records` are the buffers of each slot."""
    largest = [max(group, key=lambda record: record.nbytes or 0) for group in records.values()]
    count, total = sum(map(len, records.values())), sum(record.nbytes or 0 for record in largest)
    more = " and more that depend on values" if any(record.nbytes is None for record in largest) else ""
    yield f"buffers: {count} in {len(records)} slots, {total:,} bytes{more}"
    for record in sorted(largest, key=lambda record: -(record.nbytes or 0))[:_MAX_BUFFERS]:
        size = "?" if record.nbytes is None else f"{record.nbytes:,}"
        yield f"  {size:>13}  {record.name}: {record.dtype}{list(record.shape)}  ({record.origin.where()})"
