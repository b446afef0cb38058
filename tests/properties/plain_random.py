"""The numbers that a random stream must give, on any device and in any release: SplitMix64, in NumPy."""

from __future__ import annotations

import math

import numpy as np

from tests.properties.tape import Taped


def _splitmix(seed, positions):
    """The outputs at `positions` of the generator that starts from `seed`."""
    word = seed + (np.asarray(positions, "uint64") + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> 27)) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> 31)


def _fractions(key, size, dtype="float64"):
    shape, bits = [int(n) for n in size], np.finfo(dtype).nmant + 1
    words = _splitmix(key, np.arange(math.prod(shape)).reshape(shape))
    return ((words >> (64 - bits)) * 2.0**-bits).astype(dtype)


class Stream:
    """The first draw of a stream that has just been seeded, at these `steps` of the loops around it."""

    def __init__(self, seed, steps):
        self._key = np.random.SeedSequence(int(seed)).generate_state(1, "uint64")[0]
        for number in (0, 0, *steps):
            self._key = _splitmix(self._key, number)

    def uniform(self, size, dtype):
        return Taped(_fractions(self._key, size, dtype))

    def normal(self, size, dtype):
        u, v = (_fractions(_splitmix(self._key, each), size) for each in range(2))
        standard = np.sqrt(-2 * np.log(1 - u)) * np.cos(2 * np.pi * v)
        return Taped((np.rint(standard * 2**30) / 2**30).astype(dtype))

    def binomial(self, n, p, size, dtype):
        return Taped((_fractions(self._key, [n, *size]) < p).sum(0).astype(dtype))
