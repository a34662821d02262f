"""What a connector is, and the chain that runs a list of them around a policy."""

import copy
import inspect
from abc import ABC, abstractmethod
from typing import TypeAlias

import numpy as np

from headrace.core import nest
from headrace.core.checks import flag
from headrace.core.errors import BatchError, OptionError, OptionTypeError, StorageError
from headrace.core.interfaces import Policy
from headrace.core.nest import Array, Nest
from headrace.core.process.stages import POLICY, running_clock
from headrace.core.spaces.rewards import NAN_REWARD
from headrace.core.spaces.values import Space, structure_of
from headrace.policies.connectors.skip_check import note_output

Rewards: TypeAlias = Array | None
Observed: TypeAlias = tuple[Nest, Nest]


class Connector:
    """The base of both kinds of connector."""

    def get_config(self) -> dict[str, object]:
        """The constructor's keyword arguments, for checkpoints. By default, the attributes of the same names."""
        names = list(inspect.signature(type(self)).parameters)
        if missing := [name for name in names if not hasattr(self, name)]:
            raise StorageError(
                f"{type(self).__name__} cannot be stored: it has no attribute for its argument {missing[0]!r}. "
                "Keep each argument under its own name, or define get_config()."
            )
        return {name: getattr(self, name) for name in names}


class ObservationConnector(Connector, ABC):
    """Changes a batch of observations on its way to the policy. A subclass needs only `observe`.

    List instances in a policy's config, under "connectors". Each policy runs its own copies, in the order of the list.
    What a connector remembers of an episode goes in the `state` that `observe` passes on. What it learns from all
    episodes goes through `drain_updates` and `merge_updates` to the learner, and through `get_state` and `set_state`
    back to the workers.
    """

    @property
    def uses_rewards(self) -> bool:
        """Whether `observe` reads `prev_rewards`, so that a caller who gives none is refused."""
        return False

    def build(self, observation_space: Space, action_space: Space) -> Space:
        """Called once, with the space that comes in and the policy's action space. Returns the space that goes out."""
        return observation_space

    def initial_state(self, n: int) -> Nest:
        """What is remembered of `n` episodes that have not begun: arrays with leading axis `n`."""
        return ()

    @abstractmethod
    def observe(self, obs: Nest, state: Nest, prev_actions: Nest, prev_rewards: Rewards, *, learn: bool) -> Observed:
        """Returns the new observations and the next state, and leaves its inputs as they were.

        Args:
            obs: A batch of N rows, from the env or from the connector before this one.
            state: For each row, what the last call returned, or `initial_state` where an episode begins.
            prev_actions: The policy's last actions, before any action connector. None stands for zeros.
            prev_rewards: The last rewards, `[N]`. None stands for zeros.
            learn: Whether the shared statistics may change. It is False in evaluation.
        """

    def get_state(self) -> Nest:
        """A copy of the statistics that all copies share. They are broadcast beside the weights, and stored."""
        return ()

    def set_state(self, state: Nest) -> None:
        """Replaces the shared statistics by what `get_state` returned, perhaps in another copy."""
        return

    def drain_updates(self) -> Nest | None:
        """Hands over what this copy has learnt since the last call, or None if that is nothing."""
        return None

    def merge_updates(self, updates: Nest) -> None:
        """Adds to the statistics what another copy drained. A connector that defines `drain_updates` needs this too."""
        raise OptionTypeError(f"{type(self).__name__} defines drain_updates(), so it needs merge_updates() too.")

    def combine_updates(self, earlier: Nest, later: Nest) -> Nest | None:
        """One update that has the effect of both, or None if there is none. It leaves its inputs as they were.

        With several learners, updates wait for `sync_connectors()`. Without this method they wait one by one.
        """
        return None

    def freeze(self, frozen: bool) -> None:
        """Stops or resumes learning. A connector that learns and defines this must keep the setting in its state."""
        if type(self).drain_updates is not ObservationConnector.drain_updates:
            raise OptionTypeError(f"{type(self).__name__} learns, but cannot be frozen: it defines no freeze().")


class ActionConnector(Connector, ABC):
    """Changes a batch of actions on its way to the env. A subclass needs only `act`.

    List instances in a policy's config, under "connectors". They run in the order of the list. A batch holds the
    actions that the policy chose, from before these connectors.
    """

    def build(self, action_space: Space) -> Space:
        """Called once, with the space that `act` must give. Returns the space that it takes."""
        return action_space

    @abstractmethod
    def act(self, actions: Nest) -> Nest:
        """Returns the new actions, and leaves its input as it was."""


class Connectors:
    """Runs copies of the given connectors in order, each kind on its own side of the policy.

    state = connectors.initial_state(n)
    obs, state = connectors.observe(env_obs, state, learn=True)
    env.step(connectors.act(policy.compute_actions(obs, ()).actions))
    """

    def __init__(self, connectors: object, observation_space: Space, action_space: Space) -> None:
        if not isinstance(connectors, list | tuple):
            raise OptionTypeError(f"connectors must be a list, not {connectors!r}.")
        for connector in connectors:
            if not isinstance(connector, ObservationConnector | ActionConnector):
                raise OptionTypeError(
                    f"Each of connectors must be an instance of an ObservationConnector or ActionConnector, "
                    f"not {connector!r}."
                )
        self._before = [copy.deepcopy(item) for item in connectors if isinstance(item, ObservationConnector)]
        self._after = [copy.deepcopy(item) for item in connectors if isinstance(item, ActionConnector)]
        self.env_spaces = (observation_space, action_space)
        self.change_actions = bool(self._after)
        for after in reversed(self._after):
            action_space = _built(after, after.build(action_space))
        for before in self._before:
            observation_space = _built(before, before.build(observation_space, action_space))
        self.observation_space = observation_space
        self.action_space = action_space
        self._structure = structure_of(observation_space)

    @property
    def uses_rewards(self) -> bool:
        return any(connector.uses_rewards for connector in self._before)

    @property
    def listed(self) -> list[Connector]:
        """Its own copies: the observation connectors in order, then the action connectors."""
        return [*self._before, *self._after]

    def initial_state(self, n: int) -> Nest:
        return tuple(connector.initial_state(n) for connector in self._before)

    def observe(
        self, obs: Nest, state: Nest, prev_actions: Nest = None, prev_rewards: Rewards = None, *, learn: bool
    ) -> Observed:
        """`prev_actions` are the policy's own; None stands for zeros. `learn=False` leaves all statistics alone."""
        clock = running_clock()
        outer_stage = clock.switch(POLICY)
        states = []
        for connector, own in zip(self._before, state, strict=True):
            obs, own = connector.observe(obs, own, prev_actions, prev_rewards, learn=learn)
            states.append(own)
        obs = nest.in_order(obs, self._structure)
        note_output(obs)
        clock.switch(outer_stage)
        return obs, tuple(states)

    def begin(self, obs: Nest, n: int, *, learn: bool) -> Observed:
        """`observe` for the first observations of `n` episodes."""
        return self.observe(obs, self.initial_state(n), learn=learn)

    def advance(
        self, obs: Nest, state: Nest, actions: Nest, rewards: Rewards, starts: Array | None = None, *, learn: bool
    ) -> Observed:
        """`observe` after a step. Rows flagged in `starts` begin an episode: nothing of the last one reaches them."""
        if rewards is not None:
            rewards = np.array(rewards, np.float32)
        if starts is not None and starts.any():
            state = nest.where(starts, self.initial_state(len(starts)), state)
            actions = nest.where(starts, nest.map_leaves(np.zeros_like, actions), actions)
            if rewards is not None:
                rewards[starts] = 0
        if rewards is not None and np.isnan(rewards).any():  # A connector may show the reward to the policy.
            raise BatchError(NAN_REWARD)
        return self.observe(obs, state, actions, rewards, learn=learn)

    def act(self, actions: Nest) -> Nest:
        for connector in self._after:
            actions = connector.act(actions)
        return actions

    def get_state(self) -> Nest:
        return tuple(connector.get_state() for connector in self._before)

    def set_state(self, state: Nest) -> None:
        if not isinstance(state, tuple | list) or len(state) != len(self._before):
            raise OptionError(f"This state is not that of a chain of {len(self._before)} observation connectors.")
        for connector, own in zip(self._before, state, strict=True):
            connector.set_state(own)

    def freeze(self, frozen: bool = True) -> None:
        """Keeps the statistics as they are now, or with False lets them learn again. Workers follow a broadcast."""
        for connector in self._before:
            connector.freeze(flag("frozen", frozen))

    def drain_updates(self) -> Nest | None:
        drained = {str(index): connector.drain_updates() for index, connector in enumerate(self._before)}
        return {index: updates for index, updates in drained.items() if updates is not None} or None

    def merge_updates(self, updates: Nest | None) -> None:
        for index, own in (updates or {}).items():
            self._before[int(index)].merge_updates(own)

    def combine_updates(self, earlier: Nest | None, later: Nest | None) -> tuple[Nest, Nest]:
        """Returns the combined updates, and the earlier updates of the connectors that cannot combine theirs.

        Merging the second result and then the first has the effect of merging `earlier` and then `later`.
        """
        combined = dict(earlier or {})
        displaced = {}
        for index, own in (later or {}).items():
            both = self._before[int(index)].combine_updates(combined[index], own) if index in combined else own
            if both is None:
                displaced[index] = combined[index]
            combined[index] = own if both is None else both
        return combined, displaced


def _built(connector: Connector, space: Space | None) -> Space:
    if space is None:
        raise OptionTypeError(f"{type(connector).__name__}.build() must return a space.")
    return space


def connectors_of(policy: Policy) -> Connectors | None:
    connectors = getattr(policy, "connectors", None)
    return connectors if isinstance(connectors, Connectors) else None
