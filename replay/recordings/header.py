"""What a file says about itself, and how that gives a reader the nests, dtypes and shapes back."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from headrace.core import nest
from headrace.core.batch.columns import INFO
from headrace.core.errors import StorageError
from headrace.core.nest import Array, DType, Nest, RowSpec, Structure
from headrace.replay.recordings.null_columns import with_info_gaps
from headrace.replay.recordings.rows import NULL_ADVICE, Rows, Shape, leaf_at

Description: TypeAlias = dict[str, RowSpec]
"""By column."""
Provenance: TypeAlias = Mapping[str, Any]
"""The header's optional members, as JSON: `run_id`, and from a stream the policy's spaces and connectors."""

FORMAT_VERSION = 2
REQUIRED = {"version": int, "layout": str, "columns": dict, "rows": int}
CHECKSUM = "crc32"
SHAPES = "_shapes"
"""A column that repeats the nests, shapes and dtypes in each row, since most tools drop a Parquet file's header."""
FEWEST_CELL_VALUES = 1024
"""In Parquet, an array of this many numbers is one binary cell."""


class Header(NamedTuple):
    layout: str
    columns: Description
    rows: int
    provenance: Provenance = MappingProxyType({})

    def to_json(self) -> str:
        columns = {name: _to_json(spec) for name, spec in self.columns.items()}
        required = {"version": FORMAT_VERSION, "layout": self.layout, "columns": columns, "rows": self.rows}
        return json.dumps(required | dict(self.provenance))

    @classmethod
    def checked(cls, found: dict[str, Any]) -> Self:
        version = found.get("version")
        if type(version) is int and version > FORMAT_VERSION:
            raise StorageError(f"it has format version {version}, which needs a newer release of Headrace")
        for name, kind in REQUIRED.items():
            if type(found.get(name)) is not kind:
                raise StorageError(f"its header needs {name!r} of type {kind.__name__}, but has {found.get(name)!r}")
        if found["version"] < 1 or found["layout"] not in ("steps", "episodes"):
            raise StorageError(f"its header is damaged: it has version {version} and layout {found['layout']!r}")
        provenance = {name: value for name, value in found.items() if name not in (*REQUIRED, CHECKSUM)}
        columns = {name: _from_json(name, column) for name, column in found["columns"].items()}
        return cls(found["layout"], columns, found["rows"], provenance)


def holds_episodes(header: Header | None, columns: Collection[str]) -> bool:
    """Whether each of a file's rows is an episode in msgpack, and not a step."""
    if header:
        return header.layout == "episodes"
    return "item" in columns and "obs" not in columns


def _to_json(spec: RowSpec) -> dict[str, object]:
    return {"nest": spec.structure, "dtypes": [dtype.str for dtype in spec.dtypes], "shapes": spec.shapes}


def _from_json(name: str, column: Mapping[str, Any]) -> RowSpec:
    try:
        dtypes = tuple(np.dtype(str(code)) for code in column["dtypes"])
        return RowSpec(column["nest"], dtypes, tuple(map(tuple, column["shapes"])))
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"its header is damaged in column {name!r}: {error!r}") from error


def describe(rows: Rows, earlier: Description | None = None) -> Description:
    """The columns of a file that has these rows after the `earlier` ones. Strings get the greater of two widths."""
    described: Description = {}
    for name, value in rows.items():
        structure = earlier[name].structure if earlier else nest.flatten(value, sorted_levels=0)[1]
        spec = RowSpec.of([leaf_at(value, path) for path in nest.paths(structure)], structure)
        if earlier:
            spec = spec._replace(dtypes=tuple(map(np.promote_types, spec.dtypes, earlier[name].dtypes)))
        described[name] = spec
    return described


def is_large(dtype: DType, shape: Shape) -> bool:
    """Whether a row of that dtype and shape is a binary cell."""
    return dtype.kind in "biuf" and math.prod(shape) >= FEWEST_CELL_VALUES


def restore(name: str, spec: RowSpec, found: Nest) -> Nest:
    """Builds a column as `spec` describes it, from a nest of arrays or a list of JSON cells.

    Strings may be longer than described: a tool that joins files keeps the header of only one.
    """
    leaves = []
    for path, dtype, shape in spec.leaves():
        try:
            if isinstance(found, list):
                values = [leaf_at(cell, path) for cell in found]
                if name == INFO and dtype.kind == "f":
                    values = with_info_gaps(np.array(values, object)).tolist()
            else:
                values = _from_cells(leaf_at(found, path), dtype, shape)
            leaves.append(_typed(values, dtype.newbyteorder("=")).reshape(len(values), *shape))
        except (OverflowError, TypeError, ValueError) as error:
            raise StorageError(f"column {name!r} does not hold rows of {dtype.str}{list(shape)}: {error}") from error
    return nest.unflatten(spec.structure, leaves)


def _from_cells(leaf: Nest, dtype: DType, shape: Shape) -> Nest:
    """The numbers in binary cells, as flat rows. Anything else stays as it is."""
    if not (isinstance(leaf, np.ndarray) and leaf.dtype.kind == "S" and is_large(dtype, shape)):
        return leaf
    if leaf.ndim != 1 or leaf.itemsize != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"its cells have {leaf.itemsize} bytes")
    return leaf.view(dtype).reshape(len(leaf), -1)


def _typed(values: ArrayLike, dtype: DType) -> Array:
    found = np.asarray(values)
    if dtype.kind not in "biufSU" or found.size * dtype.itemsize > max(8 * found.nbytes, 1 << 30):
        raise ValueError("no recording has that dtype")
    if found.dtype == object and any(value is None for value in found.flat):  # NumPy would make it NaN or False.
        raise ValueError(f"it holds null. {NULL_ADVICE}")
    if found.size and (dtype.kind in "SU") != (found.dtype.kind in "SU"):
        raise ValueError(f"it holds {found.dtype}")
    if dtype.kind == "S" and found.dtype.kind == "U":
        found = np.char.encode(found, "latin-1")
        values = found
    if dtype.kind == found.dtype.kind in "SU":
        dtype = np.promote_types(dtype, found.dtype)
    typed = np.asarray(values, dtype)
    if dtype.kind in "biuSU" and found.size and found.dtype != dtype and not np.array_equal(typed, found):
        raise ValueError("a value would change")
    return typed


def shapes_text(described: Description) -> str | None:
    """The value of the column `SHAPES`. None if every column is a scalar or a short vector, which any tool keeps."""
    needed = {
        name: [spec.structure, spec.shapes, list(map(_code_without_width, spec.dtypes))]
        for name, spec in described.items()
        if spec.shapes and not _is_plain(spec)
    }
    return json.dumps(needed, separators=(",", ":")) if needed else None


def _code_without_width(dtype: DType) -> str:
    """A column's strings may grow wider within a file, but `SHAPES` must be the same in all its rows."""
    return dtype.kind if dtype.kind in "SU" else dtype.str


def _is_plain(spec: RowSpec) -> bool:
    shape = spec.shapes[0]
    return spec.structure is None and len(shape) <= 1 and math.prod(shape) < FEWEST_CELL_VALUES


def reshaped(rows: Rows, texts: Array) -> Rows:
    """The rows as `texts`, their values of the column `SHAPES`, describe them."""
    if (texts != texts[0]).any():
        raise StorageError(f"its rows differ in shape, as column {SHAPES!r} shows. Save each module_id on its own")
    known = json.loads(str(texts[0]))
    return {name: _reshaped(name, value, *known[name]) if name in known else value for name, value in rows.items()}


def _reshaped(name: str, value: Nest, structure: Structure, shapes: list[Shape], codes: Sequence[str] = ()) -> Nest:
    """A column whose parts or sizes were changed after recording stays as it is. Version 1 has no `codes`."""
    paths = nest.paths(structure)
    found = {tuple(map(str, path)) for path in nest.paths(nest.flatten(value)[1])}
    if found != {tuple(map(str, path)) for path in paths}:
        return value
    leaves = []
    for path, shape, code in zip_longest(paths, shapes, codes):
        leaf = leaf_at(value, path)
        if code and leaf.dtype.kind in "SU" and is_large(np.dtype(code), shape):
            leaf = restore(name, RowSpec(None, (np.dtype(code),), (tuple(shape),)), leaf)
        leaves.append(leaf.reshape(len(leaf), *shape) if leaf.shape[1:] == (math.prod(shape),) else leaf)
    return nest.unflatten(structure, leaves)
