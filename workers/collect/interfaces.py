"""What a rollout worker asks of a collector, and what it gets back."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from headrace.core.batch.episodes import Episodes
from headrace.core.interfaces import NO_LEAGUE, Allowance, Batch, LeagueFacts, Produced, UnderWay
from headrace.core.nest import Array


class ActingMode(NamedTuple):
    explore: bool = True
    random_actions: bool = False
    frozen: bool = False

    @property
    def learns(self) -> bool:
        """Whether the connectors' statistics follow what is seen."""
        return self.explore and not self.frozen


class Order(NamedTuple):
    """What one call of a collector is to do."""

    length: int
    """The steps in an unroll. For whole episodes, about how often each env is stepped."""
    mode: ActingMode
    """If it differs from the last one, the collector first abandons any rows that it holds."""
    version: int
    allowance: Allowance = Allowance()
    steps: int | None = None
    """For unrolls: asks for at least so many steps, in unrolls of whatever length fits."""
    may_return_empty: bool = False
    """Lets it return without rows while its envs are slow or wait, so that its caller can tell that from a hang."""


class Collected(NamedTuple):
    batch: Batch
    """Whole unrolls, or whole groups of episodes. If no group was finished, it is empty."""
    episodes: Episodes
    """Those that ended in its rows."""
    league: LeagueFacts = NO_LEAGUE
    expired: Produced | None = None
    """Leftover rows of unrolls that were older than the allowance's `oldest_useful`."""
    first_open_id: int = 0
    """For unrolls: every episode with a lower id has been handed over to its end."""
    envs: Array | None = None
    """For unrolls: the env that played each of `episodes`."""
    lost_ids: Collection[int] = ()
    """For unrolls: the episodes that were cut short in this call, because their env crashed or hung."""


class Collector(Protocol):
    """Steps envs with policies."""

    def collect(self, order: Order) -> Collected:
        """About one fragment's worth of work. With nothing under way and nothing allowed, it returns at once."""

    def under_way(self) -> UnderWay | None:
        """None if each call finishes all that it begins, as with the unrolls of envs that step together."""

    def abandon(self) -> None:
        """Gives up the episodes under way, and the rows that it holds."""
