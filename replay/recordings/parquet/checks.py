"""Compares all that a Parquet file without a seal says twice, before pyarrow is let near it.

pyarrow believes a footer: a wrong count loses rows silently, and some wrong fields end the process.
"""

from collections.abc import Iterator
from io import BytesIO
from itertools import pairwise
from typing import Any, NamedTuple

from headrace.core.errors import StorageError
from headrace.replay.recordings.extras import pa
from headrace.replay.recordings.parquet import fields as f
from headrace.replay.recordings.parquet import thrift
from headrace.replay.recordings.parquet.pages import RowGroup, StoredChunk, read_page_header
from headrace.replay.recordings.parquet.seal import MAGIC
from headrace.replay.recordings.parquet.thrift import BINARY, I32, I64, LIST, STRUCT, Struct

_OPTIONAL = {
    f.KEY_VALUES: LIST,
    f.CREATED_BY: BINARY,
    f.COLUMN_ORDERS: LIST,
    f.ENCRYPTION: STRUCT,
    f.SIGNING_KEY: BINARY,
}
_DETAILS = {
    f.DATA_PAGE: (f.DATA_HEADER, f.PAGE_ENCODING),
    f.DICTIONARY_PAGE: (f.DICTIONARY_HEADER, f.PAGE_ENCODING),
    f.DATA_PAGE_V2: (f.DATA_HEADER_V2, f.PAGE_ENCODING_V2),
}


class _Leaf(NamedTuple):
    path: list[bytes]
    type: int
    repeats: bool


def _expect(holds: object, problem: str) -> None:
    if not holds:
        raise StorageError(f"it is damaged: {problem}")


def _field(fields: Struct, number: int, kind: int) -> Any:
    found, value = fields.get(number, (None, None))
    _expect(found == kind, "its footer or a page's header lacks a field")
    return value


def _items(fields: Struct, number: int, kind: int) -> list[Any]:
    found, items = _field(fields, number, LIST)
    _expect(found == kind or not items, "its footer has a list of the wrong type")
    return list(items)


def checked_groups(source: "pa.NativeFile", footer: bytes, footer_start: int) -> list[RowGroup]:
    """The row groups. Raises a StorageError unless the footer agrees with itself and with the pages."""
    fields = thrift.load(data := BytesIO(footer))
    _expect(data.tell() == len(footer) or f.ENCRYPTION in fields, "its footer ends before its last byte")
    # pyarrow skips a field of the wrong type or number, and the header with it. A writer of new fields gives its name.
    for number, (kind, _) in fields.items():
        fits = kind == _OPTIONAL[number] if number in _OPTIONAL else number < f.KEY_VALUES or f.CREATED_BY in fields
        _expect(fits, "its footer has a field that belongs nowhere")
    root, *elements = _items(fields, f.SCHEMA, STRUCT)
    leaves = list(_leaves(root, remaining := iter(elements), [], False))
    _expect(next(remaining, None) is None, "its schema has columns that belong nowhere")
    # Other writers are less exact about sizes and encodings.
    exact = f.CREATED_BY in fields and _field(fields, f.CREATED_BY, BINARY).startswith(b"parquet-cpp-arrow")
    groups, spans = [], [(0, len(MAGIC)), (footer_start, footer_start)]
    for group in _items(fields, f.ROW_GROUPS, STRUCT):
        rows = _field(group, f.GROUP_ROWS, I64)
        chunks = [_field(column, f.METADATA, STRUCT) for column in _items(group, f.COLUMNS, STRUCT)]
        _expect(len(chunks) == len(leaves), f"a row group has {len(chunks)} columns, and the schema {len(leaves)}")
        stored = []
        for leaf, chunk in zip(leaves, chunks, strict=True):
            name, values = b".".join(leaf.path).decode(errors="replace"), _field(chunk, f.VALUES, I64)
            if exact:
                _expect(_items(chunk, f.PATH, BINARY) == leaf.path, f"column {name!r} has two names")
            _expect(_field(chunk, f.TYPE, I32) == leaf.type, f"column {name!r} has two types")
            fits = 0 <= rows <= values if leaf.repeats else 0 <= rows == values
            _expect(fits, f"column {name!r} has {values} values for {rows} rows")
            if values:
                spans.append(_checked_pages(source, chunk, footer_start, exact, f"the pages of column {name!r}"))
            start, stop = spans[-1] if values else (0, 0)
            codec = f.CODECS.get(_field(chunk, f.CODEC, I32), "")
            stored.append(StoredChunk(values, _field(chunk, f.RAW_SIZE, I64), start, stop, codec))
        groups.append(RowGroup(rows, stored))
    _expect(all(a[1] <= b[0] for a, b in pairwise(sorted(spans))), "two columns claim the same bytes")
    held, claimed = sum(group.rows for group in groups), _field(fields, f.FILE_ROWS, I64)
    _expect(held == claimed, f"its row groups have {held} rows, and the file {claimed}")
    return groups


def _leaves(parent: Struct, elements: Iterator[Struct], path: list[bytes], repeats: bool) -> Iterator[_Leaf]:
    for _ in range(_field(parent, f.CHILDREN, I32)):
        element = next(elements, {})
        own_path = [*path, _field(element, f.NAME, BINARY)]
        own_repeats = repeats or _field(element, f.REPETITION, I32) == f.REPEATED
        if f.CHILDREN in element and _field(element, f.CHILDREN, I32):
            yield from _leaves(element, elements, own_path, own_repeats)
        else:
            yield _Leaf(own_path, _field(element, f.LEAF_TYPE, I32), own_repeats)


def _checked_pages(source: "pa.NativeFile", chunk: Struct, limit: int, exact: bool, what: str) -> tuple[int, int]:
    """Where the chunk starts and stops. A page's checksum leaves out its header, so that is compared here."""
    start = _field(chunk, f.DATA_OFFSET, I64)
    if f.DICTIONARY_OFFSET in chunk and 0 < (dictionary := _field(chunk, f.DICTIONARY_OFFSET, I64)) < start:
        start = dictionary
    place, stop, values, raw_size = start, start + _field(chunk, f.SIZE, I64), 0, 0
    _expect(0 < start < stop <= limit, f"{what} lie outside the file")
    while place < stop:
        header, length = read_page_header(source, place, stop)
        kind, size, raw = (_field(header, number, I32) for number in (f.PAGE_TYPE, f.PAGE_SIZE, f.PAGE_RAW_SIZE))
        _expect(kind in _DETAILS and size >= 0 and 0 <= raw <= _field(chunk, f.RAW_SIZE, I64), f"{what} are malformed")
        details = _field(header, _DETAILS[kind][0], STRUCT)
        count, encoding = _field(details, f.PAGE_VALUES, I32), _field(details, _DETAILS[kind][1], I32)
        _expect(not exact or encoding in _items(chunk, f.ENCODINGS, I32), f"{what} have an unlisted encoding")
        _expect(count >= 0 and (kind != f.DICTIONARY_PAGE or count <= 8 * raw), f"{what} claim {count} values")
        values += 0 if kind == f.DICTIONARY_PAGE else count
        place, raw_size = place + length + size, raw_size + length + raw
    _expect(place == stop and values == _field(chunk, f.VALUES, I64), f"{what} do not add up")
    _expect(not exact or raw_size == _field(chunk, f.RAW_SIZE, I64), f"{what} do not add up")
    return start, stop
