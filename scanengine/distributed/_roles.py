"""Which values under a loss hold this rank's data, count it, or belong to the model."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable

from scanengine.autodiff.gradients import variables_in
from scanengine.graph.node import Scalar, Value
from scanengine.graph.sizes import Atom, leaves
from scanengine.graph.walk import ancestors, reachable, reversed_edges
from scanengine.ops.allreduce import Allreduce
from scanengine.ops.annotations import Annotation
from scanengine.ops.dataflow import needs
from scanengine.ops.leaves import FromSize, Input, Parameter
from scanengine.ops.scan import Scan
from scanengine.tensor._variable import TensorVariable


def loss_value(loss: TensorVariable) -> Value:
    if not isinstance(loss, TensorVariable) or loss.ndim:
        raise TypeError(f"the loss must be a scalar variable, not {loss!r}")
    return loss._value


def values_of(params: Iterable[TensorVariable]) -> list[Value]:
    listed = [params] if isinstance(params, TensorVariable) else list(params)
    return [x._value for x in variables_in(listed, "params")]


def is_single(value: Value) -> bool:
    return all(size == 1 for size in value.shape)


class Roles:
    """The data are the array arguments, or if there are none, the shared arrays that are not `trained`."""

    def __init__(self, loss: Value, trained: Collection[Value]) -> None:
        self._sources = needs([loss])
        self.sums_over_ranks = any(isinstance(x.op, Allreduce) for x in reachable([loss], self._sources))
        for value in self._sources:
            if isinstance(value.op, Allreduce | FromSize):  # no rank's own numbers pass through these
                self._sources[value] = ()
            elif not isinstance(value.op, Annotation | Parameter | Scan):
                self._sources[value] = value.inputs
        read, users = reachable([loss], self._sources), reversed_edges(self._sources)

        inputs = {x: x.op.storage is None for x in self._sources if isinstance(x.op, Input)}
        arguments = {x for x, is_argument in inputs.items() if is_argument}
        others = {x for x in inputs if x not in trained and not is_single(x)}
        data = others & arguments or others
        dims = set(leaves(size for x in data for size in x.shape))
        self.is_static = not dims
        """Whether the data's sizes are all known, so that a count of samples is a constant."""
        self.of_data = reachable(data, users) & read
        self.weights = set(trained) or inputs.keys() - arguments - data
        self.of_weights = reachable(self.weights, users)

        self._counted: dict[Value, set[Atom | Value]] = {x: {x} for x in arguments - data}
        for value in read:
            if isinstance(value.op, FromSize):
                own = {atom for atom in leaves(value.node.sizes) if atom in dims or isinstance(atom, Scalar)}
                self._counted |= {value: {*own}} if own else {}
        self.of_counts = reachable(self._counted, users) - self.of_data
        """Those that are made from the data's sizes or from scalar arguments, and not from the data."""
        self.first_alike = _first_alike(loss)

    def counted_by(self, values: Collection[Value]) -> set[Atom | Value]:
        """The sizes of the data and the scalar arguments that `values` are made from."""
        return {each for x in reachable(values, self._sources) for each in self._counted.get(x, ())}


def _first_alike(root: Value) -> dict[Value, Value]:
    """For each value under `root`, the first that is computed in the same way."""
    first: dict[Value, Value] = {}
    seen: dict[Hashable, Value] = {}
    for node in ancestors([root], bodies=True):
        inputs = tuple(first[x] for x in node.inputs)
        for x in node.outputs:
            key = (x if isinstance(node.op, Parameter) else node.op, x.index, inputs, node.sizes)
            first[x] = inputs[x.index] if isinstance(node.op, Annotation) else seen.setdefault(key, x)
    return first
