"""Which value each tensor holds, as a recording goes on."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scanengine.torch._errors import CompileError, refusal
from scanengine.torch._ir import AtenBuilder, AtenValue
from scanengine.torch._record.memory import Alias, TensorMemory

FOREIGN = "make that code an operator with torch.library.custom_op, and call it outside the loop"


@contextmanager
def unrecorded() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@dataclass
class External:
    """A tensor that was there before the recording."""

    tensor: Tensor
    value: AtenValue
    memory: TensorMemory
    was_active: bool
    backup: Tensor | None = None
    """Its elements, once something writes to it."""
    is_detached: bool = False
    """Whether ``detach_`` was called on it."""
    is_versioned: bool = False
    """Whether autograd was told of a write."""
    shares_memory: bool = False


class Tracker:
    """A refusal waits until the code has finished, so that a wrong shape further on is reported first."""

    def __init__(self) -> None:
        super().__init__()
        self.builder = AtenBuilder()
        self.externals: dict[TensorMemory, External] = {}
        self.refusal: CompileError | None = None
        self.backward_began: int | None = None
        """While a `torch.autograd.Function`'s backward runs, the number of calls before it."""
        self._aliases: dict[int, tuple[weakref.ref[Tensor], Alias]] = {}
        self._storages: dict[int, tuple[weakref.ref[Any], TensorMemory]] = {}
        self._filled: weakref.WeakKeyDictionary[TensorMemory, Any] = weakref.WeakKeyDictionary()
        """The number in each new tensor that nothing has read yet."""

    def refuse(self, what: str, way_out: str) -> None:
        self.refusal = self.refusal or refusal(what, self.builder.site.origin, way_out)

    def bind(self, tensor: Tensor, alias: Alias) -> None:
        self._aliases[id(tensor)] = weakref.ref(tensor), alias

    def known_alias(self, tensor: Tensor) -> Alias | None:
        found = self._aliases.get(id(tensor))
        return found[1] if found and found[0]() is tensor else None

    def alias(self, tensor: Tensor) -> Alias:
        return self.known_alias(tensor) or self._adopt(tensor)

    def create(self, tensor: Tensor, value: AtenValue, *, is_active: bool = False) -> Alias:
        """`tensor` has memory of its own, which holds `value`."""
        self.bind(tensor, alias := Alias(TensorMemory(self.builder, value, is_active=is_active)))
        if tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            self._storages[id(storage)] = weakref.ref(storage), alias.memory
        return alias

    def _memory_under(self, tensor: Tensor) -> TensorMemory | None:
        storage = tensor.untyped_storage() if tensor.layout is torch.strided else None
        found = self._storages.get(id(storage))
        return found[1] if found and found[0]() is storage else None

    def _adopt(self, tensor: Tensor) -> Alias:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.is_nested:
            self.refuse(f"a tensor of the class {type(tensor).__name__}", "pass plain tensors")
        value, sibling = AtenValue.of(tensor), self._memory_under(tensor)
        value.is_parameter = isinstance(tensor, torch.nn.Parameter)
        alias = self.create(tensor, value, is_active=tensor.requires_grad)
        alias.memory.born = -1
        own = self.externals[alias.memory] = External(tensor, value, alias.memory, tensor.requires_grad)
        if other := sibling and self.externals.get(sibling):
            own.shares_memory = other.shares_memory = True
            if other.backup is not None:
                self._refuse_shared_write()
        elif sibling:
            self.refuse(
                "a tensor that was made from another's memory behind PyTorch's back, as by nn.Parameter(x)",
                "make it before the call, or use the other tensor itself",
            )
        return alias

    def read(self, tensor: Tensor) -> AtenValue:
        alias = self.checked_alias(tensor)
        if (number := self._filled.pop(alias.memory, None)) is not None and not alias.memory.writes:
            self._check_filled(tensor, number)
        return alias.read()

    def fill(self, tensor: Tensor, number: Any) -> None:
        """Note the number that fills a new tensor, to detect a write by foreign code, which no mode sees."""
        if number == number and not tensor.is_meta:
            self._filled[self.alias(tensor).memory] = number
            tensor.fill_(number)

    def _check_filled(self, tensor: Tensor, number: Any) -> None:
        with unrecorded():
            if not torch.equal(tensor, torch.full_like(tensor, number)):
                self.refuse("a tensor that was written behind PyTorch's back, as by a C extension", FOREIGN)

    def checked_alias(self, tensor: Tensor) -> Alias:
        """The alias, corrected by `requires_grad`: autograd sees changes that reach no operator."""
        alias = self.alias(tensor)
        if tensor.requires_grad == alias.memory.is_active or self.builder.is_nested:
            return alias
        if not tensor.requires_grad and alias.memory.is_below_autograd:
            return alias
        if not tensor.requires_grad:
            self.bind(tensor, alias := self._detached(alias))
        elif tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf):
            alias.memory.is_active = True
        else:
            self.refuse(
                "a tensor whose derivative comes from TorchScript or from C++",
                "use the Python source of that function, or call it outside the compiled one",
            )
        return alias

    def _detached(self, alias: Alias) -> Alias:
        return Alias(alias.memory.fork(alias.path, alias.read()))

    def _prepare_write(self, tensor: Tensor, *, is_declared: bool) -> None:
        alias = self.checked_alias(tensor)
        memory = alias.memory
        if not all(view.is_writable for view in (*memory.path, *alias.path)):
            self.refuse("a write through an expanded or unusual view", "write to a clone, or to its base")
        if memory.is_unversioned and memory.root.is_saved:
            self.refuse(
                "a write through `.data` to a tensor that the backward pass reads",
                "make a new tensor; `x + (y - x).detach()` is `y` with the gradient of `x`",
            )
        if self.backward_began is not None and memory.root.born < self.backward_began:
            self.refuse("a backward that writes to a tensor which it did not make", "write to a clone")
        if external := self.externals.get(memory.root):
            external.is_versioned |= is_declared and not memory.is_unversioned
            if external.shares_memory:
                self._refuse_shared_write()
            if external.backup is None:
                external.backup = external.tensor.detach().clone()

    def _refuse_shared_write(self) -> None:
        self.refuse("a write to a tensor that shares its memory with another", "pass a clone of one of them")

    def write(self, tensor: Tensor, value: AtenValue, *, is_active: bool) -> None:
        alias = self.alias(tensor)
        memory = alias.memory
        if not all(view.is_writable for view in (*memory.path, *alias.path)):
            return  # it has been refused
        if torch.is_grad_enabled() or self.backward_began is not None:
            memory.write(alias.path, value)
            memory.is_active |= is_active
        else:
            memory.overwrite(alias.path, value)

    def _resized(self, tensor: Tensor, value: AtenValue, old_count: int) -> None:
        """An empty tensor may grow, as it does when it is given for `out`."""
        if old_count or self.alias(tensor).memory.root in self.externals:
            self.refuse("a change of a tensor's size or memory in place", "make a new tensor")
        self.create(tensor, value)
