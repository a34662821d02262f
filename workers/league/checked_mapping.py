"""The learner's view of the mapping function: it checks it against the league, and knows when it is out of date."""

import logging
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from headrace.core.errors import OptionError
from headrace.policies.policy_spaces import PolicySpaces, Spaces
from headrace.policies.strategy import (
    StrategySpec,
    check_strategy,
    last_report,
    members_of,
    num_strategies,
    revision_of,
)
from headrace.workers.envs.env_info import Agent
from headrace.workers.league.function_contents import contents_of
from headrace.workers.league.packed_mapping import PackedMapping
from headrace.workers.league.policy_mapping import MappingFunction, PolicyMapping, check_agent_spaces, without_members

logger = logging.getLogger("headrace")

_EPISODES_TRIED = 64


class _HasSpaces(Protocol):
    made_for: PolicySpaces


class _Progress(NamedTuple):
    """How far each list of members has been checked and sent. The next mapping goes on from there."""

    missing: dict[int, tuple[int, list[str]]]
    """By the list's token: its length, and its members that were not policies."""
    fitted: dict[tuple[Agent, int], int]
    """By agent and token: how many members fit the agent's spaces."""
    sent: dict[int, int]
    """By token: how many items the workers have."""


class CheckedMapping(PolicyMapping):
    """The mapping function as it was at one moment. Each change to the function or its strategies makes a new one.

    It knows the strategies that the function returns for a first episode. For workers in other processes (`is_remote`)
    it also knows all those in the function's pickle. A worker in this process calls the user's own function, and so
    sees every change by itself.
    """

    def __init__(self, mapping_fn: MappingFunction | None, spaces: Mapping[Agent, Spaces], is_remote: bool) -> None:
        super().__init__(mapping_fn)
        self._spaces = spaces
        self._last_report = last_report()
        self._contents = contents_of(mapping_fn) if is_remote else None
        self._first_choices = {agent: self.mapped(agent, 0) for agent in spaces}
        found = [*(self._contents.strategies if self._contents else ()), *self._first_choices.values()]
        self._strategies = list({id(one): one for one in found if isinstance(one, StrategySpec)}.values())
        self._revisions = [revision_of(strategy) for strategy in self._strategies]
        self.progress = _Progress({}, {}, {})
        self._bulky = self._contents.bulky if self._contents else []
        """As the last search found them."""
        self._plain: dict[int, object] = {}
        """By `id`, those of `_bulky` that are known to hold no strategy."""
        self._has_warned_of_pickling = False
        self.packed: PackedMapping | None = None
        """For remote workers that have the previous mapping. `check` sets it."""

    def check(
        self,
        policies: Mapping[str, _HasSpaces],
        previous: "CheckedMapping | None",
        *,
        coming: str | None = None,
        await_missing: bool = False,
        refuse_empty: bool = False,
    ) -> None:
        """Raises unless each agent of a first episode gets one of the policies, and that policy fits its spaces.

        Args:
            policies: The league's, by id.
            previous: The mapping that this one replaces. What was checked for it is not checked again.
            coming: The id of a policy that is about to be added.
            await_missing: Whether a member that is not a policy gets a warning, and not an error.
            refuse_empty: Whether a strategy must have members. Otherwise `add_policy` may still fill it.
        """
        earlier = previous.progress if previous else _Progress({}, {}, {})
        warned_of = previous.awaited if previous else frozenset()
        for strategy in self._strategies:
            check_strategy(strategy)
            missing = self._missing_members(strategy, policies, coming, earlier)
            awaited = [policy_id for policy_id in missing if await_missing or policy_id in warned_of]
            self._await(strategy, awaited, warned_of)
        self._check_agents(policies, coming, refuse_empty, earlier)
        if self._contents:
            self.packed = PackedMapping.of(self, self._contents, earlier.sent)
            self.progress.sent.update(self.packed.list_lengths())

    def _missing_members(
        self, strategy: StrategySpec, known: Collection[str], coming: str | None, earlier: _Progress
    ) -> list[str]:
        """Members that were policies still are, since `remove_policy` refuses a member of a strategy."""
        members = members_of(strategy)
        num_seen, were_missing = earlier.missing.get(members.token, (0, []))
        missing = [key for key in (*were_missing, *members[num_seen:]) if key not in known and key != coming]
        self.progress.missing[members.token] = (len(members), missing)
        return missing

    def _await(self, strategy: StrategySpec, missing: list[str], warned_of: frozenset[str]) -> None:
        if not missing:
            return
        without_members(strategy, set(missing))  # Raises if nothing would be left to draw.
        news = [key for key in missing if key not in warned_of and key not in self.awaited]
        if news:
            logger.warning("Strategy %r does not draw %s before add_policy() adds them.", strategy.id, news)
        self.awaited = self.awaited.union(missing)

    def _check_agents(
        self, policies: Mapping[str, _HasSpaces], coming: str | None, refuse_empty: bool, earlier: _Progress
    ) -> None:
        # A policy that does not tell its spaces is held to those of the first agent that plays it.
        made_for: dict[str, PolicySpaces] = {}
        for agent, chosen in self._first_choices.items():
            unchecked: list[object] = [chosen]
            if isinstance(chosen, StrategySpec):
                members = members_of(chosen)
                if refuse_empty and not members:
                    raise OptionError(f"The strategy of agent {agent!r} has no members to draw from. add() one first.")
                num_fitted = earlier.fitted.get((agent, members.token), 0)
                unchecked = [key for key in members[num_fitted:] if key not in self.awaited]
                self.progress.fitted[agent, members.token] = len(members)
            for policy_id in unchecked:
                if not isinstance(policy_id, str) or not (policy_id in policies or policy_id == coming):
                    raise self._no_such_policy(agent, policy_id, policies)
                if policy_id not in made_for:
                    made_for[policy_id] = policies[policy_id].made_for if policy_id in policies else PolicySpaces()
                made_for[policy_id] = check_agent_spaces(agent, policy_id, made_for[policy_id], self._spaces[agent])

    def _members_to_skip(self, strategy: StrategySpec, known: Collection[str]) -> Collection[str]:
        """A worker in this process may meet a strategy, or a member, that `check` has not seen."""
        missing = [policy_id for policy_id in strategy.policy_ids if policy_id not in known]
        self._await(strategy, missing, self.awaited)
        return set(missing)

    def pack_whole(self, known: Collection[str]) -> PackedMapping:
        """The function as it is now, for a process that has no earlier mapping."""
        contents = contents_of(self.mapping_fn)
        for strategy in contents.strategies:
            check_strategy(strategy)
            self._members_to_skip(strategy, known)
        return PackedMapping.of(self, contents, {})

    def user_of(self, policy_id: str) -> str | None:
        """Describes what names the policy: a known strategy, or the function in one of the first episodes."""
        episodes = range(_EPISODES_TRIED if self._with_episode else 1)
        chosen = [self.mapped(agent, eps_id) for agent in self._spaces for eps_id in episodes]
        for one in {id(one): one for one in (*chosen, *self._strategies)}.values():
            if isinstance(one, StrategySpec) and policy_id in one.policy_ids:
                return f"strategy {one.id!r}"
        return "the mapping of agents to policies" if policy_id in chosen else None

    def has_changed(self) -> bool:
        """Whether one of its strategies was changed, or another was assigned in its place. Ask once a batch."""
        report = last_report()
        has_news = report != self._last_report
        if has_news and list(map(revision_of, self._strategies)) != self._revisions:
            return True
        if self._holds_other_strategies(has_news):
            return True
        self._last_report = report
        return False

    def _holds_other_strategies(self, has_news: bool) -> bool:
        """No object can report an assignment such as `pool = other`, so the function is pickled to see what it holds.

        A switch between strategies that exist already comes without any report, so this is done for every batch. Unless
        a strategy has been made or changed, it leaves out the bulky values that held none.
        """
        if not self._contents or not self._contents.strategies or num_strategies() == 1:
            return False
        if has_news:
            contents = contents_of(self.mapping_fn)
        else:
            self._plain = {id(one): one for one in self._bulky if id(one) in self._plain or _is_plain(one)}
            contents = contents_of(self.mapping_fn, skipped=self._plain)
        self._bulky = contents.bulky
        if contents.error is None and list(map(id, contents.strategies)) != list(map(id, self._contents.strategies)):
            return True
        if contents.error is not None and not self._has_warned_of_pickling:
            self._has_warned_of_pickling = True
            logger.warning(
                "policy_mapping_fn can no longer be pickled (%s). The workers keep their copy, so a strategy that you "
                "assign in the place of another does not reach them. Give the function only the state that it needs.",
                contents.error,
            )
        return False


def _is_plain(value: object) -> bool:
    contents = contents_of(value)
    return contents.error is None and not contents.strategies
