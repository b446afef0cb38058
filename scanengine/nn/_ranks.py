"""What training needs when several ranks share it: one starting point, and one gradient."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import scanengine as se
import scanengine.tensor as T
from scanengine import distributed
from scanengine.nn._arguments import widened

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
    gradients: list[T.TensorVariable], loss: T.TensorVariable | None, weight: Any
) -> list[T.TensorVariable]:
    if weight is None and (loss is None or (weight := distributed.weight_of(loss)) is None):
        warnings.warn(
            "the loss is not written as a mean, so every rank counts alike, however many samples it has; "
            "give the optimiser that number as rank_weight, or rank_weight=1 if they should",
            RuntimeWarning,
            stacklevel=4,
        )
        weight = 1
    averages: list[T.TensorVariable] = distributed.average(gradients, weight)
    return averages


def over_all_ranks(
    figures: Mapping[str, T.TensorVariable], count: T.TensorVariable, parameters: Sequence[se.SharedVariable]
) -> tuple[dict[str, T.TensorVariable], T.TensorVariable]:
    """`figures` for the joined batch, of which this rank has `count` samples or steps; and a new loss.

    That has the value and the gradient of the joined batch, so any optimiser that calls `grad` keeps
    the ranks alike. Figures and gradients travel together.
    """
    weights = {
        name: count if (found := distributed.weight_of(figure)) is None else T.where(count > 0, found, 0)
        for name, figure in figures.items()
    }
    gradients = se.grad(figures["loss"], parameters, disconnected_inputs="warn") if parameters else []
    means = distributed.average(
        [*figures.values(), *gradients], [*weights.values(), *[weights["loss"]] * len(gradients)]
    )
    means = [se.disconnected_grad(each) for each in means]
    joined = dict(zip(figures, means, strict=False))
    # Each term is 0, and has the slope that is wanted.
    terms = [
        (widened(slope) * (widened(x) - se.disconnected_grad(widened(x)))).sum()
        for x, slope in zip(parameters, means[len(figures) :], strict=True)
    ]
    return joined, sum(terms, joined["loss"])
