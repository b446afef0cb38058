"""`vmap`. It is written as a loop over the members: see Note [Members] in ``passes/vectorise``."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any

from scanengine.autodiff.transformed import Transformed, own_variable
from scanengine.graph.node import Value, scalars_in
from scanengine.graph.tracing import MEMBERS, traced_loops
from scanengine.loops.builder import LoopSpec, build_loop
from scanengine.loops.protocol import Returned, Tapped, Updates, read_output
from scanengine.ops.movement import move_axes
from scanengine.ops.scan import Scan
from scanengine.shapecheck.faults import Code
from scanengine.shapecheck.obligations import Checks
from scanengine.tensor import _pytrees as pytrees
from scanengine.tensor._convert import finish, to_axis
from scanengine.tensor._variable import TensorVariable

_HISTORY = "return the final state, `history[-1]`, or a reduction over time; or run a fixed number of steps"


class _Mapped(Transformed):
    def __init__(self, fn: Callable[..., Any], in_axes: Any, out_axes: Any, axis_size: Any) -> None:
        super().__init__("vmap", fn)
        for name, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
            if not all(
                type(x) is not bool and isinstance(x, numbers.Integral) for x in pytrees.flatten(axes)[0]
            ):
                raise TypeError(f"{name} must be an integer, None or a pytree of those, not {axes!r}")
        self._in_axes, self._out_axes, self._axis_size = in_axes, out_axes, axis_size

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with pytrees.suggesting_arrays((args, kwargs)):
            return self._call(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = pytrees.flatten((args, kwargs))
        axes = _axes("in_axes", self._in_axes, args, "the positional arguments are")
        axes += [0] * (len(leaves) - len(axes))
        named = [*zip(self._names(args), args, strict=True), *kwargs.items()]
        paths = [path for name, x in named for path in pytrees.paths(pytrees.flatten(x)[1], name)]
        mapped = {at: own_variable(leaves[at], paths[at]) for at, axis in enumerate(axes) if axis is not None}
        if not mapped and self._axis_size is None:
            raise ValueError("vmap needs an argument to map, or an axis_size")
        sequences = _members_first(list(mapped.values()), [axes[at] for at in mapped])
        returned: list[Any] = []

        def member(rows: list[TensorVariable], states: list[TensorVariable]) -> Returned:
            own = dict(zip(mapped, rows, strict=True))
            args, kwargs = pytrees.unflatten(structure, (own.get(at, x) for at, x in enumerate(leaves)))
            results = self._fn(*args, **kwargs)
            outputs, of_results = pytrees.flatten(results)
            pairs = list(
                zip(
                    map(read_output, outputs),
                    _axes("out_axes", self._out_axes, results, "the result is"),
                    strict=True,
                )
            )
            for (output, axis), path in zip(pairs, pytrees.paths(of_results, "result"), strict=True):
                _check_result(output._value, axis, path)
            returned[:] = of_results, pairs
            return Returned([output for output, axis in pairs if axis is not None], Updates(), None)

        spec = LoopSpec(
            [Tapped(x, (0,)) for x in sequences], [], self._axis_size, equal_lengths=True, name=MEMBERS
        )
        stacked = iter(build_loop(member, spec).stacked)
        of_results, pairs = returned
        return pytrees.unflatten(
            of_results, (x if axis is None else _placed(next(stacked), axis) for x, axis in pairs)
        )


def _axes(name: str, prefix: Any, tree: Any, title: str) -> list[Any]:
    if (axes := pytrees.spread_prefix(prefix, pytrees.flatten(tree)[1])) is None:
        raise ValueError(f"{name} is {prefix!r}, which does not fit: {title} {pytrees.outline(tree)}")
    return axes


def _members_first(variables: Sequence[TensorVariable], axes: Sequence[int]) -> list[TensorVariable]:
    values = [x._value for x in variables]
    axes = [
        to_axis(Checks(f"vmap of `{x.name}`", x), axis, x.ndim) for x, axis in zip(values, axes, strict=True)
    ]
    found = []
    for x, axis in zip(values, axes, strict=True):
        checks = Checks("vmap", values[0], x)
        checks.equal(values[0].shape[axes[0]], x.shape[axis], Code.MEMBERS, (axes[0], axis))
        found.append(finish(checks, move_axes(x, [axis], 0)))
        found[-1].name = x.name
    return found


def _check_result(x: Value, axis: int | None, path: str) -> None:
    [scope] = traced_loops()[-1].step.node.scopes
    if axis is None and scope in x.node.scopes:
        raise ValueError(f"out_axes is None for `{path}`, but that differs between members; give it an axis")
    for scalar in scalars_in(x.shape):
        if isinstance(scalar.op, Scan) and scalar is scalar.node.outputs[-1] and scope in scalar.node.scopes:
            checks = Checks(f"`{path}` of vmap", x)
            checks.hint = _HISTORY
            checks.refuse(Code.OUTPUT_VARIES)


def _placed(x: TensorVariable, axis: int) -> TensorVariable:
    at = to_axis(Checks("out_axes of vmap", x._value), axis, x.ndim)
    return TensorVariable(move_axes(x._value, [0], at)) if at else x


def vmap(
    fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Any = None
) -> Callable[..., Any]:
    """`fn` for a batch of members at once, compiled as if it had been written with a batch axis.

    Each member has its own branch of an `ifelse`, its own stopping step and its own random draws.

    Parameters
    ----------
    in_axes
        The axis to map, or None for what the members share: one for all, or a tuple with an axis or
        a pytree of them for each positional argument. Keyword arguments are mapped along axis 0.
    out_axes
        Where the members' axis goes in the results, in the same way.
    axis_size
        The number of members. It is needed only if no argument is mapped.

    Examples
    --------
    >>> se.jit(se.vmap(T.dot, (0, None)))(np.eye(2) * 3, np.float64([1, 2])).tolist()
    [3.0, 6.0]
    """
    return _Mapped(fn, in_axes, out_axes, axis_size)
