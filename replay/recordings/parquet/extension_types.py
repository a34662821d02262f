"""Keeps a file from naming an Arrow extension type.

pyarrow runs the code of any registered type that a file's Arrow schema names, as soon as it opens the file. Ray's types
unpickle what the file holds. So pyarrow gets the file without that schema, and the types' shapes are read here.
"""

import base64
import inspect
import json
import pickletools
from functools import cache
from typing import Any, NamedTuple

from headrace.core.errors import StorageError
from headrace.replay.recordings.extras import pa, pq
from headrace.replay.recordings.parquet.footer import without_pages

# Thrift and FlatBuffers store a key as its plain bytes, so another of the same length can take its place.
_SCHEMA_KEY = b"ARROW:schema"
_INERT_SCHEMA_KEY = b"INERT:schema"
_TYPE_NAME_KEY = b"ARROW:extension:name"
_INERT_TYPE_NAME_KEY = b"INERT:extension:name"
_TYPE_METADATA_KEY = b"ARROW:extension:metadata"

_NUMBER_OPCODES = frozenset(("BININT", "BININT1", "BININT2", "LONG1"))
_TUPLE_OPCODES = frozenset(
    ("PROTO", "FRAME", "MARK", "EMPTY_TUPLE", "TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "MEMOIZE", "BINPUT", "STOP")
)


def open_without_types(source: "pa.NativeFile", footer: bytes) -> "pq.ParquetFile":
    """The file, with its Arrow schema under a key that means nothing to pyarrow."""
    inert = without_pages(footer.replace(_SCHEMA_KEY, _INERT_SCHEMA_KEY))
    try:
        metadata = pq.ParquetFile(inert, **_inert_options()).metadata
    except (OSError, pa.ArrowException) as error:
        raise StorageError(f"its footer is damaged: {str(error).strip()}") from error
    return pq.ParquetFile(
        source,
        metadata=metadata,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        **_inert_options(),
    )


@cache
def _inert_options() -> dict[str, bool]:
    """From version 21, pyarrow also looks up extension types for some of Parquet's own types."""
    option = "arrow_extensions_enabled"
    return {option: False} if option in inspect.signature(pq.ParquetFile).parameters else {}


def stored_schema(metadata: "pq.FileMetaData", footer: bytes) -> "pa.Schema | None":
    """The Arrow schema of a file from `open_without_types`. An extension type gives way to the type that stores it."""
    encoded = (metadata.metadata or {}).get(_INERT_SCHEMA_KEY)
    if encoded is not None:
        inert = base64.b64decode(encoded).replace(_TYPE_NAME_KEY, _INERT_TYPE_NAME_KEY)
        return pa.ipc.read_schema(pa.py_buffer(inert))
    if _SCHEMA_KEY in footer:  # pyarrow skips a damaged field silently, and would lose the header with it.
        raise StorageError("it is damaged: its metadata cannot be read")
    return None


def _type_name(field: "pa.Field | None") -> bytes:
    return b"" if field is None else bytes((field.metadata or {}).get(_INERT_TYPE_NAME_KEY, b""))


def holds_pickles(field: "pa.Field | None") -> bool:
    return _type_name(field) == b"ray.data.arrow_pickled_object"


class TensorLayout(NamedTuple):
    shape: list[int]
    """Of a row, as it is stored."""
    permutation: list[int] | None = None
    """The stored axes, in the order in which they are meant."""


def tensor_layout(field: "pa.Field | None") -> TensorLayout | None:
    """None unless that field of a `stored_schema` has Arrow's or Ray's type for tensors."""
    name = _type_name(field)
    if field is None or not (name == b"arrow.fixed_shape_tensor" or b"arrow_tensor" in name):
        return None
    described = field.metadata[_TYPE_METADATA_KEY]
    if name == b"arrow.fixed_shape_tensor":
        found = json.loads(described)
        return TensorLayout(found["shape"], found.get("permutation"))
    return TensorLayout(_pickled_shape(described) if described.startswith(b"\x80") else json.loads(described))


def _pickled_shape(pickled: bytes) -> list[Any]:
    """Some releases of Ray pickle the tuple. Its numbers can be read off without running it."""
    opcodes = [(opcode.name, argument) for opcode, argument, _ in pickletools.genops(pickled)]
    if not {name for name, _ in opcodes} <= _NUMBER_OPCODES | _TUPLE_OPCODES:
        raise StorageError("a tensor's shape is a pickle of more than whole numbers, which is refused")
    return [argument for name, argument in opcodes if name in _NUMBER_OPCODES]


def child_field(field: "pa.Field | None", name: str | None) -> "pa.Field | None":
    """The struct's field of that name, or with None, the field of a list's items."""
    children = [] if field is None else [field.type.field(index) for index in range(field.type.num_fields)]
    return next((child for child in children if name is None or child.name == name), None)
