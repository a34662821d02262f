"""The column that keeps nests and shapes in the rows themselves, since most tools drop a Parquet file's header."""

import json
import math

from headrace.core import nest
from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest, Structure
from headrace.replay.recordings.header import Description
from headrace.replay.recordings.rows import Rows, Shape, leaf_at

SHAPES = "_shapes"


def shapes_text(described: Description) -> str | None:
    """None if every column is a scalar or a vector, which any tool keeps."""
    losable = {
        name: [column["nest"], column["shapes"]]
        for name, column in described.items()
        if column["shapes"] and (column["nest"] is not None or len(column["shapes"][0]) > 1)
    }
    return json.dumps(losable, separators=(",", ":")) if losable else None


def reshaped(rows: Rows, texts: Array) -> Rows:
    """The rows with the nests and shapes that `texts`, their values of the column, give them."""
    if (texts != texts[0]).any():
        raise StorageError(f"its rows differ in shape, as column {SHAPES!r} shows. Save each module_id on its own")
    known = json.loads(str(texts[0]))
    return {name: _reshaped(value, *known[name]) if name in known else value for name, value in rows.items()}


def _reshaped(value: Nest, structure: Structure, shapes: list[Shape]) -> Nest:
    """A column that somebody has given other parts or sizes stays as they made it."""
    paths = nest.paths(structure)
    found = {tuple(map(str, path)) for path in nest.paths(nest.flatten(value)[1])}
    if found != {tuple(map(str, path)) for path in paths}:
        return value
    leaves = [_with_shape(leaf_at(value, path), shape) for path, shape in zip(paths, shapes, strict=True)]
    return nest.unflatten(structure, leaves)


def _with_shape(leaf: Array, shape: Shape) -> Array:
    return leaf.reshape(len(leaf), *shape) if leaf.shape[1:] == (math.prod(shape),) else leaf
