"""Proving that a step would follow its script again, without running it.

That can be proved of plain functions which reach only numbers, tensors, the built-in containers, and the
operations of PyTorch and `math`. A snapshot lists all of those, with a tensor's type in place of the tensor.
A function that has followed a script and left its snapshot unchanged will do the same under any equal one.
Every rule here is a list of what is allowed: a step that reaches anything else is run at each call.
"""

from __future__ import annotations

import collections
import dis
import math
import operator
from collections.abc import Hashable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scanengine.torch._heap import PLAIN
from scanengine.torch._record.python_calls import name_of
from scanengine.torch._sites import is_pytorchs

_MAX_ENTRIES = 1024
_MAX_CODES = 256
_MODULES = (math, torch, torch.nn, torch.nn.functional, torch.linalg, torch.special)
_BUILTINS = (abs, all, any, enumerate, len, map, max, min, range, reversed, round, sum, zip)
_TENSORS = frozenset([Tensor, torch.nn.Parameter])
_CONTAINERS = frozenset([tuple, list, dict])
_TYPES = (bool, dict, float, int, list, slice, tuple)
_TRUSTED = frozenset(map(id, [*_MODULES, *_BUILTINS, *_TYPES, *filter(callable, vars(math).values())]))
_ATTRIBUTES = frozenset(
    [
        *("shape", "dtype", "device", "ndim", "size", "dim", "numel"),
        *("append", "extend", "get", "items", "keys", "values"),
        *("nn", "functional", "linalg", "special"),
        *(name for name in vars(math) if not name.startswith("_")),
        *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype)),
    ]
)
"""Besides the operations in the script, and the fields of named tuples."""
_OF_ANY_NAMED_TUPLE = {*vars(collections.namedtuple("Any", ())), "__annotations__", "__orig_bases__"}


class AttributeGuards(NamedTuple):
    """The attributes of PyTorch and `math` that a step may read. A program can patch them."""

    owners: tuple[Any, ...]
    names: tuple[str, ...]
    values: tuple[Any, ...]
    kept_alive: list[Any]
    """The objects whose ids are in the snapshot's key."""

    def hold(self) -> bool:
        return all(map(operator.is_, map(getattr, self.owners, self.names), self.values))


class _Opaque(Exception):
    """The step reaches something whose behaviour a snapshot cannot pin down."""


class _Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]


_names: dict[int, tuple[CodeType, _Names | None]] = {}
"""By id, because hashing a code object reads all of it."""


def _names_read_by(code: CodeType) -> _Names | None:
    if (known := _names.get(id(code))) is None:
        if len(_names) >= _MAX_CODES:
            _names.clear()
        known = _names[id(code)] = code, _disassembled(code)
    return known[1]


def _disassembled(code: CodeType) -> _Names | None:
    """The names that `code` and the code inside it read. None if it assigns or imports one."""
    found: dict[str, list[str]] = {"LOAD_GLOBAL": [], "LOAD_ATTR": [], "LOAD_METHOD": []}
    pending = [code]
    for each in pending:
        pending += [x for x in each.co_consts if isinstance(x, CodeType)]
        for instruction in dis.get_instructions(each):
            if instruction.opcode in dis.hasname:
                if instruction.opname not in found:
                    return None
                found[instruction.opname].append(instruction.argval)
    attributes = frozenset([*found["LOAD_ATTR"], *found["LOAD_METHOD"]])
    return _Names(tuple(dict.fromkeys(found["LOAD_GLOBAL"])), attributes)


class StepSnapshot:
    """All that a function can read. Those with equal keys list their tensors in corresponding order."""

    def __init__(self, root: Any) -> None:
        self.tensors: list[Tensor] = []
        self._codes: list[CodeType] = []
        self._others: list[Any] = []
        """The modules, built-in functions and classes, which `guards` has yet to judge."""
        self.key: Hashable = tuple(self._walk(root))

    @staticmethod
    def of(root: Any) -> StepSnapshot | None:
        try:
            return StepSnapshot(root)
        except (_Opaque, KeyError, ValueError):  # the last two for a variable that is not bound
            return None

    def _walk(self, root: Any) -> list[Any]:
        """The key. This runs at every call of `scan`, so it is one flat loop."""
        key: list[Any] = []
        seen: dict[int, int] = {}
        pending = [root]
        for x in pending:
            kind = type(x)
            if kind in PLAIN:
                key += kind, x
            elif kind is float:
                key += kind, x.hex()
            elif (first := seen.setdefault(id(x), len(key))) != len(key):
                key.append(first)
            elif kind in _TENSORS and not x.__dict__:
                key += kind, x.shape, x.dtype, x.device, x.requires_grad
                self.tensors.append(x)
            elif (kind in _CONTAINERS or kind.__base__ is tuple) and len(pending) + len(x) <= _MAX_ENTRIES:
                key += kind, len(x)
                pending += [*x, *x.values()] if kind is dict else x
                if kind not in _CONTAINERS:
                    self._others.append(kind)
            elif kind is FunctionType:
                key += kind, id(x.__code__)
                pending += self._read_by(x)
            elif kind is ModuleType or kind is BuiltinFunctionType or kind is type:
                key += kind, id(x)
                self._others.append(x)
            else:
                raise _Opaque
        return key

    def _read_by(self, function: FunctionType) -> list[Any]:
        if function.__dict__ or (names := _names_read_by(function.__code__)) is None:
            raise _Opaque
        self._codes.append(function.__code__)
        # mypy's cache drops this attribute, so only a run that has one reports it.
        scope, builtins = function.__globals__, function.__builtins__  # type: ignore[attr-defined, unused-ignore]
        return [
            function.__defaults__,
            function.__kwdefaults__,
            *[cell.cell_contents for cell in function.__closure__ or ()],
            *[scope[name] if name in scope else builtins[name] for name in names.globals],
        ]

    def is_unchanged_in(self, later: StepSnapshot | None) -> bool:
        return (
            later is not None
            and later.key == self.key
            and all(map(operator.is_, later.tensors, self.tensors))
        )

    def guards(self, operations: Sequence[Any]) -> AttributeGuards | None:
        """None unless the step, which called these `operations`, can read nothing beyond the snapshot."""
        records = [x for x in self._others if _is_plain_named_tuple(x)]
        if not all(id(x) in _TRUSTED or x in records or x in operations for x in self._others):
            return None
        read = {name for code in self._codes if (each := _names_read_by(code)) for name in each.attributes}
        modules = [x for x in _MODULES if x in self._others or x.__name__.rpartition(".")[2] in read]
        found = [(x, name) for name in read for x in modules if name in vars(x)]
        found += [(Tensor, name) for name in read if hasattr(Tensor, name)]
        fields = {name for x in records for name in x._fields} - {name for _, name in found}
        called = {name.removesuffix(".__get__") for name in map(name_of, operations) if name[:1] != "_"}
        values = tuple(getattr(x, name) for x, name in found)
        if not (read <= _ATTRIBUTES | fields | called and all(map(_is_unpatched, values))):
            return None
        owners, names = tuple(x for x, _ in found), tuple(name for _, name in found)
        return AttributeGuards(owners, names, values, [*self._codes, *self._others])


def _is_unpatched(x: Any) -> bool:
    if isinstance(x, FunctionType):
        return is_pytorchs(x.__code__.co_filename)
    return not callable(x) or isinstance(x, BuiltinFunctionType | MethodDescriptorType | type)


def _is_plain_named_tuple(kind: Any) -> bool:
    """Whether it has fields, and no method or property of its own."""
    if not (isinstance(kind, type) and kind.__bases__ == (tuple,) and hasattr(kind, "_fields")):
        return False
    return vars(kind).keys() <= {*_OF_ANY_NAMED_TUPLE, *kind._fields}
