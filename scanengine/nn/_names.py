"""Matching the names of saved tensors to those of a module's variables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import scanengine as se

_WRAPPERS = ("module", "_orig_mod")
"""The attributes in which PyTorch's ``DataParallel`` and ``compile`` keep the module that they wrap."""


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Matching(NamedTuple):
    sources: dict[se.SharedVariable, list[str]]
    """The saved names of each variable that has any. A tied weight may have several."""
    unmatched: UnmatchedKeys

    def faults(self) -> list[str]:
        missing, unexpected = self.unmatched
        return [f"{x!r} is missing" for x in missing] + [f"{x!r} is unexpected" for x in unexpected]


def match_names(variables: Mapping[str, se.SharedVariable], saved: Collection[str]) -> Matching:
    """A variable that has several names needs only one of them."""
    best = max(_readings(variables, saved), key=lambda reading: len(variables.keys() & reading.values()))
    sources: dict[se.SharedVariable, list[str]] = {}
    for name in saved:
        if best[name] in variables:
            sources.setdefault(variables[best[name]], []).append(name)
    missing = [name for name, variable in variables.items() if variable not in sources]
    return Matching(sources, UnmatchedKeys(missing, [name for name in saved if best[name] not in variables]))


def _readings(wanted: Collection[str], saved: Collection[str]) -> Iterator[dict[str, str]]:
    """Ways to read the saved names: as they are, without each outer wrapper, and without any wrapper."""
    reading = {name: name for name in saved}
    yield reading
    if not all(isinstance(name, str) for name in saved):
        return
    while reading and any(all(x.startswith(f"{each}.") for x in reading.values()) for each in _WRAPPERS):
        reading = {name: rest.partition(".")[2] for name, rest in reading.items()}
        yield reading
    bare = {name: _unwrapped(name) for name in saved}
    by_bare = {_unwrapped(name): name for name in wanted}
    if len(by_bare) == len(wanted) and len({*bare.values()}) == len(saved):
        yield {name: by_bare.get(bare[name], name) for name in saved}


def _unwrapped(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), last])


def cure_for(variables: Mapping[str, se.SharedVariable], state: Mapping[str, Any]) -> str:
    """A sentence on where in `state` the missing weights seem to be, or an empty string."""
    missing = match_names(variables, state).unmatched.missing_keys
    for key, inner in state.items():
        if missing and isinstance(inner, Mapping) and match_names(variables, inner).sources:
            return f". The weights are under the key {key!r}: use module.load_state_dict(state[{key!r}])"
    wanted = set(missing)
    prefixes = Counter(
        name[: at + 1]
        for name in map(str, state.keys() - variables.keys())
        for at, letter in enumerate(name)
        if letter in "./" and name[at + 1 :] in wanted
    )
    for prefix, found in prefixes.most_common(1):
        if 2 * found > len(missing):
            return (
                f". The weights' names start with {prefix!r}: use module.load_state_dict("
                f"{{k.removeprefix({prefix!r}): v for k, v in state.items() if k.startswith({prefix!r})}})"
            )
    return ""
