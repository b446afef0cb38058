"""`custom_vjp`: a function with a reverse-mode rule of the user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from scanengine.autodiff.transformed import Transformed, own_variable
from scanengine.graph.node import Scope, Value, watermark
from scanengine.graph.walk import ancestors
from scanengine.ops.custom import CustomDerivative, placeholders, refuse_gradient
from scanengine.ops.leaves import constant
from scanengine.ops.movement import assume
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import as_tensor, converted, operand
from scanengine.tensor._shared import storage_of
from scanengine.tensor._variable import TensorVariable

_DEEPEST = 3
"""A rule that calls its own function on new arguments is traced so many levels down."""


class _Tracing(NamedTuple):
    """A call whose rules are being traced."""

    function: CustomVJP
    leaves: Sequence[Any]
    static: Sequence[Any]
    results: Any


_tracing: ContextVar[tuple[_Tracing, ...]] = ContextVar("custom_vjp", default=())


@contextmanager
def _within(call: _Tracing) -> Iterator[None]:
    token = _tracing.set((*_tracing.get(), call))
    try:
        yield
    finally:
        _tracing.reset(token)


class CustomVJP(Transformed):
    """Make one with `custom_vjp`."""

    def __init__(self, fn: Callable[..., Any], nondiff_argnums: Sequence[int]) -> None:
        super().__init__("custom_vjp", fn)
        self._static = sorted(nondiff_argnums)
        self._name = f"`{getattr(fn, '__name__', 'fn')}`"
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> None:
        """``forward(*args)`` returns ``(result, residuals)``, and ``backward(residuals, cotangent)`` a tuple.

        The tuple has a cotangent for each argument, with its pytree and shapes, or None for zeros.
        """
        if not (callable(forward) and callable(backward)):
            raise TypeError(f"defvjp takes two functions, not {forward!r} and {backward!r}")
        self._rules = forward, backward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._rules is None:
            raise TypeError(f"{self._name} has no rules yet; give them with defvjp(forward, backward)")
        args = self._by_position(args, kwargs)
        static = [args[at] for at in self._static]
        leaves, structure = pytrees.flatten(tuple(x for at, x in enumerate(args) if at not in self._static))
        outer = [call for call in _tracing.get() if call.function is self]
        if outer and _are_same([*outer[-1].leaves, *outer[-1].static], [*leaves, *static]):
            return outer[-1].results
        names = [name for at, name in enumerate(self._names(args)) if at not in self._static]
        assert structure is not None
        paths = [
            path
            for child, name in zip(structure.children, names, strict=True)
            for path in pytrees.paths(child, name)
        ]
        variables = list(map(own_variable, leaves, paths))
        passed = list(pytrees.unflatten(structure, variables))
        for at, x in zip(self._static, static, strict=True):
            passed.insert(at, x)
        began = watermark()
        results, of_results = pytrees.flatten(self._fn(*passed))
        values, arguments = [as_tensor(x)._value for x in results], [x._value for x in variables]
        if len(outer) == _DEEPEST:
            reason = f"the rules of {self._name} call it again, which allows {_DEEPEST} orders of derivative"
            outputs = [refuse_gradient(x, arguments, reason) for x in values]
        else:
            call = _Application(self, passed, variables, paths, structure, of_results, began)
            outputs = call.with_rules(values) if values else []
        return pytrees.unflatten(of_results, map(TensorVariable, outputs))

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        try:
            bound = inspect.signature(self._fn).bind(*args, **kwargs)
        except ValueError:  # a builtin
            return args
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(f"{self._name} has a custom_vjp, so it cannot take keyword-only arguments")
        if not all(0 <= at < len(bound.args) for at in self._static):
            raise TypeError(
                f"{self._name} has nondiff_argnums={self._static}, but {len(bound.args)} argument(s)"
            )
        return bound.args


def _are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


class _Application(NamedTuple):
    function: CustomVJP
    passed: Sequence[Any]
    variables: Sequence[TensorVariable]
    paths: Sequence[str]
    of_arguments: pytrees.Structure
    of_results: pytrees.Structure | None
    began: int

    def with_rules(self, values: Sequence[Value]) -> list[Value]:
        function, scope = self.function, Scope()
        assert function._rules is not None
        forward, backward = function._rules
        static = [self.passed[at] for at in function._static]
        results, cotangents = placeholders(scope, values), placeholders(scope, values)
        own, given = (
            pytrees.unflatten(self.of_results, map(TensorVariable, x)) for x in (results, cotangents)
        )
        with _within(_Tracing(function, self.variables, static, own)):
            again, residuals = self._forward(forward(*self.passed), values)
            rule = self._backward(backward(*static, residuals, given))
        sources = self._read_by(values)
        if any(map(_is_stream, sources)) and not any(scope in x.node.scopes for x in again):
            values = again  # whose draws are those that the residuals were made from
        arguments = [x._value for x in self.variables]
        if closed_over := [x for x in sources if x.is_float and x not in arguments]:
            reason = f"the custom_vjp of {function._name} has no gradient for what it closes over"
            arguments.append(refuse_gradient(zero := constant(0.0), closed_over, reason))
            rule.append(zero)
        op = CustomDerivative(results, cotangents, tuple(rule), has_tangent=False)
        return list(op.attach(values, arguments).outputs)

    def _read_by(self, values: Sequence[Value]) -> list[Value]:
        """The values from before the call that `values` are made from."""
        nodes = ancestors(values, lambda x: x.node.serial > self.began)
        read = [*values, *(x for node in nodes for x in node.op.differentiable_inputs(node))]
        return [x for x in dict.fromkeys(read) if x.node.serial < self.began]

    def _forward(self, returned: Any, values: Sequence[Value]) -> tuple[list[Value], Any]:
        title = f"the forward rule of {self.function._name}"
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise TypeError(
                f"{title} must return a pair (result, residuals), not {pytrees.outline(returned)}"
            )
        if (leaves := pytrees.leaves_like(self.of_results, returned[0])) is None:
            wanted = pytrees.outline(pytrees.unflatten(self.of_results, values))
            raise TypeError(
                f"{title} returned {pytrees.outline(returned[0])}, but the function returns {wanted}"
            )
        return [
            _conformed(f"the result of {title}", *pair) for pair in zip(leaves, values, strict=True)
        ], returned[1]

    def _backward(self, returned: Any) -> list[Value | None]:
        title = f"the backward rule of {self.function._name}"
        leaves = (
            pytrees.spread_prefix(returned, self.of_arguments) if isinstance(returned, tuple | list) else None
        )
        if leaves is None or len(pytrees.flatten(returned)[0]) != sum(x is not None for x in leaves):
            wanted = pytrees.outline(pytrees.unflatten(self.of_arguments, self.variables))
            raise TypeError(
                f"{title} must return a tuple with a cotangent or None for each argument, "
                f"as in {wanted}, but returned {pytrees.outline(returned)}"
            )
        return [
            None
            if leaf is None or not x._value.is_float
            else _conformed(f"the cotangent of `{path}` from {title}", leaf, x._value)
            for leaf, x, path in zip(leaves, self.variables, self.paths, strict=True)
        ]


def _is_stream(x: Value) -> bool:
    return (storage := storage_of(x)) is not None and storage.default_update is not None


def _conformed(title: str, given: Any, like: Value) -> Value:
    value = converted(operand(given), like.dtype)
    checks = Checks(title, value)
    if value.ndim != like.ndim:
        checks.refuse(Code.RANK, (like.ndim,))
    checks.same_shape(value.shape, like.shape, Code.SPECIFIED)
    return checks.attach(assume(value, like.shape))


def custom_vjp(fn: Callable[..., Any], nondiff_argnums: Sequence[int] = ()) -> CustomVJP:
    """`fn`, whose gradient comes from the rules that `defvjp` gives it. It also serves as a decorator.

    The rules are traced at each call, and fuse into the step like any other work. The arguments
    `nondiff_argnums` stay Python values, and the backward rule gets them first. Forward mode is an error.

    >>> step = se.custom_vjp(lambda x: T.where(x > 0, 1.0, 0.0))
    >>> step.defvjp(lambda x: (step(x), x), lambda x, g: (g / (1 + abs(x)) ** 2,))
    >>> [float(each) for each in se.jit(se.value_and_grad(step))(1.0)]
    [1.0, 0.25]
    """
    return CustomVJP(fn, nondiff_argnums)
