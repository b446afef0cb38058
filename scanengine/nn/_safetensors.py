"""Reading a safetensors file in two steps, so that it can be refused however large it is."""

from __future__ import annotations

import json
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

_MAX_HEADER_BYTES = 100_000_000
"""The limit of safetensors itself."""
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "C64": np.complex64,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
"""``safetensors.numpy`` has such a table, but without the floats that NumPy lacks."""


class Header(NamedTuple):
    names: list[str]
    metadata: dict[str, Any]
    encoded: bytes


def read_header(file: BinaryIO) -> Header:
    encoded = _encoded_header(file)
    try:
        entries = json.loads(encoded[8:])
        metadata = dict(entries.pop("__metadata__", None) or {})
    except (ValueError, TypeError, RecursionError):
        raise ValueError("it is damaged: its header is not valid") from None
    return Header(list(entries), metadata, encoded)


def read_tensors(file: BinaryIO, header: Header) -> Arrays:
    """The rest of the file."""
    try:
        entries = safetensors.deserialize(header.encoded + file.read())  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated or damaged ({error})") from None
    tensors = {}
    for name, entry in entries:
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{name!r} has the dtype {entry['dtype']}, which cannot be read")
        tensors[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    return {name: tensors[name] for name in header.names}  # deserialize gives them in a random order


def _encoded_header(file: BinaryIO) -> bytes:
    """A safetensors file starts with the length of its header, and then that header as JSON."""
    data = file.read(9)
    if len(data) < 9:
        raise ValueError(f"it is truncated: it has only {len(data)} bytes")
    if data[8:9] != b"{":
        if data.startswith((b"PK", b"\x80")):
            raise ValueError(
                "it is a zip archive or a pickle, as torch.save writes, and not safetensors; "
                "use module.load_state_dict(torch.load(path, weights_only=True))"
            )
        raise ValueError("it is not a safetensors file")
    end = 8 + int.from_bytes(data[:8], "little")
    if not 9 < end <= 8 + _MAX_HEADER_BYTES:
        raise ValueError("it is damaged, or not a safetensors file: its header has an impossible length")
    data += file.read(end - len(data))
    if end > len(data):
        raise ValueError(f"it is truncated: it has {len(data)} bytes, and its header alone needs {end}")
    return data
