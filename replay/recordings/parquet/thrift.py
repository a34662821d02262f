"""Thrift's compact protocol, as far as Parquet's footers and page headers use it.

A struct is a dict from a field's id to its `(type, value)`; a list is `(type of the items, items)`.
"""

from collections.abc import Iterator
from io import BytesIO
from typing import Any, TypeAlias

from headrace.core.errors import StorageError

Struct: TypeAlias = dict[int, tuple[int, Any]]

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST = range(1, 10)
STRUCT = 12
_WIDTHS = {TRUE: 1, FALSE: 1, BYTE: 1, DOUBLE: 8}
_DEEPEST = 32


class CutShortError(StorageError):
    """The bytes end within a value."""


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def _read(source: BytesIO, size: int) -> bytes:
    if len(data := source.read(min(size, 1 << 62))) < size:
        raise CutShortError("it is damaged: its footer or a page's header ends too soon")
    return data


def _read_varint(source: BytesIO) -> int:
    number = 0
    for shift in range(0, 64, 7):
        byte = _read(source, 1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80 and number < 1 << 64:
            return number
    raise StorageError("it is damaged: its footer or a page's header has a number of over 64 bits")


def dump(value: Any, kind: int = STRUCT) -> bytes:
    if kind in (I16, I32, I64):
        return varint(value << 1 ^ value >> 63)
    if kind == BINARY:
        return varint(len(value)) + bytes(value)
    if kind == LIST:
        kind, items = value
        head = bytes([len(items) << 4 | kind]) if len(items) < 15 else bytes([0xF0 | kind]) + varint(len(items))
        return head + b"".join([dump(item, kind) for item in items])
    if kind != STRUCT:
        return bytes(value)
    parts, last = [], 0
    for field, (kind, item) in sorted(value.items()):
        parts.append(bytes([field - last << 4 | kind]) if 0 < field - last < 16 else bytes([kind]) + dump(field, I16))
        parts.append(dump(item, kind))
        last = field
    return b"".join(parts) + b"\0"


def load(source: BytesIO, kind: int = STRUCT, depth: int = 0) -> Any:
    """Reads one value. Anything malformed is a StorageError, and no value takes less than a byte to write."""
    if kind in (I16, I32, I64):
        number = _read_varint(source)
        return number >> 1 ^ -(number & 1)
    if kind == BINARY:
        return _read(source, _read_varint(source))
    if kind in _WIDTHS:
        return _read(source, _WIDTHS[kind])
    if kind not in (LIST, STRUCT) or depth > _DEEPEST:
        raise StorageError(f"it is damaged: its footer or a page's header has a value of type {kind} at depth {depth}")
    if kind == LIST:
        kind, size = list_head(source)
        return kind, [load(source, kind, depth + 1) for _ in range(size)]
    return {field: (kind, load_field(source, kind, depth + 1)) for field, kind in field_heads(source)}


def load_field(source: BytesIO, kind: int, depth: int = 0) -> Any:
    """A bool field's value is its type."""
    return b"" if kind in (TRUE, FALSE) else load(source, kind, depth)


def list_head(source: BytesIO) -> tuple[int, int]:
    """The type of the items, and their number."""
    size, kind = divmod(_read(source, 1)[0], 16)
    return kind, size if size < 15 else _read_varint(source)


def field_heads(source: BytesIO) -> Iterator[tuple[int, int]]:
    """The id and the type of each field of a struct. The caller reads each value before it asks for the next."""
    field = 0
    while head := _read(source, 1)[0]:
        step, kind = divmod(head, 16)
        field = field + step if step else load(source, I16)
        yield field, kind
