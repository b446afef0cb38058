"""One epoch of `fit`: the samples for training and for validation, and a pass over each."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn

import numpy as np
from tqdm import tqdm

from scanengine import distributed
from scanengine.nn._arguments import noted
from scanengine.nn._data import Array, Batch, Data
from scanengine.nn._lists import Given, read_together
from scanengine.nn._module import Module
from scanengine.nn._portion import Portion
from scanengine.nn._trainer import Trainer


class Part(NamedTuple):
    data: Portion
    samples: Array

    def batches(self, size: int, may_be_empty: bool) -> Iterator[Batch]:
        for start in range(0, len(self.samples), size):
            yield self.data.batch(self.samples[start : start + size], may_be_empty)


def portions(
    model: Module, training: Given, held_out: Any, batch_axis: Any
) -> tuple[Portion, Portion | None]:
    """The samples of `fit`'s ``x`` and ``y``, and those of its ``validation_data``."""
    if held_out is None:
        return Portion(Data(training, read_together([training], model)[0], batch_axis)), None
    if not isinstance(held_out, tuple | list) or len(held_out) not in (2, 3):
        raise TypeError("validation_data is (x, y) or (x, y, lengths)")
    validation = Given.of(*held_out)
    readings = read_together([training, validation], model)
    data = Portion(Data(training, readings[0], batch_axis))
    with _about_validation():
        other = Portion(Data(validation, readings[1], batch_axis))
    if _form(other) != _form(data):
        raise ValueError("validation_data must have the form of the training data, lengths included")
    return data, other


def _form(data: Portion) -> list[int]:
    return [each.ndim for each in data.first(1).arrays()]


def _about_validation() -> AbstractContextManager[None]:
    return noted("this is about the validation data; nothing was trained", (ValueError, TypeError))


def split(data: Portion, share: float, given: Portion | None, seed: int) -> tuple[Part, Part | None]:
    everything = Part(data, np.arange(len(data)))
    if given is not None:
        if share:
            raise ValueError("give validation_split or validation_data, but not both")
        return everything, Part(given, np.arange(len(given)))
    if not share:
        return everything, None
    if not 0 < (held := round(share * len(data))) < len(data):
        raise ValueError(f"validation_split={share} holds out {held} of {len(data)} samples")
    order = np.random.default_rng([seed, 0]).permutation(len(data))
    return Part(data, np.sort(order[held:])), Part(data, np.sort(order[:held]))


def check_validation(trainer: Trainer, validation: Part, batch_size: int, title: str | None) -> None:
    """Raise now what would otherwise be raised after an epoch of training."""
    with _about_validation():
        step = trainer.evaluator(validation.data)
        with _progress(validation, batch_size, title and f"{title}, compiling for {step.device}") as bar:
            for batch in validation.batches(batch_size, trainer.counts_every_sample):
                step.check(*batch.arrays())
                bar.update()


def run_epoch(
    trainer: Trainer, training: Part, validation: Part | None, batch_size: int, title: str | None
) -> dict[str, float]:
    began = time.perf_counter()
    mean_over = functools.partial(_mean_over, batch_size, trainer.counts_every_sample)
    figures = mean_over(training, trainer.train, title)
    if validation:
        held_out = mean_over(validation, trainer.evaluator(validation.data), title and f"{title}, validating")
        figures |= {f"val_{name}": value for name, value in held_out.items()}
    return {**figures, "seconds": distributed.broadcast(time.perf_counter() - began)}


def _mean_over(
    batch_size: int, may_be_empty: bool, part: Part, step: Any, title: str | None
) -> dict[str, float]:
    """Call `step` on each batch, and average its figures. Without a `title` there is no progress bar."""
    totals: dict[str, float] = {}
    seen = 0
    doing = title and (title if step.stats.compiles else f"{title}, compiling for {step.device}")
    with _progress(part, batch_size, doing) as bar:
        for batch in part.batches(batch_size, may_be_empty):
            if weight := int(distributed.all_sum(batch.weight)):
                seen += weight
                for name, value in step(*batch.arrays()).items():
                    totals[name] = totals.get(name, 0) + weight * float(value)
                bar.set_postfix_str(f"loss {totals['loss'] / seen:.4g}", refresh=False)
            bar.set_description(title, refresh=False)
            bar.update()
    if not seen:
        raise ValueError("every sequence is empty, so there is no step to take a loss over")
    return {name: total / seen for name, total in totals.items()}


def _progress(part: Part, batch_size: int, title: str | None) -> tqdm[NoReturn]:
    batches = math.ceil(len(part.samples) / batch_size)
    return tqdm(total=batches, desc=title, unit="batch", leave=False, disable=not title)
