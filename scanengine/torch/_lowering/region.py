"""A loop and the calls around it, run by the engine as one operator."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from scanengine._frontend import new_lock
from scanengine.torch._ir import AtenValue, Statement, free_values, walk
from scanengine.torch._lowering.lower import lower
from scanengine.torch._lowering.template import SizeFormula, Template
from scanengine.torch._modes import settings
from scanengine.torch._operators import run
from scanengine.torch._program import OperatorProgram
from scanengine.torch._tensors import engine_device

_MAX_TEMPLATES = 256
_programs: OrderedDict[Hashable, list[tuple[list[SizeFormula], OperatorProgram]]] = OrderedDict()
_compiling = new_lock()


def _program_for(template: Template, device: str) -> OperatorProgram:
    with _compiling:
        key = template.key, device, settings()
        known = _programs[key] = _programs.pop(key, [])
        if len(_programs) > _MAX_TEMPLATES:
            _programs.popitem(last=False)
        for guess, program in known:
            if template.fits(guess):
                return program
        guess = template.guess()
        known.append((guess, OperatorProgram(lower(template, guess, device), device, is_dense=False)))
        return known[-1][1]


def device_of(statements: Sequence[Statement]) -> torch.device:
    """A loop on a GPU may hold scalars of the CPU's."""
    devices = {x.device for statement in walk(statements) for x in statement.results}
    engine_device(on_gpus := [device for device in devices if device.type != "cpu"])
    return on_gpus[0] if on_gpus else torch.device("cpu")


def _anchor_of(length: int) -> Tensor:
    """An array of no elements, whose shape tells the program the length of its loop."""
    with torch.inference_mode(False):
        return torch.empty((length, 0), dtype=torch.bool, device="cpu")


class CompiledRegion:
    def __init__(self, statements: Sequence[Statement], results: Sequence[AtenValue]) -> None:
        self.statements, self.results = statements, tuple(results)
        self.operands = tuple(free_values(statements, results))
        self.template = template = Template(statements, self.operands, results)
        self._device = device_of(statements)
        self._has_other_devices = any(x.device != self._device for x in (*self.operands, *results))
        numbers = [*template.tables, np.array(template.reals)] if template.reals else template.tables
        with torch.inference_mode(False):
            self._numbers = [torch.from_numpy(np.ascontiguousarray(x)).to(self._device) for x in numbers]
        self._anchor = _anchor_of(template.length)

    def lower(self) -> None:
        """Find or make the program, whose code is generated at its first run."""
        self._program = _program_for(self.template, engine_device([self._device]))

    def run(self, operands: Sequence[Tensor], length: int | None = None) -> Sequence[Tensor]:
        """`length` overrides the recorded one, for a loop that takes all its sequences from `operands`."""
        seed = [torch.randint(2**62, (), device="cpu")] if self.template.draws else []
        anchor = self._anchor
        if length is not None and length != anchor.shape[0]:
            anchor = self._anchor = _anchor_of(length)
        arguments = [x.to(self._device) for x in operands] if self._has_other_devices else operands
        results = run(self._program.name, [*arguments, *self._numbers, *seed, anchor])
        if self._has_other_devices:
            return [y.to(value.device) for y, value in zip(results, self.results, strict=True)]
        return results
