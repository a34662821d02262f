"""An episode as msgpack, in the form of RLlib's `SingleAgentEpisode` state."""

import uuid
from typing import Any

import numpy as np

from headrace.core import nest
from headrace.core.errors import BatchError, StorageError
from headrace.core.nest import Array, Nest
from headrace.replay.recordings.extras import msgpack
from headrace.replay.recordings.header import Description, restore
from headrace.replay.recordings.projection import ADDED_RUN_ID
from headrace.replay.recordings.rows import (
    BOOKKEEPING,
    RUN_ID,
    Rows,
    check_plain,
    flat_array,
    in_file_order,
    signature,
)

_NEEDED = ("obs", "new_obs", "actions", "rewards")
_NOT_EXTRAS = frozenset((*_NEEDED, *BOOKKEEPING))


def check_packable(rows: Rows) -> None:
    for name in _NEEDED:
        if name not in rows:
            raise BatchError(f"write_episodes needs a {name!r} column, which this batch lacks.")
    for name in (*BOOKKEEPING, "rewards"):
        if name in rows and not isinstance(rows[name], np.ndarray):
            raise BatchError(f"With write_episodes, column {name!r} must be an array, not a nest.")
        if name in rows and name != "rewards" and rows[name].ndim != 1:
            raise BatchError(f"With write_episodes, column {name!r} must hold one value a row.")
    if signature({"": rows["obs"]}) != signature({"": rows["new_obs"]}):
        raise BatchError("With write_episodes, 'obs' and 'new_obs' must have the same dtypes and shapes.")


def _pack_array(array: Array) -> dict[bytes, object]:
    """The form that msgpack-numpy reads."""
    data = np.ascontiguousarray(array).data if array.nbytes > 4096 else array.tobytes()  # A view costs more to make.
    return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": data}


def _buffer(data: object, finalized: bool = True) -> dict[str, object]:
    return {"data": data, "lookback": 0, "finalized": finalized, "space": None}


class EpisodePacker:
    """Keeps msgpack's buffer from one episode to the next, since fresh memory costs more than the packing."""

    def __init__(self) -> None:
        self._packer: msgpack.Packer | None = None
        self._id_prefix = uuid.uuid4().hex
        self._episodes = 0

    def pack(self, episode: Rows, run_id: str) -> bytes:
        """The episode as msgpack. It has no `new_obs`, and one more `obs` than steps."""
        if self._packer is None:
            self._packer = msgpack.Packer(default=_pack_array)
        self._episodes += 1
        return bytes(self._packer.pack(_state(episode, f"{self._id_prefix}-{self._episodes}", run_id)))


def _state(rows: Rows, unique_id: str, run_id: str) -> dict[str, object]:
    size = len(rows["rewards"])
    last = {name: rows[name].item(-1) for name in BOOKKEEPING if name in rows}
    terminated = bool(last.get("terminateds"))
    truncated = bool(last.get("truncateds"))
    stop = last.get("t", size - 1) + 1
    return {
        "id_": unique_id,
        "agent_id": last.get("agent_id"),
        "module_id": last.get("module_id"),
        "multi_agent_episode_id": None,
        "observations": _buffer(rows["obs"]),
        "actions": _buffer(rows["actions"]),
        "rewards": _buffer(rows["rewards"]),
        "infos": _buffer([{}] * (size + 1), finalized=False),
        "extra_model_outputs": {name: _buffer(value) for name, value in rows.items() if name not in _NOT_EXTRAS},
        "is_terminated": terminated,
        # RLlib refuses a recording that holds an episode without an end.
        "is_truncated": truncated or not terminated,
        "t_started": stop - size,
        "t": stop,
        "_observation_space": None,
        "_action_space": None,
        "_start_time": None,
        "_last_step_time": None,
        "custom_data": {"headrace": {"eps_id": last.get("eps_id"), "truncated": truncated, RUN_ID: run_id}},
    }


def _unpack_array(found: dict[str | bytes, Any]) -> object:
    if b"nd" not in found:
        return found
    if found.get(b"kind") or not isinstance(found[b"type"], str) or np.dtype(found[b"type"]).hasobject:
        raise StorageError("an episode holds an array of objects or records, which is refused")
    shape = found.get(b"shape", ())
    return flat_array(found[b"data"], found[b"type"], shape).reshape(shape)


def _steps(buffer: dict[str, Any], stop: int | None = None, skip: int = 0) -> Nest:
    data = buffer["data"]
    span = slice(buffer["lookback"] + skip, stop)
    if buffer["finalized"]:
        return nest.map_leaves(lambda leaf: np.array(leaf[span]), data)
    return nest.stack(data[span]) if data[span] else np.empty(0)


def unpack_episode(cell: bytes, described: Description | None) -> Rows:
    """`described` is None for an episode that RLlib wrote, or whose header another tool dropped."""
    state = msgpack.unpackb(cell, object_hook=_unpack_array, strict_map_key=False, use_list=False)
    if "agent_episodes" in state:
        raise StorageError("it holds RLlib's multi-agent episodes, which are not supported")
    rows = {name: _steps(buffer) for name, buffer in (state["extra_model_outputs"] or {}).items()} | {
        "obs": _steps(state["observations"], stop=-1),
        "new_obs": _steps(state["observations"], skip=1),
        "actions": _steps(state["actions"]),
        "rewards": _steps(state["rewards"]),
    }
    size = len(rows["rewards"])
    ours = (state.get("custom_data") or {}).get("headrace", {})
    is_last = np.arange(size) == size - 1
    rows["t"] = np.arange(size) + state["t_started"]
    rows["terminateds"] = is_last & bool(state["is_terminated"])
    rows["truncateds"] = is_last & bool(ours.get("truncated", state["is_truncated"]))
    ids = {"eps_id": ours.get("eps_id", state["id_"]), "agent_id": state["agent_id"], "module_id": state["module_id"]}
    rows |= {name: np.full(size, value) for name, value in ids.items() if value is not None}
    if described is None:
        check_plain(rows)
        rows = in_file_order(rows)
    else:
        rows = {name: restore(name, spec, rows[name]) for name, spec in described.items()}
    return rows | {ADDED_RUN_ID: np.broadcast_to(str(ours[RUN_ID]), size)} if RUN_ID in ours else rows
