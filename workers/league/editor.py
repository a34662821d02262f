"""Adds, removes, freezes, unfreezes and saves the policies of the learner's league."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from headrace.core.closing import Closing
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Policy
from headrace.core.nest import Nest
from headrace.policies import building, cloning
from headrace.policies.calling import close_policy
from headrace.policies.spec import PolicyLike, PolicySpec
from headrace.policies.state import live_state, policy_state, restore_policy_state, state_checksum
from headrace.policies.storage.checkpoint import check_layers, stored_specs, write_checkpoint
from headrace.policies.storage.policy_map import PolicyMap
from headrace.workers.config import WorkerConfig, check_some_are_delivered
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.league.checked_mapping import CheckedMapping
from headrace.workers.league.league import League, first_policies
from headrace.workers.league.lent_policies import LentPolicies
from headrace.workers.league.policy_mapping import MappingFunction, PolicyMapping


@dataclass(eq=False)
class _Origin:
    """Where a policy's weights come from, or would come from if it were trained."""

    source: Policy | None = None
    """The object that is or was trained. It is kept while the policy is frozen, since an optimiser may hold it."""
    given: Callable[[], Policy | None] = lambda: None
    """A weak reference to the instance that a frozen policy was copied from."""
    given_map: PolicyMap | None = None
    checksum_when_overtaken: int | None = None
    """The checksum that `instance()` had when the user last changed the frozen copy.

    While the instance still has this checksum, the copy is the newer of the two, and unfreezing keeps the copy's state.
    """
    cleanup: ExitStack = field(default_factory=ExitStack)

    def instance(self, policy_id: str) -> Policy | None:
        if self.source is not None:
            return self.source
        return self.given() if self.given_map is None else self.given_map.get(policy_id)


@dataclass
class Edits:
    """What has changed in the league since the workers and the aggregator were last told."""

    policy_ids: list[str] = field(default_factory=list)
    """The policies that were added, removed, frozen, unfrozen or changed while frozen."""
    retired: list[tuple[str, int]] = field(default_factory=list)
    """The id and serial of each policy whose rows must leave the stream."""


class LeagueEditor(Closing):
    """Changes the learner's league, and notes each change in `edits`. It is not thread-safe.

    Trained policies are objects outside the league's PolicyMap, and frozen ones are copies inside it.
    """

    def __init__(
        self, config: WorkerConfig, info: EnvInfo, seed: int, weights_fn: Callable[[], Nest] | None, is_remote: bool
    ) -> None:
        """`is_remote` says whether the workers are in other processes."""
        given, to_train = first_policies(config)
        self.league = League(config, info, 0, seed, is_learners=True)
        self.edits = Edits()
        self._agent_spaces = info.spaces
        self._is_remote = is_remote
        self._deliver_frozen = config.deliver_frozen
        self._weights_fn = weights_fn
        self._given_map = given if isinstance(given, PolicyMap) else None
        self._origins: dict[str, _Origin] = {}
        self._source_counts: Counter[int] = Counter()
        """By the `id` of an object, how many origins have it as their `source`."""
        self._withdrawn: set[str] = set()
        """The frozen and removed policies that `weights_fn` may still name."""
        self.lent = LentPolicies(self.league.policy_map)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for policy_id in given:
                policy = given[policy_id] if isinstance(given, Mapping) else None
                self._add_first(policy_id, policy, policy_id in to_train)
            self.mapping = CheckedMapping(self.league.mapping.mapping_fn, info.spaces, is_remote)
            self.mapping.check(self.league.members, None)
            self.league.mapping = self.mapping
            on_failure.pop_all()

    def _add_first(self, policy_id: str, given: PolicyLike, train: bool) -> None:
        origin = _Origin(given_map=self._given_map)
        with ExitStack() as pin:
            if train and self._given_map is not None:
                pin.enter_context(self._given_map.pinned(policy_id))
            self._add(policy_id, given, train, origin, self.league.mapping)
            origin.cleanup.enter_context(pin.pop_all())

    def checked_mapping(
        self,
        mapping_fn: MappingFunction | None,
        *,
        coming: str | None = None,
        await_missing: bool = False,
        refuse_empty: bool = False,
    ) -> CheckedMapping:
        """The function as it is now. The keywords are those of `CheckedMapping.check`."""
        mapping = CheckedMapping(mapping_fn, self._agent_spaces, self._is_remote)
        policies = self.league.members
        mapping.check(policies, self.mapping, coming=coming, await_missing=await_missing, refuse_empty=refuse_empty)
        return mapping

    def resent_mapping(self, mapping_fn: MappingFunction | None = None, **options: Any) -> CheckedMapping:
        """As `checked_mapping`, but None stands for the present function, and not for mapping by the agents' names."""
        return self.checked_mapping(self.mapping.mapping_fn if mapping_fn is None else mapping_fn, **options)

    def mapping_without(self, policy_id: str, mapping_fn: MappingFunction | None) -> CheckedMapping:
        """As `resent_mapping`, but it raises unless the policy could be removed."""
        self.league.member(policy_id)
        mapping = self.resent_mapping(mapping_fn, refuse_empty=True)
        if user := mapping.user_of(policy_id):
            raise OptionError(
                f"Policy {policy_id!r} cannot be removed while {user} names it. Take it out first, as with "
                "StrategySpec.remove(), or pass a policy_mapping_fn that does without it."
            )
        return mapping

    def commit(self, mapping: CheckedMapping | None) -> Edits:
        """Call it once the workers have been sent the `edits` and any new mapping. Returns the edits."""
        if mapping:
            self.mapping = mapping
            self.league.mapping = mapping
        edits = self.edits
        self.edits = Edits()
        return edits

    def add(self, policy_id: str, given: PolicyLike, train: bool, mapping: PolicyMapping) -> None:
        self._add(policy_id, given, train, _Origin(), mapping)
        self.edits.policy_ids.append(policy_id)
        self._withdrawn.discard(policy_id)
        if self._given_map is not None:
            self._given_map.added_to_league.add(policy_id)

    def _add(self, policy_id: str, given: PolicyLike, train: bool, origin: _Origin, mapping: PolicyMapping) -> None:
        league = self.league
        league.add(policy_id, given, train, mapping)
        self._origins[policy_id] = origin
        if train:
            source = league.trained[policy_id]
            self._set_source(origin, source, close=source is not given)
        elif not building.is_instance(given):
            if cloning.may_share(league.members[policy_id].spec):  # The factory may have returned the user's object.
                self.lent.lend(policy_id)
        elif origin.given_map is None and id(given) not in self._source_counts:
            origin.given = cloning.reference(given)

    def _set_source(self, origin: _Origin, source: Policy, close: bool) -> None:
        """With `close`, the league owns the object, and closes it when the policy is removed."""
        origin.source = source
        self._source_counts[id(source)] += 1
        origin.cleanup.callback(self._forget_source, id(source))
        if close:
            origin.cleanup.callback(close_policy, source)

    def _forget_source(self, source_id: int) -> None:
        self._source_counts[source_id] -= 1
        if not self._source_counts[source_id]:
            del self._source_counts[source_id]

    def remove(self, policy_id: str) -> None:
        self._retire(policy_id, drop_rows=True)
        self.lent.forget(policy_id)
        self.edits.policy_ids.append(policy_id)
        if self._given_map is not None:
            self._given_map.added_to_league.discard(policy_id)
        with self._origins.pop(policy_id).cleanup:
            self.league.remove(policy_id)

    def _retire(self, policy_id: str, drop_rows: bool) -> None:
        """Ends the policy's broadcasts. With `drop_rows`, the rows that it has played leave the stream too."""
        if drop_rows:
            self.edits.retired.append((policy_id, self.league.serials(policy_id).latest))
        if self._weights_fn:
            self._withdrawn.add(policy_id)

    def _note_change(self, policy_id: str, trained: Policy | None) -> None:
        self.league.note_change(policy_id, trained)
        self.edits.policy_ids.append(policy_id)

    def to_freeze_or_unfreeze(self, to_train: Collection[str]) -> list[str]:
        """The policies that change sides, oldest first. Raises if `to_train` cannot be the trained policies."""
        if isinstance(to_train, str) or not isinstance(to_train, Collection):
            raise OptionTypeError(f"policies_to_train must be a collection of policy ids, not {to_train!r}.")
        check_some_are_delivered(to_train, self._deliver_frozen)
        wanted = {self.league.member(policy_id).policy_id for policy_id in to_train}
        return sorted(wanted.symmetric_difference(self.league.trained), key=self.league.serials)

    def set_trained(self, to_train: Collection[str]) -> None:
        weights = self.weights() if self._weights_fn else {}
        for policy_id in self.to_freeze_or_unfreeze(to_train):
            if policy_id in self.league.trained:
                self._freeze(policy_id, weights)
            else:
                self._unfreeze(policy_id)

    def _freeze(self, policy_id: str, weights: Mapping[str, Nest]) -> None:
        league = self.league
        source = league.trained[policy_id]
        spec = league.present_spec(policy_id, source)
        league.policy_map.add_from_state(policy_id, cloning.unshared(spec, source), self._state(policy_id, weights))
        league.note_spec(policy_id, spec, train=False)
        self._retire(policy_id, drop_rows=not self._deliver_frozen)
        self._note_change(policy_id, None)

    def _unfreeze(self, policy_id: str) -> None:
        league = self.league
        origin = self._origins[policy_id]
        if self.lent.take_change(policy_id):
            self._note_frozen_change(policy_id)
        self.lent.forget(policy_id)
        source = origin.source
        if source is None:
            source = self._own_instance(policy_id, origin)
        if source is None:
            spec = league.spec(policy_id)
            source = league.policy_map.pop(policy_id)
            self._set_source(origin, source, close=True)
        else:
            if origin.source is None:
                self._set_source(origin, source, close=False)
            spec = league.present_spec(policy_id, source)
            checksum = origin.checksum_when_overtaken
            if checksum is not None and checksum == state_checksum(source):
                restore_policy_state(source, league.policy_map.state_of(policy_id))
            del league.policy_map[policy_id]
        league.note_spec(policy_id, spec, train=True)
        origin.checksum_when_overtaken = None
        self._withdrawn.discard(policy_id)
        self._note_change(policy_id, source)

    def _own_instance(self, policy_id: str, origin: _Origin) -> Policy | None:
        """The instance that the user gave for this policy, unless it was given for another policy too."""
        if origin.given_map is not None and policy_id in origin.given_map:
            pinned: Policy = origin.cleanup.enter_context(origin.given_map.pinned(policy_id))
            return pinned
        given = origin.given()
        if given is None or id(given) in self._source_counts:
            return None
        is_shared = any(other is not origin and other.given() is given for other in self._origins.values())
        return None if is_shared else given

    def _state(self, policy_id: str, weights: Mapping[str, Nest]) -> Nest:
        """A trained policy's state, with its weights from `weights_fn` if `weights` has them."""
        policy = self.league.trained[policy_id]
        if policy_id not in weights:
            return policy_state(policy)
        twin = building.create(policy_id, cloning.unshared(self.league.present_spec(policy_id, policy), policy))
        try:
            restore_policy_state(twin, live_state(policy))
            twin.set_weights(weights[policy_id])
            return policy_state(twin)
        finally:
            close_policy(twin)

    def weights(self) -> Mapping[str, Nest]:
        """The weights to broadcast. `weights_fn` need not know that a policy was frozen or removed."""
        if self._weights_fn is None:
            return self.league.get_weights()
        return {key: own for key, own in self._weights_fn().items() if key not in self._withdrawn}

    def set_weights(self, policy_id: str, weights: Nest) -> None:
        self.league.policy(policy_id).set_weights(weights)
        if policy_id not in self.league.trained:
            self.lent.take_change(policy_id)  # So that this change is not counted twice.
            self._note_frozen_change(policy_id)

    def lend(self, policy_id: str) -> Policy:
        """Gives the user a policy. The next `notice_changes` sees whether a frozen one has been changed."""
        member = self.league.member(policy_id)
        return self.league.trained[policy_id] if member.is_trained else self.lent.lend(policy_id)

    def notice_changes(self) -> None:
        """Notes the changes that the user has made to frozen policies in place."""
        for policy_id in self.lent.may_have_changed():
            if self.lent.take_change(policy_id):
                self._note_frozen_change(policy_id)

    def _note_frozen_change(self, policy_id: str) -> None:
        origin = self._origins[policy_id]
        instance = origin.instance(policy_id)
        if instance is not None:
            origin.checksum_when_overtaken = state_checksum(instance)
        self._note_change(policy_id, None)

    def save(self, path: str | os.PathLike[str], specs: Mapping[str, PolicySpec]) -> None:
        league = self.league
        if not isinstance(specs, Mapping):
            raise OptionTypeError(f"specs must be a mapping from policy ids, not {type(specs).__name__}.")
        # A snapshot shares one spec object with the policy that it was taken from, and so gets the spec given for it.
        given_for = {id(league.member(policy_id).spec): spec for policy_id, spec in specs.items()}
        inherited = {key: given_for[id(one.spec)] for key, one in league.members.items() if id(one.spec) in given_for}
        specs = {**inherited, **specs}
        stored: dict[str, object] = {}
        for policies in (league.trained, league.policy_map):
            stored |= stored_specs(policies, {key: spec for key, spec in specs.items() if key in policies})
        weights = self.weights() if self._weights_fn else {}

        def state_of(policy_id: str) -> Nest:
            if policy_id in league.trained:
                return self._state(policy_id, weights)
            return league.policy_map.state_of(policy_id)

        write_checkpoint(path, {policy_id: stored[policy_id] for policy_id in league.members}, state_of)
        for policies in (league.trained, league.policy_map):
            check_layers(policies, specs)

    def close(self) -> None:
        with ExitStack() as steps:
            steps.callback(self.league.close)
            steps.callback(self.lent.close)
            while self._origins:
                steps.enter_context(self._origins.popitem()[1].cleanup)
