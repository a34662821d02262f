"""Builds one JSON Lines file in memory."""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.replay.recordings.header import CHECKSUM, Header
from headrace.replay.recordings.rows import Constants, Rows, as_arrays, count, in_file_order

HEADER_KEY = "_headrace"
_COMPACT = {"separators": (",", ":")}
_encode_compact = json.JSONEncoder(separators=(",", ":")).encode


def record_checksum(record: Mapping[str, object]) -> int:
    """Of a line's values, however they are spelled. A file's is the sum of its lines', in whatever order."""
    return zlib.crc32(_encode_compact(record).encode())


def checksum_text(total: int) -> str:
    return f"{total % 2**32:08x}"


def _cells(value: Nest, size: int) -> list[object]:
    if type(value) is not np.ndarray:
        leaves, structure = nest.flatten(value, sorted_levels=0)
        by_leaf = [_cells(leaf, size) for leaf in leaves]
        return [nest.unflatten(structure, [cells[row] for cells in by_leaf]) for row in range(size)]
    if value.dtype == object:  # Packed episodes.
        return [base64.b64encode(item).decode() for item in value]
    cells: list[object] = (np.char.decode(value, "latin-1") if value.dtype.kind == "S" else value).tolist()
    return cells


class JsonFile:
    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        if kwargs.get("indent") is not None:
            raise OptionError("write_method_kwargs cannot set indent: JSON Lines has one row a line.")
        self._is_compact = not kwargs
        self._encode = json.JSONEncoder(**{**_COMPACT, **kwargs}).encode
        self._lines: list[bytes] = []
        self._checksum = 0
        """Of all lines but the first, which has yet to get the header."""
        self.nbytes = 0

    def add(self, rows: Rows, constants: Constants) -> None:
        size = count(rows)
        columns = {name: _cells(value, size) for name, value in as_arrays(rows).items()}
        columns |= {name: [value] * size for name, value in constants.items()}
        if None in constants.values():
            columns = in_file_order(columns)
        for cells in zip(*columns.values(), strict=True):
            line = self._encode(dict(zip(columns, cells, strict=True))).encode()
            if self._lines:
                self._checksum += zlib.crc32(line) if self._is_compact else record_checksum(json.loads(line))
            self._lines.append(line)
            self.nbytes += len(line) + 1

    def finish(self, header: Header) -> bytes:
        # On a line of its own, the header would be a row to every other reader.
        first = json.loads(self._lines[0])
        first[HEADER_KEY] = json.loads(header.to_json())
        total = self._checksum + record_checksum(first)
        first[HEADER_KEY][CHECKSUM] = checksum_text(total)
        return b"\n".join([_encode_compact(first).encode(), *self._lines[1:], b""])
