"""The compiled steps of `fit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine import distributed
from scanengine.nn._arguments import noted
from scanengine.nn._data import Batch
from scanengine.nn._members import replace_members
from scanengine.nn._module import Module
from scanengine.nn._portion import Portion
from scanengine.nn._random import streams_of
from scanengine.nn._ranks import already_averaged, start_alike, weights_of
from scanengine.nn.optim._base import state_of

Measure = Callable[[Any, T.TensorVariable], T.TensorVariable]
"""From the model's output and the target to a mean over the batch."""
Optimize = Callable[[T.TensorVariable, list[se.SharedVariable]], Any]
Figures = dict[str, T.TensorVariable]


class Trainer:
    """`train` and `evaluator(data)` take a batch's arrays, and return each measure over all ranks."""

    def __init__(
        self,
        model: Module,
        data: Portion,
        measures: Mapping[str, Measure],
        optimizer: Optimize,
        device: str | None,
    ) -> None:
        for name, measure in measures.items():
            if not callable(measure):
                raise TypeError(f"the {name} must be a function such as nn.mse_loss, not {measure!r}")
        if not callable(optimizer):
            raise TypeError(f"optimizer is a function such as nn.optim.adam, not {optimizer!r}")
        self._model, self._like, self._measures = model, data.first(1), measures
        # Streams of its own, so that the draws do not depend on how the model was used before.
        self._streams = {stream: se.RandomStream(0) for stream in streams_of(model)}
        device = device or model._any_device()
        self._compile = functools.partial(se.function, device=device, on_unused_input="ignore")
        inputs, figures = self._graph(data, is_training=True)
        self.counts_every_sample = False
        """Whether a figure sums over the ranks by itself, so that no sample can be given the weight 0."""
        if distributed.size() > 1:
            start_alike(model._every_variable())
            figures = self._over_all_ranks(data, figures, inputs, model.parameters())
        with already_averaged():
            updates = optimizer(figures["loss"], model.parameters())
        self.updates = updates if isinstance(updates, Mapping) else dict(updates)
        if distributed.size() > 1:
            start_alike(state_of(self.updates, model._every_variable()).values())
        self.train = self._compile(inputs, figures, updates=self.updates, name="train")
        self.evaluator = functools.cache(self._evaluator)

    def _evaluator(self, data: Portion) -> Any:
        inputs, figures = self._graph(data, is_training=False)
        if distributed.size() > 1:
            figures = self._over_all_ranks(data, figures, inputs, [])
        return self._compile(inputs, figures, name="evaluate")

    def _over_all_ranks(
        self,
        data: Portion,
        figures: Figures,
        inputs: list[T.TensorVariable],
        parameters: list[se.SharedVariable],
    ) -> Figures:
        weights = weights_of(figures, inputs, data.first(1), data.first(2))
        self.counts_every_sample |= any(isinstance(weight, int) for weight in weights.values())
        loss = distributed.joined(figures.pop("loss"), parameters, weights.pop("loss"))
        metrics = distributed.average(list(figures.values()), list(weights.values())) if figures else []
        return {"loss": loss, **dict(zip(figures, metrics, strict=True))}

    def seed(self, random: np.random.Generator) -> None:
        for stream in self._streams.values():
            stream.seed(int(random.integers(2**63)) + distributed.rank())

    def _graph(self, data: Portion, *, is_training: bool) -> tuple[list[T.TensorVariable], Figures]:
        like = _widened(data.first(1), self._like)
        x = [_input("x", each) for each in like.inputs]
        lengths = {} if like.lengths is None else {"lengths": _input("lengths", like.lengths)}
        y, places = _input("y", like.target), [_input("real steps", each) for each in like.places]
        call = "model(x, lengths=lengths), as x holds sequences" if lengths else "model(x)"
        with self._borrowed(is_training), noted(f"fit calls {call}"):
            output = self._model(*x, **lengths)
        with noted(f"fit gives the loss the model's output, {output!r}, and then the target, {y!r}"):
            output = output[tuple(places)] if places else output
            figures = {name: T.as_tensor(measure(output, y)) for name, measure in self._measures.items()}
        for name, figure in figures.items():
            if figure.ndim:
                raise TypeError(f"the {name} must be a scalar, not {figure!r}")
        return [*x, *lengths.values(), y, *places, T.scalar("weight", "float64")], figures

    @contextmanager
    def _borrowed(self, is_training: bool) -> Iterator[None]:
        """The model in this mode and with these streams, and afterwards as it was."""
        modes = [(module, module.training) for module in self._model.modules()]
        replace_members(self._model.train(is_training), self._streams)
        try:
            yield
        finally:
            replace_members(self._model, {ours: theirs for theirs, ours in self._streams.items()})
            for module, mode in modes:
                module.training = mode


def _widened(batch: Batch, other: Batch) -> Batch:
    """`batch` in dtypes that hold `other`'s values too."""

    def widened(x: Any, y: Any) -> Any:
        return None if x is None else x.astype(np.result_type(x, y))

    return batch._replace(
        inputs=list(map(widened, batch.inputs, other.inputs)),
        lengths=widened(batch.lengths, other.lengths),
        target=widened(batch.target, other.target),
    )


def _input(name: str, like: Any) -> T.TensorVariable:
    return T.tensor(name, shape=(None,) * like.ndim, dtype=like.dtype.name)
