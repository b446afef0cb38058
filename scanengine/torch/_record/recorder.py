"""Running PyTorch code as it is, and writing down each ATen operator that it reaches."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from scanengine.torch._ir import SELECT, STRIDED, AtenValue, Operator, aten, operator_of
from scanengine.torch._record.memory import Alias, TensorMemory
from scanengine.torch._record.tracker import Tracker
from scanengine.torch._record.views import KNOWN_VIEWS, UNTRACKED, ViewOp, views_of
from scanengine.torch._sites import CallSite, site_below

_FILLERS = {"zero": 0, "zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "empty_permuted": 0}
_FILLED = {
    name: number
    for stem, number in {**_FILLERS, "full": "fill_value", "scalar_tensor": "s"}.items()
    for name in (stem, f"{stem}_like", f"new_{stem}")
}
"""The operators that only fill a tensor, with the number or the parameter that gives it."""
_ASSERTIONS = ("_is_all_true", "_is_any_true")
"""What PyTorch's own checks of arguments branch on. They are made while recording, and not later."""
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
"""Their schemas do not say that they write the running statistics."""
_BATCH_NORM = operator_of(aten._native_batch_norm_legit_functional.default)
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
USE_WHERE = "choose with torch.where and keep numbers as tensors, or pass the number in as an argument"


def tensors_in(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, list | tuple):
        for item in x:
            yield from tensors_in(item)


def random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


class Recorder(Tracker, TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode runs below autograd and autocast, so it sees their casts and reads their flags."""

    def __init__(self, entry: FrameType) -> None:
        super().__init__()
        self.entry = entry
        self.constants: dict[AtenValue, Tensor] = {}
        self.history: list[CallSite] = []
        self.site: CallSite | None = None
        """The site of the Python-level call in progress."""
        self.has_hidden_calls = False
        """Whether anything was recorded that no Python-level call shows."""
        self.allows_items = False
        self.indices: Sequence[Tensor] = ()
        """The scalar tensors in the key of the indexing in progress."""
        self.random_state: list[Tensor] | None = None
        self.borrowed: list[tuple[Tensor, AtenValue, TensorMemory, CallSite]] = []
        """The constants whose memory is a NumPy array's."""
        self._index: AtenValue | None = None
        self._interned: dict[Any, AtenValue] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the callers keep PyTorch's compiler out, without the seconds that importing it takes

    def move_here(self) -> CallSite:
        self.builder.site = site_below(self.entry)
        return self.builder.site

    def _encoded(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self.read(x)
        return [self._encoded(item) for item in x] if isinstance(x, list | tuple) else x

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if overload.namespace == "profiler":
                return overload(*args, **kwargs)
            if overload.namespace == "prims":  # which some decompositions reach
                with self:
                    return overload.impl_aten(*args, **kwargs)
            if _is_composite(overload):  # which gets this far in inference mode
                with self:
                    return overload.decompose(*args, **kwargs)
            if self.site is None:
                self.has_hidden_calls = True
                self.move_here()
            op = operator_of(overload)
            arguments = op.bind(args, kwargs)
            if op.name in KNOWN_VIEWS and op.overload != "dtype":
                return self._view(op, arguments)
            if op.name in ("detach", "lift_fresh"):
                return self._detach(arguments[0]) if op.name == "detach" else self._constant(arguments[0])
            return self._compute(op, arguments)

    def _view(self, op: Operator, arguments: list[Any]) -> Any:
        base = arguments[0]
        alias, shape, result = self._base_of_view(base), tuple(base.shape), op.call(arguments)
        if op.written and alias.memory.root in self.externals and not alias.path:
            self.refuse(
                "a change of an argument's or a weight's shape in place", "use the operation without `_`"
            )
        if op is SELECT and self._index is not None:
            arguments[2], self._index = self._index, None
        results = list(tensors_in(result))
        for tensor, view in zip(results, views_of(op, arguments, shape, results), strict=True):
            viewed = alias.viewed(self.builder, view)
            if op.name in UNTRACKED:
                self.create(tensor, viewed.read(), is_active=alias.memory.is_active)
            else:
                self.bind(tensor, viewed)
        return result

    def _base_of_view(self, base: Tensor) -> Alias:
        alias = self.checked_alias(base)
        is_cut_off = alias.memory.is_active and not (torch.is_grad_enabled() or self.builder.is_nested)
        return self._detached(alias) if is_cut_off else alias

    def _detach(self, base: Tensor) -> Tensor:
        result, alias = aten.detach.default(base), self.alias(base)
        is_unpacking = self.backward_began is not None and self.site is None
        self.bind(result, alias if is_unpacking else self._detached(alias))
        return result

    def _constant(self, tensor: Tensor) -> Tensor:
        if self.known_alias(tensor) is None:
            data = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            value = AtenValue.of(tensor, is_known=True)
            value = self._interned.setdefault((value.shape, value.dtype, value.device, data), value)
            if value not in self.constants:
                with torch.inference_mode(False):
                    self.constants[value] = tensor.clone()
            memory = self.create(tensor, value).memory
            if not tensor.untyped_storage().resizable():
                self.borrowed.append((tensor, value, memory, self.builder.site))
        return tensor

    def _compute(self, op: Operator, arguments: list[Any]) -> Any:
        written = list(tensors_in([arguments[at] for at in op.written]))
        if updates_statistics := op.name in _BATCH_NORMS and arguments[5] and arguments[3] is not None:
            written = arguments[3:5]
        for tensor in written:
            self._prepare_write(tensor, is_declared=not updates_statistics)
        is_filler = op.name in _FILLED or op.name in ("copy", "fill")
        encoded = [
            x if at == 0 and is_filler and isinstance(x, Tensor) else self._encoded(x)
            for at, x in enumerate(arguments)
        ]
        shapes = [x.shape for x in written]
        result = self._draw(op, arguments) if op.is_random else op.call(arguments)
        self._check(op, arguments, encoded, result)
        fresh = [y for y in tensors_in(result) if not any(y is x for x in written)]
        if not (fresh or written):
            return result
        if not written and self._is_view(op, arguments, encoded, fresh):
            return result
        tensors = [*fresh[:3], *written] if updates_statistics else [*written, *fresh]
        op, encoded = (_BATCH_NORM, encoded) if updates_statistics else (op, encoded)
        values = self._results(op, encoded, tensors)
        read = tensors_in(arguments[1:] if is_filler else arguments)
        is_active = torch.is_grad_enabled() and any(self.alias(x).memory.is_active for x in read)
        old_shapes = dict(zip(map(id, written), shapes, strict=True))
        for tensor, value in zip(tensors, values, strict=True):
            has_gradient = is_active and (tensor.is_floating_point() or tensor.is_complex())
            if id(tensor) not in old_shapes:
                self._create_result(op, arguments, tensor, value, is_active=has_gradient)
            elif old_shapes[id(tensor)] != tensor.shape or torch.Tag.inplace_view in op.run.tags:
                self._resized(tensor, value, old_shapes[id(tensor)].numel())
            elif updates_statistics:
                self.write(tensor, self.builder.detach(value), is_active=False)
            else:
                self.write(tensor, value, is_active=has_gradient)
        return result

    def _create_result(
        self, op: Operator, arguments: list[Any], tensor: Tensor, value: AtenValue, *, is_active: bool
    ) -> None:
        memory = self.create(tensor, value, is_active=is_active).memory
        if op.name == "clone":  # by which a lazy conjugate or negative is resolved for any operator
            memory.is_below_autograd = arguments[0].is_conj() or arguments[0].is_neg()
        elif op.name in _FILLED and tensor.layout is torch.strided:
            self.fill(tensor, _filler(op, arguments))

    def _results(self, op: Operator, arguments: list[Any], tensors: Sequence[Tensor]) -> Sequence[AtenValue]:
        """Append the call, in normal form if it only fills or copies."""
        builder, name = self.builder, op.name
        results = [AtenValue.of(tensor) for tensor in tensors]
        is_detached = not torch.is_grad_enabled() and self.backward_began is None
        is_plain = tensors[0].layout is torch.strided
        if name in _FILLED and is_plain:
            return [builder.full(results[0], _filler(op, arguments))]
        if name in ("clone", "_to_copy", "copy", "fill") and is_plain:
            source = arguments[name in ("copy", "fill")]
            if not isinstance(source, AtenValue):
                return [builder.full(results[0], source)]
            value = builder.expand(builder.convert(source, results[0]), results[0].shape)
            return [builder.detach(value) if is_detached else value]
        builder.emit(op, arguments, *results).is_detached = is_detached
        results[0].is_known |= name in _ASSERTIONS
        return results

    def _is_view(self, op: Operator, arguments: list[Any], encoded: list[Any], results: list[Tensor]) -> bool:
        """Bind the result of an operator that is not among `KNOWN_VIEWS`, if it proves to be one."""
        if op.name in _FILLED or not any(map(self._memory_under, results)):
            return False
        base, result = arguments[0], results[0]
        is_simple = len(results) == 1 and isinstance(base, Tensor)
        if not is_simple or self._memory_under(base) is not self._memory_under(result):
            self.refuse(f"`{op.run}`, whose results share memory in an unknown way", "call it outside")
            return False
        if op.name == "as_strided":
            op, encoded = STRIDED, [base, *arguments[1:3], result.storage_offset() - base.storage_offset()]
            last = sum((n - 1) * stride for n, stride in zip(result.shape, result.stride(), strict=True))
            if not (base.is_contiguous() and 0 <= encoded[3] < base.numel() - last):
                self.refuse("as_strided beyond a tensor, or of one that is not contiguous", "use unfold")
        rest = tuple(tuple(x) if isinstance(x, list) else x for x in encoded[1:])
        view = ViewOp(op, rest, tuple(result.shape), result.dtype)
        self.bind(result, self._base_of_view(base).viewed(self.builder, view))
        return True

    def _check(self, op: Operator, arguments: list[Any], encoded: list[Any], result: Any) -> None:
        """Refuse an operator by which Python learns what a tensor holds."""
        tags = op.run.tags
        if torch.Tag.data_dependent_output in tags:
            if any(arguments[0] is index for index in self.indices):
                self._index = encoded[0]
            elif not (self.allows_items or self._are_known(arguments)):
                self.refuse("a branch on a tensor's value, or a number that is read from one", USE_WHERE)
        elif torch.Tag.dynamic_output_shape in tags or op.name == "_pack_padded_sequence":
            masks = [x for x in tensors_in(arguments[1:]) if x.dtype in (torch.bool, torch.uint8)]
            sources = {"index": masks, "_pack_padded_sequence": arguments[1:]}.get(op.name, arguments)
            if not (self.allows_items or self._are_known(sources)):
                self.refuse(
                    f"`{op.name}`, whose shape depends on a tensor's values",
                    "keep the shape, and mask with torch.where; or do this outside the compiled function",
                )
        elif op.run.namespace != "aten" and not _holds_only_tensors(result):
            self.refuse(f"`{op.run}`, which returns more than tensors", "call it outside")

    def _are_known(self, arguments: Any) -> bool:
        return all(self.read(x).is_known for x in tensors_in(arguments))

    def _draw(self, op: Operator, arguments: list[Any]) -> Any:
        if any(isinstance(x, torch.Generator) for x in arguments):
            self.refuse("a draw from a torch.Generator", "use the default generator, or pass the numbers in")
        self.check_random_state()
        result = op.call(arguments)
        self.random_state = self.random_state and random_state()
        return result

    def check_random_state(self) -> None:
        if self.random_state and not all(map(torch.equal, self.random_state, random_state())):
            self.refuse("code that seeds PyTorch's generator", "seed it before the call")


def _filler(op: Operator, arguments: Sequence[Any]) -> Any:
    names = [parameter.name for parameter in op.parameters]
    return arguments[names.index(given)] if isinstance(given := _FILLED[op.name], str) else given


@functools.cache
def _is_composite(overload: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), _COMPOSITE))


def _holds_only_tensors(x: Any) -> bool:
    return all(map(_holds_only_tensors, x)) if isinstance(x, list | tuple) else isinstance(x, Tensor | None)
