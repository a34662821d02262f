"""What stands between an env and its policy. The collectors and local inference use it, so that all act alike.

env's obs -> observation connectors -> policy -> conform to the action space -> action connectors -> clip -> env
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from headrace.core import nest
from headrace.core.batch.dtypes import with_rows
from headrace.core.interfaces import Policy
from headrace.core.nest import Array, Nest
from headrace.core.spaces.conform import conformer
from headrace.core.spaces.values import Clip, Space, clipper
from headrace.policies.connectors.chain import Connectors, connectors_of
from headrace.policies.policy_spaces import Spaces, spaces_for


class Pipeline:
    """The conversions for one policy in one env's spaces. It keeps no reference to the policy, which may be evicted."""

    def __init__(self, policy: Policy, env: Spaces) -> None:
        self.connectors = connectors_of(policy)
        self.observation_space, self.action_space = spaces_for(policy, env)
        self.conform_actions = conformer(self.action_space, "actions")
        """Gives the policy's actions the form in which a batch holds them."""
        self.to_env = actions_to_env(self.connectors, env[1])


def actions_to_env(connectors: Connectors | None, env_space: Space | None) -> Callable[[Nest], Nest] | None:
    """The function from a policy's actions to the env's. None if they are the same, so that a step pays nothing."""
    clip = clipper(env_space)
    return clip if connectors is None else partial(_connect_and_clip, connectors, clip)


def _connect_and_clip(connectors: Connectors, clip: Clip | None, actions: Nest) -> Nest:
    # A copy, because the env may write to its actions and the observation connectors still need the policy's.
    actions = nest.copy(connectors.act(actions))
    return clip(actions) if clip else actions


class ConnectedEnvs:
    """Runs the observation connectors for the envs of a vector env. `obs` is what the policy sees next."""

    def __init__(self, connectors: Connectors, env_obs: Nest, num_envs: int, learn: bool) -> None:
        self._connectors = connectors
        self.obs, self._state = connectors.begin(env_obs, num_envs, learn=learn)

    def begin(self, envs: Array, env_obs: Nest, learn: bool) -> None:
        """Starts new episodes in the envs with these indices. `env_obs` has a row for every env."""
        self._keep(envs, *self._connectors.begin(nest.take(env_obs, envs), len(envs), learn=learn))

    def step(self, env_obs: Nest, actions: Nest, rewards: Array, learn: bool, starts: Array | None = None) -> None:
        """Takes one step of every env. `starts` flags those whose observation is the first of an episode."""
        self.obs, self._state = self._connectors.advance(env_obs, self._state, actions, rewards, starts, learn=learn)

    def step_running(self, is_running: Array, env_obs: Nest, actions: Nest, rewards: Array, learn: bool) -> None:
        """As `step`, for the flagged envs alone, so that idle envs reach no statistics."""
        if is_running.all():
            self.step(env_obs, actions, rewards, learn)
        elif is_running.any():
            inputs = nest.take((env_obs, self._state, actions, np.asarray(rewards)), is_running)
            self._keep(is_running, *self._connectors.advance(*inputs, learn=learn))

    def _keep(self, envs: Array, obs: Nest, state: Nest) -> None:
        self.obs = replace_rows(self.obs, envs, obs)
        self._state = replace_rows(self._state, envs, state)


def replace_rows(target: Nest, rows: Array, values: Nest) -> Nest:
    """A copy of `target` with `values` in these rows."""
    return nest.map_leaves(partial(with_rows, rows), nest.map_leaves(np.array, target), values)
