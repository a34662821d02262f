"""The requests and answers of a RayInferenceWorkerSet: checks a frame, and splits it by the member of each row."""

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
from headrace.policies.numpy.distributions import FORBIDDEN
from headrace.policies.strategy import StrategySpec
from headrace.workers.envs.env_info import Agent
from headrace.workers.inference.forward_pass import Query
from headrace.workers.inference.served_policies import MemberId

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
    """The data of a frame, once it is checked."""

    count: int
    obs: Nest
    restarted: Array
    """True for the rows whose `obs` opens a new episode."""
    mask: Nest
    state: Nest
    """None if none was sent."""
    policy_ids: Array | None
    """The member of the strategy that played each row last. None if none were sent."""
    infos: Sequence[Mapping[str, Nest]] | None


class ObsReader:
    """Counts the rows of a batch of observations, and checks them against their space."""

    def __init__(self, space: Space) -> None:
        self.conform = conformer(space, "obs")
        self._first_path = nest.paths(structure_of(space))[0]

    def count(self, obs: Nest) -> int:
        """The length of the first leaf. It is 1 for a malformed `obs`, so that `conform` raises the better error."""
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
    num_obs = reader.count(frame.data["obs"])
    count = whole_number("env_num", frame.meta_data.get("env_num", num_obs))
    try:
        obs = reader.conform(frame.data["obs"], (count,))
    except BatchError as error:
        raise BatchError(f"{who} has an 'obs' that does not fit (env_num first): {error}") from error

    def column(name: str, dtype: type) -> Array | None:
        if frame.data.get(name) is None:
            return None
        try:
            array: Array = np.asarray(frame.data[name], dtype)
        except (TypeError, ValueError) as error:
            raise BatchError(f"{who} has {name!r} that is no array: {error}") from error
        if array.ndim != 1 or len(array) != count:
            raise BatchError(f"{who} has {name!r} of shape {array.shape}, but env_num is {count}.")
        return array

    restarted = np.zeros(count, bool)
    for name in _FLAGS:
        flags = column(name, bool)
        if flags is not None:
            restarted |= flags
    state = frame.data.get("state")
    state_leaves = [] if state is None else nest.leaves(state)
    if any(not isinstance(leaf, np.ndarray) or leaf.shape[:1] != (count,) for leaf in state_leaves):
        raise BatchError(f"{who} needs a 'state' of arrays with one row for each of its {count} envs.")
    policy_ids = column("policy_id", str)
    mask = frame.data.get("action_mask")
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
    return Inputs(count, obs, restarted, mask, state if state_leaves else None, policy_ids, infos)


class SplitFrame:
    """A frame as one query for each member that plays some of its rows."""

    def __init__(self, inputs: Inputs, strategy: StrategySpec, explore: bool, random: np.random.Generator) -> None:
        self._mask = inputs.mask
        self._rows = _rows_by_member(inputs, strategy, random)
        self.queries = [
            _query(inputs, MemberId(strategy.id, policy_id), explore, rows) for policy_id, rows in self._rows.items()
        ]

    def answer(self) -> Mapping[str, Nest]:
        """The frame's answer, in the order of its rows. Raises the error that any of its queries met."""
        answers = [_answer(query) for query in self.queries]
        answer = answers[0]
        if len(answers) > 1:
            order = np.concatenate(list(self._rows.values())).argsort()
            answer = nest.take(nest.concatenate(answers), order)
        return _with_probabilities(answer, self._mask)


def _rows_by_member(inputs: Inputs, strategy: StrategySpec, random: np.random.Generator) -> dict[str, Array]:
    """A row keeps the member that it came with until its episode ends."""
    if inputs.policy_ids is None and len(strategy.policy_ids) == 1:
        return {strategy.policy_ids[0]: np.arange(inputs.count)}
    members = [""] * inputs.count if inputs.policy_ids is None else inputs.policy_ids.tolist()
    rows: dict[str, list[int]] = {}
    for row, member in enumerate(members):
        if inputs.restarted[row] or not member:
            member = strategy.sample(random)
        elif member not in strategy.policy_ids:
            raise BatchError(f"'policy_id' names {member!r}, which is no member of strategy {strategy.id!r}.")
        rows.setdefault(member, []).append(row)
    return {member: np.array(own) for member, own in rows.items()}


def _query(inputs: Inputs, member: MemberId, explore: bool, rows: Array) -> Query:
    index = slice(None) if len(rows) == inputs.count else rows
    return Query(
        member,
        explore,
        row_type=inputs.mask is None,
        count=len(rows),
        obs=nest.take(inputs.obs, index),
        state=nest.take(inputs.state, index),
        mask=nest.take(inputs.mask, index),
        infos=None if inputs.infos is None else [inputs.infos[row] for row in rows],
        restarted=inputs.restarted[index],
    )


def _answer(query: Query) -> dict[str, Nest]:
    output = query.output()
    actions, state, extras = nest.unflatten(output.structure, output.leaves)
    return {
        "actions": actions,
        "state": state,
        "policy_id": np.full(query.count, query.member.policy_id),
        "weights_version": np.full(query.count, output.version, np.int64),
        **extras,
    }


def _with_probabilities(answer: Mapping[str, Nest], mask: Nest) -> Mapping[str, Nest]:
    """Where `logits` are those of one choice, masks them, and adds their softmax as `action_probs`."""
    actions = answer["actions"]
    logits = answer.get("logits")
    if "action_probs" in answer or not (isinstance(logits, np.ndarray) and isinstance(actions, np.ndarray)):
        return answer
    if logits.ndim != 2 or actions.ndim != 1 or actions.dtype.kind not in "iu":
        return answer
    if isinstance(mask, np.ndarray) and mask.shape == logits.shape:
        forbids_all = ~mask.any(axis=1, keepdims=True)  # Such a row is left unmasked.
        logits = np.where(mask | forbids_all, logits, FORBIDDEN)
    scaled = np.exp(logits - logits.max(axis=1, keepdims=True))
    return {**answer, "logits": logits, "action_probs": scaled / scaled.sum(axis=1, keepdims=True)}
