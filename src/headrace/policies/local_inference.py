"""Runs a policy one observation at a time, as a game server or an evaluation script does."""

import warnings
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from headrace.core import nest
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Policy, PolicyOutput
from headrace.core.nest import Nest
from headrace.core.spaces.conform import conformer
from headrace.core.spaces.infos import batch_infos
from headrace.core.spaces.masks import mask_of_one
from headrace.core.spaces.rewards import one_reward
from headrace.core.spaces.values import clipper
from headrace.policies.calling import PolicyCaller, check_is_policy
from headrace.policies.connectors.chain import connectors_of
from headrace.policies.policy_spaces import PolicySpaces
from headrace.policies.spec import should_explore
from headrace.policies.state import snapshot

_RAW_ATARI_FRAME = (210, 160, 3)


class _Episode(NamedTuple):
    policy_state: Nest
    connector_state: Nest
    last_actions: Nest
    had_reward: bool = False


@dataclass
class _Memory:
    episodes: dict[tuple[Hashable, Hashable], _Episode] = field(default_factory=dict)
    steps: int = 0
    warned: bool = False


# Kept beside the policy, so that its copies start afresh; and by id, since a policy need not be hashable.
_memories: dict[int, _Memory] = {}


def _memory_of(policy: Policy) -> _Memory:
    if id(policy) not in _memories:
        check_is_policy(policy, "policy")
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
    memory, caller, connectors = _memory_of(policy), PolicyCaller(policy), connectors_of(policy)
    policy_spaces, explore = PolicySpaces.of(policy), should_explore(policy, explore)
    is_raw = any(type(leaf) is np.ndarray and leaf.shape == _RAW_ATARI_FRAME for leaf in nest.leaves(obs))
    if is_raw and not memory.warned:
        memory.warned = True
        warnings.warn(
            "This observation is a raw 210x160x3 Atari frame, and local_policy_inference does no Atari preprocessing. "
            "If the policy was trained on preprocessed frames, wrap the environment as in training.",
            stacklevel=2,
        )
    if policy_spaces.observations is None:
        batch = _batch_of_one(obs)
    else:
        batch = conformer(policy_spaces.observations, "obs", single=True)(obs, (1,))
    if (mask := mask_of_one(policy_spaces.actions, obs, info) if use_action_mask else None) is not None:
        mask = nest.stack([mask])
    key = (env_id, agent_id)
    try:
        episode = memory.episodes.get(key)
        if episode and reward is None:
            if episode.had_reward and not (terminated or truncated):  # The last episode ended without a last call.
                episode = None
            elif connectors and connectors.uses_rewards:
                raise OptionError(
                    "This policy's connectors show it the last reward, but local_policy_inference was given none. Pass "
                    "reward=, as env.step returned it. To end an episode, make a call with terminated or truncated."
                )
        rewards = np.array([one_reward(reward)], np.float32) if connectors and episode and reward is not None else None
        episode = episode or _Episode(caller.initial_state(1), connectors.initial_state(1) if connectors else (), None)
        carried = episode.connector_state
        if connectors:
            batch, carried = connectors.observe(batch, carried, episode.last_actions, rewards, learn=False)
        actions, state, extras = caller.act(
            batch,
            episode.policy_state,
            explore=explore,
            action_mask=mask,
            timestep=memory.steps if timestep is None else timestep,
            info=batch_infos([info]) if caller.wants_info else None,
        )
        if (action_space := connectors.action_space if connectors else policy_spaces.actions) is not None:
            actions = conformer(action_space, "actions")(actions, (1,))
        # A policy may write its next answer into the same arrays.
        memory.episodes[key] = _Episode(snapshot(state), carried, snapshot(actions), reward is not None)
        memory.steps += 1
    finally:
        if terminated or truncated:
            memory.episodes.pop(key, None)
    actions = connectors.act(actions) if connectors else actions
    if clip := clipper(policy_spaces.actions):
        actions = clip(actions)
    return [PolicyOutput(_only_row(actions), _only_row(state), _only_row(dict(extras)))]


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
