"""A config as JSON: besides plain data it may hold spaces, small arrays, classes and connectors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.core.errors import StorageError
from headrace.core.nest import Array
from headrace.core.spaces.values import is_text
from headrace.policies.connectors.chain import Connector
from headrace.policies.storage.class_names import KnownClasses, Unloaded, is_nameable, name_of
from headrace.policies.storage.encoding import Tagged, decode, encode, plain_dtype

_LARGEST_BYTES = 512 << 20


def _bound(values: Array) -> object:
    """A Box's bound as one number if all its elements are equal, as an image's are."""
    first = values.flat[0] if values.size else None
    return first.item() if first is not None and values.dtype != bool and (values == first).all() else values


# Each kind of space, with the keyword arguments that make it again.
_SPACES: dict[type, Callable[[Any], object]] = {
    spaces.Box: lambda s: {"low": _bound(s.low), "high": _bound(s.high), "shape": s.shape, "dtype": s.dtype.name},
    spaces.Discrete: lambda s: {"n": int(s.n), "start": int(s.start), "dtype": s.dtype.name},
    spaces.MultiDiscrete: lambda s: {"nvec": s.nvec, "start": s.start, "dtype": s.dtype.name},
    spaces.MultiBinary: lambda s: {"n": s.n},
    # As pairs, since a Dict sorts the keys of a dict.
    spaces.Dict: lambda s: {"spaces": [[key, part] for key, part in s.spaces.items()]},
    spaces.Tuple: lambda s: {"spaces": list(s.spaces)},
    spaces.OneOf: lambda s: {"spaces": list(s.spaces)},
    # A Text's `characters` are sorted, but masks and `character_index` follow the order in which they were given.
    spaces.Text: lambda s: {
        "min_length": s.min_length,
        "max_length": s.max_length,
        "charset": "".join(s.character_list),
    },
    spaces.Sequence: lambda s: {"space": s.feature_space, "stack": s.stack},
    spaces.Graph: lambda s: {"node_space": s.node_space, "edge_space": s.edge_space},
}


def encode_config(value: object, where: str) -> object:
    return encode(value, _encode_object, where)


def encode_or_text(value: object, text: str) -> object:
    """For a value that is only shown or compared, so that `text` may stand for one that cannot be encoded."""
    try:
        return encode_config(value, text)
    except StorageError:
        return text


def describe_connector(connector: object) -> object:
    """Its class and arguments, or the name of its class if the arguments cannot be encoded."""
    return encode_or_text(connector, name_of(type(connector)))


def _encode_object(value: object, where: str) -> Tagged | None:
    array = value.low if isinstance(value, spaces.Box) else value
    if isinstance(array, np.ndarray):
        _check_size(array.shape, array.dtype)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        body: dict[str, object] = {"dtype": value.dtype.str, "shape": list(value.shape)}
        body["values"] = encode_config(value.ravel().tolist(), where)
        return {"$array" if isinstance(value, np.ndarray) else "$scalar": body}
    for kind, arguments in _SPACES.items():
        if isinstance(value, kind):
            return {"$space": {"name": kind.__name__, "arguments": encode_config(arguments(value), where)}}
    if isinstance(value, spaces.Space):
        if not is_text(value):
            raise StorageError(
                f"{where} is {value!r:.80}, a space that Gymnasium does not define, so it cannot be stored without "
                "pickle. Give the env a standard space in its place, with a wrapper."
            )
        # A custom space of strings, such as MiniGrid's missions. A policy needs to know only that they are strings.
        return {"$space": {"name": "Space", "arguments": {"dtype": "U"}}}
    if isinstance(value, Connector):
        value = Unloaded(name_of(type(value)), value.get_config())
    elif is_nameable(value):
        value = Unloaded(name_of(value))
    if not isinstance(value, Unloaded):
        return None
    if value.arguments is None:
        return {"$class": value.name}
    return {"$connector": {"name": value.name, "arguments": encode_config(value.arguments, where)}}


def _check_size(shape: Sequence[int], dtype: np.dtype[np.generic]) -> None:
    """A few bytes of JSON must not make a reader fill the memory."""
    if not all(type(size) is int for size in shape) or math.prod(shape) * dtype.itemsize > _LARGEST_BYTES:
        raise StorageError(f"A stored array or Box has {_LARGEST_BYTES >> 20} MiB at most, not {dtype}{shape!s:.80}.")


def decode_config(data: object, known: KnownClasses) -> Any:
    def decode_object(tag: str, body: Any) -> object:
        if tag == "$class":
            return known.find(body)
        if tag in ("$array", "$scalar"):
            values = decode_config(body["values"], known)
            dtype = plain_dtype(body["dtype"])
            _check_size(np.shape(values), dtype)
            array = np.array(values, dtype).reshape(body["shape"])
            return array if tag == "$array" else array[()]
        if tag not in ("$space", "$connector"):
            raise KeyError(tag)
        arguments = decode_config(body["arguments"], known)
        if tag == "$space":
            if body["name"] == "Box":
                _check_size(arguments["shape"], np.dtype(arguments["dtype"]))
            return {kind.__name__: kind for kind in (*_SPACES, spaces.Space)}[body["name"]](**arguments)
        kind = known.find(body["name"])
        if isinstance(kind, Unloaded):
            return Unloaded(kind.name, arguments)
        if not (isinstance(kind, type) and issubclass(kind, Connector)):
            raise TypeError(f"{body['name']} is not a connector")
        return kind(**arguments)

    return decode(data, decode_object)
