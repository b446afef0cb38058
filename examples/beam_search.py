"""Beam search with a recurrent language model of random weights, as one compiled loop.

Each step extends every hypothesis by every token, and `top_k` keeps the best. The loop ends when all of them
have given the end token, and `vmap` decodes a batch of prompts, each for as long as it needs.
"""

import numpy as np

import scanengine as se
import scanengine.tensor as T

TOKENS, WIDTH, LONGEST, END = 12, 16, 8, 0
Weights = dict[str, np.ndarray]


def new_weights() -> Weights:
    random = np.random.default_rng(0)
    shapes = {"embedding": (TOKENS, WIDTH), "hidden": (WIDTH, WIDTH), "output": (WIDTH, TOKENS)}
    return {name: 0.7 * random.normal(size=shape) for name, shape in shapes.items()}


def decode(weights: Weights, prompt: T.TensorVariable, beams: int) -> tuple:
    """The likeliest continuation found, padded with `END`, and its log-probability."""

    def goes_on(search: dict) -> T.TensorVariable:
        return (search["length"] < LONGEST) & (search["last"] != END).any()

    def extend(search: dict) -> dict:
        h = T.tanh(weights["embedding"][search["last"]] + search["h"] @ weights["hidden"])
        stays_ended = T.where(T.arange(TOKENS) == END, 0.0, -T.inf)
        gains = T.where(search["last"][:, None] == END, stays_ended, T.log_softmax(h @ weights["output"]))
        scores, chosen = T.top_k((search["scores"][:, None] + gains).ravel(), beams)
        parents, last = divmod(chosen, TOKENS)
        texts = search["texts"][parents].at[:, search["length"]].set(last)
        return {
            "length": search["length"] + 1,
            "h": h[parents],
            "last": last,
            "scores": scores,
            "texts": texts,
        }

    start = {
        "length": 0,
        "h": T.zeros((beams, WIDTH), "float64"),
        "last": T.full(beams, prompt),
        "scores": T.full(beams, -T.inf, "float64").at[0].set(0),  # or all would find the same text
        "texts": T.full((beams, LONGEST), END),
    }
    found = se.while_loop(goes_on, extend, start)
    return found["texts"][0], found["scores"][0]


@se.jit(static="beams")
def decode_all(weights: Weights, prompts: T.TensorVariable, beams: int) -> tuple:
    return se.vmap(lambda prompt: decode(weights, prompt, beams))(prompts)


def main() -> None:
    for beams in (1, 5):
        for text, score in zip(*decode_all(new_weights(), np.arange(1, 4), beams), strict=True):
            print(f"{beams} beams: {text.tolist()} {score:.3f}")


if __name__ == "__main__":
    main()
