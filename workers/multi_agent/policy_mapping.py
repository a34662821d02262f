"""Which policy each agent plays."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Literal, TypeAlias

import numpy as np

from headrace.core.errors import OptionError, OptionTypeError
from headrace.policies.fit import MadeFor, Spaces
from headrace.policies.strategy import StrategySpec
from headrace.workers.envs import Agent, EnvInfo

MappingFunction: TypeAlias = Callable[..., str | StrategySpec]

_IDS_SHOWN = 10
_EPISODE_NAMES = ("eps_id", "episode_id", "episode")


def _with_episode(mapping_fn: MappingFunction) -> Literal["position", "keyword", None]:
    """How it takes the episode's id, if at all. A parameter that has a default takes it only by one of its names."""
    try:
        signature = inspect.signature(mapping_fn)
    except (TypeError, ValueError):
        return None

    def takes(*args: None, **kwargs: None) -> bool:
        try:
            signature.bind(None, *args, **kwargs)
        except TypeError:
            return False
        return True

    if takes(None):
        second = signature.parameters[list(signature.bind(None, None).arguments)[-1]]
        if second.default is inspect.Parameter.empty or second.name in _EPISODE_NAMES:
            return "position"
    if "eps_id" in signature.parameters and takes(eps_id=None):
        return "keyword"
    if not takes():
        raise OptionTypeError(f"policy_mapping_fn must take (agent) or (agent, eps_id), not {signature}.")
    return None


def check_fit(agent: Agent, policy_id: str, made_for: MadeFor, spaces: Spaces) -> MadeFor:
    """A policy that tells no spaces is held to those of the first agent that plays it. Returns what it is held to."""
    if problem := made_for.misfit(spaces):
        raise OptionError(
            f"Agent {agent!r} plays policy {policy_id!r}, but their spaces differ: {problem}. "
            "Give it a policy of its own, made for its spaces."
        )
    return MadeFor(*made_for.or_else(spaces), made_for.same_bounds)


class PolicyMapping:
    """Which policy an agent plays. Without a function, the one that has its name."""

    def __init__(self, mapping_fn: MappingFunction | None) -> None:
        if mapping_fn is not None and not callable(mapping_fn):
            raise OptionTypeError(f"policy_mapping_fn must be callable, not {mapping_fn!r}.")
        self.mapping_fn = mapping_fn
        self._with_episode = None if mapping_fn is None else _with_episode(mapping_fn)

    def _mapped(self, agent: Agent, eps_id: int) -> str | StrategySpec:
        if self.mapping_fn is None:
            return str(agent)
        if self._with_episode == "keyword":
            return self.mapping_fn(agent, eps_id=eps_id)
        return self.mapping_fn(agent, eps_id) if self._with_episode else self.mapping_fn(agent)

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

    def check(self, info: EnvInfo, known: Mapping[str, MadeFor]) -> None:
        held_to = dict(known)
        for agent, spaces in info.spaces.items():
            for policy_id in self.candidates(agent):
                held_to[policy_id] = check_fit(agent, policy_id, held_to[self._known(agent, policy_id, known)], spaces)
