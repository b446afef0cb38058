"""A small Mamba block (Gu and Dao, 2023), trained to recall the one marked token of a sequence.

The selective scan is written as the paper states it, a step at a time.
"""

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine import nn

TOKENS, LENGTH = 8, 24


class MambaBlock(nn.Module):
    def __init__(self, width: int, order: int = 4, rank: int = 2, taps: int = 3) -> None:
        inner, self.cuts = 2 * width, [rank, rank + order]
        self.norm = nn.RMSNorm(width, eps=1e-5)
        self.widen = nn.Linear(width, 2 * inner, bias=False)
        self.filter = nn.Conv1d(inner, inner, taps, padding=taps - 1, groups=inner)
        self.select = nn.Linear(inner, rank + 2 * order, bias=False)
        self.pace = nn.Linear(rank, inner)
        nn.init.uniform_(self.pace.bias, -5, -2)  # short steps at first, so that the state fades slowly
        self.log_decay = se.shared(
            np.log(np.tile(np.arange(1, order + 1, dtype=se.config.floatX), (inner, 1)))
        )
        self.skip = se.shared(np.ones(inner, se.config.floatX))
        self.narrow = nn.Linear(inner, width, bias=False)

    def forward(self, x: T.TensorVariable) -> T.TensorVariable:
        """``[batch, time, width]``, to the same."""
        u, gate = T.split(self.widen(self.norm(x)), 2, axis=-1)
        u = T.silu(self.filter(u.mT)[..., : x.shape[1]].mT)
        pace, writes, reads = T.split(self.select(u), self.cuts, axis=-1)
        y = se.vmap(self.scan)(u, T.softplus(self.pace(pace)), writes, reads)
        return x + self.narrow((y + self.skip * u) * T.silu(gate))

    def scan(self, *sequences: T.TensorVariable) -> T.TensorVariable:
        """For one sample."""

        def step(h: T.TensorVariable, inputs: tuple) -> tuple:
            u, delta, write, read = inputs
            h = T.exp(-delta[:, None] * T.exp(self.log_decay)) * h + T.outer(delta * u, write)
            return h, h @ read

        return se.recur(step, T.zeros_like(self.log_decay), sequences)[1]


def samples(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A token is marked by adding `TOKENS` to it."""
    tokens = random.integers(TOKENS, size=(count, LENGTH))
    marked = np.arange(count), random.integers(LENGTH - 4, size=count)
    answers = tokens[marked]
    tokens[marked] += TOKENS
    return tokens, answers


def main() -> None:
    nn.manual_seed(0)
    model = nn.Sequential(nn.Embedding(2 * TOKENS, 16), MambaBlock(16), nn.RMSNorm(16), nn.Linear(16, TOKENS))

    @se.jit(apply_updates=True)
    def train(tokens: T.TensorVariable, answers: T.TensorVariable) -> tuple:
        logits = model(tokens)[:, -1]
        updates = nn.optim.adam(nn.cross_entropy(logits, answers), model.parameters(), 0.01, clip_norm=1.0)
        return (logits.argmax(-1) == answers).mean(), updates

    random = np.random.default_rng(0)
    accuracies = [train(*samples(random, 32))[0] for _ in range(400)]
    print(f"accuracy on the last 640 samples {np.mean(accuracies[-20:]):.3f}")


if __name__ == "__main__":
    main()
