"""NumPy columns to Arrow and back."""

import json
import math
from collections.abc import Callable

import numpy as np

from headrace.core import nest
from headrace.core.columns import INFO
from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest
from headrace.replay.offline.extras import pa
from headrace.replay.offline.null_columns import warn_of_info_gaps
from headrace.replay.offline.rows import NULL_ADVICE


def to_arrow(value: Nest, convert: Callable[[Array], "pa.Array"]) -> "pa.Array | None":
    """A nest becomes a struct whose leaves are in `nest.flatten`'s order. One without leaves gives None."""
    if not isinstance(value, dict | tuple):
        return convert(value)
    keys = sorted(value, key=str) if isinstance(value, dict) else range(len(value))
    children = {str(key): child for key in keys if (child := to_arrow(value[key], convert)) is not None}
    return pa.StructArray.from_arrays(list(children.values()), list(children)) if children else None


def leaf_to_arrow(leaf: Array) -> "pa.Array":
    """Numbers are not copied."""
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
        return empty_lists(len(leaf), values.type)
    lists = pa.FixedSizeListArray.from_arrays(values, math.prod(shape))
    if len(shape) == 1:
        return lists
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), lists)


def empty_lists(count: int, item_type: "pa.DataType") -> "pa.ListArray":
    return pa.ListArray.from_arrays(pa.array(np.zeros(count + 1, np.int32)), pa.array([], item_type))


def to_numpy(array: "pa.Array", field: "pa.Field") -> Nest:
    """Writable arrays, shaped as Arrow's or Ray's tensor types say. A struct becomes a dict."""
    if array.null_count:
        array = _without_nulls(array, field.name)
    shape = None
    if isinstance(array.type, pa.BaseExtensionType):
        shape, array = getattr(array.type, "shape", None), array.storage
    elif field.metadata and b"arrow_tensor" in field.metadata.get(b"ARROW:extension:name", b""):
        shape = json.loads(field.metadata[b"ARROW:extension:metadata"])
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_struct(array.type):
        children = zip(array.type, array.flatten(), strict=True)
        return {x.name: to_numpy(values, x.with_name(f"{field.name}/{x.name}")) for x, values in children}
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = np.unique(array.value_lengths().to_numpy())
        if len(lengths) > 1:
            raise StorageError(f"the rows of column {field.name!r} differ in length. Save each module_id on its own")
        values = to_numpy(array.flatten(), array.type.value_field.with_name(field.name))
        if shape is not None and math.prod(shape) != lengths[0]:
            raise StorageError(f"column {field.name!r} claims the shape {list(shape)} for {lengths[0]} values")
        shape = lengths.tolist() if shape is None else shape
        return nest.map_leaves(lambda leaf: leaf.reshape(len(array), *shape, *leaf.shape[1:]), values)
    if array.type in (pa.string(), pa.large_string()):  # Ids repeat, so few Python strings need be made.
        encoded = array.dictionary_encode()
        return np.array(encoded.dictionary.to_pylist(), str).take(encoded.indices.to_numpy())
    if pa.types.is_decimal(array.type):  # What DuckDB makes of a literal such as 1.0.
        array = array.cast(pa.string()).cast(pa.float64())  # A direct cast does not give the nearest float.
    values = array.to_numpy(zero_copy_only=False, writable=True)
    return np.array(values.tolist()) if values.dtype == object else values


def _without_nulls(array: "pa.Array", path: str) -> "pa.Array":
    all_null = pa.types.is_null(array.type)
    if path.partition("/")[0] != INFO or not (all_null or pa.types.is_floating(array.type)):
        raise StorageError(f"column {path!r} holds null. {NULL_ADVICE}")
    warn_of_info_gaps()
    return (array.cast(pa.float64()) if all_null else array).fill_null(math.nan)
