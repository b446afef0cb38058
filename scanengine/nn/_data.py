"""The samples that `fit` trains on, and cutting batches from them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import scanengine as se
from scanengine.nn._arguments import is_float
from scanengine.nn._lists import Given, Reading, is_list_of_arrays, lengths_of

Array = NDArray[Any]


class Batch(NamedTuple):
    inputs: list[Array]
    lengths: Array | None
    target: Array
    places: list[Array]
    """If there is a target for each real step: those steps' positions on the output's first two axes."""
    weight: int
    """How much the batch counts in an epoch's mean."""

    def arrays(self) -> list[Array]:
        lengths = [] if self.lengths is None else [self.lengths]
        return [*self.inputs, *lengths, self.target, *self.places, np.array(self.weight, "float64")]


class Data:
    """Inputs and targets, checked to agree. A list of arrays is a sample to each, padded batch by batch."""

    def __init__(self, given: Given, reading: Reading, batch_axis: int | tuple[int, int]) -> None:
        self._axis, y_axis = (batch_axis, batch_axis) if isinstance(batch_axis, int) else batch_axis
        if self._axis not in (0, 1) or y_axis not in (0, 1):
            raise ValueError(f"batch_axis is 0, 1 or a pair of them for x and y, not {batch_axis!r}")
        self._inputs = [
            _sequences("x", x) if at in reading.sequences else _samples("x", x, self._axis)
            for at, x in enumerate(given.inputs)
        ]
        if not self._inputs or not len(self):
            raise ValueError("there are no samples")
        self._lengths = self._checked_lengths(given.lengths)
        y, self._is_per_step = given.target, reading.is_per_step
        self._targets: Any = (
            _sequences("y", y)
            if self._is_per_step
            else _samples("y", y, 0 if is_list_of_arrays(y) else y_axis)
        )
        self._y_axis = y_axis if not self._is_per_step and np.ndim(self._targets) > 1 else 0
        for name, each in (*(("x", each) for each in self._inputs), ("y", self._targets)):
            if len(each) != len(self):
                raise ValueError(
                    f"{name} has {len(each)} samples where {len(self)} were expected; "
                    f"batch_axis={batch_axis!r} says on which axis they lie"
                )

    def __len__(self) -> int:
        return len(self._inputs[0])

    def _checked_lengths(self, given: Any) -> Array | None:
        ragged = [each for each in self._inputs if isinstance(each, list)]
        if ragged:
            lengths = np.array([len(sample) for sample in ragged[0]])
            if given is not None:
                raise ValueError("lengths is for a padded x, and a list of sequences has its own")
            if any(lengths_of(each) != lengths.tolist() for each in ragged):
                raise ValueError("the lists of sequences in x must have the same lengths")
            return lengths
        if given is None:
            return None
        if (lengths := _numbers("lengths", given)).shape != (len(self),):
            raise ValueError(f"there are {len(self)} samples, but lengths has the shape {lengths.shape}")
        return lengths

    def batch(self, samples: Array) -> Batch:
        inputs = [_at_axis(_taken(each, samples), self._axis) for each in self._inputs]
        lengths = None if self._lengths is None else self._lengths[samples]
        if lengths is None or not self._is_per_step:
            return Batch(inputs, lengths, _at_axis(self._targets[samples], self._y_axis), [], len(samples))
        places = np.nonzero(np.arange(lengths.max(initial=0)) < lengths[:, None])
        target = np.concatenate([self._targets[at] for at in samples] or [self._targets[0][:0]])
        return Batch(inputs, lengths, target, list(places[::-1] if self._axis else places), len(target))


def _numbers(name: str, given: Any) -> Array:
    """`given` as an array. Python's floats take ``floatX``."""
    if any(map(np.ma.is_masked, given if isinstance(given, list) else [given])):
        raise ValueError(f"{name} has masked values; fill them in, or leave those samples out")
    array = np.asarray(given)
    if not array.ndim or not (array.dtype.kind in "biu" or is_float(array)):
        raise TypeError(f"{name} must be an array of numbers, not {array.dtype} in the shape {array.shape}")
    is_python = array.dtype.kind == "f" and isinstance(given, list) and not is_list_of_arrays(given)
    return array.astype(se.config.floatX) if is_python else array


def _sequences(name: str, given: list[Any]) -> list[Array]:
    """An array for each sequence, all in a dtype that holds every one. An empty sequence has no say."""
    if not is_list_of_arrays(given):
        joined = _numbers(name, [step for each in given for step in each])
        return np.split(joined, np.cumsum([len(each) for each in given])[:-1])
    arrays = [_numbers(name, each) for each in given]
    full = {at: each for at, each in enumerate(arrays) if len(each)} or {0: arrays[0]}
    first, like = next(iter(full.items()))
    for at, each in full.items():
        if each.shape[1:] != like.shape[1:]:
            raise ValueError(f"sequence {at} of {name} is {each.shape}, but sequence {first} is {like.shape}")
    dtype = np.result_type(*{each.dtype for each in full.values()})
    return [(each if len(each) else like[:0]).astype(dtype, copy=False) for each in arrays]


def _samples(name: str, given: Any, axis: int) -> Array:
    """`given` as an array with its samples first. With only one axis, that is theirs."""
    if len(set(lengths_of(given) or ())) > 1:
        raise ValueError(f"{name} is a list of sequences, but their lengths are not those of x")
    return _at_axis(_numbers(name, given), axis)


def _at_axis(x: Array, axis: int) -> Array:
    return x.swapaxes(0, axis) if x.ndim > 1 else x


def _taken(x: Array | list[Array], samples: Array) -> Array:
    if not isinstance(x, list):
        return x[samples]
    padded = np.zeros(
        (len(samples), max((len(x[at]) for at in samples), default=1), *x[0].shape[1:]), x[0].dtype
    )
    for row, at in zip(padded, samples, strict=True):
        row[: len(x[at])] = x[at]
    return padded
