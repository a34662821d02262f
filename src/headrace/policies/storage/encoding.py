"""Nests as strict JSON. What JSON lacks is an object with a single key that starts with `$`."""

import base64
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from headrace.core.errors import StorageError

Tagged = Mapping[str, object]
PLAIN_KINDS = "biufcSUMm"
"""The kinds of dtype that hold no Python object."""
_SCALARS = (type(None), bool, int, float, str, bytes, type(Path()))
_COLLECTIONS = (list, tuple, set, frozenset)


def encode(value: object, other: Callable[[object, str], Tagged | None], where: str) -> object:
    """`other` encodes what is neither a container nor a Python scalar, or returns None if it cannot."""
    if isinstance(value, Mapping) and not isinstance(value, Space):
        items = [(key, encode(item, other, f"{where}[{key!r}]")) for key, item in value.items()]
        if all(type(key) is str and not key.startswith("$") for key in value):
            return dict(items)
        return {"$dict": [[encode(key, other, f"a key of {where}"), item] for key, item in items]}
    if isinstance(value, list | tuple):
        entries = [encode(item, other, f"{where}[{index}]") for index, item in enumerate(value)]
        return entries if isinstance(value, list) else {"$tuple": entries}
    if not isinstance(value, np.generic):
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, bytes):
            return {"$bytes": value.hex()}
    tagged = other(value, where)
    if tagged is None:
        raise StorageError(
            f"{where} cannot be stored without pickle: it is {type(value).__name__} {value!r:.80}. "
            "Use numbers, strings, arrays, and dicts, lists and tuples of them."
        )
    return tagged


def decode(data: object, other: Callable[[str, Any], object]) -> Any:
    """`other` decodes the body of any tag that this function does not know, or raises a KeyError."""
    if isinstance(data, list):
        return [decode(item, other) for item in data]
    if not isinstance(data, dict):
        return data
    tag = next(iter(data), "")
    if len(data) != 1 or not tag.startswith("$"):
        return {key: decode(item, other) for key, item in data.items()}
    match tag:
        case "$dict":
            return dict(decode(data[tag], other))
        case "$tuple":
            return tuple(decode(data[tag], other))
        case "$float":
            return float(data[tag])
        case "$bytes":
            return bytes.fromhex(data[tag])
    return other(tag, data[tag])


def plain_dtype(code: str) -> np.dtype[np.generic]:
    """Refuses dtypes that hold Python objects."""
    dtype = np.dtype(code)
    if dtype.kind not in PLAIN_KINDS:
        raise ValueError(f"arrays of {dtype} are not stored")
    return dtype


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns the errors that malformed data causes into one that names it."""
    try:
        yield
    except (StorageError, ImportError, OSError, Warning):
        raise
    except Exception as error:  # Damaged bytes can make a constructor raise nearly anything.
        raise StorageError(f"{what} is damaged, or not Headrace's: {type(error).__name__}: {error}") from error


def encode_plain(value: object, where: str) -> object:
    """Encodes plain data so that the same values come back, with the same types. Anything else is a StorageError."""
    try:
        _check_is_plain(value, where)
    except RecursionError:
        raise StorageError(f"{where} cannot be stored without pickle: it contains itself.") from None
    return encode(value, _encode_plain_leaf, where)


def _check_is_plain(value: Any, where: str) -> None:
    """Subclasses are refused, since an IntEnum would come back as an int, and a named tuple as a tuple."""
    kind = type(value)
    if kind is dict:
        _check_is_plain(list(value.items()), where)
    elif kind in _COLLECTIONS:
        for item in value:
            _check_is_plain(item, where)
    elif kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind not in PLAIN_KINDS:
            raise StorageError(f"{where} cannot be stored without pickle: it holds an array of {value.dtype}.")
    elif kind not in _SCALARS:
        raise StorageError(f"{where} cannot be stored without pickle: it holds a value of type {kind.__name__}.")


def _encode_plain_leaf(value: object, where: str) -> Tagged:
    if isinstance(value, set | frozenset):
        return {f"${type(value).__name__}": encode(list(value), _encode_plain_leaf, where)}
    if isinstance(value, Path):
        return {"$path": str(value)}
    array = np.asarray(value)
    body = {"dtype": array.dtype.str, "shape": list(array.shape), "data": base64.b64encode(array.tobytes()).decode()}
    return {"$array" if isinstance(value, np.ndarray) else "$scalar": body}


def decode_plain(data: object) -> Any:
    """The inverse of `encode_plain`. Malformed data raises any kind of error."""
    return decode(data, _decode_plain_leaf)


def _decode_plain_leaf(tag: str, body: Any) -> object:
    match tag:
        case "$set":
            return set(decode_plain(body))
        case "$frozenset":
            return frozenset(decode_plain(body))
        case "$path":
            return Path(body)
        case "$array" | "$scalar":
            data = bytearray(base64.b64decode(body["data"], validate=True))
            array = np.frombuffer(data, plain_dtype(body["dtype"])).reshape(body["shape"])
            return array if tag == "$array" else array[()]
    raise KeyError(tag)
