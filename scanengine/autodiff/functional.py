"""`grad` and `value_and_grad` of a function, as in JAX."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from scanengine.autodiff.gradients import gradients_of
from scanengine.autodiff.transformed import Transformed, own_variable
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import TensorLike, as_tensor
from scanengine.tensor._variable import TensorVariable


class _Gradient(Transformed):
    def __init__(self, title: str, fn: Callable[..., Any], argnums: Any, has_aux: bool) -> None:
        super().__init__(title, fn)
        self._is_one = not isinstance(argnums, Sequence)
        try:
            self._argnums = [operator.index(at) for at in ([argnums] if self._is_one else argnums)]
        except TypeError:
            raise TypeError(f"argnums must be an integer or a tuple of them, not {argnums!r}") from None
        self._has_aux = has_aux

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= at < len(args) for at in self._argnums):
            raise TypeError(
                f"{self._title} has argnums={self._argnums}, but got {len(args)} positional argument(s)"
            )
        positions, names, passed = [at % len(args) for at in self._argnums], self._names(args), list(args)
        for at in set(positions):
            passed[at] = self._independent(args[at], names[at])
        with pytrees.suggesting_arrays([args[at] for at in positions]):
            value, aux = self._split(self._fn(*passed, **kwargs))
        slopes = gradients_of(value, tuple(passed[at] for at in positions), disconnected_inputs="ignore")
        slopes = slopes[0] if self._is_one else slopes
        if self._title == "grad":
            return (slopes, aux) if self._has_aux else slopes
        return ((value, aux) if self._has_aux else value), slopes

    def _independent(self, argument: Any, name: str) -> Any:
        """With variables of its own, so that what `fn` closes over does not depend on it."""
        leaves, structure = pytrees.flatten(argument)
        variables = list(map(own_variable, leaves, paths := pytrees.paths(structure, name)))
        for variable, path in zip(variables, paths, strict=True):
            if not variable._value.is_float:
                raise TypeError(f"{self._title} needs floats, but `{path}` is {variable.dtype}; cast it")
        return pytrees.unflatten(structure, variables)

    def _split(self, returned: Any) -> tuple[TensorVariable, Any]:
        if self._has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise TypeError(
                f"with has_aux=True, fn must return a pair (cost, aux), not {pytrees.outline(returned)}"
            )
        cost, aux = returned if self._has_aux else (returned, None)
        if pytrees.flatten(cost)[1] is not None:
            hint = "" if self._has_aux else "; to return more beside it, pass has_aux=True"
            raise TypeError(f"the function must return a scalar cost, not {pytrees.outline(cost)}{hint}")
        if not (cost := as_tensor(cost))._value.is_float:
            raise TypeError(f"the cost must be a float, not {cost.dtype}")
        return cost, aux


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like ``grad(fn)``, but the function returns ``(value, gradient)``, or ``((value, aux), gradient)``.

    >>> [float(each) for each in se.jit(se.value_and_grad(lambda x: x**3))(2.0)]
    [8.0, 12.0]
    """
    return _Gradient("value_and_grad", fn, argnums, has_aux)


@overload
def grad(cost: Callable[..., Any], wrt: int | Sequence[int] = 0, **options: Any) -> Callable[..., Any]: ...
@overload
def grad(cost: TensorVariable | None, wrt: TensorVariable, **options: Any) -> TensorVariable: ...
@overload
def grad(
    cost: TensorVariable | None, wrt: Sequence[TensorVariable], **options: Any
) -> list[TensorVariable]: ...
@overload
def grad(cost: TensorVariable | None, wrt: Any, **options: Any) -> Any: ...
def grad(  # type: ignore[misc]
    cost: Any,
    wrt: Any = None,
    *,
    argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    consider_constant: Sequence[TensorVariable] | None = None,
    disconnected_inputs: str = "raise",
    known_grads: Mapping[TensorVariable, TensorLike] | None = None,
) -> Any:
    """The gradient of a scalar variable, or the function that gives the gradient of a function.

    ``grad(cost, wrt)`` has the pytree of `wrt`. Nothing flows back from `consider_constant`, nor through
    integers. `known_grads` gives the gradients of further variables, with or without a cost.

    ``grad(fn, argnums=0, has_aux=False)`` differentiates by the positional arguments `argnums`, which are
    pytrees of floats. Those that `fn` does not use get zeros, and what it closes over is held fixed.
    With `has_aux`, `fn` returns ``(cost, aux)`` and the result is ``(gradient, aux)``.

    Raises
    ------
    ValueError
        If `cost` does not depend on one of `wrt`, unless `disconnected_inputs` is ``"warn"``
        or ``"ignore"``: its gradient is then zero.

    Examples
    --------
    >>> x = T.scalar("x")
    >>> float(se.grad(x**3, x).eval({x: 2})), float(se.grad(lambda y: x * y * y)(x).eval({x: 2}))
    (12.0, 8.0)
    """
    if isinstance(cost, TensorVariable) or not callable(cost):
        if argnums is not None or has_aux:
            raise TypeError("argnums and has_aux are for grad(fn); with a cost, name the variables in wrt")
        return gradients_of(cost, wrt, consider_constant, disconnected_inputs, known_grads)
    if consider_constant is not None or known_grads is not None:
        raise TypeError("consider_constant and known_grads are for grad(cost, wrt), and not for a function")
    if wrt is not None and argnums is not None:
        raise TypeError("grad(fn) got argnums twice")
    if any(isinstance(x, TensorVariable) for x in pytrees.flatten(wrt)[0]):
        raise TypeError(
            "grad of a function takes argnums, not variables; write grad(fn)(x) or grad(fn(x), x)"
        )
    return _Gradient("grad", cost, next((x for x in (wrt, argnums) if x is not None), 0), has_aux)
