"""What is known of a worker's envs before they are stepped."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from headrace.core.spaces.values import Space, leaf_spaces

Agent: TypeAlias = Hashable


class MultiAgentEnv(Protocol):
    """What PettingZoo's two kinds of env have in common.

    PettingZoo has no types, so a subclass of its envs fits anything. Overloads therefore try this protocol first.
    """

    def observation_space(self, agent: Any) -> Space: ...

    def action_space(self, agent: Any) -> Space: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class EnvInfo:
    num_envs: int
    spaces: dict[Agent, tuple[Space, Space]]
    """Each agent's observation and action space. A single-agent env has the one agent None."""
    takes_turns: bool = False
    lists_all_agents: bool = True
    """False for an env without `possible_agents`. Then `spaces` has those of a first episode's start."""
    steps_as_ready: bool = False
    """Whether each env is stepped as soon as it is ready, so that the batches depend on timing."""

    @property
    def multi_agent(self) -> bool:
        return None not in self.spaces

    def step_bytes(self) -> list[int]:
        """For each agent, the bytes of one observation and one action."""
        return [_nbytes(obs) + _nbytes(actions) for obs, actions in self.spaces.values()]


def _nbytes(space: Space) -> int:
    """The bytes of one value. Text, and other parts without a fixed size, count as nothing."""
    total = 0
    for leaf in leaf_spaces(space, "").values():
        if leaf.shape is not None and leaf.dtype is not None:
            total += math.prod(leaf.shape) * leaf.dtype.itemsize
    return total
