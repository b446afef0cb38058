"""What the pickle format is written in: tagged fields, and a codec for each kind of content.

``runtime/pickling`` writes and reads the files.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from scanengine.graph import sizes as algebra
from scanengine.graph.dtypes import named
from scanengine.graph.sizes import Size

Fields = dict[str, Any]
Refer = Callable[[Any], Any]
"""Gives what stands in a pickle for an object that has a record of its own."""

_REQUIRED: Any = object()


class Codec(Protocol):
    def write(self, content: Any, refer: Refer, /) -> Any:
        """`content` as plain data."""

    def read(self, saved: Any, /) -> Any:
        """The content again. The records that `saved` refers to have been loaded in their places."""


@dataclass(frozen=True)
class Converted:
    """A codec that is a pair of functions."""

    write: Callable[[Any, Refer], Any]
    read: Callable[[Any], Any] = lambda saved: saved


def optional(codec: Codec) -> Codec:
    return Converted(
        lambda content, refer: None if content is None else codec.write(content, refer),
        lambda saved: None if saved is None else codec.read(saved),
    )


def tuple_of(codec: Codec) -> Codec:
    return Converted(
        lambda contents, refer: [codec.write(each, refer) for each in contents],
        lambda saved: tuple(map(codec.read, saved)),
    )


def _write_size(size: Size, refer: Refer) -> Any:
    return size if isinstance(size, int) else [(k, *map(refer, atoms)) for atoms, k in size.terms]


def _read_size(saved: Any) -> Size:
    return saved if isinstance(saved, int) else algebra.total(map(algebra.product, saved))


PLAIN = Converted(lambda content, refer: content)
"""Numbers, strings, None, NumPy arrays, and tuples of those."""
RECORD = Converted(lambda subject, refer: refer(subject))
DTYPE = Converted(lambda dtype, refer: dtype.name, named)
SIZE = Converted(_write_size, _read_size)
SIZES = tuple_of(SIZE)
VALUE = Converted(lambda x, refer: (refer(x.node), x.index), lambda saved: saved[0].outputs[saved[1]])
VALUES = tuple_of(VALUE)


@dataclass(frozen=True)
class Field:
    keyword: str
    """Its name in the code of today: an argument of `Struct.make`, and by default the attribute saved."""
    codec: Codec = PLAIN
    default: Any = _REQUIRED
    """What a file without this field gets."""
    get: Callable[[Any], Any] | None = None
    """Finds the content, where it is not that attribute."""

    @property
    def is_required(self) -> bool:
        return self.default is _REQUIRED


@dataclass(frozen=True)
class Struct:
    """The codec of a class: a dict by the tags of `fields`."""

    kind: type
    fields: Mapping[str, Field]
    make: Callable[..., Any] | None = None
    """Called with the fields by keyword, if the class itself will not do."""
    unsaved: tuple[str, ...] = ()
    """The attributes that are left out on purpose. A test looks for any other."""

    def write(self, subject: Any, refer: Refer) -> Fields:
        return {
            tag: field.codec.write((field.get or operator.attrgetter(field.keyword))(subject), refer)
            for tag, field in self.fields.items()
        }

    def read(self, saved: Fields) -> Any:
        for tag in saved.keys() - self.fields.keys():
            raise too_new(f"a field {tag!r}")
        contents = {}
        for tag, field in self.fields.items():
            if tag not in saved and field.is_required:
                raise ValueError(f"this pickle is damaged: a {self.kind.__name__} lacks the field {tag!r}")
            contents[field.keyword] = field.codec.read(saved[tag]) if tag in saved else field.default
        return (self.make or self.kind)(**contents)


class SavedAs(NamedTuple):
    """How an op is saved: its tag, and the rest of its `Struct`. Once released, no tag may change."""

    tag: str
    fields: Mapping[str, Field] = {}
    make: Callable[..., Any] | None = None
    unsaved: tuple[str, ...] = ()

    def struct(self, kind: type) -> Struct:
        return Struct(kind, self.fields, self.make, self.unsaved)


def too_new(what: str) -> ValueError:
    return ValueError(f"this pickle has {what}, which this scanengine does not know; upgrade it")
