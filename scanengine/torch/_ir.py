"""A recording as a program: calls of ATen operators on immutable values, and the loops found among them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import torch

from scanengine.torch._errors import CompileError
from scanengine.torch._modes import Casts
from scanengine.torch._sites import NOWHERE, CallSite

aten = torch.ops.aten
Shape = tuple[Any, ...]
"""In the body of a loop, a size that differs between steps is None."""

_VARYING_INTEGERS = frozenset(["size", "shape", "index", "start", "end", "length", "shifts", "diagonal"])
_VARYING_TYPES = ("number", "float", "Tensor", "Optional[number]", "Optional[float]")


@dataclass(eq=False, slots=True)
class AtenValue:
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    is_known: bool = False
    """Whether it follows from Python's values alone, and so is the same at every call."""
    is_parameter: bool = False
    is_sparse: bool = False

    @staticmethod
    def of(tensor: torch.Tensor, *, is_known: bool = False) -> AtenValue:
        is_sparse = tensor.layout is not torch.strided
        return AtenValue(tuple(tensor.shape), tensor.dtype, tensor.device, is_known, is_sparse=is_sparse)

    def like(self, shape: Iterable[Any] | None = None) -> AtenValue:
        shape = self.shape if shape is None else tuple(shape)
        return AtenValue(shape, self.dtype, self.device, self.is_known, is_sparse=self.is_sparse)


class Hole(Enum):
    """In the `form` of a call, the place of its next operand or of its next number."""

    OPERAND = 0
    NUMBER = 1


class SchemaArgument(NamedTuple):
    name: str
    default: Any = None
    may_vary: bool = False
    """Whether a number given for it may change from step to step."""
    is_keyword: bool = False
    is_written: bool = False


@dataclass(frozen=True, eq=False)
class Operator:
    """An overload of PyTorch's, or one of the few operators of the recording's own."""

    name: str
    """Without the underscore of an in-place operator."""
    parameters: tuple[SchemaArgument, ...]
    run: Any
    overload: str = ""
    written: tuple[int, ...] = ()
    """A call writes to copies of these arguments, and those are its first results."""
    is_random: bool = False

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        return [*args, *(kwargs.get(each.name, each.default) for each in self.parameters[len(args) :])]

    def split(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The inverse of `bind`."""
        pairs = list(zip(self.parameters, arguments, strict=True))
        keywords = {parameter.name: x for parameter, x in pairs if parameter.is_keyword}
        return [x for parameter, x in pairs if not parameter.is_keyword], keywords

    def call(self, arguments: Sequence[Any]) -> Any:
        """`run`, on a value for each parameter."""
        args, keywords = self.split(arguments)
        return self.run(*args, **keywords)


@functools.cache
def operator_of(overload: Any) -> Operator:
    parameters = tuple(
        SchemaArgument(
            each.name,
            each.default_value,
            each.name in _VARYING_INTEGERS or str(each.type) in _VARYING_TYPES,
            each.kwarg_only,
            each.alias_info is not None and each.alias_info.is_write,
        )
        for each in overload._schema.arguments
    )
    name = overload._schema.name.removeprefix("aten::")
    return Operator(
        name if name.endswith("__") else name.removesuffix("_"),
        parameters,
        overload,
        overload._overloadname,
        tuple(at for at, each in enumerate(parameters) if each.is_written),
        torch.Tag.nondeterministic_seeded in overload.tags,
    )


def _own(name: str, parameters: str, run: Callable[..., Any] = NotImplemented) -> Operator:
    return Operator(name, tuple(map(SchemaArgument, parameters.split())), run)


def _overwritten(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    result = old.clone()
    result.detach().copy_(new.detach())
    return result


def _strided(x: torch.Tensor, size: Any, stride: Any, offset: int) -> torch.Tensor:
    x = x.contiguous()
    return x.as_strided(size, stride, x.storage_offset() + offset)


SELECT, NARROW, SLICE = map(operator_of, (aten.select.int, aten.narrow.default, aten.slice.Tensor))
PERMUTE, RESHAPE, EXPAND = map(operator_of, (aten.permute.default, aten.reshape.default, aten.expand.default))
STACK, CAT, FLIP = map(operator_of, (aten.stack.default, aten.cat.default, aten.flip.default))
FULL, CONVERT, DETACH = map(operator_of, (aten.full.default, aten._to_copy.default, aten.detach.default))
PUT_ROW, PUT_SLICE = map(operator_of, (aten.select_scatter.default, aten.slice_scatter.default))
STRIDED = _own("as_strided", "x size stride offset", _strided)
"""`as_strided` over the elements in row-major order, whatever the tensor's own layout."""
OVERWRITE = _own("overwrite", "old new", _overwritten)
"""The elements of `new` with the gradient of `old`, as after a write that autograd did not see."""
COTANGENTS = _own("cotangents", "values")
"""The results of a `torch.autograd.Function` as its backward reads them, and then their cotangents."""
FUNCTION = _own("function", "inputs values placeholder arguments gradients")
"""Its results, with a custom derivative: the `gradients` of `arguments`, made since `COTANGENTS`."""


class Application(NamedTuple):
    """A call of a `torch.autograd.Function`, as PyTorch would make it again."""

    function: Any
    arguments: tuple[Any, ...]
    """With a `AtenValue` where each of the call's `inputs` goes."""
    casts: Casts
    is_in_place: bool
    is_closed: bool
    """Whether all that it reads of the recording's own tensors is among its arguments."""
    refusal: CompileError | None
    """Why only PyTorch can run it, if so."""


@dataclass(eq=False, slots=True)
class AtenCall:
    op: Operator
    form: tuple[Any, ...]
    """The arguments, with a `Hole` for each operand and each number."""
    operands: tuple[AtenValue, ...]
    numbers: tuple[Any, ...]
    """In the body of a loop, one that varies is an array with an axis for each enclosing loop."""
    results: tuple[AtenValue, ...]
    site: CallSite
    is_detached: bool = False
    """Whether it ran under `no_grad`."""
    is_nested: bool = False
    """Whether it is inside the forward or backward of a later `FUNCTION` call, and must stay with that."""
    application: Application | None = None
    kinds: tuple[bool | int | float, ...] = ()
    """A zero of each number's Python type, for type promotion once a template has replaced the numbers."""

    @staticmethod
    def of(op: Operator, arguments: Sequence[Any], results: Iterable[AtenValue], site: CallSite) -> AtenCall:
        operands: list[AtenValue] = []
        numbers: list[Any] = []

        def encoded(x: Any, may_vary: bool) -> Any:
            if isinstance(x, AtenValue):
                operands.append(x)
                return Hole.OPERAND
            if isinstance(x, list | tuple):
                return tuple([encoded(item, may_vary) for item in x])
            if may_vary and (isinstance(x, int | float) or hasattr(x, "__array__")):
                numbers.append(x)
                return Hole.NUMBER
            return x

        pairs = zip(op.bind(arguments, {}), op.parameters, strict=True)
        form = tuple([encoded(x, parameter.may_vary) for x, parameter in pairs])
        return AtenCall(op, form, tuple(operands), tuple(numbers), tuple(results), site)

    def arguments(
        self, operands: Iterable[Any] | None = None, numbers: Iterable[Any] | None = None
    ) -> list[Any]:
        """One for each parameter, with these in place of the call's own."""
        slots = {
            Hole.OPERAND: iter(self.operands if operands is None else operands),
            Hole.NUMBER: iter(self.numbers if numbers is None else numbers),
        }

        def filled(x: Any) -> Any:
            return next(slots[x]) if type(x) is Hole else list(map(filled, x)) if type(x) is tuple else x

        return list(map(filled, self.form))

    @property
    def token(self) -> tuple[Any, ...]:
        """Equal for calls that differ at most in their operands, numbers and sizes."""
        kinds = [(len(x.shape), x.dtype) for x in (*self.operands, *self.results)]
        rest = self.application and (self.application.function, self.application.refusal is None)
        return self.op, self.form, self.site, self.is_detached, self.is_nested, rest, *kinds


class AtenCarry(NamedTuple):
    current: AtenValue
    initial: AtenValue
    next: AtenValue
    final: AtenValue


class Rows(NamedTuple):
    """A value of each step, and the array of them all: a sequence, or a stacked output."""

    row: AtenValue
    whole: AtenValue


@dataclass(eq=False)
class AtenLoop:
    trips: Any
    body: list[Statement]
    carries: list[AtenCarry]
    sequences: list[Rows]
    outputs: list[Rows]
    site: CallSite
    checkpoint: int | None = None

    @property
    def parameters(self) -> list[AtenValue]:
        return [*(carry.current for carry in self.carries), *(each.row for each in self.sequences)]

    @property
    def step_results(self) -> list[AtenValue]:
        return [*(carry.next for carry in self.carries), *(each.row for each in self.outputs)]

    @property
    def results(self) -> tuple[AtenValue, ...]:
        return (*(carry.final for carry in self.carries), *(each.whole for each in self.outputs))

    @property
    def operands(self) -> tuple[AtenValue, ...]:
        starts = [*(carry.initial for carry in self.carries), *(each.whole for each in self.sequences)]
        inside = set(self.parameters)
        return (*starts, *(x for x in free_values(self.body, self.step_results) if x not in inside))


Statement = AtenCall | AtenLoop
_Statement = TypeVar("_Statement", bound=Statement)


def free_values(statements: Sequence[Statement], results: Iterable[AtenValue] = ()) -> list[AtenValue]:
    """What `statements` and `results` need from outside."""
    defined = {x for statement in statements for x in statement.results}
    read = [*(x for statement in statements for x in statement.operands), *results]
    return [x for x in dict.fromkeys(read) if x not in defined]


def live_statements(statements: Sequence[_Statement], needed: Collection[AtenValue]) -> list[_Statement]:
    """Dead-code elimination."""
    live, kept = set(needed), []
    for statement in reversed(statements):
        if not live.isdisjoint(statement.results):
            live.update(statement.operands)
            kept.append(statement)
    return kept[::-1]


def walk(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, AtenLoop):
            yield from walk(statement.body)


class AtenBuilder:
    """Appends calls at one site, and leaves out those that would change nothing."""

    def __init__(self, site: CallSite = NOWHERE) -> None:
        self.statements: list[Any] = []
        self.site = site
        self.is_nested = False

    def emit(self, op: Operator, arguments: Sequence[Any], *results: AtenValue) -> AtenCall:
        call = AtenCall.of(op, arguments, results, self.site)
        call.is_nested = self.is_nested
        is_known = not op.is_random and all(x.is_known for x in call.operands)
        for result in results:
            result.is_known = is_known
        self.statements.append(call)
        return call

    def value(self, op: Operator, arguments: Sequence[Any], result: AtenValue) -> AtenValue:
        return self.emit(op, arguments, result).results[0]

    def define(self, result: AtenValue, value: AtenValue) -> None:
        """Make `result`, which others already read, equal to `value`."""
        if self.statements and self.statements[-1].results == (value,):
            self.statements[-1].results = (result,)
        else:
            self.emit(RESHAPE, (value, value.shape), result)

    def select(self, x: AtenValue, dim: int, index: Any) -> AtenValue:
        return self.value(SELECT, (x, dim, index), x.like(x.shape[:dim] + x.shape[dim + 1 :]))

    def narrow(self, x: AtenValue, dim: int, start: Any, length: int) -> AtenValue:
        if length == x.shape[dim]:
            return x
        return self.value(NARROW, (x, dim, start, length), x.like(resized(x.shape, dim, length)))

    def reshape(self, x: AtenValue, shape: Shape) -> AtenValue:
        return x if shape == x.shape else self.value(RESHAPE, (x, shape), x.like(shape))

    def expand(self, x: AtenValue, shape: Shape) -> AtenValue:
        return x if shape == x.shape else self.value(EXPAND, (x, shape), x.like(shape))

    def permute(self, x: AtenValue, dims: Sequence[int]) -> AtenValue:
        if list(dims) == sorted(dims):
            return x
        return self.value(PERMUTE, (x, dims), x.like(x.shape[dim] for dim in dims))

    def move(self, x: AtenValue, source: int, destination: int) -> AtenValue:
        dims = [dim for dim in range(len(x.shape)) if dim != source]
        return self.permute(x, [*dims[:destination], source, *dims[destination:]])

    def stack(self, values: Sequence[AtenValue], dim: int = 0) -> AtenValue:
        shape = values[0].shape
        return self.value(STACK, (values, dim), values[0].like((*shape[:dim], len(values), *shape[dim:])))

    def cat(self, values: Sequence[AtenValue], dim: int) -> AtenValue:
        if len(values) == 1:
            return values[0]
        shape = resized(values[0].shape, dim, sum(x.shape[dim] for x in values))
        return self.value(CAT, (values, dim), values[0].like(shape))

    def full(self, like: AtenValue, number: Any) -> AtenValue:
        return self.value(FULL, (like.shape, number, like.dtype, None, like.device), like.like())

    def convert(self, x: AtenValue, like: AtenValue) -> AtenValue:
        """To the dtype and the device of `like`."""
        if (x.dtype, x.device) == (like.dtype, like.device):
            return x
        return self.value(CONVERT, (x, like.dtype, None, like.device), like.like(x.shape))

    def detach(self, x: AtenValue) -> AtenValue:
        return self.value(DETACH, (x,), x.like())

    def overwrite(self, old: AtenValue, new: AtenValue) -> AtenValue:
        return self.value(OVERWRITE, (old, new), old.like())


def resized(shape: Shape, dim: int, size: Any) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
