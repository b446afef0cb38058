"""Which samples of each batch of `fit` a rank takes."""

from __future__ import annotations

import zlib

import numpy as np

from scanengine import distributed
from scanengine.nn._data import Array, Batch, Data

_DIGEST_SAMPLES = 64


class Portion:
    """This rank's part in a set of samples, which are numbered as one process would number them.

    If every rank has the same `data`, each takes a stretch of every batch. Otherwise the set is their
    shards joined in order, and each takes those samples of a batch that it holds.
    """

    def __init__(self, data: Data) -> None:
        self._data = data
        held = distributed.gather((len(data), _digest(data) if distributed.size() > 1 else 0))
        self._is_whole = len(set(held)) == 1
        self._counts = [len(data)] if self._is_whole else [count for count, _ in held]

    def __len__(self) -> int:
        return sum(self._counts)

    def first(self, copies: int) -> Batch:
        """This rank's first sample, so many times."""
        return self._data.batch(np.zeros(copies, "int64"))

    def batch(self, samples: Array, may_be_empty: bool) -> Batch:
        """A rank with nothing to add must still take the step. Not every model takes an empty batch,
        so where it can, the rank gets a sample that has no weight.
        """
        if self._is_whole:
            own = distributed.shard(samples)
        else:
            own = samples - sum(self._counts[: distributed.rank()])
            own = own[(own >= 0) & (own < len(self._data))]
        return self._data.batch(own) if len(own) or may_be_empty else self.first(1)._replace(weight=0)


def _digest(data: Data) -> int:
    crc = 0
    for first in range(0, len(data), _DIGEST_SAMPLES):
        for array in data.batch(np.arange(first, min(first + _DIGEST_SAMPLES, len(data)))).arrays():
            crc = zlib.crc32(array.tobytes(), crc)
    return crc
