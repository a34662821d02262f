"""NumPy columns to Arrow and back."""

import math

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import INFO
from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest
from headrace.replay.recordings.extras import pa
from headrace.replay.recordings.header import is_large
from headrace.replay.recordings.null_columns import warn_of_info_gaps
from headrace.replay.recordings.parquet.extension_types import TensorLayout, child_field, holds_pickles, tensor_layout
from headrace.replay.recordings.rows import NULL_ADVICE
from headrace.replay.recordings.successors import Successors


def to_arrow(value: Nest, write_tensors: bool) -> "pa.Array | None":
    """A nest becomes a struct whose leaves are in `nest.flatten`'s order. One without leaves gives None."""
    if not isinstance(value, dict | tuple):
        if value.dtype == object:
            return _packed_episodes(value)
        if write_tensors or not is_large(value.dtype, value.shape[1:]):
            return _typed_array(np.asarray(value))
        if isinstance(value, Successors):
            return pa.chunked_array(list(map(_binary_cells, value.chunks)))
        return _binary_cells(value)
    keys = sorted(value, key=str) if isinstance(value, dict) else range(len(value))
    arrays = {str(key): to_arrow(value[key], write_tensors) for key in keys}
    children = {key: array for key, array in arrays.items() if array is not None}
    return pa.StructArray.from_arrays(list(children.values()), list(children)) if children else None


def _binary_cells(leaf: Array) -> "pa.Array":
    """Each row's bytes, without a copy. Parquet would encode a list value by value, which is many times slower."""
    data = pa.py_buffer(np.ascontiguousarray(leaf))
    return pa.Array.from_buffers(pa.binary(leaf[0].nbytes), len(leaf), [None, data])


def _packed_episodes(cells: Array) -> "pa.Array":
    """A single cell is not copied. Long episodes come one at a time."""
    if len(cells) > 1:
        return pa.array(cells.tolist(), pa.binary())
    offsets = np.array([0, len(cells[0])], np.int32)
    return pa.Array.from_buffers(pa.binary(), 1, [None, pa.py_buffer(offsets), pa.py_buffer(cells[0])])


def _typed_array(leaf: Array) -> "pa.Array":
    """Scalars, lists or tensors. Numbers are not copied."""
    if leaf.dtype.kind in "biuf":
        values = pa.array(np.ascontiguousarray(leaf).reshape(-1))
    elif leaf.strides == (0,):
        values = pa.repeat(leaf.item(0), len(leaf))
    else:
        # pa.array would cut a NumPy string at its first zero byte.
        values = pa.array(leaf.reshape(-1).tolist(), pa.string() if leaf.dtype.kind == "U" else pa.binary())
    shape = leaf.shape[1:]
    if not shape:
        return values
    if 0 in shape:
        return pa.array([[]] * len(leaf), pa.list_(values.type))
    lists = pa.FixedSizeListArray.from_arrays(values, math.prod(shape))
    if len(shape) == 1:
        return lists
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), lists)


def to_numpy(array: "pa.Array", name: str, stored: "pa.Field | None") -> Nest:
    """Writable arrays, shaped as the column's field in the `stored_schema` says. A struct becomes a dict."""
    if holds_pickles(stored):
        raise StorageError(f"column {name!r} holds pickled objects, which could run code. Leave it out with columns=")
    if array.null_count:
        array = _without_nulls(array, name)
    if pa.types.is_struct(array.type):
        children = zip((field.name for field in array.type), array.flatten(), strict=True)
        return {key: to_numpy(values, f"{name}/{key}", child_field(stored, key)) for key, values in children}
    if isinstance(array, pa.ListArray):
        lengths = np.unique(array.value_lengths().to_numpy())
        if len(lengths) > 1:
            raise StorageError(f"the rows of column {name!r} differ in length. Save each module_id on its own")
        values = to_numpy(array.flatten(), name, child_field(stored, None))
        layout = tensor_layout(stored) or TensorLayout(lengths.tolist())
        if len(lengths) and math.prod(layout.shape) != lengths[0]:
            raise StorageError(f"column {name!r} claims the shape {layout.shape} for {lengths[0]} values")
        return nest.map_leaves(lambda leaf: _shaped(leaf, len(array), layout), values)
    if pa.types.is_string(array.type):  # Ids repeat, so few Python strings need be made.
        encoded = array.dictionary_encode()
        return np.array(encoded.dictionary.to_pylist(), str).take(encoded.indices.to_numpy())
    if pa.types.is_fixed_size_binary(array.type):
        width = array.type.byte_width
        cells = np.frombuffer(array.buffers()[1], f"S{width}", len(array), array.offset * width)
        return np.require(cells, requirements="W")
    if pa.types.is_decimal(array.type):  # DuckDB makes a decimal of a literal such as 1.0.
        array = array.cast(pa.string()).cast(pa.float64())  # A direct cast does not give the nearest float.
    values = array.to_numpy(zero_copy_only=False, writable=True)
    return np.array(values.tolist()) if values.dtype == object else values


def _shaped(values: Array, rows: int, layout: TensorLayout) -> Array:
    shaped = values.reshape(rows, *layout.shape, *values.shape[1:])
    return shaped if layout.permutation is None else shaped.transpose(0, *[axis + 1 for axis in layout.permutation])


def _without_nulls(array: "pa.Array", path: str) -> "pa.Array":
    all_null = pa.types.is_null(array.type)
    if path.partition("/")[0] != INFO or not (all_null or pa.types.is_floating(array.type)):
        raise StorageError(f"column {path!r} holds null. {NULL_ADVICE}")
    warn_of_info_gaps()
    return (array.cast(pa.float64()) if all_null else array).fill_null(math.nan)
