"""What training needs when several ranks share it: one starting point, and one gradient."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine import distributed
from scanengine.nn._data import Batch

_is_averaged = ContextVar("is_averaged", default=False)


def is_sharing() -> bool:
    """Whether an optimiser made now must average its gradients."""
    return distributed.size() > 1 and not _is_averaged.get()


@contextmanager
def already_averaged() -> Iterator[None]:
    token = _is_averaged.set(True)
    try:
        yield
    finally:
        _is_averaged.reset(token)


def demand_agreement(title: str, settings: Mapping[str, Any]) -> None:
    first, *others = distributed.gather(settings)
    for rank, theirs in enumerate(others, 1):
        for name in first.keys() | theirs.keys():
            if first.get(name) != theirs.get(name):
                raise ValueError(
                    f"the ranks differ in {title}: {name} is {first.get(name)} on rank 0, "
                    f"but {theirs.get(name)} on rank {rank}"
                )


def start_alike(variables: Iterable[se.SharedVariable]) -> None:
    """Give every rank the values of rank 0."""
    values = {variable: variable.get_value(borrow=True) for variable in variables}
    kinds = {f"number {at}": f"{x.dtype}{list(x.shape)}" for at, x in enumerate(values.values())}
    demand_agreement("their parameters", kinds)
    for variable, value in values.items():
        variable.set_value(distributed.broadcast(value), borrow=True)


def averaged_gradients(
    gradients: Mapping[se.SharedVariable, T.TensorVariable], loss: T.TensorVariable | None, weight: Any
) -> list[T.TensorVariable]:
    if weight is None and (loss is None or (weight := distributed.weight_of(loss, gradients)) is None):
        warnings.warn(
            "the loss is not written as one mean, so every rank counts alike, however many samples it has; "
            "give the optimiser that number as rank_weight, or rank_weight=1 if they should",
            RuntimeWarning,
            stacklevel=4,
        )
        weight = 1
    averages: list[T.TensorVariable] = distributed.average(list(gradients.values()), weight)
    return averages


def weights_of(
    figures: Mapping[str, T.TensorVariable], inputs: Sequence[T.TensorVariable], once: Batch, twice: Batch
) -> dict[str, Any]:
    """How much this rank counts in each figure of `fit`. The last of `inputs` is the batch's own weight.

    The graph does not say which axis holds the samples, so a divisor is tried on one sample and on two.
    """
    weights = {name: distributed.weight_of(figure) for name, figure in figures.items()}
    divisors = {name: x for name, x in weights.items() if isinstance(x, T.TensorVariable)}
    divisors_of = se.function(
        inputs, divisors, device="reference", no_default_updates=True, on_unused_input="ignore"
    )
    single, double = (divisors_of(*batch.arrays()) for batch in (once, twice))
    for name, divisor in divisors.items():
        is_mean = math.isclose(double[name], 2 * single[name], rel_tol=0.01)
        weights[name] = T.where(inputs[-1] > 0, divisor, 0) if is_mean else None
    for name in [name for name, weight in weights.items() if weight is None]:
        warnings.warn(
            f"the {name} is not written as one mean over the samples, so it is not what one process would "
            "get: each rank's counts by its samples. Write it with se.distributed.all_sum or average",
            RuntimeWarning,
            stacklevel=5,
        )
        weights[name] = inputs[-1]
    return weights
