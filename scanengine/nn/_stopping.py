"""Early stopping, and the weights of the best epoch."""

from __future__ import annotations

import math

from scanengine.nn._arguments import count, non_negative
from scanengine.nn._files import Checkpoint
from scanengine.nn._history import History
from scanengine.nn._module import Module
from scanengine.nn._safetensors import Arrays

_EPOCH_KEY = "best_epoch"


class EarlyStopping:
    """Follows the validation loss, or else the training loss. Without a `patience` it never stops.

    A run that is saved keeps its best weights even so, since it may be resumed with a `patience`.
    """

    def __init__(self, patience: int | None, min_delta: float, *, is_saved: bool) -> None:
        self._patience = None if patience is None else count("patience", patience)
        self._min_delta = non_negative("min_delta", min_delta)
        self.keeps_weights = is_saved or patience is not None
        self._weights: Arrays = {}
        self._epoch = 0
        """That of the weights, or 0 if there are none."""

    def _best_epoch(self, history: History) -> int:
        """The last epoch that improved on the best before it by more than `min_delta`, or else 0."""
        best, least = 0, math.inf
        for epoch, loss in enumerate(history._watched, 1):
            if loss < least - self._min_delta:
                best, least = epoch, loss
        return best

    def observe(self, history: History, model: Module) -> None:
        if self.keeps_weights and self._best_epoch(history) == history.epochs:
            self._weights, self._epoch = model.state_dict(), history.epochs

    def is_due(self, history: History) -> bool:
        return self._patience is not None and history.epochs - self._best_epoch(history) >= self._patience

    def finish(self, model: Module) -> int | None:
        """With a `patience`, give the model the best weights, and return their epoch."""
        if self._patience is None or not self._epoch:
            return None
        model.load_state_dict(self._weights)
        return self._epoch

    def added_to(self, checkpoint: Checkpoint, history: History) -> Checkpoint:
        is_needed = self._patience is not None or self._epoch != history.epochs
        run = checkpoint.run | {_EPOCH_KEY: self._epoch}
        return checkpoint._replace(best=self._weights if is_needed else {}, run=run)

    def resume(self, saved: Checkpoint, history: History) -> None:
        """Take up the best weights of `saved`, or raise a ValueError if they are needed and lost."""
        best = self._best_epoch(history)
        # The first files of format 1 do not name the epoch, and have such weights only with a patience.
        held = saved.run.get(_EPOCH_KEY, best if saved.best else 0)
        if best == history.epochs or (best and not saved.model):
            self._weights, self._epoch = saved.model, best
        elif saved.best and (held == best or self._patience is None):
            self._weights, self._epoch = saved.best, held
        elif best and self._patience is not None:
            raise ValueError(
                f"cannot resume with patience and min_delta={self._min_delta}: the best epoch would be "
                f"{best}, whose weights the checkpoint does not hold; use the options of the saved run"
            )
