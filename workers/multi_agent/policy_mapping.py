"""Which policy each agent plays."""

import inspect
from collections.abc import Callable, Collection
from typing import TypeAlias

import numpy as np
from gymnasium.vector.utils import create_empty_array

from headrace.core import nest
from headrace.core.errors import OptionError, OptionTypeError
from headrace.policies.spaces import Space
from headrace.policies.strategy import StrategySpec
from headrace.workers.envs import Agent, EnvInfo

MappingFunction: TypeAlias = Callable[..., str | StrategySpec]

_IDS_SHOWN = 10


def _takes_episode(mapping_fn: MappingFunction) -> bool:
    try:
        signature = inspect.signature(mapping_fn)
    except (TypeError, ValueError):
        return False
    try:
        second = signature.bind(None, None)
    except TypeError:
        try:
            signature.bind(None)
        except TypeError:
            raise OptionTypeError(f"policy_mapping_fn must take (agent) or (agent, eps_id), not {signature}.") from None
        return False
    # `lambda agent, league=league` binds a default, and `dict.get` would take the episode for one.
    last = second.signature.parameters[list(second.arguments)[-1]]
    return last.default is inspect.Parameter.empty or "episode" in last.name or "eps" in last.name


def _shapes(spaces: tuple[Space, Space]) -> object:
    """Agents can share a policy if these are equal. Their bounds may differ."""
    leaves, structure = nest.flatten([create_empty_array(space, 1) for space in spaces])
    return structure, [np.shape(leaf) for leaf in leaves], np.ravel(getattr(spaces[1], "n", 0)).tolist()


class PolicyMapping:
    """Which policy an agent plays. Without a function, the one that has its name."""

    def __init__(self, mapping_fn: MappingFunction | None) -> None:
        if mapping_fn is not None and not callable(mapping_fn):
            raise OptionTypeError(f"policy_mapping_fn must be callable, not {mapping_fn!r}.")
        self.mapping_fn = mapping_fn
        self._wants_episode = mapping_fn is not None and _takes_episode(mapping_fn)

    def _mapped(self, agent: Agent, eps_id: int) -> str | StrategySpec:
        if self.mapping_fn is None:
            return str(agent)
        return self.mapping_fn(agent, eps_id) if self._wants_episode else self.mapping_fn(agent)

    def candidates(self, agent: Agent) -> list[str]:
        """What it may play in a first episode."""
        chosen = self._mapped(agent, 0)
        return list(chosen.policy_ids) if isinstance(chosen, StrategySpec) else [chosen]

    def choose(self, agent: Agent, eps_id: int, known: Collection[str], random: np.random.Generator) -> str:
        chosen = self._mapped(agent, eps_id)
        return self._known(agent, chosen.sample(random) if isinstance(chosen, StrategySpec) else chosen, known)

    def _known(self, agent: Agent, policy_id: object, known: Collection[str]) -> str:
        if not isinstance(policy_id, str) or policy_id not in known:
            how = "policy_mapping_fn gives" if self.mapping_fn else "With no policy_mapping_fn, its name gives"
            more = f" and {len(known) - _IDS_SHOWN} more" if len(known) > _IDS_SHOWN else ""
            raise OptionError(
                f"{how} agent {agent!r} the policy {policy_id!r}, but there are only {list(known)[:_IDS_SHOWN]}{more}."
            )
        return policy_id

    def check(self, info: EnvInfo, known: Collection[str]) -> None:
        players: dict[str, Agent] = {}
        shapes = {agent: _shapes(spaces) for agent, spaces in info.spaces.items()}
        for agent in info.spaces:
            for policy_id in self.candidates(agent):
                other = players.setdefault(self._known(agent, policy_id, known), agent)
                if shapes[agent] != shapes[other]:
                    raise OptionError(
                        f"Agents {other!r} and {agent!r} both play policy {policy_id!r}, but their spaces differ: "
                        f"{info.spaces[other]} and {info.spaces[agent]}. Give each a policy of its own."
                    )
