"""Train leaky integrate-and-fire neurons to tell noisy patterns of spikes apart.

A spike is a step function, whose slope is 0 almost everywhere. `custom_vjp` gives it the slope of a fast
sigmoid instead (Zenke and Ganguli, 2018), and that rule is compiled into the backward loop.
"""

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine import nn

STEPS, INPUTS, NEURONS, CLASSES = 30, 20, 32, 4
LEAK, SHARPNESS = 0.85, 5.0


@se.custom_vjp
def spike(excess: T.TensorVariable) -> T.TensorVariable:
    return (excess > 0).astype(excess.dtype)


spike.defvjp(lambda x: (spike(x), x), lambda x, cotangent: (cotangent / (1 + SHARPNESS * abs(x)) ** 2,))


def logits(weights: dict, spikes: T.TensorVariable) -> T.TensorVariable:
    """For one sample, ``[STEPS, INPUTS]``."""

    def step(voltage: T.TensorVariable, arriving: T.TensorVariable) -> tuple:
        voltage = LEAK * voltage + arriving @ weights["in"]
        fired = spike(voltage - 1)
        return voltage - fired, fired

    _, fired = se.recur(step, T.zeros(NEURONS, spikes.dtype), spikes)
    return fired.mean(0) @ weights["out"]


def loss(weights: dict, spikes: T.TensorVariable, labels: T.TensorVariable) -> tuple:
    scores = se.vmap(logits, in_axes=(None, 0))(weights, spikes)
    return nn.cross_entropy(scores, labels), (scores.argmax(-1) == labels).mean()


gradient_and_accuracy = se.jit(se.grad(loss, has_aux=True))


def new_weights(random: np.random.Generator) -> dict:
    return {"in": random.normal(0, 0.3, (INPUTS, NEURONS)), "out": random.normal(0, 0.3, (NEURONS, CLASSES))}


def samples(random: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class has its own rate for each input."""
    rates, labels = (
        np.random.default_rng(1).uniform(0, 0.3, (CLASSES, 1, INPUTS)),
        random.integers(CLASSES, size=count),
    )
    return (random.random((count, STEPS, INPUTS)) < rates[labels]).astype("float64"), labels


def main() -> None:
    weights = new_weights(random := np.random.default_rng(0))
    for _ in range(200):
        gradient, _ = gradient_and_accuracy(weights, *samples(random, 64))
        weights = {name: weight - gradient[name] for name, weight in weights.items()}
    print(f"accuracy on new samples {gradient_and_accuracy(weights, *samples(random, 1000))[1]:.3f}")


if __name__ == "__main__":
    main()
