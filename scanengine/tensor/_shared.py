"""Variables that keep a value between calls."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from scanengine._locks import new_lock
from scanengine.graph.node import Array, Value
from scanengine.graph.origin import current_origin
from scanengine.graph.printing import titled
from scanengine.ops.leaves import Input, new_input
from scanengine.shapecheck.arguments import Declaration, bind_dims, to_array
from scanengine.tensor._convert import read_numbers
from scanengine.tensor._inputs import DeclaredShape, declared
from scanengine.tensor._narrowing import mark_defaulted
from scanengine.tensor._patched import Patched, settled
from scanengine.tensor._turns import Claim, in_turn
from scanengine.tensor._variable import TensorVariable

array_of = operator.attrgetter("array")
_replacing = new_lock()


class Resident(Protocol):
    """An array in a device's memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def get(self) -> Array: ...


def on_host(array: Array | Resident) -> Array:
    return array if isinstance(array, np.ndarray) else array.get()


class Storage:
    """Holds a shared variable's value, wherever it was last used.

    An update replaces `array`, so a failed call leaves it whole.
    See Note [Updates in place] in ``_patched.py``.
    """

    def __init__(self, array: Array) -> None:
        self.array: Array | Resident | Patched = array
        self.default_update: Value | None = None
        """What each call replaces the value with, unless told otherwise. Random streams have one."""

    def on_host(self) -> Array:
        return on_host(settled(self.array))

    def lend(self) -> Array:
        """The value on the host, for a user who may write to it. A spare would then be out of date."""
        array = settled(self.array)
        if isinstance(array, np.ndarray):
            self._swap(array, array)
        return on_host(array)

    def move(self, array: Any, to_device: Callable[[Any], Any]) -> Any:
        """`array`, which was read from here, on a device. It stays there unless it was replaced meanwhile."""
        moved = to_device(array)
        if moved is not array:
            self._swap(array, moved)
        return moved

    def take_spare(self) -> Patched | None:
        if not isinstance(held := self.array, Patched):
            return None
        spare, held.spare = held.spare, None
        return spare

    def _swap(self, old: Any, new: Any) -> None:
        with _replacing:
            held = self.array
            if held is old or (isinstance(held, Patched) and held.has_settled_as(old)):
                self.array = new

    @staticmethod
    def replace_all(storages: Sequence[Storage], arrays: Sequence[Any]) -> None:
        # One call that runs no bytecode, so neither Ctrl-C nor another thread can come between two of them.
        # Freeing an array on a GPU would run some, so the old ones are kept until it is over.
        old = list(map(array_of, storages))
        with _replacing:
            deque(map(setattr, storages, itertools.repeat("array"), arrays), maxlen=0)
        del old


def storage_of(value: Value) -> Storage | None:
    """The storage behind `value`, if it is a shared variable."""
    return value.op.storage if isinstance(value.op, Input) else None


def _owned(array: Array, given: Any, borrow: bool) -> Array:
    return array if borrow and array is given else np.array(array, order="C")


class SharedVariable(TensorVariable):
    """A variable with a value of its own, which functions read and update. Make one with `shared`."""

    @property
    def _storage(self) -> Storage:
        storage = storage_of(self._value)
        assert storage is not None
        return storage

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "default_update":  # Theano's programs set it, and would silently never update
            raise AttributeError("a shared variable has no default_update; give the update to `function`")
        super().__setattr__(name, value)

    def get_value(self, borrow: bool = False) -> Array:
        """The value. With `borrow` it may be the variable's own memory, and not a copy."""
        return self._storage.lend() if borrow else self._storage.on_host().copy()

    def set_value(self, value: Any, borrow: bool = False) -> None:
        """Replace the value with one of the declared shape and a dtype that casts safely."""
        declaration = Declaration(self._value, titled("shared variable", self.name))
        array = to_array(value, declaration, allow_downcast=False)
        bind_dims([declaration], [array.shape], origin=current_origin())
        storage = self._storage
        in_turn(Claim(frozenset([storage])), Storage.replace_all, [storage], [_owned(array, value, borrow)])


def shared(
    value: Any, name: str | None = None, *, shape: DeclaredShape | None = None, borrow: bool = False
) -> SharedVariable:
    """A variable that holds `value`, and stays on the device between calls.

    Its shape counts as declared, unless `shape` frees a dim with a name or None. An array keeps
    its dtype; Python floats take ``config.floatX``.

    >>> count = se.shared(0, name="count")
    >>> tick = se.function([], updates=[(count, count + 1)])
    >>> _ = tick(), tick()
    >>> int(count.get_value())
    2
    """
    if isinstance(value, TensorVariable):
        raise TypeError("a shared variable is made from numbers, not from a symbolic value")
    array, takes_default = read_numbers(value, titled("shared variable", name))
    dtype = array.dtype
    sizes = array.shape if shape is None else declared(shape)
    variable = SharedVariable(new_input(dtype, sizes, None if name is None else str(name), Storage(array)))
    variable.set_value(array, borrow=borrow)
    if takes_default:
        mark_defaulted(variable._value)
    return variable


SharedVariable.__module__ = "scanengine"
