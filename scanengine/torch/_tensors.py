"""Tensors as the engine's arrays and back, without copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

import scanengine as se
from scanengine._frontend import DTYPES, LEGACY_BY_NAME, bfloat16, imported, on_stream

TORCH_DTYPES: dict[np.dtype[Any], torch.dtype] = {
    dtype: getattr(torch, dtype.name) for dtype in (bfloat16(), *DTYPES)
}
ENGINE_DTYPES: dict[torch.dtype, np.dtype[Any]] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
HALF_DTYPES = (torch.float16, torch.bfloat16)
_NO_STREAM = nullcontext()
_ALIGNMENT = 16
"""What the kernels of PyTorch's compiler assume of an operator's results on a GPU."""


def engine_device(devices: Iterable[Any]) -> str:
    """The engine's name for the one device of some tensors."""
    names = sorted(set(map(str, devices))) or ["cpu"]
    if len(names) > 1:
        raise ValueError(f"the tensors must be on one device, but are on {' and '.join(names)}")
    if names[0].partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"scanengine runs on cpu or cuda, not on {names[0]}")
    return "reference" if names == ["cpu"] and se.config.device == "reference" else names[0]


def torch_device(device: str) -> str:
    return "cpu" if device == "reference" else device


def on_current_stream(device: str) -> AbstractContextManager[int | None]:
    """Like PyTorch's own operators, a call on a GPU goes to the current stream and need not wait."""
    return _on_cuda_stream(int(device.partition(":")[2])) if device.startswith("cuda") else _NO_STREAM


@contextmanager
def _on_cuda_stream(ordinal: int) -> Iterator[int]:
    with torch.cuda.device(ordinal):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a scanengine function cannot be captured in a CUDA graph: its memory is not the graph's own"
            )
        stream = torch.cuda.current_stream().cuda_stream or LEGACY_BY_NAME
        with on_stream(ordinal, stream):
            yield stream


def as_array(tensor: Tensor) -> Any:
    """The tensor's own memory, if it is contiguous."""
    if tensor.is_cuda:
        return imported(tensor.detach().resolve_neg())
    if tensor.dtype is torch.bfloat16:
        return as_array(tensor.detach().resolve_neg().view(torch.int16)).view(ml_dtypes.bfloat16)
    return tensor.contiguous().numpy(force=True)


def as_tensor(array: Any, stream: int | None = None) -> Tensor:
    if not isinstance(array, np.ndarray):
        tensor = torch.from_dlpack(array.__dlpack__(stream=stream, copy=False))
        return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
    if array.dtype.type is ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
