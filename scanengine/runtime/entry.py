"""A function's C entry point, for callers that cannot hold the GIL, such as the threads of a sampler.

    int function(void *handle, void **arguments, void **results);

Any number of threads may call it at once. It runs the checks on integers and then the program, and returns
an `Ending`. Results are written only if that is 0; otherwise, calling the function from Python with the same
arguments raises the error. Nothing looks for Ctrl-C meanwhile.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from scanengine.executor.executable import CompiledProgram
from scanengine.graph.node import DType
from scanengine.perform import Entry
from scanengine.runtime.function import Function


class EntryArray(NamedTuple):
    """A row-major array, aligned to its items. No result may overlap another array."""

    dtype: DType
    shape: tuple[int, ...]


class EntryPoint(NamedTuple):
    """`function` and `handle` are addresses, which are good for as long as `owner` is kept."""

    function: int
    handle: int
    arguments: list[EntryArray]
    results: list[EntryArray]
    owner: Entry


def entry_point(f: Function, *examples: Any) -> EntryPoint:
    """Compile `f` for arguments with the shapes of `examples`.

    Raises
    ------
    ValueError
        If `f` is not compiled for the CPU, has shared variables or sums over ranks, or gives a result whose
        shape depends on its arguments' values.
    """
    traced = f._traced
    if traced.shared or traced.updated or traced.allreduces:
        raise ValueError(
            f"{f!r} has no C entry point: it uses shared variables, random streams or other ranks"
        )
    arrays, (variant, dims) = f._checked(examples, {})
    if f.device != "cpu":
        raise ValueError(f"{f!r} has no C entry point: make it with device='cpu', which needs a C compiler")
    program, preflight = variant.program, variant.preflight
    assert isinstance(program, CompiledProgram)
    results = []
    for at, (output, shape) in enumerate(zip(traced.outputs, program.result_shapes(dims), strict=True)):
        sizes = tuple(size for size in shape if isinstance(size, int))
        if len(sizes) < len(shape):
            raise ValueError(f"{f!r} has no C entry point: the shape of result {at} depends on values")
        results.append(EntryArray(output.dtype, sizes))
    stages = [(program.bytecode, list(range(len(arrays))))]
    if preflight is not None:
        assert isinstance(preflight.executable, CompiledProgram)
        stages.insert(0, (preflight.executable.bytecode, preflight.positions))
    entry = Entry(stages, dims, variant)
    return EntryPoint(
        entry.function, entry.handle, [EntryArray(x.dtype, x.shape) for x in arrays], results, entry
    )
