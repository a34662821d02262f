"""Takes in what the workers' connectors have learnt, and makes the statistics the same on several learners."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from headrace.core.checks import require
from headrace.core.errors import OptionError
from headrace.core.nest import Nest
from headrace.workers.policy_set import PolicySet

AllGather: TypeAlias = Callable[[Nest], Sequence[Nest]]

# Updates beyond these are left out of the common statistics, which are then just as equal.
_KEPT_BEFORE_FIRST_SYNC, _KEPT_BETWEEN_SYNCS = 256, 16384


class ConnectorSync:
    """Rank 0 offers its statistics, and each other rank the updates that it took in since the last time."""

    def __init__(self, policies: PolicySet, rank: int) -> None:
        self._policies, self._rank = policies, rank
        self._unshared: deque[Mapping[str, Nest]] = deque(maxlen=_KEPT_BEFORE_FIRST_SYNC if rank else 0)

    def merge(self, updates: Sequence[Mapping[str, Nest]]) -> None:
        self._merge(updates)
        self._unshared += updates

    def _merge(self, updates: Sequence[Mapping[str, Nest]]) -> None:
        connectors = self._policies.connectors()
        for by_policy in updates:
            for policy_id in by_policy.keys() & connectors.keys():
                connectors[policy_id].merge_updates(by_policy[policy_id])

    def offer(self) -> Nest:
        connectors = self._policies.connectors()
        own = list(self._unshared) if self._rank else {name: each.get_state() for name, each in connectors.items()}
        return self._rank, sorted(connectors), own

    def adopt(self, offers: Sequence[Nest]) -> None:
        """Every rank sees the same offers, so either all of them raise or none does."""
        offers = sorted(offers, key=lambda offer: offer[0])
        if (ranks := [rank for rank, _, _ in offers]) != list(range(len(offers))):
            raise OptionError(f"The streams have the ranks {ranks}. Give each learner's its own rank, from 0 on.")
        if len({tuple(names) for _, names, _ in offers}) > 1:
            raise OptionError(f"The ranks train different policies with connectors: {[offer[1] for offer in offers]}.")
        for name, connectors in self._policies.connectors().items():
            connectors.set_state(offers[0][2][name])
        for _, _, updates in offers[1:]:
            self._merge(updates)
        self._unshared = deque(maxlen=_KEPT_BETWEEN_SYNCS if self._rank else 0)


def gather_with_torch(offer: Nest) -> Sequence[Nest]:
    require("torch", "torch")
    from torch import distributed

    if not distributed.is_initialized():
        raise OptionError("sync_connectors() needs torch.distributed to be initialised, or an all_gather of your own.")
    offers: list[Nest] = [None] * distributed.get_world_size()
    distributed.all_gather_object(offers, offer)
    return offers
