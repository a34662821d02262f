"""The requests and answers of central inference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem

import numpy as np

from headrace.core import nest
from headrace.core.batch.columns import END_FLAGS
from headrace.core.checks import refuse_unknown, whole_number
from headrace.core.errors import BatchError, HeadraceError
from headrace.core.nest import Array, Nest
from headrace.core.spaces.conform import conformer
from headrace.core.spaces.infos import split_infos
from headrace.core.spaces.masks import read_mask
from headrace.core.spaces.values import Space, structure_of
from headrace.workers.envs.env_info import Agent

_FLAGS = (*END_FLAGS, "dones")
_INPUTS = ("obs", *_FLAGS, "action_mask", "state", "policy_id", "info")


class UnknownStrategyError(HeadraceError, LookupError):
    """The server has not been told which strategy an agent plays."""


@dataclass
class DataFrame:
    """One agent's request to a `RayInferenceWorkerSet`, or the answer to it, with a row for each of its envs.

    The `data` of a request holds `obs`, as any connectors give it. It may also hold:

    - `action_mask` and `info`;
    - the `state` and `policy_id` of the last answer. Without them, each row gets the initial state and draws a member;
    - `terminateds`, `truncateds` or `dones`, to flag the rows whose `obs` opens a new episode. Those get the initial
      state and draw a new member.

    The `data` of an answer holds `actions`, `state`, `policy_id`, `weights_version` and the policy's extras. `logits`
    of one discrete choice come masked, with their softmax as `action_probs`.

    Attributes:
        identifier: The agent.
        data: Arrays, or nests of arrays, whose first axis is the env.
        meta_data: `env_num` is the number of rows, by default that of `obs`. A true `evaluate` asks for the likeliest
            actions. The answer carries the request's `meta_data`, other keys included.
    """

    identifier: Agent
    data: Mapping[str, Nest]
    meta_data: Mapping[str, object] = field(default_factory=dict)


@dataclass
class Inputs:
    count: int
    obs: Nest
    restarted: Array
    mask: Nest
    state: Nest
    """None if none was sent."""
    members: Array | None
    infos: Sequence[Mapping[str, Nest]] | None


class ObsReader:
    def __init__(self, space: Space) -> None:
        self.conform = conformer(space, "obs")
        self._first_path = nest.paths(structure_of(space))[0]

    def count(self, obs: Nest) -> int:
        """1 where the rows cannot be counted, so that `conform` gets to say what is wrong."""
        try:
            return len(reduce(getitem, self._first_path, obs))
        except (LookupError, TypeError):
            return 1


def read_frame(frame: DataFrame, reader: ObsReader, action_space: Space) -> Inputs:
    """Checks a frame against the observation space, so that a bad one never reaches a shared forward pass."""
    who = f"The frame of {frame.identifier!r}"
    if not isinstance(frame.data, Mapping) or "obs" not in frame.data:
        raise BatchError(f"{who} needs a dict with 'obs' as its data.")
    if not isinstance(frame.meta_data, Mapping):
        raise BatchError(f"{who} needs a dict as its meta_data, not {frame.meta_data!r}.")
    refuse_unknown(who, frame.data, _INPUTS)
    count = whole_number("env_num", frame.meta_data.get("env_num", reader.count(frame.data["obs"])))
    try:
        obs = reader.conform(frame.data["obs"], (count,))
    except BatchError as error:
        raise BatchError(f"{who} has an 'obs' that does not fit (env_num first): {error}") from error

    def rows(name: str, ndim: int, dtype: type) -> Array | None:
        if frame.data.get(name) is None:
            return None
        try:
            array: Array = np.asarray(frame.data[name], dtype)
        except (TypeError, ValueError) as error:
            raise BatchError(f"{who} has {name!r} that is no array: {error}") from error
        if array.ndim != ndim or len(array) != count:
            raise BatchError(f"{who} has {name!r} of shape {array.shape}, but env_num is {count}.")
        return array

    restarted = np.zeros(count, bool)
    for name in _FLAGS:
        if (flags := rows(name, 1, bool)) is not None:
            restarted |= flags
    state = frame.data.get("state")
    state_leaves = [] if state is None else nest.leaves(state)
    if any(not isinstance(leaf, np.ndarray) or leaf.shape[:1] != (count,) for leaf in state_leaves):
        raise BatchError(f"{who} needs a 'state' of arrays with one row for each of its {count} envs.")
    mask, members = frame.data.get("action_mask"), rows("policy_id", 1, str)
    try:
        mask = None if mask is None else read_mask(action_space, mask, (count,))
    except (TypeError, ValueError) as error:
        raise BatchError(f"{who} has an 'action_mask' that cannot be used: {error}") from error
    if mask is not None and any(len(leaf) != count for leaf in nest.leaves(mask)):
        raise BatchError(f"{who} needs an 'action_mask' with one row for each of its {count} envs.")
    try:
        infos = None if frame.data.get("info") is None else split_infos(frame.data["info"], count)
    except (AttributeError, TypeError, ValueError) as error:
        raise BatchError(f"{who} needs an 'info' that is a dict with {count} rows a key: {error}") from error
    return Inputs(count, obs, restarted, mask, state if state_leaves else None, members, infos)
