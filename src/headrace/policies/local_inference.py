"""Runs a policy on an env's own observations without a worker: one at a time, or a vector env's batch."""

import warnings
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from headrace.core import nest
from headrace.core.errors import BatchError, OptionError, OptionTypeError
from headrace.core.interfaces import Policy, PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.core.spaces.conform import batched, conformer
from headrace.core.spaces.infos import batch_infos
from headrace.core.spaces.masks import mask_of_batch, mask_of_one, read_mask
from headrace.core.spaces.rewards import one_reward
from headrace.core.spaces.values import Space, count_rows
from headrace.policies.calling import PolicyCaller, check_is_policy
from headrace.policies.pipeline import actions_to_env
from headrace.policies.policy_spaces import PolicySpaces
from headrace.policies.spec import should_explore
from headrace.policies.state import snapshot

_RAW_ATARI_FRAME = (210, 160, 3)


class _Carried(NamedTuple):
    """What one step passes to the next."""

    policy: Nest
    """The recurrent state."""
    connectors: Nest = None
    """The connectors' state. None as all episodes begin, and without connectors."""
    actions: Nest = None
    """The policy's last actions, before any action connector."""


class _LocalPolicy:
    """Takes one batch of the env's observations through the connectors and the policy."""

    def __init__(self, policy: Policy, explore: bool | None) -> None:
        check_is_policy(policy, "policy")
        self.caller = PolicyCaller(policy)
        self.connectors = self.caller.connectors
        self.spaces = PolicySpaces.of(policy)
        self.needs_rewards = self.connectors is not None and self.connectors.uses_rewards
        self._explore = should_explore(policy, explore)

    def step(
        self,
        obs: Nest,
        rows: int,
        carried: _Carried,
        *,
        rewards: Array | None,
        starts: Array | None,
        mask: Nest,
        timestep: int,
        info: Nest,
    ) -> tuple[Nest, _Carried, dict[str, Nest]]:
        """Returns the env's actions, what the next step needs, and the extras. None shares the policy's memory."""
        connectors = self.connectors
        connector_state = carried.connectors
        if connectors and connector_state is None:
            obs, connector_state = connectors.begin(obs, rows, learn=False)
        elif connectors:
            obs, connector_state = connectors.advance(
                obs, connector_state, carried.actions, rewards, starts, learn=False
            )
        actions, state, extras = self.caller.act(obs, carried.policy, self._explore, mask, timestep, info)
        action_space = connectors.action_space if connectors else self.spaces.actions
        if action_space is not None:
            actions = conformer(action_space, "actions")(actions, (rows,))
        to_env = actions_to_env(connectors, self.spaces.actions)
        env_actions = to_env(actions) if to_env else actions
        # Copies, because a policy may write its next answer into the same arrays.
        carried = _Carried(snapshot(state), snapshot(connector_state), snapshot(actions))
        return snapshot(env_actions), carried, snapshot(dict(extras))


# A batch of observations


def compute_batch_actions(
    policy: Policy,
    obs: Nest,
    state: Nest = None,
    *,
    explore: bool | None = None,
    action_mask: Nest = None,
    rewards: ArrayLike | None = None,
    episode_starts: ArrayLike | None = None,
    info: Mapping[str, Nest] | None = None,
    timestep: int = 0,
    use_action_mask: bool = True,
) -> PolicyOutput:
    """Answers a batch of the env's own observations with actions that are ready for a vector env's `step`.

    Unlike `policy.compute_actions`, it runs the policy's connectors, which learn nothing, and clips the actions. It
    keeps nothing between calls.

    Args:
        policy: An instance of any policy.
        obs: N observations, batched as a vector env's are, or a list of single ones.
        state: None as all episodes begin, and after that what the last call returned.
        explore: By default the config's "explore", else True.
        action_mask: A mask for each row. It takes the place of one in `obs` or `info`.
        rewards: Those of the last step, `[N]`. They are needed if a connector reads them.
        episode_starts: `[N]`, true where an observation is its episode's first, so that its state begins afresh.
        info: A vector env's. It may hold the `action_mask`, and reaches a policy that has an argument `info`.
        timestep: For a policy that has such an argument.
        use_action_mask: Whether an `action_mask` in `obs` or `info` is used. Give it as in training.

    Returns:
        `(actions, state, extras)`, in which each array has N rows. `state` is the policy's own recurrent state, or with
            connectors a dict that holds theirs too.

    Raises:
        OptionError: If `obs` is no batch, or another argument has other rows.
        BatchError: If the observations or the actions do not fit the policy's spaces.
    """
    local = _LocalPolicy(policy, explore)
    batch, rows = _conformed(local.spaces.observations, obs)
    if action_mask is not None:
        action_mask = read_mask(local.spaces.actions, action_mask, (rows,))
    elif use_action_mask:
        action_mask = _mask_in(local.spaces.actions, obs, info or {}, rows)
    starts = None if episode_starts is None else _one_for_each_row("episode_starts", episode_starts, rows).astype(bool)
    last_rewards = None if rewards is None else _one_for_each_row("rewards", rewards, rows)
    all_begin = state is None or (starts is not None and starts.all())
    carried = _from_callers_state(local, state, starts, rows)
    if local.needs_rewards and rewards is None and not all_begin:
        raise OptionError(
            "This policy's connectors show it the last reward, but compute_batch_actions was given no rewards. "
            "Pass rewards=, as env.step returned them."
        )
    actions, carried, extras = local.step(
        batch, rows, carried, rewards=last_rewards, starts=starts, mask=action_mask, timestep=timestep, info=info or {}
    )
    return PolicyOutput(actions, carried._asdict() if local.connectors else carried.policy, extras)


def _conformed(space: Space | None, obs: Nest) -> tuple[Nest, int]:
    try:
        rows = count_rows(obs)
    except (TypeError, LookupError, StopIteration) as error:
        raise OptionError(f"obs must be a batch with a row for each observation, not {obs!r:.80}.") from error
    if not rows:
        raise OptionError("obs has no rows.")
    if space is None:
        return nest.stack(obs) if isinstance(obs, list) else obs, rows
    try:
        return batched(space, obs) if isinstance(obs, list) else conformer(space, "obs")(obs, (rows,)), rows
    except BatchError as error:
        if _is_single(space, obs):
            raise OptionError(
                "obs is one observation, not a batch. Pass [obs], or use local_policy_inference."
            ) from error
        raise


def _is_single(space: Space, obs: Nest) -> bool:
    try:
        conformer(space, "obs")(obs, ())
    except BatchError:
        return False
    return True


def _mask_in(space: Space | None, obs: Nest, info: Mapping[str, Nest], rows: int) -> Nest:
    if isinstance(obs, list):
        masks = [one.get("action_mask") if isinstance(one, Mapping) else None for one in obs]
        obs = {"action_mask": masks} if any(mask is not None for mask in masks) else None
    return mask_of_batch(space, obs, info, rows)


def _one_for_each_row(name: str, values: ArrayLike, rows: int) -> Array:
    array = np.asarray(values)
    if array.shape != (rows,) or array.dtype.kind not in "biuf":
        raise OptionError(f"{name} is {array.dtype}{list(array.shape)}, but needs a number for each of {rows} rows.")
    return array


def _from_callers_state(local: _LocalPolicy, state: Nest, starts: Array | None, rows: int) -> _Carried:
    """Checks and copies the state that the caller passed back. The recurrent state begins afresh in `starts`."""
    fresh = local.caller.initial_state(rows)
    if state is None:
        return _Carried(fresh)
    if local.connectors is None:
        carried = _Carried(snapshot(state))
    elif isinstance(state, Mapping) and state.keys() == set(_Carried._fields):
        carried = _Carried(**snapshot(state))
        _check_rows(carried.connectors, local.connectors.initial_state(rows), rows)
    else:
        raise OptionError("This policy has connectors, so state must be None, or what the last call returned.")
    _check_rows(carried.policy, fresh, rows)
    if nest.leaves(fresh) and starts is not None and starts.any():
        return carried._replace(policy=nest.where(starts, fresh, carried.policy))
    return carried


def _check_rows(state: Nest, fresh: Nest, rows: int) -> None:
    found = [np.shape(leaf)[:1] for leaf in nest.leaves(state)]
    wanted = [np.shape(leaf)[:1] for leaf in nest.leaves(fresh)]
    if found != wanted:
        raise OptionError(
            f"state has arrays of {found} rows, but for {rows} observations it needs {wanted}. Pass None, or what "
            "the last call returned for the same rows."
        )


# One observation


class _Episode(NamedTuple):
    carried: _Carried
    had_reward: bool


@dataclass
class _Memory:
    """What `local_policy_inference` remembers of one policy."""

    episodes: dict[tuple[Hashable, Hashable], _Episode] = field(default_factory=dict)
    steps: int = 0
    has_warned: bool = False


# Not an attribute of the policy, so that its copies start afresh. The key is its id, since it need not be hashable.
_memories: dict[int, _Memory] = {}


def _memory_of(policy: Policy) -> _Memory:
    if id(policy) not in _memories:
        try:
            weakref.finalize(policy, _memories.pop, id(policy), None)
        except TypeError as error:
            raise OptionTypeError(f"Add '__weakref__' to the __slots__ of {type(policy).__name__}.") from error
    return _memories.setdefault(id(policy), _Memory())


def local_policy_inference(
    policy: Policy,
    env_id: Hashable,
    agent_id: Hashable,
    obs: Nest,
    reward: float | None = None,
    terminated: bool | None = None,
    truncated: bool | None = None,
    info: Mapping[str, object] | None = None,
    explore: bool | None = None,
    timestep: int | None = None,
    *,
    use_action_mask: bool = True,
) -> list[PolicyOutput]:
    """Answers one of the env's own observations, without a batch axis, with an action that is ready for `env.step`.

    It runs the policy's connectors, which learn nothing, and clips the action. Recurrent and connector state is kept
    for each `(env_id, agent_id)` until the episode ends: at a call with `terminated` or `truncated`, or before a call
    without a reward that follows one with a reward.

    Args:
        policy: An instance of any policy.
        env_id: Any hashable name for the env.
        agent_id: Any hashable name for the agent in it.
        obs: One observation. A raw Atari frame gets a warning, since nothing preprocesses it here.
        reward: That of the last step, and None for an episode's first observation.
        terminated: Whether `obs` is its episode's last. The state is then dropped, after this answer.
        truncated: Likewise.
        info: The env's. It may hold the `action_mask`, and reaches a policy that has an argument `info`.
        explore: By default the config's "explore", else True.
        timestep: For a policy that has such an argument. By default the number of earlier calls with this policy.
        use_action_mask: Whether an `action_mask` in `obs` or `info` is used. Give it as in training.

    Returns:
        A list of one `(action, state, extras)`, none of which has a batch axis.
    """
    local = _LocalPolicy(policy, explore)
    memory = _memory_of(policy)
    if not memory.has_warned and _holds_raw_atari_frame(obs):
        memory.has_warned = True
        warnings.warn(
            "This observation is a raw 210x160x3 Atari frame, and local_policy_inference does no Atari preprocessing. "
            "If the policy was trained on preprocessed frames, wrap the environment as in training.",
            stacklevel=2,
        )
    if local.spaces.observations is None:
        batch = _batch_of_one(obs)
    else:
        batch = conformer(local.spaces.observations, "obs", single=True)(obs, (1,))
    mask = mask_of_one(local.spaces.actions, obs, info) if use_action_mask else None
    key = (env_id, agent_id)
    is_last = terminated or truncated
    episode = memory.episodes.pop(key, None) if is_last else memory.episodes.get(key)
    if episode and reward is None:
        if episode.had_reward and not is_last:  # The episode before ended without a last call.
            episode = None
        elif local.needs_rewards:
            raise OptionError(
                "This policy's connectors show it the last reward, but local_policy_inference was given none. Pass "
                "reward=, as env.step returned it. To end an episode, make a call with terminated or truncated."
            )
    actions, carried, extras = local.step(
        batch,
        1,
        episode.carried if episode else _Carried(local.caller.initial_state(1)),
        rewards=np.array([one_reward(reward)]) if local.connectors and episode and reward is not None else None,
        starts=None,
        mask=None if mask is None else nest.stack([mask]),
        timestep=memory.steps if timestep is None else timestep,
        info=batch_infos([info]) if local.caller.wants_info else None,
    )
    memory.steps += 1
    if not is_last:
        memory.episodes[key] = _Episode(carried, had_reward=reward is not None)
    return [PolicyOutput(_only_row(actions), _only_row(carried.policy), _only_row(extras))]


def _holds_raw_atari_frame(obs: Nest) -> bool:
    return any(type(leaf) is np.ndarray and leaf.shape == _RAW_ATARI_FRAME for leaf in nest.leaves(obs))


def _batch_of_one(value: Nest) -> Nest:
    if isinstance(value, Mapping):
        return {key: _batch_of_one(item) for key, item in value.items()}
    return tuple(map(_batch_of_one, value)) if isinstance(value, tuple) else np.array(value)[None]


def _only_row(value: Nest) -> Nest:
    if isinstance(value, Mapping):
        return {key: _only_row(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_only_row, value))
    if isinstance(value, list) and value and all(isinstance(item, np.ndarray) for item in value):
        return [_only_row(item) for item in value]
    return snapshot(value[0]) if len(value) else value
