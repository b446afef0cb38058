"""Cells: modules that take one step, ``state = cell(x, state)``. `Recurrent` runs one along time."""

from __future__ import annotations

from typing import Any

import numpy as np

import scanengine.tensor as T
from scanengine.nn._arguments import choice, count
from scanengine.nn._layer_norm import LayerNorm
from scanengine.nn._linear import uniform_parameter
from scanengine.nn._loop import as_parts
from scanengine.nn._module import Module
from scanengine.nn._steps import NONLINEARITIES, State, Weights, gru_step, lstm_step, rnn_step, weight_shapes


class Cell(Module):
    """What the built-in cells have in common. A subclass gives its step, its gates and its state's parts."""

    _gates: int
    _parts = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.input_size = count("input_size", input_size)
        self.hidden_size = count("hidden_size", hidden_size)
        self.bias = bool(bias)
        shapes = weight_shapes(self._gates, input_size, hidden_size, self.bias)
        made = {name: uniform_parameter(name, shape, hidden_size, dtype) for name, shape in shapes.items()}
        self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh, _ = Weights(**made)
        self._device = device

    @property
    def _weights(self) -> Weights:
        return Weights(self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)

    def _step(self, x: T.TensorVariable, state: State) -> State:
        raise NotImplementedError

    def forward(self, input: Any, hx: Any = None) -> Any:
        """The next state, from ``[B, input_size]`` or ``[input_size]`` and a state, zeros by default."""
        x = T.as_tensor(input)
        cell, hint = type(self).__name__, "a cell takes one step, so its input has no time axis"
        shape = [*[None] * (x.ndim > 1), self.input_size]
        x = T.specify_shape(x, shape, name=f"the input of {cell}", hint=hint * (x.ndim > 2))
        shape = [*x.shape[:-1], self.hidden_size]
        if hx is None:
            state = (T.zeros(shape, np.result_type(x.dtype, self.weight_ih.dtype)),) * self._parts
        else:
            hint = "each part of a cell's state is [batch, hidden_size], with no layer axis"
            parts = as_parts(self, hx, self._parts)
            state = tuple(
                T.specify_shape(part, shape, name=f"the state of {cell}", hint=hint) for part in parts
            )
        new = self._step(x, state)
        return new if self._parts > 1 else new[0]


class MasksItself(Cell):
    """A cell that hands on part of `h` as it is. Recurrent dropout must not scale that at every step."""

    def _step(self, x: T.TensorVariable, state: State, mask: T.TensorVariable | None = None) -> State:
        """`mask` scales the `h` that the gates read."""
        raise NotImplementedError


class RNNCell(Cell):
    """One step of `RNN`: ``h = cell(x, h)``."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.nonlinearity = choice("nonlinearity", nonlinearity, tuple(NONLINEARITIES))
        super().__init__(input_size, hidden_size, bias, device, dtype)

    def _step(self, x: T.TensorVariable, state: State) -> State:
        return rnn_step(self._weights, x, state, self.nonlinearity)


class GRUCell(MasksItself):
    """One step of `GRU`: ``h = cell(x, h)``."""

    _gates = 3

    def _step(self, x: T.TensorVariable, state: State, mask: T.TensorVariable | None = None) -> State:
        return gru_step(self._weights, x, state, mask)


class LSTMCell(Cell):
    """One step of `LSTM`: ``h, c = cell(x, (h, c))``.

    >>> h, c = LSTMCell(3, 8)(np.ones((2, 3), "float32"))
    >>> h.shape, c.shape
    ((2, 8), (2, 8))
    """

    _gates, _parts = 4, 2

    def _step(self, x: T.TensorVariable, state: State) -> State:
        return lstm_step(self._weights, x, state)


class PeepholeLSTMCell(Cell):
    """An `LSTMCell` whose gates also see the memory (Gers and Schmidhuber, 2000)::

        i, f, g, o = split(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh, 4)
        c' = sigmoid(f + weight_cf * c) * c + sigmoid(i + weight_ci * c) * tanh(g)
        h' = sigmoid(o + weight_co * c') * tanh(c')

    The three peepholes are ``[hidden_size]``, and start like the other weights.
    """

    _gates, _parts = 4, 2

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.weight_ci, self.weight_cf, self.weight_co = (
            uniform_parameter(f"weight_c{gate}", (hidden_size,), hidden_size, dtype) for gate in "ifo"
        )

    def _step(self, x: T.TensorVariable, state: State) -> State:
        h, c = state
        i, f, g, o = T.split(self._weights.mixed(x, h), 4, axis=-1)
        c = T.sigmoid(f + self.weight_cf * c) * c + T.sigmoid(i + self.weight_ci * c) * T.tanh(g)
        return T.sigmoid(o + self.weight_co * c) * T.tanh(c), c


class LayerNormLSTMCell(Cell):
    """An `LSTMCell` with three `LayerNorm` layers (Ba, Kiros and Hinton, 2016)::

        i, f, g, o = split(norm_ih(x @ weight_ih.T) + bias_ih + norm_hh(h @ weight_hh.T) + bias_hh, 4)
        c' = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h' = sigmoid(o) * tanh(norm_c(c'))

    The first two have gains alone, since the cell's own biases follow them.
    """

    _gates, _parts = 4, 2

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        eps: float = 1e-5,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.eps = eps
        self.norm_ih = LayerNorm(4 * hidden_size, eps, bias=False, dtype=dtype)
        self.norm_hh = LayerNorm(4 * hidden_size, eps, bias=False, dtype=dtype)
        self.norm_c = LayerNorm(hidden_size, eps, bias=bias, dtype=dtype)

    def _step(self, x: T.TensorVariable, state: State) -> State:
        (h, c), weights = state, self._weights
        gates = weights.biased(self.norm_ih(x @ weights.weight_ih.T)) + self.norm_hh(h @ weights.weight_hh.T)
        i, f, g, o = T.split(gates, 4, axis=-1)
        c = T.sigmoid(f) * c + T.sigmoid(i) * T.tanh(g)
        return T.sigmoid(o) * T.tanh(self.norm_c(c)), c
