"""The requests and answers between a stream's workers and its inference servers, as raw arrays behind a layout.

A message is a header, the pickle of its layout, the bytes of each array, and a pickle of any other leaves. Layouts
repeat from step to step, so both ends cache them, and a usual step pickles nothing. Each message is complete in itself,
so that it can go over either transport, and to a new server.
"""

import math
import pickle
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy import ndarray

from headrace.core import nest
from headrace.core.errors import WorkerError
from headrace.core.nest import Array, DType, Nest, Structure

Message = bytes | memoryview

_REQUEST = struct.Struct("<qqqd")
_ANSWER = struct.Struct("<qq")
_LAYOUT_SIZE = struct.Struct("<I")
_FAILED = -1
"""In the place of an answer's version, it says that the rest is the text of an error."""
_RAW_KINDS = "biufcU"
_LAYOUTS_CACHED = 4096
_EMPTY_TUPLE = nest.flatten(())[1]
_EMPTY_DICT = nest.flatten({})[1]


@dataclass(slots=True)
class Request:
    policy_name: str
    explore: bool
    inputs: Nest
    """The observations and the recurrent state, and then the action mask if there is one."""
    info: Nest
    worker_index: int
    timestep: int
    min_snapshot: int
    """The snapshot version that the server must have reached before it answers."""
    away_s: float
    """How long ago the worker got its last answer."""


_Reader = Callable[[Message, int, list[Nest]], Nest]
"""Builds a value from a message, the start of its arrays there, and its pickled leaves in reverse order."""


@dataclass(slots=True)
class _Layout:
    """How to read all the messages with the same nesting, dtypes and shapes."""

    label: Any
    """A request's policy name and `explore`. An answer has none."""
    read: _Reader
    raw_size: int
    """The bytes of all the raw arrays."""
    row_type: str
    """It is equal for messages whose rows can be joined without changing a dtype."""


@lru_cache(_LAYOUTS_CACHED)
def _dump_layout(label: Hashable, structure: Structure, *arrays: tuple[DType, tuple[int, ...]] | None) -> bytes:
    pickled = pickle.dumps((label, structure, arrays), 5)
    return _LAYOUT_SIZE.pack(len(pickled)) + pickled


@lru_cache(_LAYOUTS_CACHED)
def _load_layout(pickled: bytes) -> _Layout:
    label, structure, arrays = pickle.loads(pickled)
    readers: list[_Reader] = []
    row_types: list[tuple[DType, tuple[int, ...]] | None] = []
    offset = 0
    for array in arrays:
        if array is None:
            readers.append(lambda message, start, pickled: pickled.pop())
            row_types.append(None)
            continue
        dtype, shape = array
        # An unpickled dtype is a copy. The collectors' fast paths compare dtypes by identity, so use NumPy's own.
        readers.append(_array_reader(np.dtype(dtype.str), shape, offset))
        offset += dtype.itemsize * math.prod(shape)
        row_types.append((dtype, shape[1:]))
    read = _nest_reader(structure, iter(readers))
    return _Layout(label, read, raw_size=offset, row_type=repr((structure, row_types)))


def _array_reader(dtype: DType, shape: tuple[int, ...], offset: int) -> _Reader:
    """The reader copies, since a view of the message would be read-only and perhaps unaligned."""
    return lambda message, start, pickled: ndarray(shape, dtype, message, start + offset).copy()


def _nest_reader(structure: Structure, leaves: Iterator[_Reader]) -> _Reader:
    """As `nest.unflatten`, but it walks the structure once for all the messages that have it."""
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    container = {"dict": dict, "list": list, "tuple": tuple}[kind]
    readers = [_nest_reader(child, leaves) for child in children]
    if not readers:
        return lambda message, start, pickled: container()
    if kind == "dict":
        items = list(zip(keys, readers, strict=True))
        return lambda message, start, pickled: {key: read(message, start, pickled) for key, read in items}
    return lambda message, start, pickled: container([read(message, start, pickled) for read in readers])


def _encode(header: bytes, label: Hashable, structure: Structure, leaves: Sequence[Nest], attachment: object) -> bytes:
    """`attachment` is pickled whole, and is no part of the layout."""
    arrays: list[tuple[DType, tuple[int, ...]] | None] = []
    pieces = []
    others = []
    for leaf in leaves:
        if type(leaf) is ndarray and leaf.dtype.kind in _RAW_KINDS:
            arrays.append((leaf.dtype, leaf.shape))
            pieces.append(leaf.tobytes())
        else:
            arrays.append(None)
            others.append(leaf)
    if others or attachment is not None:
        pieces.append(pickle.dumps((others, attachment), 5))
    return b"".join([header, _dump_layout(label, structure, *arrays), *pieces])


def _decode(message: Message, start: int) -> tuple[_Layout, Nest, Nest]:
    """Returns the layout, the value and the attachment."""
    (layout_size,) = _LAYOUT_SIZE.unpack_from(message, start)
    start += _LAYOUT_SIZE.size
    layout = _load_layout(bytes(message[start : start + layout_size]))
    start += layout_size
    others: list[Nest] = []
    attachment = None
    if len(message) > start + layout.raw_size:
        others, attachment = pickle.loads(message[start + layout.raw_size :])
        others.reverse()
    return layout, layout.read(message, start, others), attachment


def flatten_parts(parts: Sequence[Nest]) -> tuple[list[Nest], Structure]:
    """As `nest.flatten` of a tuple, with keys in their order. It is quick for the usual parts: arrays, and `()`."""
    leaves: list[Nest] = []
    children: list[Structure] = []
    for part in parts:
        if type(part) is ndarray:
            leaves.append(part)
            children.append(None)
        elif type(part) is tuple and not part:
            children.append(_EMPTY_TUPLE)
        elif type(part) is dict and not part:
            children.append(_EMPTY_DICT)
        else:
            children.append(nest.walk(part, leaves, 0))
    return leaves, ("tuple", (), tuple(children))


def write_request(request: Request) -> bytes:
    header = _REQUEST.pack(request.worker_index, request.timestep, request.min_snapshot, request.away_s)
    leaves, structure = flatten_parts(request.inputs)
    return _encode(header, (request.policy_name, request.explore), structure, leaves, request.info)


def read_request(message: Message) -> tuple[Request, str]:
    """Also returns a key that is equal for requests whose rows can share a forward pass."""
    layout, inputs, info = _decode(message, _REQUEST.size)
    policy_name, explore = layout.label
    return Request(policy_name, explore, inputs, info, *_REQUEST.unpack_from(message)), layout.row_type


def write_answer(version: int, count: int, structure: Structure, leaves: Sequence[Nest]) -> bytes:
    return _encode(_ANSWER.pack(version, count), None, structure, leaves, None)


def write_failure(text: str) -> bytes:
    return _ANSWER.pack(_FAILED, 0) + text.encode(errors="replace")


def read_answer(message: Message, server: str) -> tuple[Array, Nest]:
    """Each row's weights version, and the policy's output. Raises WorkerError if the server reports a failure."""
    version, count = _ANSWER.unpack_from(message)
    if version == _FAILED:
        raise WorkerError(f"{server} failed: {bytes(message[_ANSWER.size :]).decode()}")
    _, output, _ = _decode(message, _ANSWER.size)
    versions = np.empty(count, np.int64)
    versions.fill(version)  # A third of the time of `np.full`.
    return versions, output
