"""Builds one JSON Lines file in memory."""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.replay.recordings.header import CHECKSUM, Header
from headrace.replay.recordings.rows import Constants, Rows, as_arrays, count

HEADER_KEY = "_headrace"
_CANONICAL: dict[str, Any] = {"separators": (",", ":"), "sort_keys": True}
_encode_canonical = json.JSONEncoder(**_CANONICAL).encode


def record_checksum(record: Mapping[str, object]) -> int:
    """A line's checksum covers its values, not their spelling. A file's checksum is the sum of its lines'."""
    return zlib.crc32(_encode_canonical(record).encode())


def checksum_text(total: int) -> str:
    return f"{total % 2**32:08x}"


def _cells(value: Nest, size: int) -> list[object]:
    """A JSON value for each row."""
    if isinstance(value, dict):
        by_key = {str(key): _cells(part, size) for key, part in value.items()}
        return [{key: cells[row] for key, cells in by_key.items()} for row in range(size)]
    if isinstance(value, tuple):
        by_place = [_cells(part, size) for part in value]
        return [[cells[row] for cells in by_place] for row in range(size)]
    if value.dtype == object:  # Packed episodes.
        return [base64.b64encode(item).decode() for item in value]
    cells: list[object] = (np.char.decode(value, "latin-1") if value.dtype.kind == "S" else value).tolist()
    return cells


class JsonFile:
    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        if kwargs.get("indent") is not None:
            raise OptionError("write_method_kwargs cannot set indent: JSON Lines has one row a line.")
        self._is_canonical = not kwargs
        self._encode = json.JSONEncoder(**{**_CANONICAL, **kwargs}).encode
        self._lines: list[bytes] = []
        self._checksum = 0
        """Of all lines but the first, which has yet to get the header."""
        self.nbytes = 0

    def add(self, rows: Rows, constants: Constants) -> None:
        size = count(rows)
        columns = {name: _cells(value, size) for name, value in as_arrays(rows).items()}
        columns |= {name: [value] * size for name, value in constants.items()}
        for cells in zip(*columns.values(), strict=True):
            line = self._encode(dict(zip(columns, cells, strict=True))).encode()
            if self._lines:
                self._checksum += zlib.crc32(line) if self._is_canonical else record_checksum(json.loads(line))
            self._lines.append(line)
            self.nbytes += len(line) + 1

    def finish(self, header: Header) -> list[bytes]:
        # On a line of its own, the header would be a row to every other reader.
        first = json.loads(self._lines[0])
        first[HEADER_KEY] = json.loads(header.to_json())
        total = self._checksum + record_checksum(first)
        first[HEADER_KEY][CHECKSUM] = checksum_text(total)
        first_line = json.dumps(first, separators=(",", ":"))  # Not sorted: the header has the columns' order.
        return [b"\n".join([first_line.encode(), *self._lines[1:], b""])]
