"""The structure, dtypes and row shapes of a batch's arrays."""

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
from headrace.core.nest import DType

BY_STEP, BY_SEQUENCE, BY_ENDING = AXES = range(3)
"""What an array has a row for: each step, each sequence, or each episode that ends."""


class Leaf(NamedTuple):
    name: str
    axis: int
    dtype: DType
    shape: tuple[int, ...]
    """Of one row."""
    row_bytes: int
    frame_bytes: int
    """Above 0 if each row is a stack of frames that are compressed one by one."""


class Layout:
    """Equal layouts are normally the same object."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.structure, described = json.loads(text)
        self.leaves: list[Leaf] = []
        for path, (code, shape) in zip(nest.paths(self.structure), described, strict=True):
            if not all(type(size) is int and size >= 0 for size in shape):
                raise ValueError("a shape is not made of whole numbers")
            name = "/".join(map(str, path[1:] if path[0] == COLUMNS else path))
            axis = {COLUMNS: BY_STEP, FINAL_OBS: BY_ENDING}.get(str(path[0]), BY_SEQUENCE)
            dtype = np.dtype(code)
            if dtype.kind not in "biufcSU":
                raise BatchError(f"Column {name!r} has dtype {dtype}. Only numbers and fixed-width strings are sent.")
            row_bytes = math.prod(shape) * dtype.itemsize
            self.leaves.append(Leaf(name, axis, dtype, tuple(shape), row_bytes, frame_bytes(shape, row_bytes)))
        parts = nest.unflatten(self.structure, range(len(self.leaves)))
        if not parts.keys() <= {*PARTS} or len(nest.leaves(parts)) != len(self.leaves):
            raise ValueError("a part is unknown, or a key stands twice")
        self.column_names: list[str] = list(parts[COLUMNS].keys())
        self.row_bytes = [sum(leaf.row_bytes for leaf in self.leaves if leaf.axis == axis) for axis in AXES]
        """By axis, of all its leaves together."""

    def __reduce__(self) -> tuple[Callable[[str], "Layout"], tuple[str]]:
        return layout_from_text, (self.text,)

    def difference(self, expected: "Layout") -> str | None:
        """Says why rows of this layout cannot join those of `expected`, or None if they can.

        They may differ in the order of keys, and in the width of strings.
        """
        if self is expected:
            return None
        ours, theirs = ({leaf.name: leaf for leaf in layout.leaves} for layout in (self, expected))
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
def layout_of(structure: nest.Structure, described: tuple[tuple[DType, tuple[int, ...]], ...]) -> Layout:
    return layout_from_text(json.dumps([structure, [(dtype.str, shape) for dtype, shape in described]]))
