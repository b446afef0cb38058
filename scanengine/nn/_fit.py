"""`fit`: the training loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from scanengine import distributed
from scanengine.nn._arguments import count, fraction
from scanengine.nn._atomic import File, check_writable
from scanengine.nn._epochs import check_validation, portions, run_epoch, split
from scanengine.nn._files import Checkpoint, read_checkpoint, restore, snapshot, write_checkpoint
from scanengine.nn._history import History
from scanengine.nn._lists import Given
from scanengine.nn._module import Module
from scanengine.nn._random import new_seed
from scanengine.nn._ranks import demand_agreement
from scanengine.nn._stopping import EarlyStopping
from scanengine.nn._trainer import Measure, Optimize, Trainer


def fit(
    model: Module,
    x: Any,
    y: Any,
    *,
    loss: Measure,
    optimizer: Optimize,
    epochs: int,
    batch_size: int = 128,
    lengths: Any = None,
    batch_axis: int | tuple[int, int] = 0,
    shuffle: bool = True,
    validation_split: float = 0.0,
    validation_data: tuple[Any, ...] | None = None,
    metrics: Mapping[str, Measure] | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    checkpoint: File | None = None,
    resume: bool = False,
    callback: Callable[[History], object] | None = None,
    seed: int | None = None,
    device: str | None = None,
    verbose: bool = True,
) -> History:
    """Train `model` so that ``loss(model(x), y)`` falls, and return the figures of each epoch.

    After ``se.distributed.init()`` the ranks share each batch, and get the weights that one process
    would. They may all be given the same samples, or each a shard of its own.

    Parameters
    ----------
    x
        An array, a list with one array for each sequence, or a tuple of these for several arguments.
    y
        An array. Or, for sequences, a list with a target for each of their steps: `loss` then gets
        only the real steps, as rows.
    optimizer
        ``(loss, params) -> updates``.
    lengths
        Those of a padded `x`. With these, or with a list, the call is ``model(x, lengths=...)``.
    batch_axis
        Where the samples lie in the arrays and in a batch: 0, 1 for time-major, or a pair for `x` and `y`.
    validation_split, validation_data
        The share of samples to hold out at random, or ``(x, y)`` or ``(x, y, lengths)``.
    metrics
        More functions like `loss` to report, by name.
    patience, min_delta
        Stop after so many epochs in which the validation loss, or else the training loss, has
        not fallen by more than `min_delta`. The model ends with the weights of the best epoch.
    checkpoint, resume
        A file to write after each epoch. With `resume`, go on from it if it exists, exactly as
        if the run had not stopped. `epochs` includes those already done.
    callback
        Called with the history after each epoch, for instance to lower a shared learning rate.
    seed
        Of the split, the shuffling and the dropout. By default it follows from `manual_seed`.

    Examples
    --------
    >>> from scanengine.nn import Linear, mse_loss, optim
    >>> x = np.linspace(-1, 1, 64, dtype="float32")[:, None]
    >>> descend = lambda loss, params: optim.sgd(loss, params, lr=0.5)
    >>> history = fit(Linear(1, 1), x, 3 * x, loss=mse_loss, optimizer=descend, epochs=30, verbose=False)
    >>> history["loss"][-1] < 1e-6
    True
    """
    with distributed.together():
        epochs, batch_size = count("epochs", epochs, at_least=0), count("batch_size", batch_size)
        measures = _measures(loss, metrics)
        stopping = EarlyStopping(patience, min_delta, is_saved=checkpoint is not None)
        _check_roles(model, callback, stopping)
        data, held_out = portions(model, Given.of(x, y, lengths), validation_data, batch_axis)
        settings = {
            "samples": len(data),
            "batch_size": batch_size,
            "shuffle": bool(shuffle),
            "validation_split": fraction("validation_split", validation_split),
            "validation_data": validation_data is not None,
            "metrics": list(measures)[1:],
            **({} if seed is None else {"seed": count("seed", seed, at_least=0)}),
        }
        demand_agreement(
            "what fit was given", settings | {"epochs": epochs, "patience": patience, "min_delta": min_delta}
        )
        is_first_rank = distributed.rank() == 0  # which alone prints, and touches the file
        saved = distributed.broadcast(_saved_run(checkpoint, resume, settings) if is_first_rank else None)
        run: dict[str, Any] = (
            saved.run if saved else {"seed": distributed.broadcast(new_seed()), "history": {}, **settings}
        )
        training, validation = split(data, validation_split, held_out, run["seed"])
        trainer = Trainer(model, data, measures, optimizer, device)
        history = run["history"] = History(run["history"])
        first, verbose = history.epochs + 1, verbose and is_first_rank
        if saved:
            stopping.resume(saved, history)
            restore(saved, model, trainer.updates, strict=True)
        if validation and first <= epochs:
            check_validation(
                trainer, validation, batch_size, "checking the validation data" if verbose else None
            )

        while (epoch := history.epochs + 1) <= epochs and not stopping.is_due(history):
            random = np.random.default_rng([run["seed"], epoch])
            trainer.seed(random)
            order = training._replace(samples=random.permutation(training.samples)) if shuffle else training
            title = f"epoch {epoch}/{epochs}" if verbose else None
            history._add(run_epoch(trainer, order, validation, batch_size, title))
            stopping.observe(history, model)
            if checkpoint is not None and is_first_rank:
                state = snapshot(model, trainer.updates)._replace(run=run)
                write_checkpoint(checkpoint, stopping.added_to(state, history))
            if verbose:
                print(history if epoch == first else history._row(epoch), flush=True)
            if callback is not None:
                callback(history)

    if (kept := stopping.finish(model)) and verbose:
        print(f"kept the weights of epoch {kept}")
    return history


def _check_roles(model: Module, callback: Any, stopping: EarlyStopping) -> None:
    """Refuse now what would otherwise fail at the end of the first epoch."""
    if not isinstance(model, Module):
        raise TypeError(f"the model must be an instance of nn.Module, not {model!r}")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback is one function of the history, not {callback!r}")
    if stopping.keeps_weights:
        model._variables()  # which must have different names


def _measures(loss: Measure, metrics: Mapping[str, Measure] | None) -> dict[str, Measure]:
    for name in metrics or {}:
        if name in ("loss", "seconds") or name.startswith("val_"):
            raise ValueError(f"a metric cannot be named {name!r}, which the history has a use for")
    return {"loss": loss, **(metrics or {})}


def _saved_run(path: File | None, resume: bool, settings: Mapping[str, Any]) -> Checkpoint | None:
    if path is None:
        if resume:
            raise ValueError("resume needs a checkpoint to go on from")
        return None
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"the checkpoint's folder, {Path(path).parent}, does not exist")
    check_writable(path)
    if not (resume and Path(path).exists()):
        return None
    saved = read_checkpoint(path)
    if not saved.run:
        raise ValueError(f"cannot resume from {path}: it holds weights and no run; use nn.load for those")
    for name, value in settings.items():
        if saved.run[name] != value:
            raise ValueError(f"cannot resume from {path}: its run had {name}={saved.run[name]}, not {value}")
    return saved
