"""Functionalisation: tensors that share memory and are written in place, as immutable values.

A write to a part stays pending, beside the old value of the whole, until a read overlaps it. So
``out[:, t] = h`` costs no call at all, ``out[:, t - 1]`` is that very `h`, and `out` in the end is a stack.
"""

from __future__ import annotations

import itertools

from scanengine.torch._ir import SELECT, AtenBuilder, AtenValue
from scanengine.torch._record.views import ViewOp

Path = tuple[ViewOp, ...]
_MAX_LATE_FLUSHES = 2
_FEW_PARTS = 2
"""Up to this many pending writes become scatters into the old value, and more become one concatenation."""


class _BufferedValue:
    """A value, and the newer contents of some disjoint views of it."""

    __slots__ = ("_covered", "_is_bypassed", "late_flushes", "parts", "value")

    def __init__(self, value: AtenValue) -> None:
        self.value = value
        self.parts: dict[ViewOp, _BufferedValue] = {}
        self._covered: set[int] = set()
        self._is_bypassed = False
        self.late_flushes = 0
        """How often pending writes had to be flushed after a read of the old value had bypassed them."""

    def _is_clear_of_parts(self, view: ViewOp) -> bool:
        if not self.parts:
            return True
        interval, other = view.interval, next(iter(self.parts)).interval
        return bool(interval and other and interval[0] == other[0] and self._covered.isdisjoint(interval[1]))

    def read(self, builder: AtenBuilder, path: Path) -> AtenValue:
        if path and path[0] in self.parts:
            return self.parts[path[0]].read(builder, path[1:])
        value = self.value if path and self._is_clear_of_parts(path[0]) else self.whole(builder)
        self._is_bypassed = bool(self.parts)
        for view in path:
            value = view.read(builder, value)
        return value

    def reads_without_flush(self, path: Path) -> bool:
        """Whether `path` can be read with the pending writes left as they are."""
        if path and path[0] in self.parts:
            return self.parts[path[0]].reads_without_flush(path[1:])
        return self._is_clear_of_parts(path[0]) if path else not self.parts

    def write(self, builder: AtenBuilder, path: Path, value: AtenValue) -> None:
        if not path:
            self.value, self.parts, self._covered, self._is_bypassed = value, {}, set(), False
            return
        view = path[0]
        if view not in self.parts:
            base = self.value if self._is_clear_of_parts(view) else self.whole(builder)
            self.parts[view] = _BufferedValue(view.read(builder, base) if path[1:] else value)
            self._covered.update(view.interval[1] if view.interval else ())
        self.parts[view].write(builder, path[1:], value)

    def whole(self, builder: AtenBuilder) -> AtenValue:
        if self.parts:
            value, parts = self.value, {view: part.whole(builder) for view, part in self.parts.items()}
            if len(parts) > _FEW_PARTS:
                value = _joined(builder, value, parts)
            else:
                self.late_flushes += self._is_bypassed
                for view, part in parts.items():
                    value = view.written(builder, value, part)
            self.write(builder, (), value)
        return self.value


def _joined(builder: AtenBuilder, old: AtenValue, parts: dict[ViewOp, AtenValue]) -> AtenValue:
    """`parts`, which are intervals along one axis, with what is left of `old` between them."""
    intervals = [(view.interval, view.op is SELECT, x) for view, x in parts.items() if view.interval]
    intervals.sort(key=lambda each: (each[0][1].start, each[0][1].stop))
    dim, end = intervals[0][0][0], 0
    pieces: list[tuple[bool, AtenValue]] = []
    for (_, positions), is_row, part in intervals:
        if positions.start > end:
            pieces.append((False, builder.narrow(old, dim, end, positions.start - end)))
        pieces.append((is_row, part))
        end = max(end, positions.stop)
    if end < old.shape[dim]:
        pieces.append((False, builder.narrow(old, dim, end, old.shape[dim] - end)))
    blocks: list[AtenValue] = []
    for are_rows, group in itertools.groupby(pieces, lambda piece: piece[0]):
        values = [x for _, x in group]
        blocks += [builder.stack(values, dim)] if are_rows else values
    return builder.cat(blocks, dim)


class TensorMemory:
    """What a tensor and its views hold, and one history for autograd.

    `detach` shares the memory but not the history. It makes a fork, which exchanges elements with its root,
    but no gradient, when one reads what the other has written.
    """

    def __init__(self, builder: AtenBuilder, value: AtenValue, *, is_active: bool = False) -> None:
        self._builder = builder
        self._contents = _BufferedValue(value)
        self.born = len(builder.statements)
        self.is_active = is_active
        """Whether it requires a gradient."""
        self.is_below_autograd = False
        """Whether it may be a temporary of PyTorch's own, whose `requires_grad` means nothing."""
        self.is_saved = False
        """Whether autograd has kept it for a backward pass."""
        self.is_unversioned = False
        """Whether it came from ``.data``, so that autograd would not notice a write."""
        self.root, self.path = self, tuple[ViewOp, ...]()
        self.writes = 0
        """Of a root, the writes to it and to its forks. Of a fork, how many of those it has seen."""
        self._ahead: TensorMemory | None = None
        """Of a root, the fork whose writes it has yet to take over."""

    def fork(self, path: Path, value: AtenValue) -> TensorMemory:
        """For a detached alias of `path`, which holds `value`."""
        fork = TensorMemory(self._builder, self._builder.detach(value))
        fork.root, fork.path, fork.writes = self.root, self.path + path, self.root.writes
        fork.is_unversioned = self.is_unversioned
        return fork

    def read(self, path: Path = ()) -> AtenValue:
        self._catch_up()
        return self._contents.read(self._builder, path)

    def reads_without_flush(self, path: Path) -> bool:
        return (
            self._ahead is None
            and self.writes == self.root.writes
            and self._contents.reads_without_flush(path)
        )

    def write(self, path: Path, value: AtenValue) -> None:
        root = self.root
        if root._ahead is not self:
            root._catch_up()
            self._catch_up()
        self._contents.write(self._builder, path, value)
        if (
            self._contents.late_flushes >= _MAX_LATE_FLUSHES
        ):  # or a loop would carry the array twice, old and new
            self._contents.whole(self._builder)
        self.writes = root.writes = root.writes + 1
        root._ahead = None if root is self else self

    def overwrite(self, path: Path, value: AtenValue) -> None:
        """Write what autograd does not see."""
        self.write(path, self._keeping_history(path, value))

    def cut_history(self) -> None:
        self._contents.write(self._builder, (), self._builder.detach(self.read()))
        self.is_active = False

    def _keeping_history(self, path: Path, value: AtenValue) -> AtenValue:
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

    def __init__(self, memory: TensorMemory, path: Path = (), value: AtenValue | None = None) -> None:
        self.memory, self.path = memory, path
        self._value, self._writes = value, memory.root.writes

    @property
    def is_current(self) -> bool:
        return self._value is not None and self._writes == self.memory.root.writes

    def read(self) -> AtenValue:
        if not (self.path and self.is_current):
            self._value, self._writes = self.memory.read(self.path), self.memory.root.writes
        assert self._value is not None
        return self._value

    def viewed(self, builder: AtenBuilder, view: ViewOp | None) -> Alias:
        """A view is read where it is made, unless that would flush pending writes early."""
        if view is None:
            return Alias(self.memory, self.path, self._value if self.is_current else None)
        path = (*self.path, view)
        if self.path and self.is_current:
            return Alias(self.memory, path, view.read(builder, self.read()))
        return Alias(
            self.memory, path, self.memory.read(path) if self.memory.reads_without_flush(path) else None
        )
