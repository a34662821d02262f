"""Builds one JSON Lines file in memory."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.core import json_seal, nest
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.replay.recordings.content import Content
from headrace.replay.recordings.episodes.long_cell import InBase64, LongCell
from headrace.replay.recordings.rows import Constants, Rows, count, in_file_order

HEADER_KEY = "_headrace"
_END = b"}\n"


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
    flattens = False
    most_episode_bytes = None
    """Long episodes are encoded piece by piece, so they need no limit."""

    def __init__(self, kwargs: Mapping[str, Any]) -> None:
        if kwargs.get("indent") is not None:
            raise OptionError("write_method_kwargs cannot set indent: JSON Lines has one row a line.")
        self._encode = json.JSONEncoder(**{"separators": (",", ":"), **kwargs}).encode
        self._parts: list[bytes | InBase64] = []
        self.nbytes = 0

    def add(self, rows: Rows, constants: Constants) -> None:
        size = count(rows)
        columns = {name: _cells(value, size) for name, value in rows.items()}
        columns |= {name: [value] * size for name, value in constants.items()}
        if None in constants.values():
            columns = in_file_order(columns)
        lines = [self._encode(dict(zip(columns, cells, strict=True))) for cells in zip(*columns.values(), strict=True)]
        self._add_line(lines[0].removesuffix("}").encode())
        if len(lines) > 1:
            self._parts.append("\n".join([*lines[1:], ""]).encode())
            self.nbytes += len(self._parts[-1])

    def add_long(self, cell: LongCell) -> None:
        """Adds a row whose only column is `item`."""
        self._add_line(b'{"item":"', InBase64(cell), b'"')

    def _add_line(self, *without_its_end: bytes | InBase64) -> None:
        self._parts += [*without_its_end, _END]
        self.nbytes += sum(map(len, without_its_end)) + len(_END)

    def finish(self, header: str) -> Content:
        # On a line of its own, the header would be a row to every other reader.
        place = self._parts.index(_END)
        before = Content([*self._parts[:place], f',"{HEADER_KEY}":{header.removesuffix("}")}'.encode()])
        after = Content([b"}", *self._parts[place:]])
        return Content([before, json_seal.seal(after.crc32(before.crc32())), after])
