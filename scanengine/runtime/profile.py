"""``profile``: the time that a function's calls took, by the user's line."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from scanengine._locks import new_lock
from scanengine.graph.origin import Origin
from scanengine.graph.printing import counted, table


class LineTime(NamedTuple):
    """The seconds spent on one line's work, over all calls."""

    filename: str
    line: int
    source: str
    forward: float
    backward: float
    """The seconds spent on its gradient."""

    @property
    def seconds(self) -> float:
        return self.forward + self.backward


class Profile:
    """Print it for a table, or read `lines`."""

    def __init__(self) -> None:
        self.calls = 0
        self._seconds: dict[Origin, float] = defaultdict(float)
        self._lock = new_lock()

    def add(self, seconds: Mapping[Origin, float]) -> None:
        """Count one call."""
        with self._lock:
            self.calls += 1
            for origin, spent in seconds.items():
                self._seconds[origin] += spent

    def reset(self) -> None:
        """Forget the calls so far."""
        with self._lock:
            self.calls = 0
            self._seconds.clear()

    @property
    def lines(self) -> list[LineTime]:
        """The slowest first."""
        totals: dict[tuple[str, int, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        with self._lock:
            for origin, spent in self._seconds.items():
                frame = origin.frame
                totals[frame.filename, frame.line, frame.text.strip()][origin.backward] += spent
        return sorted((LineTime(*place, *spent) for place, spent in totals.items()), key=lambda x: -x.seconds)

    @property
    def seconds(self) -> float:
        return sum(line.seconds for line in self.lines)

    def __repr__(self) -> str:
        total = self.seconds
        rows = [("share", "forward ms", "backward ms", "line", "source")] + [
            (
                f"{each.seconds / total if total else 0:.1%}",
                f"{each.forward * 1e3:.3f}",
                f"{each.backward * 1e3:.3f}",
                f"{os.path.basename(each.filename)}:{each.line}",
                each.source,
            )
            for each in self.lines
        ]
        return "\n".join([f"{total * 1e3:.3f} ms in {counted(self.calls, 'call')}", *table(rows, ">>><<")])
