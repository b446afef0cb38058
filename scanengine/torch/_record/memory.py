"""Functionalisation: tensors that share memory and are written in place, as immutable values.

A write to a part stays pending, beside the old value of the whole, until something reads across it. So
``out[:, t] = h`` costs no call at all, ``out[:, t - 1]`` is that very `h`, and `out` in the end is a stack.
"""

from __future__ import annotations

import itertools

from scanengine.torch._ir import SELECT, Builder, Value
from scanengine.torch._record.views import View

Path = tuple[View, ...]
_MAX_SETBACKS = 2
_FEW_PARTS = 2
"""So many are written into the old value. More are joined."""


class _Contents:
    """A value, and the newer contents of some disjoint views of it."""

    __slots__ = ("_covered", "_is_bypassed", "parts", "setbacks", "value")

    def __init__(self, value: Value) -> None:
        self.value = value
        self.parts: dict[View, _Contents] = {}
        self._covered: set[int] = set()
        self._is_bypassed = False
        self.setbacks = 0
        """How often the old value was read beside pending writes, which then had to be settled after all."""

    def _is_clear_of_parts(self, view: View) -> bool:
        if not self.parts:
            return True
        band, other = view.band, next(iter(self.parts)).band
        return bool(band and other and band[0] == other[0] and self._covered.isdisjoint(band[1]))

    def read(self, builder: Builder, path: Path) -> Value:
        if path and path[0] in self.parts:
            return self.parts[path[0]].read(builder, path[1:])
        value = self.value if path and self._is_clear_of_parts(path[0]) else self.whole(builder)
        self._is_bypassed = bool(self.parts)
        for view in path:
            value = view.read(builder, value)
        return value

    def is_at_hand(self, path: Path) -> bool:
        """Whether `path` can be read with the pending writes left as they are."""
        if path and path[0] in self.parts:
            return self.parts[path[0]].is_at_hand(path[1:])
        return self._is_clear_of_parts(path[0]) if path else not self.parts

    def write(self, builder: Builder, path: Path, value: Value) -> None:
        if not path:
            self.value, self.parts, self._covered, self._is_bypassed = value, {}, set(), False
            return
        view = path[0]
        if view not in self.parts:
            base = self.value if self._is_clear_of_parts(view) else self.whole(builder)
            self.parts[view] = _Contents(view.read(builder, base) if path[1:] else value)
            self._covered.update(view.band[1] if view.band else ())
        self.parts[view].write(builder, path[1:], value)

    def whole(self, builder: Builder) -> Value:
        if self.parts:
            value, parts = self.value, {view: part.whole(builder) for view, part in self.parts.items()}
            if len(parts) > _FEW_PARTS:
                value = _joined(builder, value, parts)
            else:
                self.setbacks += self._is_bypassed
                for view, part in parts.items():
                    value = view.written(builder, value, part)
            self.write(builder, (), value)
        return self.value


def _joined(builder: Builder, old: Value, parts: dict[View, Value]) -> Value:
    """`parts`, which are bands along one axis, with what is left of `old` between them."""
    bands = [(view.band, view.op is SELECT, x) for view, x in parts.items() if view.band]
    bands.sort(key=lambda each: (each[0][1].start, each[0][1].stop))
    dim, end = bands[0][0][0], 0
    pieces: list[tuple[bool, Value]] = []
    for (_, positions), is_row, part in bands:
        if positions.start > end:
            pieces.append((False, builder.narrow(old, dim, end, positions.start - end)))
        pieces.append((is_row, part))
        end = max(end, positions.stop)
    if end < old.shape[dim]:
        pieces.append((False, builder.narrow(old, dim, end, old.shape[dim] - end)))
    blocks: list[Value] = []
    for are_rows, group in itertools.groupby(pieces, lambda piece: piece[0]):
        values = [x for _, x in group]
        blocks += [builder.stack(values, dim)] if are_rows else values
    return builder.cat(blocks, dim)


class Memory:
    """What a tensor and its views hold, and one history for autograd.

    `detach` shares the memory but not the history. It makes a fork: a `Memory` of its own, which exchanges
    elements with its root, and no gradient, when one reads what the other has written.
    """

    def __init__(self, builder: Builder, value: Value, *, is_active: bool = False) -> None:
        self._builder = builder
        self._contents = _Contents(value)
        self.born = len(builder.statements)
        self.is_active = is_active
        """Whether it requires a gradient."""
        self.is_below_autograd = False
        """Whether it may be a temporary of PyTorch's own, whose `requires_grad` means nothing."""
        self.is_saved = False
        """Whether autograd has kept it for a backward pass."""
        self.is_unversioned = False
        """Whether it came from ``.data``, so that autograd would not notice a write."""
        self.root, self.path = self, tuple[View, ...]()
        self.writes = 0
        """Of a root, the writes to it and to its forks. Of a fork, how many of those it has seen."""
        self._ahead: Memory | None = None

    def fork(self, path: Path, value: Value) -> Memory:
        """For a detached alias of `path`, which holds `value`."""
        fork = Memory(self._builder, self._builder.detach(value))
        fork.root, fork.path, fork.writes = self.root, self.path + path, self.root.writes
        fork.is_unversioned = self.is_unversioned
        return fork

    def read(self, path: Path = ()) -> Value:
        self._catch_up()
        return self._contents.read(self._builder, path)

    def is_at_hand(self, path: Path) -> bool:
        return self._ahead is None and self.writes == self.root.writes and self._contents.is_at_hand(path)

    def write(self, path: Path, value: Value) -> None:
        root = self.root
        if root._ahead is not self:
            root._catch_up()
            self._catch_up()
        self._contents.write(self._builder, path, value)
        if self._contents.setbacks >= _MAX_SETBACKS:  # or a loop would carry the array twice, old and new
            self._contents.whole(self._builder)
        self.writes = root.writes = root.writes + 1
        root._ahead = None if root is self else self

    def overwrite(self, path: Path, value: Value) -> None:
        """Write what autograd does not see."""
        self.write(path, self._keeping_history(path, value))

    def cut_history(self) -> None:
        self._contents.write(self._builder, (), self._builder.detach(self.read()))
        self.is_active = False

    def _keeping_history(self, path: Path, value: Value) -> Value:
        return self._builder.overwrite(self.read(path), value) if self.is_active else value

    def _catch_up(self) -> None:
        if self._ahead is not None:
            source, self._ahead = self._ahead, None
            path, value = source.path, source.read()
        elif self.writes != self.root.writes:
            self.writes = self.root.writes
            path, value = (), self.root.read(self.path)
        else:
            return
        self._contents.write(self._builder, path, self._keeping_history(path, self._builder.detach(value)))


class Alias:
    """One tensor: a path of views into a memory."""

    __slots__ = ("_value", "_writes", "memory", "path")

    def __init__(self, memory: Memory, path: Path = (), value: Value | None = None) -> None:
        self.memory, self.path = memory, path
        self._value, self._writes = value, memory.root.writes

    @property
    def is_current(self) -> bool:
        return self._value is not None and self._writes == self.memory.root.writes

    def read(self) -> Value:
        if not (self.path and self.is_current):
            self._value, self._writes = self.memory.read(self.path), self.memory.root.writes
        assert self._value is not None
        return self._value

    def viewed(self, builder: Builder, view: View | None) -> Alias:
        """A view is read where it is made, unless that would settle writes which may never need it."""
        if view is None:
            return Alias(self.memory, self.path, self._value if self.is_current else None)
        path = (*self.path, view)
        if self.path and self.is_current:
            return Alias(self.memory, path, view.read(builder, self.read()))
        return Alias(self.memory, path, self.memory.read(path) if self.memory.is_at_hand(path) else None)
