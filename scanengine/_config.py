"""The settings behind ``se.config`` and ``SCANENGINE_FLAGS``."""

from __future__ import annotations

import operator
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import platformdirs

from scanengine._startup import refuse, require_executor

_Parser = Callable[[Any], Any]


def _one_of(*choices: str) -> _Parser:
    def parse(value: Any) -> str:
        text = getattr(value, "__name__", str(value))  # also takes np.float32, a dtype and None
        if text not in choices:
            raise ValueError(", ".join(map(repr, choices)))
        return text

    return parse


def _flag(value: Any) -> bool:
    text = str(value).lower()
    if text not in ("true", "false", "1", "0"):
        raise ValueError("True, False")
    return text in ("true", "1")


def _device(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"auto|cpu|reference|cuda(:[0-9]+)?", value)):
        raise ValueError("'auto', 'cpu', 'cuda', 'cuda:N', 'reference'")
    return value


def _threads(value: Any) -> int:
    try:
        count = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        count = -1
    if count < 0:
        raise ValueError("a positive integer, or 0 for every core that this process may use")
    return count


def _folder(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("the path of a folder")
    return os.path.abspath(os.path.expanduser(value))


def _optional_folder(value: Any) -> str | None:
    try:
        return None if value is None or value == "None" else _folder(value)
    except ValueError as choices:
        raise ValueError(f"{choices}, or None") from None


def spare_cache() -> str:
    """The user's folder among the temporary files."""
    return os.path.join(tempfile.gettempdir(), f"scanengine-{os.geteuid()}")


def _default_cache() -> str:
    """A container's user may have no home. By its version, platformdirs then raises or leaves the ``~``."""
    with suppress(RuntimeError):
        if os.path.isabs(folder := platformdirs.user_cache_dir("scanengine")):
            return folder
    return spare_cache()


_SETTINGS: dict[str, tuple[_Parser, Any]] = {
    "floatX": (_one_of("bfloat16", "float16", "float32", "float64"), "float32"),
    "device": (_device, "auto"),
    "threads": (_threads, 0),
    "cache_dir": (_folder, _default_cache()),
    "exception_verbosity": (_one_of("low", "high"), "low"),
    "optimizer": (_one_of("fast_run", "fast_compile", "None"), "fast_run"),
    "check_finite": (_flag, False),
    "strict_dims": (_flag, False),
    "profile": (_flag, False),
    "dump_dir": (_optional_folder, None),
}
PATHS = ("cache_dir", "dump_dir")
"""They belong to this machine, so a pickle leaves them out."""


class UnknownSettingError(AttributeError, ValueError):
    """A name that is not a setting, met as an attribute or in ``SCANENGINE_FLAGS``."""

    def __init__(self, name: str) -> None:
        super().__init__(f"there is no setting {name!r}; the choices are {', '.join(_SETTINGS)}")


def parse_setting(name: str, value: Any) -> Any:
    """Return `value` in the setting's own type, or raise an error that lists the choices."""
    if name not in _SETTINGS:
        raise UnknownSettingError(name)
    try:
        return _SETTINGS[name][0](value)
    except ValueError as choices:
        raise ValueError(f"{name} cannot be {value!r}; the choices are {choices}") from None


class Config:
    """Process-wide settings. A function keeps those that held when it was made.

    Examples
    --------
    >>> with se.config.change(floatX="float64"):
    ...     print(T.vector("x").dtype)
    float64
    """

    floatX: str
    device: str
    threads: int
    cache_dir: str
    exception_verbosity: str
    optimizer: str
    check_finite: bool
    strict_dims: bool
    profile: bool
    dump_dir: str | None

    def __init__(self, values: Mapping[str, Any]) -> None:
        defaults = {name: default for name, (_, default) in _SETTINGS.items()}
        for name, value in (defaults | dict(values)).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = parse_setting(name, value)

    def __getattr__(self, name: str) -> Any:
        raise UnknownSettingError(name)

    def __repr__(self) -> str:
        return "\n".join(f"{name} = {value!r}" for name, value in vars(self).items())

    @contextmanager
    def change(self, **settings: Any) -> Iterator[None]:
        """Apply `settings` for the length of a ``with`` block."""
        parsed = {name: parse_setting(name, value) for name, value in settings.items()}
        before = {name: vars(self)[name] for name in parsed}
        vars(self).update(parsed)
        try:
            yield
        finally:
            vars(self).update(before)


def _from_flags(flags: str) -> Config:
    values = {}
    try:
        for item in filter(None, map(str.strip, flags.split(","))):
            name, equals, value = item.partition("=")
            if not equals:
                raise ValueError(f"expected name=value, but got {item!r}")
            values[name.strip()] = value.strip()
        return Config(values)
    except ValueError as error:
        refuse(ValueError(f"SCANENGINE_FLAGS: {error}"))


require_executor()  # here, because this is the first module that the package imports
config = _from_flags(os.environ.get("SCANENGINE_FLAGS", ""))
