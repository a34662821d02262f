"""One policy's state in one safetensors file. The nest around the arrays is JSON in the file's metadata."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest
from headrace.policies.state import is_tensor
from headrace.policies.storage.encoding import PLAIN_KINDS, Tagged, decode, encode, plain_dtype, reading
from headrace.policies.storage.named_tuples import names_in, with_names

_NATIVE = frozenset(map(np.dtype, ("?", "<i1", "<i2", "<i4", "<i8", "<u1", "<u2", "<u4", "<u8", "<f2", "<f4", "<f8")))
_LARGEST_HEADER = 100_000_000
_METADATA = "metadata"
"""The tensor that holds a spilled state's metadata, which safetensors can read only from a file of its own."""


def write_state(path: Path, state: Nest, where: str) -> None:
    arrays, metadata = _encode(state, where)
    size = len(json.dumps(metadata))
    if size > _LARGEST_HEADER:
        raise StorageError(
            f"{where} could not be written: what is not in arrays takes {size} bytes, and safetensors reads "
            f"{_LARGEST_HEADER} at most."
        )
    try:
        path.write_bytes(save(arrays, metadata))  # `save_file` would put a file with other permissions in its place.
    except (OSError, SafetensorError) as error:
        raise StorageError(f"{where} could not be written to {path}: {error}") from error


def encode_state(state: Nest, where: str) -> bytes:
    """For `decode_state`."""
    arrays, metadata = _encode(state, where)
    arrays[_METADATA] = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    return save(arrays)


def _encode(state: Nest, where: str) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, which may share memory with the state, and the metadata."""
    arrays: dict[str, Array] = {}

    def encode_array(value: Nest, where: str) -> Tagged | None:
        key = str(len(arrays))
        body: dict[str, object] = {"key": key}
        if isinstance(value, np.ndarray | np.generic):
            tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        elif is_tensor(value):
            tag, value = "$tensor", value.detach().cpu()
            if str(value.dtype) == "torch.bfloat16":  # NumPy lacks it; float32 holds it exactly.
                body["bfloat16"], value = True, value.float()
            value = value.numpy()
        elif hasattr(value, "__array__"):
            tag = "$array"
        else:
            return None
        array = np.asarray(value, order="C")
        if array.dtype not in _NATIVE:
            if array.dtype.kind not in PLAIN_KINDS:
                return None
            body |= {"dtype": array.dtype.str, "shape": list(array.shape)}
            array = array.reshape(-1).view(np.uint8)
        arrays[key] = array
        return {tag: body}

    metadata = {"state": json.dumps(encode(state, encode_array, where))}
    if '"$tuple"' in metadata["state"] and (names := names_in(state)):
        metadata["named_tuples"] = json.dumps(names)
    return arrays, metadata


def read_state(path: Path, *, quiet: bool = False) -> Nest:
    """The arrays are new and writable. Tensors come back on the CPU, or as arrays where torch is not imported."""
    with reading(path):
        try:
            with safe_open(path, "np") as file:
                metadata = file.metadata()
                arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise StorageError(f"{path} is missing, truncated or damaged: {error}") from error
        return _decode(metadata, arrays, quiet)


def decode_state(data: bytes) -> Nest:
    """Undoes `encode_state`, for bytes that a checksum vouches for. The arrays are new and writable."""
    arrays = load(data)
    metadata = json.loads(arrays.pop(_METADATA).tobytes())
    return _decode(metadata, arrays, quiet=False)


def _decode(metadata: dict[str, str], arrays: dict[str, Array], quiet: bool) -> Nest:
    def decode_array(tag: str, body: Any) -> object:
        array = arrays.pop(body["key"])
        if "dtype" in body:
            array = array.view(plain_dtype(body["dtype"])).reshape(body["shape"])
        if tag == "$tensor" and (torch := sys.modules.get("torch")):
            return torch.from_numpy(array).bfloat16() if body.get("bfloat16") else torch.from_numpy(array)
        if tag not in ("$array", "$scalar", "$tensor"):
            raise KeyError(tag)
        return array[()] if tag == "$scalar" else array

    state = decode(json.loads(metadata["state"]), decode_array)
    names = json.loads(metadata.get("named_tuples", "{}"))
    return with_names(state, names, quiet) if names else state
