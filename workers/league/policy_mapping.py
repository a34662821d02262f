"""Which policy each agent plays."""

import inspect
import logging
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from headrace.core.errors import OptionError, OptionTypeError
from headrace.policies.policy_spaces import PolicySpaces, Spaces
from headrace.policies.strategy import StrategySpec
from headrace.workers.envs.env_info import Agent, EnvInfo
from headrace.workers.league.module_values import MappingValues, values_read_by
from headrace.workers.league.strategies import Found, contents, strategies_in, take_over

logger = logging.getLogger("headrace")

MappingFunction: TypeAlias = Callable[..., str | StrategySpec]

_IDS_SHOWN = 10
_EPISODE_NAMES = ("eps_id", "episode_id", "episode")
_EPISODES_TRIED = 64
_THIS_PROCESS = uuid.uuid4().hex


def some_of(ids: Collection[str]) -> str:
    return f"{list(ids)[:_IDS_SHOWN]}" + (f" and {len(ids) - _IDS_SHOWN} more" if len(ids) > _IDS_SHOWN else "")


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


def check_fit(agent: Agent, policy_id: str, made_for: PolicySpaces, spaces: Spaces) -> PolicySpaces:
    """A policy that tells no spaces is held to those of the first agent that plays it. Returns what it is held to."""
    if problem := made_for.misfit(spaces):
        raise OptionError(
            f"Agent {agent!r} plays policy {policy_id!r}, but their spaces differ: {problem}. "
            "Give it a policy of its own, made for its spaces."
        )
    return PolicySpaces(*made_for.or_else(spaces), made_for.same_bounds)


def _without(strategy: StrategySpec, unknown: Collection[str]) -> StrategySpec:
    shares = zip(strategy.policy_ids, strategy.probabilities or [1] * len(strategy.policy_ids), strict=True)
    left = {policy_id: share for policy_id, share in shares if policy_id not in unknown}
    if not (total := sum(left.values())):
        raise OptionError(
            f"Strategy {strategy.id!r} can draw only from {sorted(unknown)}, which are no policies. Call add_policy()."
        )
    return replace(strategy, policy_ids=list(left), probabilities=[share / total for share in left.values()])


class PolicyMapping:
    """Which policy an agent plays. Without a function, the one that has its name."""

    def __init__(self, mapping_fn: MappingFunction | None) -> None:
        if mapping_fn is not None and not callable(mapping_fn):
            raise OptionTypeError(f"policy_mapping_fn must be callable, not {mapping_fn!r}.")
        self.mapping_fn = mapping_fn
        self._with_episode = None if mapping_fn is None else _with_episode(mapping_fn)
        self.waiting: frozenset[str] = frozenset()
        """Members of its strategies that are no policies yet. They are not drawn."""
        self._found = strategies_in(mapping_fn)
        self._strategies = self._found.strategies
        self._contents = list(map(contents, self._strategies))
        self._made_in = _THIS_PROCESS
        self._values: MappingValues | None = None
        """In a copy, what the function read from its modules when the copy was made."""

    def __getstate__(self) -> dict[str, object]:
        """The paths to the strategies may lead through anything."""
        return vars(self) | {"_found": Found([], []), "_values": self._values or values_read_by(self.mapping_fn)}

    def settle_in(self, seeds: np.random.Generator) -> None:
        """Has the function read in this process what it read in the one that sent it."""
        if self._made_in == _THIS_PROCESS or self._values is None:
            return
        self._values.install(seeds)
        if self._strategies:
            take_over(self.mapping_fn, self._strategies)

    def has_changed(self) -> bool:
        """Whether one of its strategies was changed in place, replaced or moved since this was made."""
        if not self._found.is_in_place():
            found = strategies_in(self.mapping_fn)
            if found.references() != self._found.references():
                return True
            self._found = found
        return list(map(contents, self._strategies)) != self._contents

    def renewed(self, known: Collection[str]) -> "PolicyMapping":
        """The same function as it is now. Raises if one of its strategies could not draw."""
        mapping = PolicyMapping(self.mapping_fn)
        mapping.wait_for({key for strategy in mapping._strategies for key in strategy.policy_ids if key not in known})
        for strategy in mapping._strategies:
            if news := [key for key in strategy.policy_ids if key in mapping.waiting and key not in self.waiting]:
                logger.warning("Strategy %r does not draw %s before add_policy() adds them.", strategy.id, news)
        return mapping

    def wait_for(self, missing: Collection[str]) -> None:
        """Has its strategies pass over these members until they are policies. Raises if one of them could not draw."""
        for strategy in self._strategies:
            replace(strategy)  # Its attributes may have been set without any check.
            if unknown := [policy_id for policy_id in strategy.policy_ids if policy_id in missing]:
                _without(strategy, unknown)
                self.waiting |= frozenset(unknown)

    def user_of(self, policy_id: str, agents: Collection[Agent]) -> str | None:
        """Says what names the policy, as far as can be seen."""
        episodes = range(_EPISODES_TRIED if self._with_episode else 1)
        chosen = [self.mapped(agent, eps_id) for agent in agents for eps_id in episodes]
        for one in (*chosen, *self._strategies):
            if isinstance(one, StrategySpec) and policy_id in one.policy_ids:
                return f"strategy {one.id!r}"
        return "the mapping of agents to policies" if policy_id in chosen else None

    def mapped(self, agent: Agent, eps_id: int) -> str | StrategySpec:
        if self.mapping_fn is None:
            return str(agent)
        if self._with_episode == "keyword":
            return self.mapping_fn(agent, eps_id=eps_id)
        return self.mapping_fn(agent, eps_id) if self._with_episode else self.mapping_fn(agent)

    def candidates(self, agent: Agent) -> list[str]:
        """What it may play in a first episode."""
        chosen = self.mapped(agent, 0)
        return list(chosen.policy_ids) if isinstance(chosen, StrategySpec) else [chosen]

    def draw(
        self, agent: Agent, chosen: str | StrategySpec, known: Collection[str], random: np.random.Generator
    ) -> str:
        """The policy that `agent` plays, from what it is mapped to."""
        if self.waiting and isinstance(chosen, StrategySpec):
            chosen = _without(chosen, self.waiting.difference(known))
        return self._known(agent, chosen.sample(random) if isinstance(chosen, StrategySpec) else chosen, known)

    def _known(self, agent: Agent, policy_id: object, known: Collection[str]) -> str:
        if not isinstance(policy_id, str) or policy_id not in known:
            how = "policy_mapping_fn gives" if self.mapping_fn else "With no policy_mapping_fn, its name gives"
            raise OptionError(f"{how} agent {agent!r} the policy {policy_id!r}, but there are only {some_of(known)}.")
        return policy_id

    def check(self, info: EnvInfo, known: Mapping[str, PolicySpaces], refuse_empty: bool) -> None:
        """Raises unless each agent of a first episode gets one of the `known` policies, which fits its spaces."""
        held_to = dict(known)
        for agent, spaces in info.spaces.items():
            if not (candidates := self.candidates(agent)) and refuse_empty:
                raise OptionError(f"The strategy of agent {agent!r} has no members to draw from. add() one first.")
            for policy_id in candidates:
                held_to[policy_id] = check_fit(agent, policy_id, held_to[self._known(agent, policy_id, known)], spaces)
