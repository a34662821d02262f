"""What a file says about itself, and how that gives a reader the nests, dtypes and shapes back."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeAlias, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from headrace.core import nest
from headrace.core.columns import INFO
from headrace.core.errors import StorageError
from headrace.core.nest import Array, Key, Nest, Structure
from headrace.replay.recordings.null_columns import with_info_gaps
from headrace.replay.recordings.rows import NULL_ADVICE, Rows, Shape, leaf_at

Description: TypeAlias = dict[str, "ColumnDescription"]
Origin: TypeAlias = Mapping[str, Any]
"""The header's optional members, as JSON: `run_id`, and from a stream the policy's spaces and connectors."""

FORMAT_VERSION = 1
REQUIRED = {"version": int, "layout": str, "columns": dict, "rows": int}


class ColumnDescription(TypedDict):
    nest: Structure
    dtypes: list[str]
    shapes: list[Shape]


class Header(NamedTuple):
    layout: str
    columns: Description
    rows: int
    origin: Origin = MappingProxyType({})

    def to_json(self) -> str:
        required = {"version": FORMAT_VERSION, "layout": self.layout, "columns": self.columns, "rows": self.rows}
        return json.dumps(required | dict(self.origin))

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
        origin = {name: value for name, value in found.items() if name not in (*REQUIRED, "crc32")}
        return cls(found["layout"], found["columns"], found["rows"], origin)


def describe(rows: Rows, earlier: Description | None = None) -> Description:
    """Strings get the greater of two widths."""
    described: Description = {}
    for name, value in rows.items():
        structure = earlier[name]["nest"] if earlier else nest.flatten(value, sorted_levels=0)[1]
        leaves = [leaf_at(value, path) for path in nest.paths(structure)]
        dtypes = [leaf.dtype for leaf in leaves]
        if earlier:
            dtypes = list(map(np.promote_types, dtypes, earlier[name]["dtypes"]))
        shapes = [leaf.shape[1:] for leaf in leaves]
        described[name] = {"nest": structure, "dtypes": [dtype.str for dtype in dtypes], "shapes": shapes}
    return described


def leaves_of(described: ColumnDescription) -> list[tuple[tuple[Key, ...], str, Shape]]:
    """The path, the dtype's code and a row's shape, for each leaf."""
    return list(zip(nest.paths(described["nest"]), described["dtypes"], described["shapes"], strict=True))


def restore(name: str, described: ColumnDescription, found: Nest, may_widen: bool = False) -> Nest:
    """Builds a column as it was described, from a nest of arrays or a list of JSON cells.

    `may_widen` admits longer strings: a tool that joins files keeps the header of only one.
    """
    leaves = []
    for path, code, shape in leaves_of(described):
        try:
            values = [leaf_at(cell, path) for cell in found] if isinstance(found, list) else leaf_at(found, path)
            if name == INFO and isinstance(found, list) and np.dtype(code).kind == "f":
                values = with_info_gaps(np.array(values, object)).tolist()
            leaves.append(_typed(values, np.dtype(code).newbyteorder("="), may_widen).reshape(len(values), *shape))
        except (OverflowError, TypeError, ValueError) as error:
            raise StorageError(f"column {name!r} does not hold rows of {code}{list(shape)}: {error}") from error
    return nest.unflatten(described["nest"], leaves)


def _typed(values: ArrayLike, dtype: np.dtype[Any], may_widen: bool) -> Array:
    found = np.asarray(values)
    if dtype.kind not in "biufSU" or found.size * dtype.itemsize > max(8 * found.nbytes, 1 << 30):
        raise ValueError("no recording has that dtype")
    if found.dtype == object and any(value is None for value in found.flat):  # NumPy would make it NaN or False.
        raise ValueError(f"it holds null. {NULL_ADVICE}")
    if found.size and (dtype.kind in "SU") != (found.dtype.kind in "SU"):
        raise ValueError(f"it holds {found.dtype}")
    if dtype.kind == "S" and found.dtype.kind == "U":
        values = found = np.char.encode(found, "latin-1")
    if may_widen and dtype.kind == found.dtype.kind in "SU":
        dtype = np.promote_types(dtype, found.dtype)
    typed = np.asarray(values, dtype)
    if dtype.kind in "biuSU" and found.size and found.dtype != dtype and not np.array_equal(typed, found):
        raise ValueError("a value would change")
    return typed
