"""Rows: a dict of equally long columns with one step a row. Unlike a batch, it has no sequences or bootstrap_obs."""

import math
import secrets
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import END_FLAGS, POSITION
from headrace.core.batch.multi_agent import MultiAgentBatch
from headrace.core.batch.sample_batch import SampleBatch
from headrace.core.errors import BatchError, StorageError
from headrace.core.interfaces import DEFAULT_POLICY_ID
from headrace.core.nest import Array, Nest
from headrace.replay.recordings.successors import Successors, successors_of

Rows: TypeAlias = dict[str, Nest]
RowMapping: TypeAlias = Callable[[Rows], Mapping[str, Nest]]
Constants: TypeAlias = Mapping[str, str | int | None]
"""Columns that a file adds to the rows, each with its one value."""
Shape: TypeAlias = Sequence[int]
_Column = TypeVar("_Column")

RUN_ID = "run_id"
IDS = ("eps_id", "agent_id", "module_id")
LIFE = "headrace_life"
"""A column that a Recorder adds to the steps of agents: a number that tells one life of an agent from its others."""
AGENT_INDEX = "agent_index"
"""The column by which RLlib's older files tell agents apart."""
BOOKKEEPING = (*IDS, "t", *END_FLAGS)
"""The columns of which an episode in msgpack keeps only the last value."""
_ORDER = ("eps_id", "t", "agent_id", "module_id", "obs", "actions", "rewards", "new_obs", *END_FLAGS, "weights_version")
NULL_ADVICE = "Drop or fill those rows, or leave the column out with columns=. pandas saves NaN as null"
NULLABLE = {"eps_id": "int64", "t": "int64", "agent_id": "string", "weights_version": "int64"}
"""The columns, with their Arrow types, that a file has as null if the batch lacks them."""


def count(rows: Rows) -> int:
    """The length of the first leaf. The other columns are not walked, since this is called often."""
    return next((len(leaf) for column in rows.values() for leaf in nest.leaves(column)), 0)


def nbytes(rows: Rows) -> int:
    return sum(leaf.nbytes for leaf in nest.leaves(rows))


def rows_within(limit: int, rows: Rows) -> int:
    """How many such rows take `limit` bytes, but at least one."""
    return max(limit * count(rows) // max(nbytes(rows), 1), 1)


def as_arrays(rows: Rows) -> Rows:
    """The rows with a real array in the place of any `Successors`."""
    return {name: np.asarray(value) if isinstance(value, Successors) else value for name, value in rows.items()}


def is_flat(rows: Rows, name: str) -> bool:
    """Whether there is such a column, with one value a row."""
    column = rows.get(name)
    return isinstance(column, np.ndarray) and column.ndim == 1


def obs_checksum(rows: Rows, name: str, row: int) -> int | None:
    """A CRC-32 of one row's `obs` or `new_obs`, or None unless there are both. It ignores dtypes, which JSON loses."""
    if "obs" not in rows or "new_obs" not in rows:
        return None
    crc = 0
    for leaf in nest.leaves(rows[name]):
        value = leaf[row : row + 1]
        if value.dtype.kind in "SU":
            data = repr(value.tolist()).encode()
        else:
            data = np.asarray(value, None if value.itemsize == 1 else np.float64).tobytes()
        crc = zlib.crc32(data, crc)
    return crc


def take(rows: Rows, index: slice | Array) -> Rows:
    return {k: value[index] if type(value) is np.ndarray else nest.take(value, index) for k, value in rows.items()}


def slices_of(rows: Rows, size: int) -> Iterator[Rows]:
    """Views of `size` rows, of which the last may be shorter."""
    total = count(rows)
    return iter([rows]) if total <= size else (take(rows, slice(at, at + size)) for at in range(0, total, size))


def concatenate(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    return {name: nest.map_leaves(_join, *[part[name] for part in parts]) for name in parts[0]}


def _join(*leaves: Array) -> Array:
    first = leaves[0]
    if len(first.shape) == 1 and all(leaf.strides == (0,) and leaf[0] == first[0] for leaf in leaves):
        return np.broadcast_to(first[:1], sum(map(len, leaves)))
    return np.concatenate(leaves)


def signature(rows: Rows) -> Hashable:
    """Equal for rows that can share a file. The width of strings may differ."""
    leaves, structure = nest.flatten(rows)
    return structure, tuple([(x.dtype.kind if x.dtype.kind in "SU" else x.dtype, x.shape[1:]) for x in leaves])


def kind_of(rows: Rows) -> Hashable:
    """Equal for rows that can be joined: their dtypes may differ, as long as one holds the values of both."""
    leaves, structure = nest.flatten(rows)
    # No integer type holds both uint64 and int64.
    return structure, tuple([(x.dtype.kind in "SU", x.dtype == np.uint64, x.shape[1:]) for x in leaves])


def check_plain(rows: Rows) -> None:
    """Refuses rows from a file unless all their leaves hold plain values."""
    for name, value in rows.items():
        if any(leaf.dtype == object for leaf in nest.leaves(value)):
            raise StorageError(f"column {name!r} holds null, or objects. {NULL_ADVICE}")


def in_file_order(columns: Mapping[str, _Column]) -> dict[str, _Column]:
    return {name: columns[name] for name in _ORDER if name in columns} | dict(columns)


def rows_of(batch: object, to_rows: RowMapping | None, copy: bool) -> Iterator[tuple[str, Rows]]:
    """Each policy's id and new steps. With `copy` they share no memory with `batch`, and a compressed one stays so."""
    if not isinstance(batch, Mapping):
        raise BatchError(f"write() takes a batch or a mapping of columns, not a {type(batch).__name__}.")
    for module_id, part in batch.items() if isinstance(batch, MultiAgentBatch) else [(DEFAULT_POLICY_ID, batch)]:
        steps = part if isinstance(part, SampleBatch) else SampleBatch(part)
        if copy:
            steps = steps.copy()
        rows = _new_steps(steps, module_id) if steps.count else {}
        if to_rows and count(rows):
            mapped = to_rows(as_arrays(rows))
            if not isinstance(mapped, Mapping):
                raise BatchError(f"to_rows must return a mapping of columns, not a {type(mapped).__name__}.")
            rows = dict(SampleBatch(mapped).copy())
        if count(rows):
            yield module_id, {name: _storable(name, value) for name, value in rows.items()}


def sequence_ids(batch: SampleBatch) -> Rows:
    """A new `eps_id` for each sequence of a batch with `lengths`, if no column shows where its sequences stop."""
    offsets = batch.offsets
    if offsets is None or batch.unroll_length or any(name in batch for name in POSITION):
        return {}
    if "obs" in batch and any(name in batch for name in END_FLAGS):
        return {}
    first = secrets.randbits(62)  # Other batches, and other recorders of the run, number theirs too.
    return {"eps_id": np.arange(first, first + len(offsets) - 1).repeat(np.diff(offsets))}


def _new_steps(batch: SampleBatch, module_id: str) -> Rows:
    rows = dict(batch) | sequence_ids(batch)
    if "obs" in rows and "new_obs" not in rows:
        try:
            rows["new_obs"] = successors_of(batch)
        except BatchError as error:
            raise BatchError(f"The batch has no 'new_obs' column to record, and {error}") from error
    rows.setdefault("module_id", np.broadcast_to(np.array([module_id]), batch.count))
    if "valid" in rows or "replayed" in rows:
        kept = np.logical_and(rows.pop("valid", True), np.logical_not(rows.pop("replayed", False)))
        rows = rows if kept.all() else take(rows, kept)
    return in_file_order(rows)


def _storable(name: str, value: Nest) -> Nest:
    if not isinstance(name, str):
        raise BatchError(f"A column's name must be a string, not {name!r}.")
    if isinstance(value, dict | tuple):
        return nest.map_leaves(lambda leaf: _storable(name, leaf), value)
    dtype = value.dtype
    if dtype.kind not in "biufSU" or (dtype.kind == "f" and dtype.itemsize > 8):
        raise BatchError(
            f"Column {name!r} has dtype {dtype}. A recording holds bools, integers, floats and fixed-width strings: "
            "convert the column or leave it out, for example with to_rows."
        )
    return value if dtype.isnative else value.astype(dtype.newbyteorder("="))


def leaf_at(value: Nest, path: Sequence[Hashable]) -> Nest:
    """Follows a path. Files have strings for keys, and Parquet for a tuple's positions too."""
    for key in path:
        value = value[str(key)] if isinstance(value, dict) and key not in value else value[key]
    return value


def flat_array(data: bytes, code: str, shape: Shape) -> Array:
    """Views a file's bytes, once they are known to be plain values of that dtype and shape."""
    dtype = np.dtype(code)
    if dtype.kind not in "biufcSU" or not dtype.itemsize:
        raise StorageError(f"it holds an array of dtype {dtype}, which is refused")
    if math.prod(map(int, shape)) * dtype.itemsize != len(data):
        raise StorageError(f"an array of {len(data)} bytes claims to be {dtype}{list(shape)}")
    return np.frombuffer(data, dtype)
