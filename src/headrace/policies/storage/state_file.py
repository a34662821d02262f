"""One policy's state in one safetensors file. The nest around the arrays is JSON in the file's metadata."""

import itertools
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest
from headrace.policies.state import is_tensor
from headrace.policies.storage.class_names import name_of
from headrace.policies.storage.encoding import PLAIN_KINDS, Tagged, decode, encode, plain_dtype, reading

_NATIVE = frozenset(map(np.dtype, ("?", "<i1", "<i2", "<i4", "<i8", "<u1", "<u2", "<u4", "<u8", "<f2", "<f4", "<f8")))
_LARGEST_HEADER = 100_000_000
_METADATA = "metadata"
"""The tensor that holds a spilled state's metadata. safetensors reads its own metadata only from files, not bytes."""

_TupleNames: TypeAlias = dict[str, tuple[str, list[str]]]
"""A class's name and fields, by the tuple's number. Tuples are counted from 0 in the order in which they open."""
_Tuple: TypeAlias = tuple[object, ...]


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
    """The state as bytes for a PolicyMap's spill file."""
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
            tag = "$tensor"
            value = value.detach().cpu()
            if str(value.dtype) == "torch.bfloat16":  # NumPy lacks it; float32 holds it exactly.
                body["bfloat16"] = True
                value = value.float()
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
    names = _tuple_names_in(state)
    if names:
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
    """Undoes `encode_state`, for bytes whose checksum has passed. The arrays are new and writable."""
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
    return _with_named_tuples(state, names, quiet) if names else state


def _fields(kind: type) -> list[str] | None:
    """A named tuple's fields, else None. Types in C such as `os.stat_result`, which have `n_fields`, do not count."""
    return list(kind.__match_args__) if hasattr(kind, "__match_args__") and not hasattr(kind, "n_fields") else None


def _map_tuples(value: Nest, numbers: Iterator[int], visit: Callable[[str, type, _Tuple], _Tuple]) -> Nest:
    if isinstance(value, tuple):
        return visit(str(next(numbers)), type(value), tuple([_map_tuples(item, numbers, visit) for item in value]))
    if isinstance(value, list):
        return [_map_tuples(item, numbers, visit) for item in value]
    return (
        {key: _map_tuples(item, numbers, visit) for key, item in value.items()} if isinstance(value, Mapping) else value
    )


def _tuple_names_in(state: Nest) -> _TupleNames:
    names: _TupleNames = {}

    def note(number: str, kind: type, items: _Tuple) -> _Tuple:
        if (fields := _fields(kind)) is not None:
            names[number] = name_of(kind), fields
        return items

    _map_tuples(state, itertools.count(), note)
    return names


def _with_named_tuples(state: Nest, names: _TupleNames, quiet: bool) -> Nest:
    """Looks among the classes that this process has defined, and runs none of their code. Others stay plain tuples."""
    kinds: list[type[_Tuple]] = [tuple]
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = {key: _find_tuple_class(kinds, *key) for key in {(name, *fields) for name, fields in names.values()}}
    missing = [key[0] for key, kind in found.items() if kind is None]
    if missing and not quiet:
        warnings.warn(
            f"The state holds the named tuples {missing}, but no class has that name and those fields, so they come "
            "back as plain tuples. Import their modules before loading.",
            stacklevel=2,
        )

    def named(number: str, _: type, items: _Tuple) -> _Tuple:
        if number not in names:
            return items
        name, fields = names[number]
        if len(fields) != len(items):
            raise ValueError(f"{name} has {len(fields)} fields, but {len(items)} values")
        return tuple.__new__(found[name, *fields] or tuple, items)

    return _map_tuples(state, itertools.count(), named)


def _find_tuple_class(kinds: list[type[_Tuple]], name: str, *fields: str) -> type[_Tuple] | None:
    """The newest class with that name and those fields. One that has moved matches if it alone has that last name."""
    last = name.partition(":")[2].rpartition(".")[2]
    alike = [kind for kind in kinds if kind.__name__ == last and _fields(kind) == list(fields)]
    exact = [kind for kind in alike if name_of(kind) == name]
    if exact:
        return exact[-1]
    return alike[0] if len(alike) == 1 else None
