"""The accelerated model: a copy whose `logp` holds compiled regions."""

from __future__ import annotations

import copy
import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

import pymc as pm
from pymc.model.core import BaseModel
from pymc.util import treedict, treelist
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors, graph_replace

from scanengine.pymc._origins import trace_of
from scanengine.pymc._partition import has_scan, with_regions

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (__file__, pm.__file__))


class Accelerated(BaseModel):
    """What `accelerate` puts in front of a model's own class."""

    _own_data: dict[SharedVariable, SharedVariable]
    """Maps the data and dim lengths of the models that this one was copied from to its own copies."""
    _reported: set[str]
    """The ops without a translation that it has warned of."""

    def logp(self, vars: Any = None, jacobian: bool = True, sum: bool = True) -> Any:  # PyMC's names
        if vars is None:
            vars = [*self.basic_RVs, *self.potentials]
        variables = list(vars) if isinstance(vars, list | tuple) else [vars]
        terms = super().logp(variables, jacobian=jacobian, sum=False)
        found, obstacles = with_regions(
            _replaced(terms, self._own_data),  # a density's Python function may close over the original's
            [trace_of(self.values_to_rvs.get(x, x), or_library=True) for x in variables],
            summed=sum,
            check_bounds=self.check_bounds,
        )
        self._report(obstacles)
        if not sum:
            return found
        [total] = found
        total.name = "__logp" + "_nojac" * (not jacobian) + f"_{self.name}" * bool(self.name)
        return total

    @property
    def unobserved_value_vars(self) -> list[Variable]:
        """What a sampler records. A Deterministic that holds a Scan could cost as much as a whole draw."""
        recorded = super().unobserved_value_vars
        looped = [x for x in recorded if has_scan(x)]
        found, _ = with_regions(looped, [()] * len(looped), summed=False, check_bounds=self.check_bounds)
        compiled = {old: new.copy(name=old.name) for old, new in zip(looped, found, strict=True)}
        return [compiled.get(x, x) for x in recorded]

    def copy(self) -> Accelerated:
        return _copied(self)

    def _report(self, obstacles: Sequence[str]) -> None:
        if new := [name for name in obstacles if name not in self._reported]:
            self._reported.update(new)
            warnings.warn(
                f"scanengine cannot translate {', '.join(new)}. That stays in PyTensor, with any Scan "
                "whose step holds it, and runs at PyTensor's speed",
                skip_file_prefixes=_LIBRARIES,  # type: ignore[call-overload]  # since Python 3.12
                stacklevel=2,
            )


def accelerated(model: BaseModel) -> Accelerated:
    if not isinstance(model, BaseModel):
        raise TypeError(f"accelerate takes a pm.Model, not {model!r}")
    if model.parent is not None:
        raise ValueError(f"the model {model.name!r} is a part of another; accelerate the outermost one")
    result = _copied(model)
    result._reported = set()
    result.logp()  # so that the warning comes now
    return result


@functools.cache
def _accelerated_class(kind: type) -> type[Accelerated]:
    return kind if issubclass(kind, Accelerated) else type(kind.__name__, (Accelerated, kind), {})


def _copied(model: BaseModel) -> Accelerated:
    """`model` with data of its own. A variable that depends on no data is shared with it.

    ``Model.copy`` would reorder the variables, drop the model's options, and refuse initial values.
    """
    named = [*model.named_vars.values(), *model.dim_lengths.values()]
    own = {x: _with_own_value(x) for x in named if isinstance(x, SharedVariable)}
    initial = model.rvs_to_initial_values.values()
    held = [x for x in (*named, *model.rvs_to_values.values(), *initial) if isinstance(x, Variable)]
    copies = dict(zip(held, _replaced(held, own), strict=True))
    for rv in model.observed_RVs:
        copies[rv].tag.observations = copies[model.rvs_to_values[rv]]

    result: Accelerated = object.__new__(_accelerated_class(model.__class__))

    def adopt(x: Any) -> Any:
        """A part of the model's state, with the copies in place of its variables and of itself."""
        match x:
            case Variable():
                return copies.get(x, x)
            case _ if type(x) in (dict, treedict):
                return type(x)({adopt(key): adopt(item) for key, item in x.items()})
            case _ if type(x) in (list, treelist, set):
                return type(x)(map(adopt, x))
            case MethodType() if x.__self__ is model:
                return MethodType(x.__func__, result)
        return x

    result.__setstate__(adopt(model.__getstate__()))
    result._own_data = getattr(result, "_own_data", {}) | own
    return result


def _with_own_value(shared: SharedVariable) -> SharedVariable:
    result = shared.clone()
    result.container = copy.deepcopy(shared.container)
    return result


def _replaced(graphs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    present = {x: replacements[x] for x in ancestors(graphs) if x in replacements}
    return graph_replace(list(graphs), present, strict=False) if present else list(graphs)
