"""One policy's state in one safetensors file. The nest around the arrays is JSON in the file's metadata."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from headrace.core.chunks import as_bytes
from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest
from headrace.policies.state import is_tensor
from headrace.policies.storage.encoding import PLAIN_KINDS, Tagged, decode, encode, plain_dtype, reading
from headrace.policies.storage.named_tuples import names_in, with_names

_NATIVE: dict[np.dtype[np.generic], str] = {np.dtype(bool): "BOOL"} | {
    np.dtype(f"<{code}"): f"{code[0].upper()}{8 * int(code[1])}"
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
_DTYPES = {name: dtype for dtype, name in _NATIVE.items()}
_LARGEST_HEADER = 100_000_000


def write_state(path: Path, state: Nest, where: str) -> None:
    pieces = encode_state(state, where)
    try:
        with path.open("wb", buffering=1 << 17) as file:  # Small arrays share one system call.
            file.writelines(pieces)
    except OSError as error:
        raise StorageError(f"{where} could not be written to {path}: {error}") from error


def encode_state(state: Nest, where: str) -> list[memoryview]:
    """The bytes of its file, in pieces that may share memory with the state."""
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
    return _safetensors(arrays, metadata, where)


def _safetensors(arrays: dict[str, Array], metadata: dict[str, str], where: str) -> list[memoryview]:
    """The library's own writer is slower, and makes files that only their owner can read."""
    # The widest first, and a header padded to 8 bytes, so that every array is aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for key, array in ordered:
        stop = start + array.nbytes
        header[key] = {"dtype": _NATIVE[array.dtype], "shape": array.shape, "data_offsets": (start, stop)}
        start = stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LARGEST_HEADER:
        raise StorageError(
            f"{where} could not be written: what is not in arrays takes {len(text)} bytes, and safetensors reads "
            f"{_LARGEST_HEADER} at most."
        )
    return [memoryview(len(text).to_bytes(8, "little") + text), *(as_bytes(array).data for _, array in ordered)]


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


def decode_state(data: Array) -> Nest:
    """Undoes `encode_state`, for bytes that a checksum vouches for. The arrays are views of them, which is faster."""
    start = 8 + int.from_bytes(data[:8].data, "little")
    header = json.loads(data[8:start].tobytes())
    metadata = header.pop("__metadata__")
    arrays = {
        key: data[start:][slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for key, entry in header.items()
    }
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
