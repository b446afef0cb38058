"""One epoch of `fit`: the samples for training and for validation, and a pass over each."""

from __future__ import annotations

import functools
import time
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from scanengine import distributed
from scanengine.nn._data import Array, Data
from scanengine.nn._portion import Portion
from scanengine.nn._trainer import Trainer


class Part(NamedTuple):
    data: Portion
    samples: Array


def split(data: Portion, share: float, given: Any, batch_axis: Any, seed: int) -> tuple[Part, Part | None]:
    everything = Part(data, np.arange(len(data)))
    if given is not None:
        if share:
            raise ValueError("give validation_split or validation_data, but not both")
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise TypeError("validation_data is (x, y) or (x, y, lengths)")
        other = Portion(Data(given[0], given[1], given[2] if len(given) == 3 else None, batch_axis))
        if len(other.first(1).arrays()) != len(data.first(1).arrays()):
            raise ValueError("validation_data must have the form of the training data, lengths included")
        return everything, Part(other, np.arange(len(other)))
    if not share:
        return everything, None
    if not 0 < (held := round(share * len(data))) < len(data):
        raise ValueError(f"validation_split={share} holds out {held} of {len(data)} samples")
    order = np.random.default_rng([seed, 0]).permutation(len(data))
    return Part(data, np.sort(order[held:])), Part(data, np.sort(order[:held]))


def run_epoch(
    trainer: Trainer, training: Part, validation: Part | None, batch_size: int, title: str | None
) -> dict[str, float]:
    began = time.perf_counter()
    mean_over = functools.partial(_mean_over, batch_size, trainer.counts_every_sample)
    figures = mean_over(training, trainer.train, title)
    if validation:
        held_out = mean_over(validation, trainer.evaluator(), title and f"{title}, validating")
        figures |= {f"val_{name}": value for name, value in held_out.items()}
    return {**figures, "seconds": distributed.broadcast(time.perf_counter() - began)}


def _mean_over(
    batch_size: int, may_be_empty: bool, part: Part, step: Any, title: str | None
) -> dict[str, float]:
    """Call `step` on each batch, and average its figures. Without a `title` there is no progress bar."""
    totals: dict[str, float] = {}
    seen, starts = 0, range(0, len(part.samples), batch_size)
    doing = f"{title}, compiling for {step.device}" if not step.stats.compiles else title
    with tqdm(total=len(starts), desc=doing, unit="batch", leave=False, disable=not title) as bar:
        for start in starts:
            batch = part.data.batch(part.samples[start : start + batch_size], may_be_empty)
            if weight := int(distributed.all_sum(batch.weight)):
                seen += weight
                for name, value in step(*batch.arrays()).items():
                    totals[name] = totals.get(name, 0) + weight * float(value)
                bar.set_postfix_str(f"loss {totals['loss'] / seen:.4g}", refresh=False)
            bar.set_description(title, refresh=False)
            bar.update()
    return {name: total / seen for name, total in totals.items()}
