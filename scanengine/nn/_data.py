"""The samples that `fit` trains on, and cutting batches from them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import scanengine as se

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

    def __init__(self, x: Any, y: Any, lengths: Any, batch_axis: int | tuple[int, int]) -> None:
        self._axis, y_axis = (batch_axis, batch_axis) if isinstance(batch_axis, int) else batch_axis
        if self._axis not in (0, 1) or y_axis not in (0, 1):
            raise ValueError(f"batch_axis is 0, 1 or a pair of them for x and y, not {batch_axis!r}")
        given, y = [_sequences(each) for each in (x if isinstance(x, tuple) else (x,))], _sequences(y)
        self._inputs = [each if _is_ragged(each) else _samples("x", each, self._axis) for each in given]
        if not given or not len(self):
            raise ValueError("there are no samples")
        self._lengths = self._checked_lengths(lengths)
        self._is_per_step = self._lengths is not None and _has_lengths(y, self._lengths)
        self._targets = y if self._is_per_step else _samples("y", y, 0 if _is_ragged(y) else y_axis)
        self._y_axis = y_axis if np.ndim(self._targets[:1]) > 1 else 0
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
            if not all(_has_lengths(each, lengths) for each in ragged):
                raise ValueError("the lists of sequences in x must have the same lengths")
            return lengths
        if given is None:
            return None
        if (lengths := np.asarray(given)).shape != (len(self),):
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


def _sequences(x: Any) -> Any:
    """Lists of different lengths, such as tokens, as a list of arrays. Anything else as it is."""
    if not (isinstance(x, list) and all(isinstance(each, list) for each in x) and len({*map(len, x)}) > 1):
        return x
    joined = np.asarray([step for each in x for step in each])
    joined = joined.astype(se.config.floatX) if joined.dtype.kind == "f" else joined
    return np.split(joined, np.cumsum([len(each) for each in x])[:-1])


def _is_ragged(x: Any) -> bool:
    return isinstance(x, list) and bool(x) and all(isinstance(each, np.ndarray) and each.ndim for each in x)


def _has_lengths(x: Any, lengths: Array) -> bool:
    return _is_ragged(x) and [len(each) for each in x] == lengths.tolist()


def _samples(name: str, given: Any, axis: int) -> Array:
    """`given` as an array with its samples first. With only one axis, that is theirs."""
    if _is_ragged(given) and len({each.shape for each in given}) > 1:
        raise ValueError(f"{name} is a list of sequences, but their lengths are not those of x")
    array = np.asarray(given)
    if not array.ndim or array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of numbers, not {array.dtype} in the shape {array.shape}")
    if array.dtype.kind == "f" and isinstance(given, list) and not _is_ragged(given):
        array = array.astype(se.config.floatX)
    return _at_axis(array, axis)


def _at_axis(x: Array, axis: int) -> Array:
    return x.swapaxes(0, axis) if x.ndim > 1 else x


def _taken(x: Array | list[Array], samples: Array) -> Array:
    if not isinstance(x, list):
        return x[samples]
    padded = np.zeros(
        (len(samples), max((len(x[at]) for at in samples), default=1), *x[0].shape[1:]), x[0].dtype
    )
    for row, at in zip(padded, samples, strict=True):
        if x[at].shape[1:] != x[0].shape[1:] or not np.can_cast(x[at].dtype, x[0].dtype, "same_kind"):
            raise ValueError(
                f"sequence {at} is {x[at].dtype} {x[at].shape}, but the first is {x[0].dtype} {x[0].shape}"
            )
        row[: len(x[at])] = x[at]
    return padded
