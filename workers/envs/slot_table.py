"""Numbers the slots of a worker. A slot is one agent in one env."""

from collections.abc import Iterable

import numpy as np

from headrace.core.errors import BatchError
from headrace.core.nest import Array
from headrace.policies.policy_spaces import Spaces
from headrace.workers.envs.env_info import Agent, EnvInfo


class SlotTable:
    """With single-agent envs, slot i is env i. An agent that `EnvInfo` does not list gets its slot when it appears."""

    def __init__(self, info: EnvInfo) -> None:
        self.agents: list[Agent] = [agent for _ in range(info.num_envs) for agent in info.spaces]
        self.spaces: list[Spaces] = [info.spaces[agent] for agent in self.agents]
        self.envs: Array = np.arange(info.num_envs).repeat(len(info.spaces))
        """By slot. It may be longer than `agents`."""
        self.by_env: list[dict[Agent, int]] = [_Slots() for _ in range(info.num_envs)]
        for slot, agent in enumerate(self.agents):
            self.by_env[self.envs[slot]][agent] = slot
        self.distinct_spaces: list[Spaces] = []
        self._numbers_by_text: dict[str, list[int]] = {}
        numbers = [self._number_of(spaces) for spaces in info.spaces.values()]
        self.space_numbers: list[int] = numbers * info.num_envs
        """By slot, the place of its spaces in `distinct_spaces`. Slots with equal spaces are handled as one block."""
        self.unlisted: set[int] = set()
        """The slots that `add` has given out."""
        self._free: list[int] = []

    def add(self, env: int, agent: Agent, spaces: Spaces) -> None:
        slot = self.by_env[env].get(agent)
        if slot is None:
            slot = self._free.pop() if self._free else self._new_slot()
            self.unlisted.add(slot)
        self.by_env[env][agent] = slot
        self.envs[slot] = env
        self.agents[slot] = agent
        if spaces[0] is not self.spaces[slot][0] or spaces[1] is not self.spaces[slot][1]:
            self.spaces[slot] = spaces
            self.space_numbers[slot] = self._number_of(spaces)

    def _number_of(self, spaces: Spaces) -> int:
        """Spaces cannot be hashed, and are slow to compare, so only those that print alike are compared."""
        candidates = self._numbers_by_text.setdefault(repr(spaces), [])
        for number in candidates:
            if self.distinct_spaces[number] == spaces:
                return number
        candidates.append(len(self.distinct_spaces))
        self.distinct_spaces.append(spaces)
        return candidates[-1]

    def _new_slot(self) -> int:
        slot = len(self.agents)
        self.agents.append(None)
        self.spaces.append(self.spaces[0])
        self.space_numbers.append(self.space_numbers[0])
        if slot == len(self.envs):
            self.envs = np.concatenate([self.envs, np.zeros_like(self.envs)])
        return slot

    def remove(self, slots: Iterable[int]) -> None:
        """Frees unlisted slots that nothing refers to. Otherwise an env that invents names would grow the table."""
        for slot in slots:
            self.unlisted.remove(slot)
            del self.by_env[self.envs[slot]][self.agents[slot]]
            self._free.append(slot)


class _Slots(dict[Agent, int]):
    def __missing__(self, agent: Agent) -> int:
        raise BatchError(f"Agent {agent!r} joined, but the env's possible_agents does not list it.")
