"""Which policy each agent plays."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal, TypeAlias

import numpy as np

from headrace.core.errors import OptionError, OptionTypeError
from headrace.policies.policy_spaces import PolicySpaces, Spaces
from headrace.policies.strategy import StrategySpec
from headrace.workers.envs.env_info import Agent

MappingFunction: TypeAlias = Callable[..., str | StrategySpec]

_IDS_SHOWN = 10
_EPISODE_NAMES = ("eps_id", "episode_id", "episode")


def some_of(ids: Collection[str]) -> str:
    """The first few ids, for an error message."""
    shown = list(islice(ids, _IDS_SHOWN))
    return f"{shown} and {len(ids) - len(shown)} more" if len(ids) > len(shown) else f"{shown}"


def _with_episode(mapping_fn: MappingFunction) -> Literal["position", "keyword", None]:
    """How the function takes the episode's id. A parameter with a default gets it only if it is named for it."""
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


def check_agent_spaces(agent: Agent, policy_id: str, made_for: PolicySpaces, spaces: Spaces) -> PolicySpaces:
    """Raises unless the policy fits the agent. Returns the policy's spaces, with the agent's for any unknown."""
    if problem := made_for.misfit(spaces):
        raise OptionError(
            f"Agent {agent!r} plays policy {policy_id!r}, but their spaces differ: {problem}. "
            "Give it a policy of its own, made for its spaces."
        )
    return PolicySpaces(*made_for.or_else(spaces), made_for.same_bounds)


def without_members(strategy: StrategySpec, missing: Collection[str]) -> StrategySpec:
    """A copy that leaves out the members that are not policies yet. Raises if it would have nothing to draw."""
    shares = zip(strategy.policy_ids, strategy.probabilities or [1] * len(strategy.policy_ids), strict=True)
    left = {policy_id: share for policy_id, share in shares if policy_id not in missing}
    total = sum(left.values())
    if not total:
        raise OptionError(
            f"Strategy {strategy.id!r} can draw only from {sorted(missing)}, which are no policies. Call add_policy()."
        )
    return replace(strategy, policy_ids=list(left), probabilities=[share / total for share in left.values()])


class PolicyMapping:
    """Says which policy an agent plays. Without a function, each agent plays the policy that has its name."""

    def __init__(self, mapping_fn: MappingFunction | None, awaited: frozenset[str] = frozenset()) -> None:
        if mapping_fn is not None and not callable(mapping_fn):
            raise OptionTypeError(f"policy_mapping_fn must be callable, not {mapping_fn!r}.")
        self.mapping_fn = mapping_fn
        self._with_episode = None if mapping_fn is None else _with_episode(mapping_fn)
        self.awaited = awaited
        """Members of its strategies that are not policies yet. They are not drawn, and the user has been warned."""

    def mapped(self, agent: Agent, eps_id: int) -> str | StrategySpec:
        if self.mapping_fn is None:
            return str(agent)
        if self._with_episode == "keyword":
            return self.mapping_fn(agent, eps_id=eps_id)
        return self.mapping_fn(agent, eps_id) if self._with_episode else self.mapping_fn(agent)

    def candidates(self, agent: Agent) -> Sequence[str]:
        """The policies that the agent may play in a first episode."""
        chosen = self.mapped(agent, 0)
        return chosen.policy_ids if isinstance(chosen, StrategySpec) else [chosen]

    def draw(
        self, agent: Agent, chosen: str | StrategySpec, known: Collection[str], random: np.random.Generator
    ) -> str:
        """The policy that the agent plays, given what `mapped` has chosen and the ids of the league's policies."""
        if not isinstance(chosen, StrategySpec):
            return self._check_known(agent, chosen, known)
        policy_id = chosen.sample(random)
        if policy_id not in known:
            # A second draw among the remaining members leaves their ratios as they are.
            policy_id = without_members(chosen, self._members_to_skip(chosen, known)).sample(random)
        return self._check_known(agent, policy_id, known)

    def _members_to_skip(self, strategy: StrategySpec, known: Collection[str]) -> Collection[str]:
        """The strategy's members that are not policies. Raises for one that the learner has not announced."""
        missing = {policy_id for policy_id in strategy.policy_ids if policy_id not in known}
        if unexpected := missing - self.awaited:
            raise OptionError(
                f"policy_mapping_fn gives strategy {strategy.id!r} with the members {sorted(unexpected)}, but there "
                f"are only the policies {some_of(known)}."
            )
        return missing

    def _check_known(self, agent: Agent, policy_id: object, known: Collection[str]) -> str:
        if not isinstance(policy_id, str) or policy_id not in known:
            raise self._no_such_policy(agent, policy_id, known)
        return policy_id

    def _no_such_policy(self, agent: Agent, policy_id: object, known: Collection[str]) -> OptionError:
        how = "policy_mapping_fn gives" if self.mapping_fn else "With no policy_mapping_fn, its name gives"
        return OptionError(f"{how} agent {agent!r} the policy {policy_id!r}, but there are only {some_of(known)}.")
