"""Copying named tensors out of shared variables, and into them."""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import scanengine as se
from scanengine.nn._arguments import is_float
from scanengine.nn._names import Matching, UnmatchedKeys, cure_for, match_names

Variables = Mapping[str, se.SharedVariable]


def read_state(variables: Variables) -> dict[str, NDArray[Any]]:
    return {name: variable.get_value() for name, variable in variables.items()}


def write_state(
    owner: object, variables: Variables, state: Mapping[str, Any], *, strict: bool
) -> UnmatchedKeys:
    """Check every tensor of `state`, and only then set any variable."""
    values, unmatched = checked_state(type(owner).__name__, variables, state, strict=strict)
    set_all(values)
    return unmatched


def set_all(values: Mapping[se.SharedVariable, NDArray[Any]]) -> None:
    for variable, array in values.items():
        variable.set_value(array, borrow=True)


def declared_shape(variable: se.SharedVariable) -> tuple[int | None, ...]:
    """With None for each dim that is free to change."""

    def known(size: Any) -> int | None:
        try:
            return operator.index(size)
        except TypeError:
            return None

    return tuple(map(known, variable.shape))


def check_names(owner: str, variables: Variables, names: Collection[str]) -> None:
    """Raise what a strict load would say of the names alone."""
    _refuse(owner, match_names(variables, names).faults(), variables, dict.fromkeys(names))


def checked_state(
    owner: str, variables: Variables, state: Mapping[str, Any], *, strict: bool
) -> tuple[dict[se.SharedVariable, NDArray[Any]], UnmatchedKeys]:
    """A new value for each variable that `state` names, or a ValueError that lists every fault."""
    if not isinstance(state, Mapping):
        raise TypeError(f"a state is a mapping from names to arrays, not {type(state).__name__}")
    matching = match_names(variables, state)
    arrays, faults = _converted(matching, state)
    _refuse(owner, matching.faults() + faults if strict else faults, variables, state)
    if variables and not arrays:
        warnings.warn(
            f"nothing was loaded into {owner}: its names, such as {next(iter(variables))!r}, are not among "
            f"those given, which begin with {[*state][:3]}{cure_for(variables, state)}",
            stacklevel=4,
        )
    return arrays, matching.unmatched


def _refuse(owner: str, faults: list[str], variables: Variables, state: Mapping[str, Any]) -> None:
    if faults:
        raise ValueError(f"nothing was loaded into {owner}: {'; '.join(faults)}{cure_for(variables, state)}")


def _converted(
    matching: Matching, state: Mapping[str, Any]
) -> tuple[dict[se.SharedVariable, NDArray[Any]], list[str]]:
    """The tensors that fit their variables, and what is wrong with the others."""
    arrays: dict[se.SharedVariable, NDArray[Any]] = {}
    faults = []
    for variable, names in matching.sources.items():
        for name in names:
            try:
                array = _fitted(variable, _as_array(state[name]))
            except ValueError as fault:
                faults.append(f"{name!r} {fault}")
                continue
            first = arrays.setdefault(variable, array)
            if first is not array and not np.array_equal(first, array, equal_nan=True):
                faults.append(f"{name!r} differs from {names[0]!r}, to which it is tied; leave one out")
    return arrays, faults


def _as_array(given: Any) -> NDArray[Any]:
    """In a dtype of NumPy's own. Every narrower float, such as bfloat16, is exactly a float32."""
    if isinstance(given, np.ma.MaskedArray) and given.mask.any():
        raise ValueError("has masked values")
    try:
        if hasattr(given, "detach"):  # PyTorch's
            is_narrow = given.is_floating_point() and given.element_size() < 4
            given = (given.float() if is_narrow else given).detach().cpu()
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise ValueError(f"is not an array ({error})") from None
    return array.astype("float32") if array.dtype.name.startswith(("bfloat", "float8")) else array


def _fitted(variable: se.SharedVariable, array: NDArray[Any]) -> NDArray[Any]:
    """A copy of `array` that `variable` can take."""
    old = variable.get_value(borrow=True)
    if not np.can_cast(array.dtype, "float64" if is_float(old) else old.dtype, "same_kind"):
        raise ValueError(f"holds {array.dtype}, but must hold {old.dtype}")
    with np.errstate(over="ignore"):
        new = array.astype(old.dtype)
    if not np.can_cast(array.dtype, old.dtype):
        is_lost = np.isinf(new) & np.isfinite(array) if is_float(old) else new != array
        if is_lost.any():
            raise ValueError(f"holds {array[is_lost][0]}, which does not fit {old.dtype}")
    if new.shape != old.shape:
        try:
            copy.deepcopy(variable).set_value(new, borrow=True)
        except se.ShapeError:
            raise ValueError(f"has the shape {new.shape}, but must have {declared_shape(variable)}") from None
    return new
