"""What every optimiser shares: gradients, their average, clipping, master weights, and saved state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import is_float, is_half, non_negative
from scanengine.nn._ranks import averaged_gradients, is_sharing, start_alike
from scanengine.nn._state import declared_shape, read_state, write_state


class Optimizer(dict[se.SharedVariable, T.TensorVariable]):
    """The updates of one training step, to give to `function`: the parameters', and the optimiser's own."""

    def __init__(self) -> None:
        super().__init__()
        self._state: dict[str, se.SharedVariable] = {}

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of ``step``, and of each ``{position}.{name}`` that is kept for a parameter."""
        return read_state(self._state)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Set all of the state, or raise a ValueError that names what is wrong and set none of it."""
        write_state(self, self._state, state_dict, strict=True)

    def _keep(
        self, name: str, initial: NDArray[Any], like: se.SharedVariable | None = None
    ) -> se.SharedVariable:
        self._state[name] = se.shared(initial, name, shape=None if like is None else declared_shape(like))
        return self._state[name]


def state_of(
    updates: Mapping[se.SharedVariable, Any], model: Iterable[se.SharedVariable]
) -> dict[str, se.SharedVariable]:
    """What any mapping of updates keeps between steps, other than the `model`'s variables, by name."""
    names = {x: name for name, x in updates._state.items()} if isinstance(updates, Optimizer) else {}
    updated = dict(updates)
    others = set(updated).difference(model)
    return {names.get(x, f"update {at}"): x for at, x in enumerate(updated) if x in others}


class Slot:
    """One parameter, as an update rule sees it. Everything is in float32 or wider."""

    def __init__(
        self, optimizer: Optimizer, position: int, parameter: se.SharedVariable, gradient: T.TensorVariable
    ) -> None:
        self._optimizer = optimizer
        self._position = position
        self._parameter = parameter
        self._master: se.SharedVariable | None = None
        self.gradient = gradient
        self.value: T.TensorVariable = parameter
        if is_half(parameter):
            self._master = optimizer._keep(
                f"{position}.master", parameter.get_value().astype("float32"), parameter
            )
            # Weights that were set since the last step take precedence over their master copy.
            self.value = T.where(self._master.astype(parameter.dtype) == parameter, self._master, parameter)

    def accumulate(
        self, name: str, advance: Callable[[T.TensorVariable], T.TensorVariable]
    ) -> T.TensorVariable:
        """Keep an array like the parameter, which starts as zeros. Returns its value after this step."""
        zeros = np.zeros(self._parameter.get_value(borrow=True).shape, self.value.dtype)
        kept = self._optimizer._keep(f"{self._position}.{name}", zeros, self._parameter)
        self._optimizer[kept] = advance(kept)
        return self._optimizer[kept]

    def average(self, name: str, term: T.TensorVariable, decay: float) -> T.TensorVariable:
        """Keep a moving average of `term`."""
        return self.accumulate(name, lambda old: decay * old + (1 - decay) * term)

    def descent(self, maximize: bool, weight_decay: float) -> T.TensorVariable:
        """The gradient of what is to be made smaller, with an L2 penalty."""
        gradient = -self.gradient if maximize else self.gradient
        return gradient + weight_decay * self.value if weight_decay else gradient

    def narrowed(self, scalar: T.TensorVariable) -> T.TensorVariable:
        return scalar.astype(self.value.dtype)

    def _assign(self, value: T.TensorVariable) -> None:
        self._optimizer[self._parameter] = value.astype(self._parameter.dtype)
        if self._master is not None:
            self._optimizer[self._master] = value


Rule = Callable[[Slot, T.TensorVariable, T.TensorVariable], T.TensorVariable]
"""A parameter's next value, given the learning rate and the step's number from 1, both in float64."""


def build_optimizer(
    rule: Rule,
    loss: T.TensorVariable | None,
    params: Iterable[se.SharedVariable],
    lr: float | T.TensorVariable,
    *,
    clip_norm: float | None,
    grads: Iterable[Any] | None,
    rank_weight: Any,
) -> Optimizer:
    parameters = _checked_parameters(params)
    if not isinstance(lr, T.TensorVariable):
        lr = non_negative("lr", lr)
    elif lr.ndim:
        raise ValueError(f"lr must be a scalar, not {lr!r}")
    gradients = _gradients(loss, parameters, grads)
    if is_sharing():
        start_alike(parameters)
        gradients = averaged_gradients(dict(zip(parameters, gradients, strict=True)), loss, rank_weight)
    if clip_norm is not None:
        gradients = _clipped(gradients, non_negative("clip_norm", clip_norm))
    optimizer = Optimizer()
    steps = optimizer._keep("step", np.zeros((), "int64"))
    optimizer[steps] = steps + 1
    rate, step = T.cast(lr, "float64"), optimizer[steps].astype("float64")
    for position, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        slot = Slot(optimizer, position, parameter, gradient)
        slot._assign(rule(slot, rate, step))
    return optimizer


def _checked_parameters(params: Iterable[se.SharedVariable]) -> list[se.SharedVariable]:
    if not isinstance(params, Iterable):
        raise TypeError(f"an optimiser takes the loss and then `model.parameters()`, not {params!r}")
    parameters: list[Any] = [params] if isinstance(params, se.SharedVariable) else list(params)
    if not parameters:
        raise ValueError("there are no parameters to optimise")
    for parameter in parameters:
        if not (isinstance(parameter, se.SharedVariable) and is_float(parameter)):
            raise TypeError(f"a parameter is a shared variable that holds floats, not {parameter!r}")
    if len(set(parameters)) != len(parameters):
        raise ValueError("a parameter is listed twice")
    return parameters


def _gradients(
    loss: T.TensorVariable | None, parameters: list[se.SharedVariable], grads: Iterable[Any] | None
) -> list[T.TensorVariable]:
    given = se.grad(loss, parameters, disconnected_inputs="warn") if grads is None else list(grads)
    if len(given) != len(parameters):
        raise ValueError(f"there are {len(parameters)} parameters, but {len(given)} grads")
    return [
        T.specify_shape(gradient, x.shape, name=f"grads[{at}]").astype(np.promote_types(x.dtype, "float32"))
        for at, (x, gradient) in enumerate(zip(parameters, given, strict=True))
    ]


def _clipped(gradients: list[T.TensorVariable], limit: float) -> list[T.TensorVariable]:
    """Scaled alike, so that their joint norm is at most `limit`, as by PyTorch's ``clip_grad_norm_``."""
    norm = T.sqrt(sum((gradient * gradient).sum() for gradient in gradients))
    scale = T.minimum(limit / (norm + 1e-6), 1)
    return [gradient * scale.astype(gradient.dtype) for gradient in gradients]
