"""Calling a `Program` from PyTensor's Numba code, without the GIL.

The call looks its arguments' shapes up in the program's list of records, and jumps to the C entry point.
Only new shapes and faults go through Python. The code holds no address: it finds the list through a symbol
that is named by the program's number, so later processes can take it from Numba's cache.
"""

from __future__ import annotations

import hashlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from pytensor.compile import SharedVariable
from pytensor.graph import Apply, Constant
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit

import scanengine as se
from scanengine._frontend import new_lock
from scanengine.pymc._program import FUNCTION, HANDLE, KEY, NEXT, Parameter, Program

_WORD = ir.IntType(64)
_POINTER = cgutils.voidptr_t

_programs: list[Program] = []
"""Every program that machine code refers to. Numba never unloads that code, so they are never dropped."""
_numbering = new_lock()

_CALL = """
def scanengine_call({names}):
    arguments = ({arguments})
    record = newest()
    while record and not ({matches}):
        record = word(record, {next})
    if record:
        results = ({results})
        if run(record, arguments, results) == 0:
            return results{unwrap}
    return in_python({number}, ({names})){unwrap}
"""


def jitted_call(program: Program, node: Apply) -> tuple[Callable[..., Any], str]:
    """A Numba function of the node's inputs, and a key for PyTensor's cache."""
    _compile_ahead(program, node)
    number = _number_of(program)
    results = [(np.dtype(x.dtype).name, x.ndim) for x in node.outputs]
    source = _source(number, program.parameters, results)
    scope = {
        "np": np,
        "word": _word,
        "run": _run,
        "newest": _newest(number),
        "in_python": _in_python(results),
    }
    digest = hashlib.sha256(f"{source}{FUNCTION}{HANDLE}".encode() + Path(__file__).read_bytes())
    return numba_njit(compile_numba_function_src(source, "scanengine_call", scope)), digest.hexdigest()


def _number_of(program: Program) -> int:
    """Its place in `_programs`, which also names the symbol for its list."""
    with _numbering:
        if program not in _programs:
            llvmlite.binding.add_symbol(_symbol(len(_programs)), program.newest.ctypes.data)
            _programs.append(program)
        return _programs.index(program)


def _compile_ahead(program: Program, node: Apply) -> None:
    """Compile now if the shapes are known, since nutpie hides the errors of a call."""
    examples = []
    for x in node.inputs:
        if isinstance(x, SharedVariable | Constant):
            examples.append(x.data if isinstance(x, Constant) else x.get_value(borrow=True))
        elif None in x.type.shape or not x.dtype.startswith("float"):
            return
        else:
            examples.append(np.zeros(x.type.shape, x.dtype))
    program.compiled_for(examples)


def _source(number: int, parameters: Sequence[Parameter], results: Sequence[tuple[str, int]]) -> str:
    key = []
    for at, each in enumerate(parameters):
        axes = [f"x{at}.shape[{axis}]" for axis in range(each.ndim)]
        key += [f"arguments[{at}][0]"] if each.is_static else axes
    words = (f"word(record, {at})" for at in itertools.count(KEY))
    matches = " and ".join(f"{size} == {next(words)}" for size in key) or "True"
    shapes = [_items(next(words) for _ in range(ndim)) for _, ndim in results]
    return _CALL.format(
        names=_items(f"x{at}" for at in range(len(parameters))),
        arguments=_items(f"np.ascontiguousarray(x{at})" for at in range(len(parameters))),
        matches=matches,
        results=_items(
            f"np.empty(({shape}), np.{dtype})" for shape, (dtype, _) in zip(shapes, results, strict=True)
        ),
        unwrap="[0]" * (len(results) == 1),
        next=NEXT,
        number=number,
    )


def _items(items: Iterable[str]) -> str:
    return "".join(f"{item}, " for item in items)


def _symbol(number: int) -> str:
    return f"scanengine_pymc_records_{number}"


def _newest(number: int) -> Any:
    """An intrinsic that reads ``Program.newest``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, module = _symbol(number), builder.module
        cell = module.globals.get(name) or ir.GlobalVariable(module, _WORD, name)
        return builder.load_atomic(cell, "acquire", 8)

    return intrinsic(lambda typing: (types.int64(), emit))


def _load_word(builder: Any, record: Any, at: Any) -> Any:
    return builder.load(builder.gep(builder.inttoptr(record, _WORD.as_pointer()), [at]))


@intrinsic
def _word(typing: Any, record: Any, at: Any) -> Any:
    return types.int64(types.int64, types.int64), lambda _, builder, __, given: _load_word(builder, *given)


@intrinsic
def _run(typing: Any, record: Any, arguments: Any, results: Any) -> Any:
    """Call the record's entry point on two tuples of contiguous arrays."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        def addresses(kinds: Any, arrays: Any) -> Any:
            pairs = zip(kinds, cgutils.unpack_tuple(builder, arrays), strict=True)
            starts = [context.make_array(kind)(context, builder, array).data for kind, array in pairs]
            table = cgutils.pack_array(builder, [builder.bitcast(x, _POINTER) for x in starts], _POINTER)
            return builder.bitcast(cgutils.alloca_once_value(builder, table), _POINTER)

        function, handle = (_load_word(builder, given[0], _WORD(at)) for at in (FUNCTION, HANDLE))
        entry = builder.inttoptr(function, ir.FunctionType(ir.IntType(32), [_POINTER] * 3).as_pointer())
        tables = [addresses(arguments, given[1]), addresses(results, given[2])]
        return builder.call(entry, [builder.inttoptr(handle, _POINTER), *tables])

    return types.int32(types.int64, arguments, results), emit


def _in_python(results: Sequence[tuple[str, int]]) -> Any:
    """The slow path, which takes the GIL: it compiles for new shapes, or raises the error for a fault."""
    kinds = types.Tuple(
        [types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C") for dtype, ndim in results]
    )

    def in_python(number: int, arguments: tuple[Any, ...]) -> Any:
        with numba.objmode(found=kinds):
            found = _call(number, arguments)
        return found

    return numba_njit(in_python)


def _call(number: int, arguments: Sequence[Any]) -> tuple[Any, ...]:
    try:
        return tuple(np.asarray(x, order="C") for x in _programs[number](arguments))
    except se.ShapeError as error:
        if threading.current_thread() is not threading.main_thread():
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)  # nutpie takes it for a divergence
        raise
