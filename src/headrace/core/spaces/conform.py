"""Gives observations and actions the form of their space: its keys in its order, its shapes and its dtypes."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np
from gymnasium import spaces

from headrace.core.batch.dtypes import holds
from headrace.core.errors import BatchError
from headrace.core.nest import Array, DType, Key, Nest
from headrace.core.spaces.values import Lead, Space, is_text, parts_of

Conform: TypeAlias = Callable[[Nest, Lead], Nest]
"""Takes a value and its leading axes. What it returns shares no memory with the value."""

# A Text's column is as wide as its `max_length`, so that its dtype stays put, unless that would be mostly padding.
_WIDEST_PADDING = 256


def conformer(space: Space, name: str, *, single: bool = False) -> Conform:
    """A `Conform` that raises rather than change a value. With `single` it takes one value without a batch axis."""
    if (parts := parts_of(space)) is not None:
        conformers = {key: conformer(part, f"{name}[{key!r}]", single=single) for key, part in parts}
        return partial(_parts, name, conformers, isinstance(space, spaces.Dict))
    if is_text(space):
        return partial(_text, name, min(space.max_length, _WIDEST_PADDING) if isinstance(space, spaces.Text) else 1)
    if space.shape is None or space.dtype is None or space.dtype.kind not in "biuf":
        return partial(_objects, single)
    return partial(_numbers, name, space, space.shape, space.dtype)


def batched(space: Space, items: "list[Nest] | Array", name: str = "obs") -> Nest:
    """Single values as one batch."""
    if (parts := parts_of(space)) is None:
        if (block := _as_block(space, items)) is not None:
            return conformer(space, name)(block, (len(items),))
        conform = conformer(space, name, single=True)
        return np.concatenate([conform(item, (1,)) for item in items])
    columns = {key: batched(part, [_part(name, x, key) for x in items], f"{name}[{key!r}]") for key, part in parts}
    if isinstance(space, spaces.Dict):
        return columns
    for item in items:
        _check_length(name, item, len(parts))
    return tuple(columns.values())


def _check_length(name: str, value: Nest, length: int) -> None:
    if len(value) != length:
        raise BatchError(f"{name} is not nested as its space is: it has {len(value)} parts, not {length}.")


def _as_block(space: Space, items: "list[Nest] | Array") -> Array | None:
    """One array of numbers with the space's shape in each row, or None if the items must be read one by one."""
    if space.dtype is None or space.dtype.kind not in "biuf":
        return None
    try:
        block = np.array(items)
    except (TypeError, ValueError):
        return None
    # An array of floats might have rounded the whole numbers among the items.
    is_exact = block.dtype.kind in "biu" or (block.dtype.kind == space.dtype.kind == "f")
    return block if is_exact and block.shape[1:] == space.shape else None


def _part(name: str, value: Nest, key: Key) -> Nest:
    try:
        return value[key]
    except (LookupError, TypeError):
        found = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise BatchError(f"{name} is not nested as its space is: it needs the part {key!r}, and has {found}.") from None


def _parts(name: str, conformers: Mapping[Key, Conform], as_dict: bool, value: Nest, lead: Lead) -> Nest:
    parts = {key: conform(_part(name, value, key), lead) for key, conform in conformers.items()}
    if not as_dict:
        _check_length(name, value, len(parts))
    return parts if as_dict else tuple(parts.values())


def _shaped(name: str, value: Nest, shape: tuple[int, ...]) -> Array:
    """Axes of length one may come or go, since that moves no value."""
    try:
        array = np.asarray(value)
        array = np.array(array.tolist()) if array.dtype.kind in "OT" else array
    except (TypeError, ValueError) as error:
        raise BatchError(f"{name} is ragged, or no array: {error}") from error
    if array.shape == shape:
        return array
    if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
        raise BatchError(f"{name} has shape {array.shape}, but its space needs {shape}. Mend the one that is wrong.")
    return array.reshape(shape)


def _numbers(name: str, space: Space, shape: tuple[int, ...], dtype: DType, value: Nest, lead: Lead) -> Array:
    if type(value) is np.ndarray and value.dtype == dtype and value.shape == lead + shape:
        return value.copy()
    array = _shaped(name, value, lead + shape)
    if array.dtype.kind not in "biuf":
        raise BatchError(f"{name} is no array of numbers, as its space {space} needs, but {array.ravel()[:3]}.")
    if dtype.kind != "f" and array.dtype != dtype and not holds(dtype, array):
        raise BatchError(
            f"{name} holds {array.dtype} values from {array.min()} to {array.max()}, which would be cut to fit its "
            f"space, {space}. Convert them, or declare the space that they are in."
        )
    return array.astype(dtype)


def _text(name: str, width: int, value: Nest, lead: Lead) -> Nest:
    array = _shaped(name, value, lead)
    if array.dtype.kind != "U":
        raise BatchError(f"{name} must be text, as its space says, not {array.ravel()[:3]}.")
    return array.astype(np.promote_types(array.dtype, f"U{width}"))[()]


def _objects(single: bool, value: Nest, lead: Lead) -> Nest:
    """Copies values that only a connector can read, as an array of objects: a tuple of rows would pass for a nest."""
    value = copy.deepcopy(value)
    if not lead or not (single or isinstance(value, tuple | list)):
        return value
    return np.fromiter([value] if single else value, object)
