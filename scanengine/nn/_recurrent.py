"""Stacks of recurrent layers, with PyTorch's layouts."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

import scanengine.tensor as T
from scanengine.nn._arguments import choice, count, fraction
from scanengine.nn._dropout import RandomModule, dropout_mask
from scanengine.nn._linear import uniform_parameter
from scanengine.nn._loop import as_parts, real_steps, run_steps
from scanengine.nn._random import new_stream
from scanengine.nn._steps import NONLINEARITIES, State, Weights, gru_step, lstm_step, rnn_step, weight_shapes


class _Stack(RandomModule):
    """What recurrent layers have in common. A subclass gives its cell, its gates and its state's widths."""

    _gates: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.input_size = count("input_size", input_size)
        self.hidden_size = count("hidden_size", hidden_size)
        self.num_layers = count("num_layers", num_layers)
        self.bias = bool(bias)
        self.batch_first = bool(batch_first)
        self.dropout = fraction("dropout", dropout)
        self.bidirectional = bool(bidirectional)
        self.proj_size = count("proj_size", proj_size, at_least=0)
        if proj_size and len(self._widths) == 1:
            raise ValueError(f"only LSTM takes a proj_size, and {type(self).__name__} does not")
        if proj_size >= hidden_size:
            raise ValueError(f"proj_size must be below hidden_size, which is {hidden_size}, not {proj_size}")
        if dropout and num_layers == 1:
            warnings.warn("dropout acts between layers, so it does nothing with num_layers=1", stacklevel=2)
        for layer in range(num_layers):
            for reverse in self._directions:
                for field, shape in self._shapes(layer).items():
                    name = _name(field, layer, reverse)
                    setattr(self, name, uniform_parameter(name, shape, hidden_size, dtype))
        self._random = new_stream()
        self._device = device

    def _step(self, weights: Weights, x: T.TensorVariable, state: State) -> State:
        raise NotImplementedError

    @property
    def _widths(self) -> tuple[int, ...]:
        """Of each part of the state. The first is the output."""
        return (self.hidden_size,)

    @property
    def _directions(self) -> tuple[bool, ...]:
        return (False, True) if self.bidirectional else (False,)

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        inputs = self._widths[0] * len(self._directions) if layer else self.input_size
        return weight_shapes(self._gates, inputs, self.hidden_size, self.bias, self.proj_size)

    def _weights(self, layer: int, reverse: bool) -> Weights:
        fields = self._shapes(layer)
        return Weights(**{field: getattr(self, _name(field, layer, reverse)) for field in fields})

    def forward(
        self, input: Any, state: Any = None, lengths: Any = None, *, hx: Any = None
    ) -> tuple[T.TensorVariable, Any]:
        """``output, state``: the last layer's `h` at every step, and the last state of every layer.

        Parameters
        ----------
        input
            ``[T, B, input_size]``, or ``[B, T, input_size]`` with `batch_first`, or ``[T, input_size]``.
        state
            `h`, or for an LSTM ``(h, c)``, each ``[num_layers * directions, B, width]``. Zeros by
            default. `hx` is PyTorch's name for it.
        lengths
            ``[B]`` integers from 0 to T, in any order. Later steps are padding: their outputs
            are 0, and each direction ends on its last real step.
        """
        if state is not None and hx is not None:
            raise TypeError("state and hx are two names for one argument")
        state, parts = hx if state is None else state, len(self._widths)
        output, last = self._run(input, None if state is None else as_parts(self, state, parts), lengths)
        return output, last if parts > 1 else last[0]

    def _run(self, input: Any, state: Sequence[Any] | None, lengths: Any) -> tuple[T.TensorVariable, State]:
        """Take any of the input layouts, and return that same layout."""
        x, state = self._checked(T.as_tensor(input), state)
        if x.ndim == 2:
            output, last = self._layers(
                x[:, None],
                None if state is None else [T.expand_dims(part, 1) for part in state],
                None if lengths is None else T.reshape(lengths, [1]),
            )
            return output[:, 0], tuple(part[:, 0] for part in last)
        if not self.batch_first:
            return self._layers(x, state, lengths)
        output, last = self._layers(x.swapaxes(0, 1), state, lengths)
        return output.swapaxes(0, 1), last

    def _checked(
        self, x: T.TensorVariable, state: Sequence[Any] | None
    ) -> tuple[T.TensorVariable, State | None]:
        """Both in the user's layout, so that an error shows the shapes that were passed."""
        layer, has_batch = type(self).__name__, x.ndim != 2
        hint = f"the input must have a time axis, perhaps a batch axis, and then {self.input_size} features"
        x = T.specify_shape(
            x, [*[None] * (1 + has_batch), self.input_size], name=f"the input of {layer}", hint=hint
        )
        if state is None:
            return x, None
        runs, batch = (
            self.num_layers * len(self._directions),
            [x.shape[0 if self.batch_first else 1]] * has_batch,
        )
        layout = (
            "batch, width], batch_first or not" if has_batch else "width], as the input has no batch axis"
        )
        hint = f"each part of the state is [num_layers * directions, {layout}"
        hint += "; h[None] adds the layer axis to h" if runs == 1 and state[0].ndim == x.ndim - 1 else ""
        return x, tuple(
            T.specify_shape(part, (runs, *batch, width), name=f"the state {letter} of {layer}", hint=hint)
            for letter, part, width in zip("hc", state, self._widths, strict=False)
        )

    def _layers(
        self, x: T.TensorVariable, state: Sequence[Any] | None, lengths: Any
    ) -> tuple[T.TensorVariable, State]:
        is_real = real_steps(x, lengths)
        starts = iter(self._starts(x, state))
        ends = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = x * dropout_mask(self._random, self.dropout, x)
            outputs = []
            for reverse in self._directions:
                cell = functools.partial(self._step, self._weights(layer, reverse))
                output, end = run_steps(cell, x, next(starts), is_real, reverse=reverse)
                outputs.append(output)
                ends.append(end)
            x = T.concatenate(outputs, axis=-1)
        return x, tuple(map(T.stack, zip(*ends, strict=True)))

    def _starts(self, x: T.TensorVariable, state: Sequence[Any] | None) -> list[State]:
        """The first state of each direction of each layer, in the dtype that the steps will give it."""
        runs, batch = self.num_layers * len(self._directions), x.shape[1]
        given = [] if state is None else [T.as_tensor(part) for part in state]
        dtype = np.result_type(*(each.dtype for each in (x, self._weights(0, False).weight_ih, *given)))
        if state is None:
            return [tuple(T.zeros((batch, width), dtype) for width in self._widths)] * runs
        parts = [part.astype(dtype) for part in given]
        return [tuple(part[run] for part in parts) for run in range(runs)]


def _name(field: str, layer: int, reverse: bool) -> str:
    return f"{field}_l{layer}{'_reverse' if reverse else ''}"


class LSTM(_Stack):
    """Long short-term memory. Each step of each layer computes::

        i, f, g, o = split(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh, 4)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)            # times weight_hr.T, with proj_size

    The parameters of layer k are ``weight_ih_l{k}`` and so on, and those of its backward
    direction end in ``_reverse``. While training, `dropout` acts on the input of every layer
    but the first.

    Examples
    --------
    >>> lstm = LSTM(3, 8, num_layers=2, bidirectional=True)
    >>> y, (h, c) = lstm(np.ones((5, 2, 3), "float32"), lengths=[5, 2])
    >>> y.shape, h.shape, bool(y[2:, 1].any())
    ((5, 2, 16), (4, 2, 8), False)
    """

    _gates = 4

    def _step(self, weights: Weights, x: T.TensorVariable, state: State) -> State:
        return lstm_step(weights, x, state)

    @property
    def _widths(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size


class GRU(_Stack):
    """Gated recurrent units, with the arguments and parameter names of `LSTM`. Each step computes::

        x_r, x_z, x_n = split(x @ weight_ih.T + bias_ih, 3)
        h_r, h_z, h_n = split(h @ weight_hh.T + bias_hh, 3)
        r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
        h = (1 - z) * tanh(x_n + r * h_n) + z * h

    Examples
    --------
    >>> y, h = GRU(3, 8, batch_first=True)(np.ones((2, 5, 3), "float32"))
    >>> y.shape, h.shape
    ((2, 5, 8), (1, 2, 8))
    """

    _gates = 3

    def _step(self, weights: Weights, x: T.TensorVariable, state: State) -> State:
        return gru_step(weights, x, state)


class RNN(_Stack):
    """Elman's network, with the arguments and parameter names of `LSTM`. Each step computes::

        h = nonlinearity(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)

    `nonlinearity` is ``"tanh"`` or ``"relu"``.
    """

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.nonlinearity = choice("nonlinearity", nonlinearity, tuple(NONLINEARITIES))
        super().__init__(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )

    def _step(self, weights: Weights, x: T.TensorVariable, state: State) -> State:
        return rnn_step(weights, x, state, self.nonlinearity)
