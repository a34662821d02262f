"""Keeps each env's own info, and batches the infos as Gymnasium does, but without cutting a value."""

from collections.abc import Mapping

import numpy as np

from headrace.core.batch.dtypes import with_rows
from headrace.core.nest import Array, Nest
from headrace.core.spaces.infos import join_exactly
from headrace.workers.envs.info_keys import DEEPEST_INFO

_NO_INFO: Mapping[str, Nest] = {}


class RawInfos:
    """Each env's info as the env itself gave it.

    `is_all` says that no vector wrapper can add to these. Then the batch gets only the masks, unless the policy
    `wants_info`, since batching is slow.
    """

    def __init__(self, num_envs: int, is_all: bool, wants_info: bool) -> None:
        self._blank: list[Nest] = [_NO_INFO] * num_envs
        self.latest = list(self._blank)
        self.finals = list(self._blank)
        """In same-step mode, the info of each env's latest end."""
        self.is_all = is_all
        self._batches_all = wants_info or not is_all
        self._batch: dict[str, Nest] = {}

    def begin(self) -> dict[str, Nest]:
        """Call it before each step or reset. Returns the batch, which `add` and `add_end` then fill."""
        self.latest[:] = self._blank
        self._batch = {}
        return self._batch

    def add(self, env: int, info: object) -> None:
        if not (isinstance(info, (dict, Mapping)) and info):
            return
        self.latest[env] = dict(info)  # The envs may share one dict.
        if self._batches_all:
            _gather(len(self.latest), self._batch, info, env)
        elif "action_mask" in info:
            _gather(len(self.latest), self._batch, {"action_mask": info["action_mask"]}, env)

    def add_end(self, env: int, obs: Nest, info: object) -> None:
        """In same-step mode: an episode's last observation and info."""
        self.finals[env] = _kept(info, 0) if isinstance(info, (dict, Mapping)) and info else _NO_INFO
        if self._batches_all:
            _gather(len(self.latest), self._batch, {"final_obs": obs, "final_info": info}, env)


def _kept(value: Nest, depth: int) -> Nest:
    """Copies the dicts, lists and arrays, which the reset might write to. Other objects may refuse to be copied."""
    if isinstance(value, (dict, Mapping)) and depth <= DEEPEST_INFO:
        return {key: _kept(item, depth + 1) for key, item in value.items() if item is not value}
    return value.copy() if type(value) in (np.ndarray, list) else value


def _gather(num_envs: int, infos: dict[str, Nest], info: object, index: int, depth: int = 0) -> dict[str, Nest]:
    """Adds one env's info as Gymnasium does, but where a value does not fit, its column widens, at last to objects."""
    for key, value in info.items() if isinstance(info, (dict, Mapping)) else ():
        column = infos.get(key)
        mark = f"_{key}"
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue  # Gymnasium uses "_key" to flag the envs that gave "key", so this name is taken.
        if column is None or mark not in infos:
            infos[mark] = np.zeros(num_envs, bool)
        if key == "final_obs" or depth == DEEPEST_INFO:
            infos[key] = _with_object(column, infos[mark], index, value)
        elif isinstance(value, dict) and not isinstance(column, np.ndarray):
            infos[key] = _gather(num_envs, column or {}, value, index, depth + 1)
        else:
            infos[key] = _with_value(column, infos[mark], index, value)
        infos[mark][index] = True
    return infos


def _with_value(column: Nest, present: Array, index: int, value: Nest) -> Array:
    if isinstance(value, (float, int, np.number, np.bool_, np.ndarray)):
        array = np.asarray(value)
        column = np.zeros((len(present), *array.shape), array.dtype) if column is None else column
        if type(column) is np.ndarray and column.shape[1:] == array.shape:
            kinds = {column.dtype.kind, array.dtype.kind}
            if column.dtype == array.dtype or (kinds <= set("biufc") and join_exactly([column, array])):
                return with_rows(slice(index, index + 1), column, array)
    return _with_object(column, present, index, value)


def _with_object(column: Nest, present: Array, index: int, value: object) -> Array:
    objects: Array = column
    if not (isinstance(column, np.ndarray) and column.dtype == object and column.ndim == 1):
        objects = np.full(len(present), None, object)
        for row in present.nonzero()[0].tolist():
            objects[row] = _row(column, row)
    objects[index] = value
    return objects


def _row(column: Nest, row: int) -> object:
    if not isinstance(column, dict):
        return column[row]
    return {key: _row(part, row) for key, part in column.items() if f"_{key}" in column and column[f"_{key}"][row]}
