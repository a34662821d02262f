"""One policy's state in one safetensors file. The nest around the arrays is JSON in the file's metadata."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest
from headrace.policies.state import is_tensor
from headrace.policies.storage.encoding import PLAIN_KINDS, Tagged, decode, encode, plain_dtype, reading
from headrace.policies.storage.named_tuples import names_in, with_names
from headrace.policies.storage.sums import sums_of

_NATIVE: dict[np.dtype[np.generic], str] = {np.dtype(bool): "BOOL"} | {
    np.dtype(f"<{code}"): f"{code[0].upper()}{8 * int(code[1])}"
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
_LARGEST_HEADER = 100_000_000


def write_state(path: Path, state: Nest, where: str, *, summed: bool = False) -> None:
    """With `summed`, the file carries a checksum of its own, for `read_state` with `summed`."""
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
    if summed:
        metadata["sums"] = sums_of(arrays, metadata)
    try:
        _write_safetensors(path, arrays, metadata)
    except OSError as error:
        raise StorageError(f"{where} could not be written to {path}: {error}") from error


def _write_safetensors(path: Path, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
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
        raise OSError(f"what is not in arrays takes {len(text)} bytes, and safetensors reads {_LARGEST_HEADER} at most")
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in ordered:
            file.write(array.data)


def read_state(path: Path, *, quiet: bool = False, summed: bool = False) -> Nest:
    """The arrays are new and writable. Tensors come back on the CPU, or as arrays where torch is not imported."""

    def decode_array(tag: str, body: Any) -> object:
        array = arrays.pop(body["key"])
        if "dtype" in body:
            array = array.view(plain_dtype(body["dtype"])).reshape(body["shape"])
        if tag == "$tensor" and (torch := sys.modules.get("torch")):
            return torch.from_numpy(array).bfloat16() if body.get("bfloat16") else torch.from_numpy(array)
        if tag not in ("$array", "$scalar", "$tensor"):
            raise KeyError(tag)
        return array[()] if tag == "$scalar" else array

    with reading(path):
        try:
            with safe_open(path, "np") as file:
                metadata, arrays = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise StorageError(f"{path} is missing, truncated or damaged: {error}") from error
        if summed and metadata.pop("sums", None) != sums_of(arrays, metadata):
            raise StorageError(f"{path} is damaged: its checksum fails.")
        state = decode(json.loads(metadata["state"]), decode_array)
        names = json.loads(metadata.get("named_tuples", "{}"))
        return with_names(state, names, quiet) if names else state
