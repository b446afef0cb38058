"""Sizes, shapes and tables, as people read them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from scanengine.graph.sizes import Atom, Formula, Size, spell

_MAX_FORMULA_DEPTH = 2


def spell_size(size: Size, name: Callable[[Atom], str], depth: int = _MAX_FORMULA_DEPTH) -> str:
    """`size` as arithmetic over the `name` of each leaf. Formulas nested beyond `depth` are elided."""

    def spell_atom(atom: Atom) -> str:
        if not isinstance(atom, Formula):
            return name(atom)
        arguments = (spell_size(each, name, depth - 1) for each in atom.arguments) if depth else ["..."]
        return f"{atom.kind}({', '.join(arguments)})"

    return spell(size, spell_atom)


def spell_tuple(items: Iterable[object]) -> str:
    """As Python writes a tuple, without quotes, and with ``?`` for None."""
    words = ["?" if item is None else str(item) for item in items]
    return f"({words[0]},)" if len(words) == 1 else f"({', '.join(words)})"


def titled(kind: str, name: str | None, position: int | None = None) -> str:
    """What a message calls a thing: by its name, or else by its position."""
    return f"{kind} `{name}`" if name else f"a {kind}" if position is None else f"{kind} {position}"


def counted(number: object, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if str(number) == '1' else plural or noun + 's'}"


def listed(words: Sequence[str], most: int = 6) -> str:
    """``a, b and c``, with the middle of a long list left out."""
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def spell_bytes(count: int) -> str:
    """Exactly, and for a large count also roughly."""
    units = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
    power = min((count.bit_length() - 1) // 10, len(units))
    return counted(f"{count:,}", "byte") + (f" ({count / 1024**power:.1f} {units[power - 1]})" * (power > 1))


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Lines with the cells in columns. `alignments` has ``<`` or ``>`` for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
