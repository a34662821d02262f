"""Rows from JSON records without our header: RLlib's batches, or one step a record."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import INFO
from headrace.core.errors import StorageError
from headrace.core.nest import Array, Nest
from headrace.replay.recordings.null_columns import NullColumns, with_info_gaps
from headrace.replay.recordings.projection import Projection, has_added_run_id
from headrace.replay.recordings.rllib.columns import INFOS, TIME_LIMIT, normalised, time_limits, to_read
from headrace.replay.recordings.rllib.pickled_cells import is_pickled, unpickle
from headrace.replay.recordings.rows import NULL_ADVICE, RUN_ID, Rows, check_plain, count

Record: TypeAlias = dict[str, Any]
_Path: TypeAlias = tuple[Hashable, ...]
"""A policy's id, a column's name, and the keys and positions below it."""

AS_LINES = "In pandas, save it with orient='records', lines=True"
_ONE_VALUE_A_STEP = ("rewards", "terminateds", "dones", "eps_id", "t")
_ACTIONS = ("actions", "prev_actions")
_MAY_BE_TUPLES = (*_ACTIONS, "obs", "new_obs")


class RecordReader:
    """Reads one file's records. `from_the_start` gives them all again, for when one alone is ambiguous."""

    def __init__(self, projection: Projection, from_the_start: Callable[[], Iterator[Record]]) -> None:
        self._projection = projection
        self._from_the_start = from_the_start
        self._is_tuple: dict[_Path, bool] = {}
        self._nulls = NullColumns()

    def rows(self, records: list[Record]) -> Iterator[Rows]:
        """The records have the same keys."""
        first = records[0]
        rewards = first.get("rewards")
        if isinstance(rewards, dict) and rewards and all(map(str.isdigit, rewards)):
            raise StorageError(f"it holds a table by columns. {AS_LINES}")
        if "policy_batches" not in first and not _is_batch(first):
            yield self._batch({name: [record[name] for record in records] for name in first}, None, None, self._nulls)
            return
        for record in records:
            for module_id, batch in _batches(record).items():
                steps = _steps(batch)
                rows = self._batch(batch, module_id, steps, NullColumns())
                yield rows if module_id is None else rows | {"module_id": np.full(steps or count(rows), module_id)}

    def columns(self, records: list[Record], names: Iterable[str]) -> Rows:
        """The named columns that are not null. Each record is one step."""
        cells = {name: [record[name] for record in records] for name in names}
        rows = {x: _from_rows(x, cells[x]) for x in cells if not self._nulls.leaves_out(x, _is_null(cells[x]))}
        check_plain(rows)
        return rows

    def _batch(self, record: Record, module_id: str | None, steps: int | None, nulls: NullColumns) -> Rows:
        """`steps` is None unless a column may be a tuple of arrays, with its rows on the second axis."""
        rows = {}
        run_id_is_added = has_added_run_id(record, None)
        for name in to_read(record, self._projection):
            if name == INFOS:
                rows[name] = _time_limits(record[name])
            elif name == RUN_ID and run_id_is_added and isinstance(record[name], list):
                rows[name] = np.array([str(run or "") for run in record[name]])
            elif not nulls.leaves_out(name, _is_null(record[name])):
                rows[name] = self._column(record[name], (module_id, name), steps if name in _MAY_BE_TUPLES else None)
        return normalised(rows, run_id_is_added)

    def _column(self, cells: Any, path: _Path, steps: int | None) -> Nest:
        if cells is None:
            raise StorageError(f"column {path[1]!r} holds null. {NULL_ADVICE}")
        if is_pickled(cells):
            return unpickle(cells)
        if isinstance(cells, dict):
            return {key: self._column(item, (*path, key), steps) for key, item in cells.items()}
        if steps and isinstance(cells, list) and self._holds_parts(cells, path, steps):
            return tuple(self._column(part, (*path, place), steps) for place, part in enumerate(cells))
        return _from_rows(str(path[1]), cells)

    def _holds_parts(self, cells: list[Any], path: _Path, steps: int) -> bool:
        """RLlib writes a Tuple's arrays one after another, so `[[0, 1], [2, 3]]` is two steps or two parts."""
        verdict = _is_tuple(cells, steps, path)
        if verdict is not None or steps == 1:  # With one step, both readings give the same values.
            return bool(verdict)
        if path not in self._is_tuple:
            others = filter(None, (_cells_at(record, path) for record in self._from_the_start()))
            verdicts = (_is_tuple(*found, path) for found in others)
            verdict = next((verdict for verdict in verdicts if verdict is not None), None)
            if verdict is None and path[1] in _ACTIONS:
                raise StorageError(
                    f"column {path[1]!r} is {steps} lists of {steps} in a batch of {steps} steps, and no other line "
                    "shows whether those are the steps or the parts of an unflattened Tuple. Save a batch of another "
                    "length in the same file, or one step a line"
                )
            self._is_tuple[path] = bool(verdict)
        return self._is_tuple[path]


def _batches(record: Record) -> dict[str | None, Record]:
    batches: dict[str | None, Record] = record.get("policy_batches", {None: record})
    return batches


def _is_batch(record: Record) -> bool:
    cell = next((record[name] for name in (*_ONE_VALUE_A_STEP, "actions") if record.get(name) is not None), None)
    return isinstance(cell, list) or (is_pickled(cell) and np.ndim(unpickle(cell)) > 0)


def _steps(batch: Record) -> int | None:
    cells = next((batch[name] for name in _ONE_VALUE_A_STEP if batch.get(name) is not None), None)
    if is_pickled(cells):
        return len(unpickle(cells))
    return len(cells) if isinstance(cells, list) else None


def _cells_at(record: Record, path: _Path) -> tuple[list[Any], int] | None:
    """The list at the path, and the steps of its batch."""
    cells: Any = _batches(record)
    for key in path:
        if not (key in cells if isinstance(cells, dict) else isinstance(cells, list) and key in range(len(cells))):
            return None
        cells = cells[key]
    steps = _steps(_batches(record)[None if path[0] is None else str(path[0])])
    return (cells, steps) if steps and isinstance(cells, list) else None


def _has_rows(part: object, steps: int) -> bool:
    if isinstance(part, list) and len(part) == steps:
        return True
    items = list(part.values()) if isinstance(part, dict) else part
    return isinstance(items, list) and bool(items) and all(_has_rows(item, steps) for item in items)


def _outline(part: object, with_type: bool) -> Hashable:
    """The lengths down to its first value, and that value's type."""
    if isinstance(part, list):
        return len(part), _outline(part[0], with_type) if part else None
    return tuple(part) if isinstance(part, dict) else with_type and type(part).__name__


def _is_tuple(cells: list[Any], steps: int, path: _Path) -> bool | None:
    """Whether the cells are the parts of a Tuple, and not rows. None if they could be either."""
    if not cells or not all(_has_rows(part, steps) for part in cells):
        return False
    if len(cells) != steps or len({_outline(part, path[1] in _ACTIONS) for part in cells}) > 1:  # Rows would be alike.
        return True
    return False if isinstance(cells[0], dict) or len(cells[0]) != steps else None


def _is_null(cells: object) -> bool:
    return cells is None or (isinstance(cells, list) and len(cells) > 0 and all(cell is None for cell in cells))


def _time_limits(infos: object) -> Array:
    if isinstance(infos, dict):  # By key, not by step.
        infos = [{TIME_LIMIT: value} for value in infos.get(TIME_LIMIT) or ()]
    return time_limits(infos if isinstance(infos, list) else ())


def _from_rows(name: str, cells: Any) -> Nest:
    """A column from one cell a step."""
    if isinstance(cells, list) and cells:
        if name == INFO:
            cells = with_info_gaps(np.array(cells, object)).tolist()
        if any(cell is None for cell in cells):
            raise StorageError(f"column {name!r} holds null. {NULL_ADVICE}")
        if is_pickled(cells[0]):
            return nest.stack([unpickle(cell) for cell in cells])
        if isinstance(cells[0], dict):
            return {key: _from_rows(name, [cell[key] for cell in cells]) for key in cells[0]}
        if _are_tuples(cells):
            return tuple(_from_rows(name, list(part)) for part in zip(*cells, strict=True))
    try:
        column = np.array(cells)
    except ValueError as error:
        raise StorageError(f"the rows of column {name!r} differ in shape") from error
    if column.dtype.kind == "U":
        texts = [value for value in np.array(cells, object).flat if isinstance(value, str)]
        if len(texts) < column.size:
            raise StorageError(f"column {name!r} holds the text {texts[0]!r} where a number belongs")
    return column


def _outer_shape(part: object) -> int | str:
    if isinstance(part, list):
        return len(part)
    return "dict" if isinstance(part, dict) else "scalar"


def _are_tuples(cells: list[Any]) -> bool:
    """Whether each cell is a list of as many parts, which no one array could hold."""
    if not isinstance(cells[0], list):
        return False
    shapes = {_outer_shape(part) for part in cells[0]}
    return len(shapes) > 1 and all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells)
