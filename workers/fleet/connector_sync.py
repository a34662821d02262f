"""Merges the workers' updates into the connectors' statistics, and makes those the same on several learners."""

import copy
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from headrace.core.checks import require
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.core.process import pickling
from headrace.policies.connectors.chain import Connectors
from headrace.workers.policy_set import PolicySet

AllGather: TypeAlias = Callable[[Nest], Sequence[Nest]]

_MOST_UNSYNCED_BYTES = 256 << 20


class _UnsyncedUpdates:
    """The updates that one policy's connectors have taken in since the last sync."""

    def __init__(self) -> None:
        self._combined: Nest | None = None
        self._pickled: list[bytes] = []
        """The earlier updates of connectors that cannot combine updates."""
        self._nbytes = 0

    @property
    def overflowed(self) -> bool:
        return self._nbytes > _MOST_UNSYNCED_BYTES

    def add(self, connectors: Connectors, updates: Nest) -> None:
        # A copy, since a connector may keep an update as its statistics, and add to it in place.
        self._combined, displaced = connectors.combine_updates(self._combined, copy.deepcopy(updates))
        if displaced and not self.overflowed:
            self._pickled.append(pickling.dumps(displaced))
            self._nbytes += len(self._pickled[-1])
        if self.overflowed:
            self._pickled.clear()

    def __iter__(self) -> Iterator[Nest]:
        yield from map(pickle.loads, self._pickled)
        yield self._combined


class _Offer(NamedTuple):
    """What one rank gives to the all-gather."""

    rank: int
    policy_ids: list[str]
    states: dict[str, Nest]
    """Rank 0's statistics."""
    unsynced: dict[str, _UnsyncedUpdates]
    """Another rank's updates."""


class ConnectorSync:
    """In a sync, every rank takes rank 0's statistics, and adds the updates of the other ranks since the last sync."""

    def __init__(self, policies: PolicySet, rank: int) -> None:
        self._policies = policies
        self._rank = rank
        self._unsynced: dict[str, tuple[int, _UnsyncedUpdates]] = {}
        """By policy id, with the serial that tells the policy from an earlier one of that id."""

    def merge(self, updates: Sequence[Mapping[str, Nest]]) -> None:
        connectors = self._policies.connectors()
        for by_policy in updates:
            for policy_id in by_policy.keys() & connectors.keys():
                if self._rank:
                    self._unsynced_of(policy_id).add(connectors[policy_id], by_policy[policy_id])
                connectors[policy_id].merge_updates(by_policy[policy_id])
        for policy_id in self._unsynced.keys() - connectors.keys():  # Frozen or removed.
            del self._unsynced[policy_id]

    def _unsynced_of(self, policy_id: str) -> _UnsyncedUpdates:
        serial = self._policies.serials(policy_id).added
        if policy_id not in self._unsynced or self._unsynced[policy_id][0] != serial:
            self._unsynced[policy_id] = serial, _UnsyncedUpdates()
        return self._unsynced[policy_id][1]

    def offer(self) -> Nest:
        connectors = self._policies.connectors()
        policy_ids = sorted(connectors)
        if self._rank:
            unsynced = {policy_id: self._unsynced_of(policy_id) for policy_id in connectors}
            return _Offer(self._rank, policy_ids, states={}, unsynced=unsynced)
        states = {policy_id: each.get_state() for policy_id, each in connectors.items()}
        return _Offer(0, policy_ids, states, unsynced={})

    def adopt(self, offers: Sequence[_Offer]) -> None:
        """Every rank sees the same offers, so either all of them raise or none does."""
        offers = sorted(offers, key=lambda offer: offer.rank)
        _check(offers)
        first, *others = offers
        for policy_id, connectors in self._policies.connectors().items():
            connectors.set_state(first.states[policy_id])
            for offer in others:
                for updates in offer.unsynced[policy_id]:
                    connectors.merge_updates(updates)
        self._unsynced = {}


def _check(offers: Sequence[_Offer]) -> None:
    ranks = [offer.rank for offer in offers]
    if ranks != list(range(len(offers))):
        raise OptionError(
            f"The streams have the ranks {ranks}, but each learner's needs its own, from 0 on. "
            "Open the stream after torch.distributed.init_process_group(), or pass rank and world_size."
        )
    if any(offer.policy_ids != offers[0].policy_ids for offer in offers):
        raise OptionError(
            f"The ranks train different policies with connectors: {[each.policy_ids for each in offers]}."
        )
    for offer in offers:
        if any(unsynced.overflowed for unsynced in offer.unsynced.values()):
            raise OptionError(
                f"Rank {offer.rank}'s connectors have made more than {_MOST_UNSYNCED_BYTES >> 20} MiB of updates since "
                "the last sync_connectors(), too many to keep, so each rank keeps its own statistics. "
                "Call it more often, or give your connector a combine_updates()."
            )


def gather_with_torch(offer: Nest) -> Sequence[Nest]:
    require("torch", "torch")
    from torch import distributed

    if not distributed.is_initialized():
        raise OptionError("sync_connectors() needs torch.distributed to be initialised, or an all_gather of your own.")
    offers: list[Nest] = [None] * distributed.get_world_size()
    distributed.all_gather_object(offers, offer)
    return offers
