"""Where each array of an unroll lies in its packed form."""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.chunks import frame_bytes
from headrace.core.columns import COLUMNS, FINAL_OBS, PARTS
from headrace.core.errors import BatchError
from headrace.core.nest import DType

# Under this size a call to LZ4 costs more than sending the bytes.
_LARGE_BYTES = 4096


class Leaf(NamedTuple):
    position: int
    name: str
    part: str
    dtype: DType
    shape: tuple[int, ...]
    """Of one row."""
    row_bytes: int
    rows: int
    """In one unroll. For `final_obs`, in one ended episode."""
    frame_bytes: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def chunk_bytes(self) -> int:
        """A large leaf is one chunk, or one for each frame."""
        return self.frame_bytes or self.nbytes


class Record:
    """Leaves that travel together: the small ones side by side in one row of bytes, each large one in chunks."""

    def __init__(self, leaves: list[Leaf]) -> None:
        large = [leaf for leaf in leaves if leaf.nbytes >= _LARGE_BYTES]
        edges = list(accumulate([leaf.nbytes // leaf.chunk_bytes for leaf in large], initial=0))
        self.num_chunks = edges[-1]
        self.large = [(slice(*chunks), leaf) for chunks, leaf in zip(pairwise(edges), large, strict=True)]
        self.small = [(str(leaf.position), leaf) for leaf in leaves if 0 < leaf.nbytes < _LARGE_BYTES]
        self.dtype = np.dtype([(field, leaf.dtype, (leaf.rows, *leaf.shape)) for field, leaf in self.small])
        self.raw_bytes = sum(leaf.nbytes for leaf in leaves)


class Layout:
    """The structure, dtypes and shapes of an unroll's arrays. Equal layouts are normally the same object."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.form = text.partition(",")[2]
        """All of it but the length."""
        self.length: int
        self.length, self.structure, described = json.loads(text)
        if not all(type(n) is int and n >= 0 for n in (self.length, *(n for _, shape in described for n in shape))):
            raise ValueError("a length or a shape is no whole number")
        self.leaves: list[Leaf] = []
        for position, (path, (code, shape)) in enumerate(zip(nest.paths(self.structure), described, strict=True)):
            part, dtype = str(path[0]), np.dtype(code)
            name = "/".join(map(str, path[1:] if part == COLUMNS else path))
            if dtype.kind not in "biufcSU":
                raise BatchError(f"Column {name!r} has dtype {dtype}. Only numbers and fixed-width strings are sent.")
            size, rows = math.prod(shape) * dtype.itemsize, self.length if part == COLUMNS else 1
            self.leaves.append(Leaf(position, name, part, dtype, tuple(shape), size, rows, frame_bytes(shape, size)))
        self.steps = Record([leaf for leaf in self.leaves if leaf.part != FINAL_OBS])
        self.finals = Record([leaf for leaf in self.leaves if leaf.part == FINAL_OBS])
        parts = nest.unflatten(self.structure, range(len(self.leaves)))
        if not parts.keys() <= {*PARTS} or len(nest.leaves(parts)) != len(self.leaves):
            raise ValueError("a part is unknown, or a key stands twice")
        self.column_names: list[str] = list(parts[COLUMNS].keys())

    def __reduce__(self) -> tuple[Callable[[str], "Layout"], tuple[str]]:
        return layout_from_text, (self.text,)

    def difference(self, expected: "Layout") -> str | None:
        """Says why unrolls of this layout cannot join those of `expected`, or None if they can.

        They may differ in length, in the order of keys, and in the width of strings.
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
def layout_of(length: int, structure: nest.Structure, described: tuple[tuple[DType, tuple[int, ...]], ...]) -> Layout:
    return layout_from_text(json.dumps([length, structure, [(dtype.str, shape) for dtype, shape in described]]))
