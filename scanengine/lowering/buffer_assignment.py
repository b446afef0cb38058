"""Buffer assignment by liveness: buffers that are never alive together share a slot of memory."""

from __future__ import annotations

from collections.abc import Sequence

from scanengine.graph.sizes import Substitution
from scanengine.lowering.program import If, Loop, Program, Reserve, Statement, buffers_of
from scanengine.lowering.views import Buffer, Role

_GUESSED_SIZE = 64
_MAX_CANDIDATES = 64


def assign_buffers(program: Program) -> dict[Buffer, int]:
    """A slot for each buffer that is reserved. A result leaves with the caller, so it shares with none."""
    liveness = _Liveness()
    liveness.visit(program.body)
    guess = Substitution({}, lambda atom: _GUESSED_SIZE)
    events = [(liveness.born[buffer], 0, buffer) for buffer in liveness.born]
    events += [
        (liveness.last[buffer], 1, buffer) for buffer in liveness.born if buffer.role is Role.TEMPORARY
    ]
    slots: dict[Buffer, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for _, dies, buffer in sorted(events, key=lambda event: event[:2]):
        if dies:
            free.append(slots[buffer])
            continue
        size = max(guess.number(buffer.count), 1) * buffer.dtype.itemsize
        # A slot of a very different size is better kept for a buffer that is more like it.
        fitting = [
            slot for slot in free[-_MAX_CANDIDATES:] if size <= 4 * sizes[slot] and sizes[slot] <= 16 * size
        ]
        if fitting and buffer.role is Role.TEMPORARY:
            slot = min(reversed(fitting), key=lambda slot: abs(sizes[slot] - size))
            free.remove(slot)
            sizes[slot] = max(sizes[slot], size)
        else:
            slot = len(sizes)
            sizes.append(size)
        slots[buffer] = slot
    return slots


class _Liveness:
    """When each buffer is first reserved and last touched, counting statements as they are written."""

    def __init__(self) -> None:
        self.born: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        self._now = 0

    def visit(self, statements: Sequence[Statement]) -> set[Buffer]:
        touched: set[Buffer] = set()
        for statement in statements:
            self._now += 1
            began = self._now
            if isinstance(statement, Reserve):
                self.born.setdefault(statement.buffer, began)
            inside = self.visit(statement.body) if isinstance(statement, If | Loop) else set()
            # What a loop reads from outside must last until its final step.
            lasting = [b for b in inside if isinstance(statement, Loop) and self.born.get(b, 0) < began]
            self.last.update(dict.fromkeys([*buffers_of(statement), *lasting], self._now))
            touched |= inside.union(buffers_of(statement))
        return touched
