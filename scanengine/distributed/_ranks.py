"""Joining the other ranks, and passing Python objects among them."""

from __future__ import annotations

import functools
import operator
import os
import warnings
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np

from scanengine import _world
from scanengine._config import config

_Item = TypeVar("_Item")

_LAUNCHED = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
"""Where Open MPI, MPICH with its relatives, and srun say how many processes they started."""
_is_initialised = False


def _launched() -> int:
    counts = (os.environ.get(name, "") for name in _LAUNCHED)
    return next((int(count) for count in counts if count.isdecimal()), 1)


def init(comm: Any = None) -> None:
    """Join the other processes of this ``mpirun``. Call it before making optimisers and functions.

    From then on ``"cuda"`` is the GPU of this `local_rank`, ranks that share cores divide them, and an
    error that nothing catches ends every rank. Calling it again does nothing.

    Parameters
    ----------
    comm
        An mpi4py communicator, by default ``COMM_WORLD``. With ``COMM_SELF`` each process trains alone.

    Raises
    ------
    RuntimeError
        If several processes were started, and MPI cannot join them.
    """
    global _is_initialised
    if _is_initialised:
        if comm is not None:
            raise RuntimeError("init has been called already, and its communicator cannot be changed")
        return
    if comm is None:
        comm = _every_process()
    elif not hasattr(comm, "Split_type"):
        raise TypeError(f"init takes an mpi4py communicator, not {comm!r}")
    if comm is not None and comm.size > 1:
        from scanengine.distributed._mpi import MpiWorld  # importing it starts MPI

        _world.current = world = MpiWorld(comm)
        config.threads = config.threads or world.cores
    _is_initialised = True


def _every_process() -> Any:
    """None if this process runs alone, and has no MPI."""
    launched = _launched()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if launched == 1:
            return None
        raise RuntimeError(
            f"this is one of {launched} processes, but mpi4py cannot be loaded ({error}); "
            "install scanengine with its `mpi` extra"
        ) from None
    if launched > 1 and MPI.COMM_WORLD.size == 1:
        raise RuntimeError(
            f"{launched} processes were started, but {MPI.get_vendor()[0]} sees only this one; "
            "use the mpirun of the MPI that mpi4py loads"
        )
    return MPI.COMM_WORLD


def world() -> _world.World:
    if not _is_initialised:
        _warn_if_launched()
    return _world.current


@functools.cache
def _warn_if_launched() -> None:
    if (launched := _launched()) > 1:
        warnings.warn(
            f"this is one of {launched} processes, and each works alone; to train together, call "
            "se.distributed.init() first, and to keep them apart, se.distributed.init(MPI.COMM_SELF)",
            RuntimeWarning,
            stacklevel=4,
        )


def rank() -> int:
    """This process's number, from 0."""
    return world().rank


def size() -> int:
    """How many ranks there are."""
    return world().size


def local_rank() -> int:
    """This process's number among the ranks on its machine."""
    return world().local_rank


def shard(x: Any, axis: int = 0) -> Any:
    """This rank's stretch of an array along `axis`, or of a list. The first ranks may get one more."""
    if isinstance(x, list | tuple | range) and axis == 0:
        return x[_stretch(len(x))]
    array = x if hasattr(x, "shape") else np.asarray(x)
    axis = np.lib.array_utils.normalize_axis_index(axis, len(array.shape))
    return array[(*[slice(None)] * axis, _stretch(array.shape[axis]))]


def _stretch(length: Any) -> slice:
    return slice(-(-length * rank() // size()), -(-length * (rank() + 1) // size()))


def broadcast(item: _Item, root: int = 0) -> _Item:
    """The `item` of rank `root`, on every rank. It may be anything that pickles."""
    with together():
        if not 0 <= operator.index(root) < size():
            raise ValueError(f"there is no rank {root}: the last is {size() - 1}")
        found: _Item = world().broadcast(item, root)
    return found


def gather(item: _Item) -> list[_Item]:
    """The `item` of each rank, in their order, on every rank. It may be anything that pickles."""
    return world().gather(item)


def together() -> AbstractContextManager[None]:
    """A ``with`` block that ends alike on every rank: an error on one is raised on all.

    A function that sums over ranks is such a block already, and so is ``nn.fit``.
    """
    return world().together()
