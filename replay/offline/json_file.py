"""Builds one JSON Lines file in memory."""

import base64
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from headrace.core import nest
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.replay.offline.rows import Rows, count, in_file_order

HEADER_KEY = "_headrace"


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
        self._encode = json.JSONEncoder(**{"separators": (",", ":"), **kwargs}).encode
        self._lines: list[bytes] = []
        self.nbytes = 0

    def add(self, rows: Rows, null_columns: Collection[str]) -> None:
        size = count(rows)
        columns = {name: _cells(value, size) for name, value in rows.items()}
        if null_columns:
            columns = in_file_order(columns | dict.fromkeys(null_columns, [None] * size))
        for cells in zip(*columns.values(), strict=True):
            self._lines.append(f"{self._encode(dict(zip(columns, cells, strict=True)))}\n".encode())
            self.nbytes += len(self._lines[-1])

    def finish(self, header: str) -> bytes:
        # On a line of its own, the header would be a row to every other reader.
        first = self._lines[0].removesuffix(b"}\n") + f',"{HEADER_KEY}":{header}}}\n'.encode()
        return b"".join([first, *self._lines[1:]])
