"""The PyTensor ops that stand for a region: its values, and its derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytensor
import pytensor.tensor as pt
from pytensor.compile import SharedVariable, optdb
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph import Apply, FunctionGraph, Op, Variable, clone_replace, node_rewriter
from pytensor.graph.basic import clone_get_equiv
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.link.numba.dispatch.basic import register_funcify_and_cache_key
from pytensor.scalar import ScalarType
from pytensor.tensor.shape import Shape_i

import scanengine as se
import scanengine.tensor as T
from scanengine._frontend import cached_property
from scanengine.pymc._numba import jitted_call
from scanengine.pymc._origins import origin_of, trace_of
from scanengine.pymc._program import Parameter, Program
from scanengine.pymc._table import TABLE
from scanengine.pymc._translate import Translation, Value


@dataclass(frozen=True, eq=False)
class Region:
    """A graph of tensors that can be translated. It shares no node with the log-density."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    wrt: Sequence[int]
    """The inputs that have a gradient: the floats that are not data."""
    static: Sequence[int]
    """The inputs whose values it is compiled for: the integers among the data, such as a dim's length."""
    check_bounds: bool

    @staticmethod
    def between(inputs: Sequence[Variable], outputs: Sequence[Variable], check_bounds: bool) -> Region:
        own = list(map(_stand_in, inputs))
        memo = {old: _like(new, old) for old, new in zip(inputs, own, strict=True)}
        copies = clone_get_equiv(inputs, outputs, copy_inputs=False, copy_orphans=False, memo=memo)
        wrt = [at for at, x in enumerate(inputs) if _is_float(x) and not _is_data(x)]
        static = [at for at, x in enumerate(inputs) if _is_static(x)]
        return Region(own, [_as_tensor(copies[x]) for x in outputs], wrt, static, check_bounds)

    @cached_property
    def values(self) -> Values:
        return Values(self)


def call_region(region: Region, inputs: Sequence[Variable], like: Sequence[Variable]) -> list[Variable]:
    """The region's outputs, as scalars or tensors `like` those that they replace."""
    [first, *others] = region.outputs
    is_density = region.wrt and not others and not first.ndim and _is_float(first)
    op = ValueAndGradient(region) if is_density else region.values
    return [_like(*pair) for pair in zip(op(*inputs, return_list=True), like, strict=False)]


class CompiledOp(Op):
    """Computes in scanengine what `expand` computes in PyTensor."""

    def __init__(self, region: Region, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.region = region
        self.input_types = [x.type for x in inputs]
        self.output_types = [x.type for x in outputs]
        parameters = [
            Parameter(x.name, x.dtype, x.ndim, trace_of(x), at in region.static)
            for at, x in enumerate(inputs)
        ]
        self.program = Program(self._build, parameters)

    def compute(self, outputs: list[T.TensorVariable], arguments: Sequence[Value]) -> list[T.TensorVariable]:
        """The op's results, given the region's `outputs`."""
        raise NotImplementedError

    def expand(self, outputs: list[Variable], inputs: Sequence[Variable]) -> list[Variable]:
        """The same in PyTensor."""
        raise NotImplementedError

    def in_pytensor(self, inputs: Sequence[Variable]) -> list[Variable]:
        own = [kind() for kind in self.input_types]
        outputs = clone_replace(self.region.outputs, list(zip(self.region.inputs, own, strict=False)))
        return list(clone_replace(self.expand(outputs, own), list(zip(own, inputs, strict=True))))

    def make_node(self, *inputs: Variable) -> Apply:
        typed = [
            kind.filter_variable(_as_tensor(x)) for kind, x in zip(self.input_types, inputs, strict=True)
        ]
        return Apply(self, typed, [kind() for kind in self.output_types])

    def perform(self, node: Apply, inputs: Sequence[Any], storage: Sequence[list[Any]]) -> None:
        for cell, result in zip(storage, self.program(inputs), strict=True):
            cell[0] = result

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[_is_float(x) and _is_float(y) for y in node.outputs] for x in node.inputs]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]
    ) -> list[Variable]:
        """Derivatives beyond the first, which no sampler's inner loop asks for, are left to PyTensor."""
        own = [kind() for kind in self.input_types]
        plain = self.in_pytensor(own)
        known = {plain[at].copy(): cotangents[at] for at in _connected(cotangents)}
        floats = [x for x in own if _is_float(x)]
        found = iter(clone_replace(_plain_grad(known, floats), list(zip(own, inputs, strict=True))))
        return [next(found) if _is_float(x) else disconnected_type() for x in inputs]

    def _spread(self, inputs: Sequence[Variable], gradients: Sequence[Variable]) -> list[Variable]:
        """What `pullback` returns, given the gradients for the region's `wrt`."""
        found = dict(zip(self.region.wrt, gradients, strict=True))
        missing = "an accelerated model has no gradient by its data"
        return [
            found.get(at, grad_not_implemented(self, at, x, missing) if _is_float(x) else disconnected_type())
            for at, x in enumerate(inputs)
        ]

    def _build(self, arguments: Sequence[Value]) -> list[T.TensorVariable]:
        region = self.region
        translation = Translation(TABLE, region.check_bounds)
        outputs = translation.run(region.inputs, region.outputs, arguments[: len(region.inputs)])
        return self.compute([T.as_tensor(x) for x in outputs], arguments)

    def _gradients(self, seeds: dict[Any, Value], arguments: Sequence[Value]) -> list[T.TensorVariable]:
        wrt = [arguments[at] for at in self.region.wrt]
        return list(se.grad(None, wrt, known_grads=seeds, disconnected_inputs="ignore"))

    def __str__(self) -> str:
        return f"Scanengine{type(self).__name__}"


class Values(CompiledOp):
    """The region's outputs. Their gradient is another op, a `Pullback`."""

    def __init__(self, region: Region) -> None:
        super().__init__(region, region.inputs, region.outputs)
        self._pullbacks: dict[tuple[int, ...], Pullback] = {}

    def compute(self, outputs: list[T.TensorVariable], arguments: Sequence[Value]) -> list[T.TensorVariable]:
        return outputs

    def expand(self, outputs: list[Variable], inputs: Sequence[Variable]) -> list[Variable]:
        return outputs

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]
    ) -> list[Variable]:
        seeded = tuple(at for at in _connected(cotangents) if _is_float(outputs[at]))
        if not self.region.wrt:
            return self._spread(inputs, [])
        if seeded not in self._pullbacks:
            self._pullbacks[seeded] = Pullback(self.region, seeded)
        seeds = [cotangents[at].astype(outputs[at].dtype) for at in seeded]
        return self._spread(inputs, self._pullbacks[seeded](*inputs, *seeds, return_list=True))


class ValueAndGradient(CompiledOp):
    """A scalar and then its gradients, which share one forward pass."""

    def __init__(self, region: Region) -> None:
        super().__init__(region, region.inputs, [*region.outputs, *(region.inputs[at] for at in region.wrt)])

    def compute(self, outputs: list[T.TensorVariable], arguments: Sequence[Value]) -> list[T.TensorVariable]:
        return [*outputs, *self._gradients({outputs[0]: T.ones_like(outputs[0])}, arguments)]

    def expand(self, outputs: list[Variable], inputs: Sequence[Variable]) -> list[Variable]:
        wrt = [inputs[at] for at in self.region.wrt]
        return [*outputs, *_plain_grad({outputs[0]: pt.ones_like(outputs[0])}, wrt)]

    def pullback(
        self, inputs: Sequence[Variable], outputs: Sequence[Variable], cotangents: Sequence[Variable]
    ) -> list[Variable]:
        if _connected(cotangents) != [0]:
            return super().pullback(inputs, outputs, cotangents)
        return self._spread(inputs, [cotangents[0] * gradient for gradient in outputs[1:]])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [(), *(shapes[at] for at in self.region.wrt)]


class Pullback(CompiledOp):
    """From the inputs and the cotangents of the `seeded` outputs, the gradients. It runs the loops again."""

    def __init__(self, region: Region, seeded: Sequence[int]) -> None:
        inputs = [*region.inputs, *(region.outputs[at] for at in seeded)]
        super().__init__(region, inputs, [region.inputs[at] for at in region.wrt])
        self._seeded = seeded

    def compute(self, outputs: list[T.TensorVariable], arguments: Sequence[Value]) -> list[T.TensorVariable]:
        return self._gradients(self._seeds(outputs, arguments), arguments)

    def expand(self, outputs: list[Variable], inputs: Sequence[Variable]) -> list[Variable]:
        return _plain_grad(self._seeds(outputs, inputs), [inputs[at] for at in self.region.wrt])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        return [shapes[at] for at in self.region.wrt]

    def _seeds(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> dict[Any, Any]:
        cotangents = inputs[len(self.region.inputs) :]
        return {outputs[at].copy(): x for at, x in zip(self._seeded, cotangents, strict=True)}


def _plain_grad(known: dict[Variable, Variable], wrt: Sequence[Variable]) -> list[Variable]:
    return list(pytensor.grad(None, wrt, known_grads=known, disconnected_inputs="ignore"))


def _connected(cotangents: Sequence[Variable]) -> list[int]:
    return [at for at, x in enumerate(cotangents) if not isinstance(x.type, DisconnectedType)]


def _is_float(x: Variable) -> bool:
    return bool(x.type.dtype.startswith("float"))


def _is_data(x: Variable) -> bool:
    return not list(explicit_graph_inputs([x]))


def _is_static(x: Variable) -> bool:
    """Whether `x` is a size or an integer scalar among the data: see `Region.static`."""
    if x.owner is not None:
        return isinstance(x.owner.op, Shape_i)
    return isinstance(x, SharedVariable) and not x.ndim and not _is_float(x)


def _as_tensor(x: Variable) -> Variable:
    return pt.tensor_from_scalar(x) if isinstance(x.type, ScalarType) else x


def _stand_in(x: Variable) -> Variable:
    """A new input of the type of `x`, which errors trace to where `x` was made."""
    result = _as_tensor(x).type(x.name)
    result.tag.trace = [origin_of(x.owner) if x.owner else trace_of(x)]
    return result


def _like(tensor: Variable, other: Variable) -> Variable:
    return pt.scalar_from_tensor(tensor) if isinstance(other.type, ScalarType) else tensor


@node_rewriter([ValueAndGradient])
def _drop_unused_gradient(graph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    value, *gradients = node.outputs
    if any(graph.clients[x] for x in gradients):
        return None
    return {value: node.op.region.values(*node.inputs)}


@node_rewriter([CompiledOp])
def _leave_to_jax(graph: FunctionGraph, node: Apply) -> list[Variable]:
    """Whoever asks for JAX gets the plain graph, since JAX cannot call the compiled one."""
    return list(node.op.in_pytensor(node.inputs))


# PyTensor finds these only in its own registries. They apply to the ops above and to nothing else.
optdb.register("scanengine_leave_to_jax", dfs_rewriter(_leave_to_jax), "jax", position=0.01)
optdb.register(
    "scanengine_drop_unused_gradient",
    dfs_rewriter(_drop_unused_gradient),
    "fast_run",
    "fast_compile",
    position=2.5,
)
register_funcify_and_cache_key(CompiledOp)(lambda op, node, **options: jitted_call(op.program, node))
