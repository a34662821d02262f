"""Which policy each slot plays in its env's present episode."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np

from headrace.core.errors import BatchError
from headrace.core.interfaces import DEFAULT_POLICY_ID, Policy
from headrace.core.nest import Array, Nest
from headrace.core.spaces.conform import batched, conformer
from headrace.policies.calling import PolicyCaller
from headrace.policies.pipeline import Pipeline
from headrace.policies.policy_spaces import Spaces
from headrace.workers.collect.slots.columns import EVERY, Places, by_value, grown
from headrace.workers.collect.slots.policy_columns import PolicyColumns, PolicyColumnTypes, SeatedPolicy
from headrace.workers.collect.slots.trajectories import Trajectories
from headrace.workers.envs.env_info import Agent
from headrace.workers.envs.slot_table import SlotTable

NO_ROLE = 0


class Policies(Protocol):
    """A `League`, or a `SoloPolicy`."""

    def join(self, agent: Agent, eps_id: int, shared_draws: dict[str, Any]) -> SeatedPolicy: ...

    def check_agent_spaces(self, agent: Agent, spaces: Spaces, member: Any) -> None: ...

    def leave(self, member: Any) -> None: ...


@dataclass(eq=False)
class SoloPolicy:
    """The policy of a single-agent env, as a league of one."""

    in_play: PolicyCaller | None
    policy_id: str = DEFAULT_POLICY_ID
    is_trained: bool = True
    is_removed: bool = False

    @classmethod
    def of(cls, policy: Policy) -> "SoloPolicy":
        return cls(PolicyCaller(policy))

    def join(self, agent: Agent, eps_id: int, shared_draws: dict[str, Any]) -> SeatedPolicy:
        return self

    def check_agent_spaces(self, agent: Agent, spaces: Spaces, member: Any) -> None:
        """A single policy's spaces were checked when it was built."""

    def leave(self, member: Any) -> None:
        """A single policy stays in memory, so there is nothing to release."""


class Role:
    """A policy in one pair of the env's spaces. The slots that share a role are handled as one block."""

    def __init__(self, policy_number: int, policy: PolicyColumns, env_spaces: Spaces) -> None:
        self.policy_number = policy_number
        self.policy = policy
        self.env_action_space = env_spaces[1]
        pipeline = Pipeline(policy.caller.policy, env_spaces)
        self._obs_space = pipeline.observation_space
        self._conform_obs = conformer(self._obs_space, "obs")
        self.conform_actions = pipeline.conform_actions
        self.to_env = pipeline.to_env

    def conform_obs(self, obs: Sequence[Nest] | Nest, slots: Array, agents: Sequence[Agent]) -> Nest:
        """A batch, from what `Steps.obs` has for these slots. `agents` are by slot."""
        try:
            return batched(self._obs_space, obs) if isinstance(obs, list) else self._conform_obs(obs, slots.shape)
        except BatchError:
            # Once more, one by one, so that the error names the agent.
            for slot, one in zip(slots.tolist(), obs if agents[0] is not None else (), strict=False):
                conformer(self._obs_space, f"{agents[slot]}'s obs")(one, ())
            raise


class Seating:
    """A slot is seated at its first news in an episode, and stays so until its env is dismissed."""

    def __init__(self, policies: Policies, table: SlotTable, taken: Collection[str], keep_env_obs: bool) -> None:
        self._league = policies
        self._table = table
        self._taken = taken
        self._keeps_env_obs = keep_env_obs
        self.policies: dict[int, PolicyColumns] = {}
        """By number, the policies that a slot plays or that still have rows."""
        self.roles: dict[int, Role] = {}
        self.role_of: Array = np.zeros(0, np.int64)
        """By slot, its key in `roles`."""
        self.policy_of: Array = np.zeros(0, np.int64)
        """By slot, its key in `policies`."""
        self.slots_of: list[list[int]] = [[] for _ in table.by_env]
        """By env, the slots that are seated."""
        self._shared_draws: list[dict[str, Any]] = [{} for _ in table.by_env]
        self._policy_numbers: dict[SeatedPolicy, int] = {}
        self._role_numbers: dict[tuple[int, int], int] = {}
        self._numbers = count(NO_ROLE + 1)
        self._column_types = WeakKeyDictionary[SeatedPolicy, PolicyColumnTypes]()

    def grow(self, num_slots: int) -> None:
        self.role_of = grown(self.role_of, num_slots)
        self.policy_of = grown(self.policy_of, num_slots)

    def seat(self, slots: Array, eps_ids: Sequence[int]) -> None:
        """`eps_ids` are by env."""
        agents, space_numbers = self._table.agents, self._table.space_numbers
        for slot, env in zip(slots.tolist(), self._table.envs[slots].tolist(), strict=True):
            member = self._league.join(agents[slot], eps_ids[env], self._shared_draws[env])
            number = self._policy_numbers.get(member) or self._add_policy(member)
            self.policies[number].num_seated += 1
            self.policy_of[slot] = number
            self.slots_of[env].append(slot)
            self.role_of[slot] = self._role_numbers.get((number, space_numbers[slot])) or self._add_role(number, slot)

    def _add_policy(self, member: SeatedPolicy) -> int:
        number = self._policy_numbers[member] = next(self._numbers)
        column_types = self._column_types.setdefault(member, PolicyColumnTypes())
        self.policies[number] = PolicyColumns(member, column_types, self._taken, self._keeps_env_obs)
        return number

    def _add_role(self, policy_number: int, slot: int) -> int:
        policy, spaces = self.policies[policy_number], self._table.spaces[slot]
        self._league.check_agent_spaces(self._table.agents[slot], spaces, policy.member)
        number = next(self._numbers)
        self.roles[number] = Role(policy_number, policy, spaces)
        self._role_numbers[policy_number, self._table.space_numbers[slot]] = number
        return number

    def by_role(self, slots: Array) -> list[tuple[int, Places]]:
        return [(next(iter(self.roles)), EVERY)] if len(self.roles) == 1 else by_value(self.role_of[slots])

    def by_policy(self, slots: Array) -> list[tuple[int, Places]]:
        return [(next(iter(self.policies)), EVERY)] if len(self.policies) == 1 else by_value(self.policy_of[slots])

    def member_of(self, slot: int) -> SeatedPolicy:
        return self.policies[self.policy_of.item(slot)].member

    def are_trained(self, policy_numbers: Array) -> Array:
        trained = [number for number, policy in self.policies.items() if policy.member.is_trained]
        if len(trained) == len(self.policies):
            return np.ones(len(policy_numbers), bool)
        return policy_numbers == trained[0] if len(trained) == 1 else np.isin(policy_numbers, trained)

    def dismiss(self, env: int) -> None:
        """Unseats the env's slots, so that the league may let go of their policies."""
        slots = self.slots_of[env]
        while slots:
            slot = slots.pop()
            self.role_of[slot] = NO_ROLE
            policy = self.policies[self.policy_of.item(slot)]
            policy.num_seated -= 1
            self._league.leave(policy.member)
        self._shared_draws[env] = {}

    def free_rows(self, trajectories: Trajectories, rows: Array) -> None:
        if len(rows):
            for number, own in by_value(trajectories.policy[rows]):
                self.policies[number].pool.free(trajectories.policy_row[rows[own]])
            trajectories.free(rows)

    def forget_idle_policies(self) -> None:
        """Frees the columns of policies that nobody plays. Otherwise memory would grow with the league."""
        idle = {number for number, policy in self.policies.items() if not (policy.num_seated or policy.pool.num_used)}
        for number in idle:
            del self._policy_numbers[self.policies.pop(number).member]
        for key in [key for key in self._role_numbers if key[0] in idle]:
            del self.roles[self._role_numbers.pop(key)]

    def forget_rows(self) -> None:
        """Call it once every env is dismissed."""
        self.policies = {}
        self.roles = {}
        self._policy_numbers = {}
        self._role_numbers = {}

    def forget_extras(self) -> None:
        for column_types in self._column_types.values():
            column_types.extras.clear()
        for policy in self.policies.values():
            policy.forget_extras()
