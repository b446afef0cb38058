"""What a workload is, and how scanengine and JAX run a model that is written once for both."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

Run = Callable[[], Any]
"""Does the work once, and returns a list of results."""
Workload = dict[str, Callable[[], Run]]
"""For each contender, what imports and prepares it. The first one's results are the reference."""
Wide = Callable[[int], int]
"""Scales a width."""
Model = Callable[..., Any]
"""``model(xp, *args)``, for any array module `xp`."""


class Module:
    """An array module with some names added or replaced."""

    def __init__(self, base: Any, **extra: Any) -> None:
        self.base = base
        self.__dict__.update(extra)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)


def f32(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    return (rng.normal(size=shape) * scale).astype("float32")


def portable(
    model: Model,
    args: Sequence[np.ndarray],
    wrt: Sequence[int] = (),
    *,
    jax_tuned: Model | None = None,
    specialists: Mapping[str, Callable[[], Run]] | None = None,
) -> Workload:
    """The value of `model`, and its gradient by the arguments at the positions `wrt`.

    `jax_tuned` is the form that a JAX expert would write, and `specialists` are what a user would otherwise
    call or write by hand.
    """
    peers = {"jax": partial(with_jax, model, args, wrt)}
    if jax_tuned:
        peers["jax-tuned"] = partial(with_jax, jax_tuned, args, wrt)
    return {**peers, **(specialists or {}), "scanengine": partial(with_scanengine, model, args, wrt)}


def with_scanengine(model: Model, args: Sequence[np.ndarray], wrt: Sequence[int]) -> Run:
    import scanengine as se
    import scanengine.tensor as T

    def run(*args: Any) -> list[Any]:
        out = model(Module(T, scan=se.recur), *args)
        return [out, *se.grad(out, [args[at] for at in wrt])] if wrt else [out]

    f = se.jit(run)
    return lambda: f(*args)


def with_jax(model: Model, args: Sequence[np.ndarray], wrt: Sequence[int]) -> Run:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", any(a.dtype == np.float64 for a in args))
    activations = ("sigmoid", "softplus", "softmax", "log_softmax", "logsumexp")
    run = partial(model, Module(jnp, scan=jax.lax.scan, **{x: getattr(jax.nn, x) for x in activations}))
    f = jax.jit(jax.value_and_grad(run, wrt) if wrt else run)
    arrays = [jnp.asarray(a) for a in args]
    return lambda: jax.tree.leaves(jax.block_until_ready(f(*arrays)))
