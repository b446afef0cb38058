"""`Embedding`."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

import scanengine as se
import scanengine.tensor as T
from scanengine.nn._arguments import count, integers, is_float, parameter_dtype
from scanengine.nn._module import Module
from scanengine.nn._random import generator


class Embedding(Module):
    """Rows of a table, from integers ``[...]`` to ``[..., embedding_dim]``. The table starts as N(0, 1).

    Parameters
    ----------
    padding_idx
        A row that starts as zeros, and gets no gradient.
    max_norm, norm_type
        A row that is longer than this is scaled down as it is read. The table is not changed.
    scale_grad_by_freq
        Divide each row's gradient by the number of times that the input names it.
    sparse
        Has no effect on values: gradients are dense arrays.

    Examples
    --------
    >>> Embedding(10, 4, padding_idx=0)([[0, 0]]).tolist()
    [[[0.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, 0.0]]]
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.num_embeddings = count("num_embeddings", num_embeddings, at_least=0)
        self.embedding_dim = count("embedding_dim", embedding_dim, at_least=0)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx is {padding_idx}, but there are {num_embeddings} embeddings")
        if not norm_type > 0:
            raise ValueError(f"norm_type must be positive, not {norm_type!r}")
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm = None if max_norm is None else float(max_norm)
        self.norm_type = float(norm_type)
        self.scale_grad_by_freq = scale_grad_by_freq
        self.sparse = sparse
        table = generator().standard_normal((num_embeddings, embedding_dim)).astype(parameter_dtype(dtype))
        if self.padding_idx is not None:
            table[self.padding_idx] = 0
        self.weight = se.shared(table, "weight")
        self._device = device

    @classmethod
    def from_pretrained(cls, embeddings: Any, freeze: bool = True, *args: Any, **options: Any) -> Self:
        """A layer with the given table, which `freeze` leaves out of `parameters`. The rest is as above."""
        table = np.asarray(embeddings)
        if table.ndim != 2:
            raise ValueError(f"the embeddings must have two axes, but their shape is {table.shape}")
        dtype = table.dtype if is_float(table) and not isinstance(embeddings, list) else None
        layer = cls(table.shape[0], table.shape[1], *args, **{"dtype": dtype, **options})
        layer.load_state_dict({"weight": table})
        layer._frozen = freeze
        return layer

    def forward(self, input: T.TensorVariable) -> T.TensorVariable:
        hint = f"the tokens of this Embedding are from 0 to {self.num_embeddings - 1}"
        indices = T.specify_indices(integers("the input of Embedding", input), self.weight, hint=hint)
        rows = self.weight[indices]
        value = se.disconnected_grad(rows)
        if self.padding_idx is not None:
            rows = T.where((indices == self.padding_idx)[..., None], value, rows)
        if self.max_norm is None and not self.scale_grad_by_freq:
            return rows
        change = rows - value  # zero, but it has the gradient of the rows
        if self.scale_grad_by_freq:
            uses = T.inc_subtensor(T.zeros(self.num_embeddings, "int64")[indices], 1)
            change = change / uses[indices][..., None].astype(rows.dtype)
        if self.max_norm is not None:
            norm = _norm(value, self.norm_type)
            value = T.where(norm > self.max_norm, value * (self.max_norm / (norm + 1e-7)), value)
        return value + change


def _norm(rows: T.TensorVariable, order: float) -> T.TensorVariable:
    if order == np.inf:
        return abs(rows).max(-1, keepdims=True)
    return (abs(rows) ** order).sum(-1, keepdims=True) ** (1 / order)
