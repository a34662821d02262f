"""Runs a policy on a batch of raw observations, as an evaluation loop over a vector env does."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from headrace.core import nest
from headrace.core.errors import BatchError, OptionError
from headrace.core.interfaces import Policy, PolicyOutput
from headrace.core.nest import Array, Nest
from headrace.core.spaces.conform import batched, conformer
from headrace.core.spaces.masks import mask_of_batch, read_mask
from headrace.core.spaces.values import Space, clipper, count_rows
from headrace.policies.calling import PolicyCaller, check_is_policy
from headrace.policies.connectors.chain import Connectors, connectors_of
from headrace.policies.policy_spaces import PolicySpaces
from headrace.policies.spec import should_explore
from headrace.policies.state import snapshot

_WITH_CONNECTORS = {"policy", "connectors", "actions"}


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
    check_is_policy(policy, "policy")
    caller, connectors, policy_spaces = PolicyCaller(policy), connectors_of(policy), PolicySpaces.of(policy)
    seen, rows = _conformed(policy_spaces.observations, obs)
    if action_mask is not None:
        action_mask = read_mask(policy_spaces.actions, action_mask, (rows,))
    elif use_action_mask:
        action_mask = _mask_in(policy_spaces.actions, obs, info or {}, rows)
    starts = None if episode_starts is None else _one_for_each_row("episode_starts", episode_starts, rows).astype(bool)
    last_rewards = None if rewards is None else _one_for_each_row("rewards", rewards, rows).astype(np.float32)
    own, carried = state, None
    if connectors:
        if state is not None and not (isinstance(state, Mapping) and state.keys() == _WITH_CONNECTORS):
            raise OptionError("This policy has connectors, so state must be None, or what the last call returned.")
        seen, carried = _observe(connectors, seen, state, last_rewards, starts, rows)
        own = state and state["policy"]
    explore = should_explore(policy, explore)
    own = _restarted(own, caller.initial_state(rows), starts, rows)
    actions, own, extras = caller.act(seen, own, explore, action_mask, timestep, info or {})
    if (action_space := connectors.action_space if connectors else policy_spaces.actions) is not None:
        actions = conformer(action_space, "actions")(actions, (rows,))
    # A policy may write its next answer into the same arrays.
    state = snapshot({"policy": own, "connectors": carried, "actions": actions} if connectors else own)
    actions = connectors.act(actions) if connectors else actions
    if clip := clipper(policy_spaces.actions):
        actions = clip(actions)
    return PolicyOutput(snapshot(actions), state, snapshot(dict(extras)))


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
    if (array := np.asarray(values)).shape != (rows,) or array.dtype.kind not in "biuf":
        raise OptionError(f"{name} is {array.dtype}{list(array.shape)}, but needs a number for each of {rows} rows.")
    return array


def _restarted(state: Nest, fresh: Nest, starts: Array | None, rows: int) -> Nest:
    """The state with its rows in `starts` made fresh. It is a copy, so that the caller may use its own again."""
    if state is None:
        return fresh
    shapes, wanted = ([np.shape(leaf)[:1] for leaf in nest.leaves(one)] for one in (state, fresh))
    if shapes != wanted:
        raise OptionError(
            f"state has arrays of {shapes} rows, but for {rows} observations it needs {wanted}. Pass None, or what "
            "the last call returned for the same rows."
        )
    return nest.where(starts, fresh, state) if shapes and starts is not None and starts.any() else snapshot(state)


def _observe(
    connectors: Connectors, obs: Nest, state: Nest, rewards: Array | None, starts: Array | None, rows: int
) -> tuple[Nest, Nest]:
    fresh = connectors.initial_state(rows)
    if state is None:
        return connectors.observe(obs, fresh, learn=False)
    if rewards is None and connectors.uses_rewards and (starts is None or not starts.all()):
        raise OptionError(
            "This policy's connectors show it the last reward, but compute_batch_actions was given no rewards. "
            "Pass rewards=, as env.step returned them."
        )
    carried, actions = _restarted(state["connectors"], fresh, starts, rows), state["actions"]
    if starts is not None and starts.any():
        actions = nest.where(starts, nest.map_leaves(np.zeros_like, actions), actions)
        rewards = None if rewards is None else np.where(starts, np.float32(0), rewards)
    return connectors.observe(obs, carried, actions, rewards, learn=False)
