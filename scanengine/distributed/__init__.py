"""Data-parallel training over MPI. After `init`, ``nn.fit`` and the optimisers average their gradients.

Each process of an ``mpirun`` is a *rank*. Every rank must make the calls that involve the others,
in the same order. A process that runs alone is rank 0 of 1, and needs no MPI.
"""

from scanengine.distributed._joined import joined
from scanengine.distributed._means import weight_of
from scanengine.distributed._ranks import broadcast, gather, init, local_rank, rank, shard, size, together
from scanengine.distributed._sums import all_sum, average

__all__ = [
    "all_sum",
    "average",
    "broadcast",
    "gather",
    "init",
    "joined",
    "local_rank",
    "rank",
    "shard",
    "size",
    "together",
    "weight_of",
]
