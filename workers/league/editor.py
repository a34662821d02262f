"""Adds, removes, freezes, unfreezes and saves the policies of the learner's league."""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from headrace.core.closing import Closing
from headrace.core.errors import OptionError, OptionTypeError
from headrace.core.interfaces import Policy
from headrace.core.nest import Nest
from headrace.policies import building, cloning
from headrace.policies.calling import close_policy
from headrace.policies.spec import PolicyLike, PolicySpec
from headrace.policies.state import fingerprint, live_state, policy_state, restore_policy_state
from headrace.policies.storage.checkpoint import check_layers, stored_specs, write_checkpoint
from headrace.policies.storage.policy_map import PolicyMap
from headrace.workers.config import WorkerConfig, check_some_are_delivered
from headrace.workers.envs.env_info import EnvInfo
from headrace.workers.league.league import League, first_policies
from headrace.workers.league.policy_mapping import PolicyMapping
from headrace.workers.league.watch import ChangeWatch

logger = logging.getLogger("headrace")


@dataclass(eq=False)
class _Origin:
    """Where a policy's weights come from, or would if it were trained."""

    source: Policy | None = None
    """The object that is or was trained. It is kept while frozen, since an optimiser may hold its parameters."""
    given: Callable[[], Policy | None] = lambda: None
    """Gives the instance that a frozen policy was copied from, while that lives."""
    given_map: PolicyMap | None = None
    outdated_checksum: int | None = None
    """That of `instance()` when the frozen copy was last changed. While it is the same, the copy is the newer."""
    cleanup: ExitStack = field(default_factory=ExitStack)

    def instance(self, policy_id: str) -> Policy | None:
        if self.source is not None:
            return self.source
        return self.given() if self.given_map is None else self.given_map.get(policy_id)


class LeagueEditor(Closing):
    """Trained policies are objects outside the league's PolicyMap, and frozen ones are copies inside it.

    Each change gives its policy a new serial, from which the fleet sees what its workers lack. It is not thread-safe.
    """

    def __init__(self, config: WorkerConfig, info: EnvInfo, seed: int, weights_fn: Callable[[], Nest] | None) -> None:
        given, to_train = first_policies(config)
        self.league = League(config, info, 0, seed, adopt=True)
        self.retired: list[tuple[str, int]] = []
        """The policies and serials whose rows are no longer wanted, until the fleet takes them."""
        self._deliver_frozen, self._weights_fn = config.deliver_frozen, weights_fn
        self._given_map = given if isinstance(given, PolicyMap) else None
        self._origins: dict[str, _Origin] = {}
        self._withdrawn: set[str] = set()
        """The frozen and removed policies that `weights_fn` may still name."""
        self._watch = ChangeWatch()
        self._lent: dict[str, tuple[Policy, int]] = {}
        """The frozen policies that `lend` has handed out, each with the checksum that it had."""
        self._spilled_with_changes: set[str] = set()
        """The frozen policies that were changed, and left memory before `notice_changes` saw that."""
        self.league.policy_map.before_spill = self._before_spill
        self._warned_of: list[Callable[[], Policy | None]] = []
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for policy_id in given:
                origin, train = _Origin(given_map=self._given_map), policy_id in to_train
                with ExitStack() as pin:
                    if train and self._given_map is not None:
                        pin.enter_context(self._given_map.pinned(policy_id))
                    self._add(policy_id, given[policy_id] if isinstance(given, Mapping) else None, train, origin)
                    origin.cleanup.enter_context(pin.pop_all())
            self.league.check(self.league.mapping)
            on_failure.pop_all()

    def add(self, policy_id: str, given: PolicyLike, train: bool, mapping: PolicyMapping) -> None:
        self._add(policy_id, given, train, _Origin(), mapping)
        self._withdrawn.discard(policy_id)
        if self._given_map is not None:
            self._given_map.added_to_copies.add(policy_id)

    def _add(
        self, policy_id: str, given: PolicyLike, train: bool, origin: _Origin, mapping: PolicyMapping | None = None
    ) -> None:
        league = self.league
        league.add(policy_id, given, train, mapping)
        self._origins[policy_id] = origin
        if train:
            origin.source = league.trained[policy_id]
            if origin.source is not given:
                origin.cleanup.callback(close_policy, origin.source)
        elif not building.is_instance(given):
            if cloning.may_share(league.members[policy_id].spec):
                self._watch.add(policy_id, league.policy(policy_id))
        elif origin.given_map is not None:
            self._watch.add(policy_id, given, partial(origin.given_map.peek, policy_id))
        elif not self._is_source(given):
            self._watch.add(policy_id, given)
            origin.given = cloning.reference(given)

    def _is_source(self, policy: Policy) -> bool:
        return any(origin.source is policy for origin in self._origins.values())

    def remove(self, policy_id: str) -> None:
        self._retire(policy_id)
        self._forget_objects(policy_id)
        if self._given_map is not None:
            self._given_map.added_to_copies.discard(policy_id)
        with self._origins.pop(policy_id).cleanup:
            self.league.remove(policy_id)

    def _retire(self, policy_id: str, rows: bool = True) -> None:
        """It gets no more broadcasts. With `rows`, those that it has played leave the stream too."""
        if rows:
            self.retired.append((policy_id, self.league.member(policy_id).serials.latest))
        if self._weights_fn:
            self._withdrawn.add(policy_id)

    def _forget_objects(self, policy_id: str) -> None:
        if self._lent.pop(policy_id, None):
            self.league.policy_map.unpin(policy_id)
        self._watch.forget(policy_id)
        self._spilled_with_changes.discard(policy_id)

    def changing_sides(self, to_train: Collection[str]) -> list[str]:
        """The policies that are to be frozen or unfrozen. Raises if these cannot be the trained ones."""
        if isinstance(to_train, str) or not isinstance(to_train, Collection):
            raise OptionTypeError(f"policies_to_train must be a collection of policy ids, not {to_train!r}.")
        check_some_are_delivered(to_train, self._deliver_frozen)
        wanted = {self.league.member(policy_id).policy_id for policy_id in to_train}
        return [key for key, member in self.league.members.items() if member.is_trained != (key in wanted)]

    def set_trained(self, to_train: Collection[str]) -> None:
        weights = self.weights() if self._weights_fn else {}
        for policy_id in self.changing_sides(to_train):
            if policy_id in self.league.trained:
                self._freeze(policy_id, weights)
            else:
                self._unfreeze(policy_id)

    def _freeze(self, policy_id: str, weights: Mapping[str, Nest]) -> None:
        league, source = self.league, self.league.trained[policy_id]
        spec = league.present_spec(policy_id, source)
        league.policy_map.add_from_state(policy_id, cloning.unshared(spec, source), self._state(policy_id, weights))
        league.note_spec(policy_id, spec, train=False)
        self._retire(policy_id, rows=not self._deliver_frozen)
        league.note_change(policy_id, None)
        self._watch.add(policy_id, source)

    def _unfreeze(self, policy_id: str) -> None:
        league, origin = self.league, self._origins[policy_id]
        if origin.source is None:
            origin.source = self._own_instance(policy_id, origin)
        if origin.source is None:
            spec = league.spec(policy_id)
            origin.source = league.policy_map.pop(policy_id)
            origin.cleanup.callback(close_policy, origin.source)
        else:
            spec = league.present_spec(policy_id, origin.source)
            if origin.outdated_checksum is not None and origin.outdated_checksum == fingerprint(origin.source).checksum:
                restore_policy_state(origin.source, league.policy_map.state_of(policy_id))
            del league.policy_map[policy_id]
        league.note_spec(policy_id, spec, train=True)
        origin.outdated_checksum = None
        self._forget_objects(policy_id)
        self._withdrawn.discard(policy_id)
        league.note_change(policy_id, origin.source)

    def _own_instance(self, policy_id: str, origin: _Origin) -> Policy | None:
        """The instance that the user gave for this policy, and for no other."""
        if origin.given_map is not None and policy_id in origin.given_map:
            pinned: Policy = origin.cleanup.enter_context(origin.given_map.pinned(policy_id))
            return pinned
        if (given := origin.given()) is None or self._is_source(given):
            return None
        others = [other for other in self._origins.values() if other is not origin and other.given() is given]
        return None if others else given

    def _state(self, policy_id: str, weights: Mapping[str, Nest]) -> Nest:
        """That of a trained policy as it is now, which is with the weights from `weights_fn` if there are any."""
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
        """Those to broadcast. `weights_fn` need not know that a policy was frozen or removed."""
        if self._weights_fn is None:
            return self.league.get_weights()
        return {key: own for key, own in self._weights_fn().items() if key not in self._withdrawn}

    def lend(self, policy_id: str) -> Policy:
        """A frozen policy stays in memory until the next `notice_changes`, which sees what was done to it."""
        league = self.league
        if not league.member(policy_id).is_trained and policy_id not in self._lent:
            if len(self._lent) >= league.policy_map.capacity:
                self._take_back(next(iter(self._lent)))
            policy = league.policy(policy_id)
            checksum = self._watch.pop(policy_id, policy)
            self._lent[policy_id] = policy, fingerprint(policy).checksum if checksum is None else checksum
            league.policy_map.pin(policy_id)
        return league.policy(policy_id)

    def _take_back(self, policy_id: str) -> None:
        policy, checksum = self._lent[policy_id]
        if fingerprint(policy).checksum != checksum:
            self._note_frozen_change(policy_id)
        self._watch.add(policy_id, policy)
        del self._lent[policy_id]
        self.league.policy_map.unpin(policy_id)

    def _before_spill(self, policy_id: str, policy: Policy) -> None:
        checksum = self._watch.pop(policy_id, policy)
        if checksum is not None and checksum != fingerprint(policy).checksum:
            self._spilled_with_changes.add(policy_id)

    def notice_changes(self) -> None:
        """A change to the league's own copy of a frozen policy counts. One to any other object gets a warning."""
        for policy_id in list(self._lent):
            self._take_back(policy_id)
        while self._spilled_with_changes:
            self._note_frozen_change(self._spilled_with_changes.pop())
        for policy_id, policy in self._watch.look():
            if policy is self.league.policy_map.peek(policy_id):
                self._note_frozen_change(policy_id)
            elif not any(policy is other for other in self.league.trained.values()):
                self._warn_of(policy_id, policy)

    def _note_frozen_change(self, policy_id: str) -> None:
        origin = self._origins[policy_id]
        if (instance := origin.instance(policy_id)) is not None:
            origin.outdated_checksum = fingerprint(instance).checksum
        self.league.note_change(policy_id, None)

    def _warn_of(self, policy_id: str, policy: Policy) -> None:
        self._warned_of = [other for other in self._warned_of if other() is not None]
        if not any(other() is policy for other in self._warned_of):
            self._warned_of.append(cloning.reference(policy))
            logger.warning(
                "The frozen policy %r is a copy of an object that has changed since, and plays as it did. To change "
                "it, call workers.local_worker().set_weights({%r: weights}), or add it to set_policies_to_train().",
                *(policy_id, policy_id),
            )

    def save(self, path: str | os.PathLike[str], specs: Mapping[str, PolicySpec]) -> None:
        league, members = self.league, self.league.members
        if not isinstance(specs, Mapping):
            raise OptionTypeError(f"specs must be a mapping from policy ids, not {type(specs).__name__}.")
        # A snapshot has the very spec of the policy that it was taken from.
        inherited = {id(league.member(policy_id).spec): spec for policy_id, spec in specs.items()}
        specs = {key: inherited[id(one.spec)] for key, one in members.items() if id(one.spec) in inherited} | {**specs}
        stored: dict[str, object] = {}
        for policies in (league.trained, league.policy_map):
            stored |= stored_specs(policies, {key: spec for key, spec in specs.items() if key in policies})
        weights = self.weights() if self._weights_fn else {}

        def state_of(policy_id: str) -> Nest:
            if policy_id in league.trained:
                return self._state(policy_id, weights)
            return league.policy_map.state_of(policy_id)

        write_checkpoint(path, {policy_id: stored[policy_id] for policy_id in members}, state_of)
        for policies in (league.trained, league.policy_map):
            check_layers(policies, specs)

    def check_removable(self, policy_id: str, mapping: PolicyMapping) -> None:
        self.league.member(policy_id)
        if user := mapping.user_of(policy_id, self.league.agents):
            raise OptionError(
                f"Policy {policy_id!r} cannot be removed while {user} names it. Take it out first, as with "
                "StrategySpec.remove(), or pass a policy_mapping_fn that does without it."
            )
        self.league.check(mapping, refuse_empty=True)

    def close(self) -> None:
        self._lent, self._watch = {}, ChangeWatch()
        with ExitStack() as steps:
            steps.callback(self.league.close)
            while self._origins:
                steps.enter_context(self._origins.popitem()[1].cleanup)
