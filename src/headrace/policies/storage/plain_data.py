"""Plain data as JSON, from which exactly the same values come back, of the same types."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from headrace.core.errors import StorageError
from headrace.policies.storage.encoding import PLAIN_KINDS, Tagged, decode, encode, plain_dtype

_SCALARS = (type(None), bool, int, float, str, bytes, type(Path()))
_COLLECTIONS = (list, tuple, set, frozenset)


def encode_plain(value: object, where: str) -> object:
    """Raises a StorageError for what is not plain. `where` names the value in that error."""
    try:
        _check_types(value, where)
    except RecursionError:
        raise StorageError(f"{where} cannot be stored without pickle: it contains itself.") from None
    return encode(value, _encode_other, where)


def _check_types(value: Any, where: str) -> None:
    """Subclasses are refused, since an IntEnum would come back as an int, and a named tuple as a tuple."""
    kind = type(value)
    if kind is dict:
        _check_types(list(value.items()), where)
    elif kind in _COLLECTIONS:
        for item in value:
            _check_types(item, where)
    elif kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind not in PLAIN_KINDS:
            raise StorageError(f"{where} cannot be stored without pickle: it holds an array of {value.dtype}.")
    elif kind not in _SCALARS:
        raise StorageError(f"{where} cannot be stored without pickle: it holds a value of type {kind.__name__}.")


def _encode_other(value: object, where: str) -> Tagged:
    if isinstance(value, set | frozenset):
        return {f"${type(value).__name__}": encode(list(value), _encode_other, where)}
    if isinstance(value, Path):
        return {"$path": str(value)}
    array = np.asarray(value)
    body = {"dtype": array.dtype.str, "shape": list(array.shape), "data": base64.b64encode(array.tobytes()).decode()}
    return {"$array" if isinstance(value, np.ndarray) else "$scalar": body}


def decode_plain(data: object) -> Any:
    """The inverse of `encode_plain`. Malformed data raises any kind of error."""
    return decode(data, _decode_other)


def _decode_other(tag: str, body: Any) -> object:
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
