"""What a second rank gains: a training step of the demo's LSTM, on one thread in each process.

    mpirun -n 2 python benchmarks/ranks.py [--batch 64]

Every rank times the whole batch by itself, then its shard by itself, and then its shard together
with the others. They do so at once and in turns, so all three meet the same busy machine.
"""

import argparse
import time
from collections.abc import Callable

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine import nn

STEPS, CHARACTERS = 64, 100


def training_step(batch: int, *, together: bool) -> Callable[[], object]:
    embedding, lstm, head = nn.Embedding(CHARACTERS, 64), nn.LSTM(64, 256), nn.Linear(256, CHARACTERS)
    parameters = nn.Sequential(embedding, lstm, head).parameters()
    text = T.tensor("text", shape=(STEPS + 1, batch), dtype="int64")
    loss = nn.cross_entropy(head(lstm(embedding(text[:-1]))[0]), text[1:], axis=-1)
    gradients = se.grad(loss, parameters)
    gradients = se.distributed.average(gradients, batch) if together else gradients
    updates = [(x, x - 0.1 * gradient) for x, gradient in zip(parameters, gradients, strict=True)]
    step = se.function([text], updates=updates)
    codes = np.random.default_rng(0).integers(CHARACTERS, size=(STEPS + 1, batch))
    return lambda: step(codes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=64, help="that of all ranks together (default: 64)")
    batch = parser.parse_args().batch
    se.config.threads = 1
    se.distributed.init()
    shard = len(se.distributed.shard(range(batch)))
    steps = [training_step(n, together=flag) for n, flag in ((batch, False), (shard, False), (shard, True))]
    times = np.zeros((12, len(steps)))
    for turn, at in np.ndindex(times.shape):
        se.distributed.gather(None)  # start at once
        began = time.perf_counter()
        for _ in range(5):
            steps[at]()
        times[turn, at] = (time.perf_counter() - began) / 5
    whole, apart, together = np.median(times[1:], axis=0) * 1e3
    if se.distributed.rank() == 0:
        print(f"one process {whole:.1f} ms, a shard alone {apart:.1f} ms, together {together:.1f} ms")
        print(f"{se.distributed.size()} ranks are {whole / together:.2f} times as fast as one")


if __name__ == "__main__":
    main()
