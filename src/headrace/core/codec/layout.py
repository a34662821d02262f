"""The `RowSpec` of a batch as it is sent and saved, with what the codec derives from it."""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import COLUMNS, FINAL_OBS, PARTS
from headrace.core.codec.chunks import frame_bytes
from headrace.core.errors import BatchError
from headrace.core.nest import STORABLE_KINDS, DType, RowSpec

BY_STEP, BY_SEQUENCE, BY_ENDING = AXES = range(3)
"""What an array has a row for: each step, each sequence, or each episode that ends."""


class LeafLayout(NamedTuple):
    name: str
    axis: int
    dtype: DType
    shape: tuple[int, ...]
    """Of one row."""
    row_bytes: int
    frame_bytes: int
    """Above 0 if each row is a stack of frames that are compressed one by one."""


class Layout:
    """Make one with `layout_of` or `layout_from_text`. They cache, so equal layouts are normally one object."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.structure, described = json.loads(text)
        dtypes = tuple(np.dtype(code) for code, _ in described)
        shapes = tuple(tuple(shape) for _, shape in described)
        self.leaves: list[LeafLayout] = []
        for path, dtype, shape in RowSpec(self.structure, dtypes, shapes).leaves():
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError("a shape is not made of whole numbers")
            name = "/".join(map(str, path[1:] if path[0] == COLUMNS else path))
            axis = {COLUMNS: BY_STEP, FINAL_OBS: BY_ENDING}.get(str(path[0]), BY_SEQUENCE)
            if dtype.kind not in STORABLE_KINDS:
                raise BatchError(f"Column {name!r} has dtype {dtype}. Only numbers and fixed-width strings are sent.")
            row_bytes = math.prod(shape) * dtype.itemsize
            self.leaves.append(LeafLayout(name, axis, dtype, shape, row_bytes, frame_bytes(shape, row_bytes)))
        parts = nest.unflatten(self.structure, range(len(self.leaves)))
        if not parts.keys() <= {*PARTS} or len(nest.leaves(parts)) != len(self.leaves):
            raise ValueError("a part is unknown, or a key stands twice")
        self.column_names: list[str] = list(parts[COLUMNS].keys())
        self.row_bytes = [sum(leaf.row_bytes for leaf in self.leaves if leaf.axis == axis) for axis in AXES]
        """For each axis, the bytes in one row of all the leaves that have that axis."""

    def __reduce__(self) -> tuple[Callable[[str], "Layout"], tuple[str]]:
        return layout_from_text, (self.text,)

    def difference(self, expected: "Layout") -> str | None:
        """Says why rows of this layout cannot join those of `expected`, or None if they can.

        They may differ in the order of keys, and in the width of strings.
        """
        if self is expected:
            return None
        ours = {leaf.name: leaf for leaf in self.leaves}
        theirs = {leaf.name: leaf for leaf in expected.leaves}
        for name in sorted(ours.keys() | theirs.keys()):
            if name not in ours:
                return f"column {name!r} is missing"
            if name not in theirs:
                return f"column {name!r} is new"
            a, b = ours[name], theirs[name]
            if a.shape != b.shape or not (a.dtype == b.dtype or a.dtype.kind == b.dtype.kind in "SU"):
                advice = ". Give it one dtype, from its first value on" if a.shape == b.shape else ""
                return f"column {name!r} has rows of {a.dtype}{list(a.shape)}, not of {b.dtype}{list(b.shape)}{advice}"
        alike = set(nest.paths(self.structure)) == set(nest.paths(expected.structure))
        return None if alike else "the columns are nested differently"


@lru_cache(maxsize=1024)
def layout_from_text(text: str) -> Layout:
    """Raises a BatchError for a text that `layout_of` would not have made."""
    try:
        return Layout(text)
    except BatchError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise BatchError(f"A layout is malformed: {error}") from error


@lru_cache(maxsize=1024)
def layout_of(spec: RowSpec) -> Layout:
    return layout_from_text(json.dumps([spec.structure, [(dtype.str, shape) for _, dtype, shape in spec.leaves()]]))
