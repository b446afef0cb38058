"""Finding, in a list of calls, the runs of iterations that are equal up to their numbers and their data.

Calls are compared by their tokens, which gives the periodic repeats. Within a repeat, a run lasts for
as long as each operand comes from the same kind of place at every iteration.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scanengine.torch._ir import AtenCall, AtenValue

LEAST_TRIPS = 3
_MAX_PERIODS = 32
_MAX_CUTS = 256
_MAX_RUNS = 3
"""A repeat that splits into more runs is tried with a longer period."""
_MULTIPLES = range(2, 9)


class Run(NamedTuple):
    start: int
    period: int
    trips: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.trips


class Repeat(NamedTuple):
    start: int
    end: int
    period: int

    @property
    def covered(self) -> int:
        return (self.end - self.start) // self.period * self.period


class RunFinder:
    def __init__(self, calls: Sequence[AtenCall]) -> None:
        self.calls = calls
        self.places = {x: (at, out) for at, call in enumerate(calls) for out, x in enumerate(call.results)}
        """Which call makes each value, and as which of its results."""

    def repeats(self) -> list[Repeat]:
        """The longest first, so that an outer loop comes before those inside it."""
        numbers: dict[object, int] = {}
        tokens = [numbers.setdefault(call.token, len(numbers)) for call in self.calls]
        last: dict[int, int] = {}
        weights: Counter[int] = Counter()
        for at, token in enumerate(tokens):
            if token in last:
                weights[at - last[token]] += at - last[token]
            last[token] = at
        periods = [period for period, _ in weights.most_common() if LEAST_TRIPS * period <= len(tokens)]
        periods = sorted({*periods[:_MAX_PERIODS], *sorted(periods)[:_MAX_PERIODS]})
        found = [each for period in periods for each in _repeats_with(np.array(tokens), period)]
        return sorted(found, key=lambda each: (-each.covered, each.period))

    def runs_in(self, repeat: Repeat) -> list[Run]:
        runs = list(self._runs(repeat, self._first_boundary(repeat)))
        if _is_whole(runs, repeat):
            return runs
        spacings = Counter(b.start - a.start for a, b in itertools.pairwise(runs)).most_common(1)
        periods = (*(each for each, _ in spacings), *(n * repeat.period for n in _MULTIPLES))
        longer = [repeat._replace(period=period) for period in periods]
        others = itertools.chain(
            (self._runs(repeat, start) for start in itertools.islice(self._other_boundaries(repeat), 1)),
            (self._runs(each, self._first_boundary(each)) for each in longer),
        )
        return next((other for other in map(list, others) if _is_whole(other, repeat)), runs)

    def _runs(self, repeat: Repeat, start: int | None) -> Iterator[Run]:
        period = repeat.period
        while start is not None and (most := (repeat.end - start) // period) >= LEAST_TRIPS:
            trips = next((n for n in range(1, most) if not self._continues(start, period, n)), most)
            if trips >= LEAST_TRIPS:
                yield Run(start, period, trips)
            start += period * (trips if trips >= LEAST_TRIPS else 1)

    def _cuts(self, repeat: Repeat) -> list[int]:
        """Where the first iteration may begin."""
        start, end, period = repeat
        positions = range(start, start + period) if end - start >= LEAST_TRIPS * period else ()
        return [at for at in positions if not self.calls[at + period - 1].is_nested]

    def _other_boundaries(self, repeat: Repeat) -> Iterator[int]:
        """Other starts for an iteration, in case a value of changing shape crosses the user's boundary."""
        period, trips = repeat.period, repeat.covered // repeat.period
        middle = max(trips - LEAST_TRIPS - 1, 0) // 2 * period
        for cut in self._cuts(repeat)[:_MAX_CUTS] if trips > LEAST_TRIPS else ():
            if all(self._continues(cut + middle, period, trip) for trip in range(1, LEAST_TRIPS)):
                yield cut

    def _first_boundary(self, repeat: Repeat) -> int | None:
        """Where an iteration of the user's loop begins: at its earliest line, coming from its latest."""
        calls, (start, end, period) = self.calls, repeat
        cuts = self._cuts(repeat)
        if not cuts or (cuts[0] == start and (end - start) % period == 0):
            return cuts[0] if cuts else None
        earliest = min(calls[at].site.offsets for at in cuts)
        firsts = [at for at in cuts if calls[at].site.offsets == earliest]
        return max(firsts, key=lambda at: calls[at + period - 1].site.offsets)

    def _continues(self, start: int, period: int, trip: int) -> bool:
        """Whether iteration `trip` takes each operand from where the one before did."""
        calls, places, outside = self.calls, self.places, (-1, 0)
        for at in range(start + trip * period, start + (trip + 1) * period):
            for slot, (new, old) in enumerate(
                zip(calls[at].operands, calls[at - period].operands, strict=True)
            ):
                (made, out), (made_before, out_before) = places.get(new, outside), places.get(old, outside)
                if made_before >= start:  # made in the run: by this iteration, or some number before it
                    is_local = made >= start + trip * period
                    fits = (made, out) == (made_before + period, out_before) and (
                        is_local or _are_alike(new, old)
                    )
                elif made >= start:  # a carry, which has had its initial values until now
                    fits = made < start + period and _are_alike(new, old)
                else:
                    older = calls[at - 2 * period].operands[slot] if trip > 1 else None
                    fits = _is_sequence_or_invariant(older, old, new)
                if not fits:
                    return False
        return True


def _are_alike(a: AtenValue, b: AtenValue) -> bool:
    return a.shape == b.shape and None not in a.shape


def _is_sequence_or_invariant(older: AtenValue | None, old: AtenValue, new: AtenValue) -> bool:
    if new is not old and (new.is_parameter or old.is_parameter or not _are_alike(new, old)):
        return False  # a loop over layers is no recurrence
    return older is None or (new is old) == (old is older) or (new.is_known and old.is_known)


def _repeats_with(tokens: np.ndarray, period: int) -> Iterator[Repeat]:
    edges = np.flatnonzero(np.diff(tokens[period:] == tokens[:-period], prepend=False, append=False))
    for start, end in edges.reshape(-1, 2).tolist():
        if end + period - start >= LEAST_TRIPS * period:
            yield Repeat(start, end + period, period)


def _is_whole(runs: Sequence[Run], repeat: Repeat) -> bool:
    covered = sum(run.end - run.start for run in runs)
    return len(runs) <= _MAX_RUNS and 2 * covered >= repeat.end - repeat.start
