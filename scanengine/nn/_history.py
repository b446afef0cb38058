"""`History`: the figures of each epoch, as a mapping, a table and a plot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

_VALIDATION = "val_"


class History(dict[str, list[float]]):
    """One number for each epoch under ``loss``, each metric's name, their ``val_`` forms and ``seconds``.

    >>> history = History(loss=[0.5, 0.25], val_loss=[0.4, 0.45])
    >>> print(history)
    epoch       loss   val_loss
        1        0.5        0.4
        2       0.25       0.45
    >>> history.epochs, history.best_epoch
    (2, 1)
    """

    @property
    def epochs(self) -> int:
        return len(self.get("loss", ()))

    @property
    def best_epoch(self) -> int | None:
        """From 1: the first with the least validation loss, or training loss if there is none."""
        numbered = ((loss, epoch) for epoch, loss in enumerate(self._watched, 1) if not math.isnan(loss))
        return min(numbered, default=(0, None))[1]

    @property
    def _watched(self) -> list[float]:
        return self.get("val_loss", self.get("loss", []))

    def plot(self, path: Any = None) -> Any:
        """A matplotlib figure with a panel for the loss and for each metric. With `path` it is also saved."""
        try:
            from matplotlib import pyplot, ticker
        except ImportError as error:
            raise ImportError("plotting needs matplotlib: pip install matplotlib") from error
        names = [name for name in self if name != "seconds" and not name.startswith(_VALIDATION)] or ["loss"]
        size = (4.5 * len(names), 3.2)
        figure, panels = pyplot.subplots(1, len(names), figsize=size, squeeze=False, layout="constrained")
        for name, panel in zip(names, panels[0], strict=True):
            for label, key in (("training", name), ("validation", _VALIDATION + name)):
                if key in self:
                    panel.plot(range(1, self.epochs + 1), self[key], marker=".", label=label)
            panel.set(xlabel="epoch", ylabel=name)
            panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
            panel.legend()
        if path is not None:
            figure.savefig(path)
            pyplot.close(figure)
        return figure

    def __str__(self) -> str:
        return "\n".join([self._heading(), *map(self._row, range(1, self.epochs + 1))])

    def _add(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self.setdefault(name, []).append(value)

    def _heading(self) -> str:
        return self._line("epoch", self)

    def _row(self, epoch: int) -> str:
        return self._line(str(epoch), (f"{values[epoch - 1]:.4g}" for values in self.values()))

    def _line(self, first: str, cells: Iterable[str]) -> str:
        padded = (cell.rjust(max(len(name), 9)) for name, cell in zip(self, cells, strict=True))
        return "  ".join([first.rjust(5), *padded])
