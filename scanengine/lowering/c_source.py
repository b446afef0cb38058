"""The C that both devices share: types, numbers, sizes and scalar functions.

Every identifier is made from a counter. Nothing that a user wrote enters the source.
"""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib import resources

from scanengine.graph.dtypes import BOOL, DTYPES, STORAGE_ONLY, compute_dtype
from scanengine.graph.node import Array, DType
from scanengine.graph.sizes import Atom, Formula, Size, definition, formulas_in, spell
from scanengine.lowering.overflow import int64_terms, may_cancel, may_overflow
from scanengine.lowering.views import Buffer
from scanengine.ops.scalar_functions import FUNCTIONS

_FORMULAS = {
    "min": "se_min({0}, {1})",
    "max": "se_max({0}, {1})",
    "floor_divide": "se_divide_sizes({0}, {1})",
    "less": "{0} < {1}",
    "differ": "{0} != {1}",
    "select": "{0} ? {1} : {2}",
}
_STORED_AS = {"float16": "half", "bfloat16": "bfloat"}


def _sum_of_products(arithmetic: str, terms: Iterable[Iterable[str]]) -> str:
    products = (functools.reduce(f"se_multiply_{arithmetic}({{}}, {{}})".format, term) for term in terms)
    return functools.reduce(f"se_add_{arithmetic}({{}}, {{}})".format, products)


def header(package: str, name: str) -> str:
    return resources.files(f"scanengine.{package}").joinpath(name).read_text(encoding="utf-8")


def _c_name(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


def value_type(dtype: DType) -> str:
    """The C type that a value is computed in."""
    return "bool" if dtype == BOOL else _c_name(compute_dtype(dtype))


def memory_type(dtype: DType) -> str:
    return _c_name(DTYPES[dtype].storage)


def number(value: Array) -> str:
    kind, plain = compute_dtype(value.dtype).kind, value.item()
    if kind == "f" and not math.isfinite(plain):
        text = "SE_NAN" if math.isnan(plain) else "SE_INFINITY" if plain > 0 else "-SE_INFINITY"
    else:
        text = repr(float(plain)) if kind == "f" else f"{int(plain) % 2**64}ULL"
    return f"({value_type(value.dtype)}){text}"


def call(function: str, dtype: DType, *operands: str) -> str:
    """A scalar function of operands of `dtype`."""
    suffix = value_type(dtype)
    names = {"t": "u8" if suffix == "bool" else suffix, "f": "f" if suffix == "f32" else ""}
    return FUNCTIONS[function].c_for(dtype.kind).format(*operands, **names)


def converted(operand: str, given: DType, wanted: DType) -> str:
    if given in STORAGE_ONLY:
        return f"se_from_{_STORED_AS[given.name]}({operand})"
    if wanted in STORAGE_ONLY:
        return f"se_to_{_STORED_AS[wanted.name]}({operand})"
    # Through a signed integer, a negative float wraps around as it does in NumPy.
    wraps = given.kind == "f" and wanted.kind in "iu" and wanted.name not in ("int32", "uint64")
    return f"({value_type(wanted)}){'(i64)' if wraps else ''}{operand}"


class Writer:
    """Lines of C, and the names of the atoms and buffers that are in scope."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: ChainMap[Atom, str] = ChainMap()
        self._formulas: list[Formula] = []
        self._count = 0

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def line(self, text: str) -> None:
        self._lines.append("    " * (len(self._names.maps) - 1) + text)

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self.line("}")

    def bind(self, atom: Atom, prefix: str = "s") -> str:
        """A new name for `atom`, until the closing brace."""
        self._count += 1
        self._names[atom] = f"{prefix}{self._count}"
        return self._names[atom]

    def name(self, atom: Atom) -> str:
        return self._names[atom]

    def type_of(self, atom: Atom) -> str:
        """What to declare `atom` as."""
        return "i64"

    def define(self, sizes: Iterable[Size]) -> None:
        """Compute the formulas in `sizes` that have no name yet."""
        for formula in formulas_in(sizes, skip=self._names.__contains__):
            self._formulas.append(formula)
            expression = self.formula(formula)
            self.line(f"const {self.type_of(formula)} {self.bind(formula)} = {expression};")

    def forget_formulas(self, changed: Collection[Atom] | None = None) -> None:
        """Drop the names of the formulas that read an atom that has `changed`, or by default of all."""
        stale = [x for x in self._formulas if changed is None or any(leaf in changed for leaf in x.leaves)]
        self._formulas = [x for x in self._formulas if x in self._names and x not in stale]
        for names in self._names.maps:
            for formula in stale:
                names.pop(formula, None)

    def formula(self, formula: Formula) -> str:
        if (simpler := definition(formula)) is not None:
            self.define([simpler])
            return self.size(simpler)
        return _FORMULAS[formula.kind].format(*map(self.size, formula.arguments))

    def size(self, size: Size) -> str:
        """`size`, whose formulas have been defined, as an operand."""
        if not may_overflow(size):
            text = spell(size, self.name)
            return text if text.isalnum() else f"({text})"
        terms = [map(self._factor, term) for term in int64_terms(size)]
        if not may_cancel(size):
            return _sum_of_products("sizes", terms)
        widened = [map("se_widen({})".format, term) for term in terms]
        return f"se_narrow({_sum_of_products('wide', widened)})"

    def _factor(self, x: Atom | int) -> str:
        return f"{x}LL" if isinstance(x, int) else self.name(x)

    def pointer(self, buffer: Buffer) -> str:
        return self.name(buffer.address)

    def element(self, buffer: Buffer, index: Size) -> str:
        return f"{self.pointer(buffer)}[{self.size(index)}]"
