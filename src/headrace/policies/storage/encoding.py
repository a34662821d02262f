"""Nests as strict JSON. What JSON lacks is an object with a single key that starts with `$`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium import Space

from headrace.core.errors import StorageError

Tagged = Mapping[str, object]
PLAIN_KINDS = "biufcSUMm"
"""The kinds of dtype that hold no Python object."""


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
    if (tagged := other(value, where)) is None:
        raise StorageError(
            f"{where} cannot be stored without pickle: it is {type(value).__name__} {value!r:.80}. "
            "Use numbers, strings, arrays, and dicts, lists and tuples of them."
        )
    return tagged


def decode(data: object, other: Callable[[str, Any], object]) -> Any:
    """`other` is given each tag of its own with that tag's body, and raises a KeyError for the rest."""
    if isinstance(data, list):
        return [decode(item, other) for item in data]
    if not isinstance(data, dict):
        return data
    if len(data) != 1 or not (tag := next(iter(data))).startswith("$"):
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
